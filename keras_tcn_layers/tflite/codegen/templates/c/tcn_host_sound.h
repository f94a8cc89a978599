/* Written by keras-tcn-layers; exporting again replaces this file. */
/* The fixed-point log-mel front end, shared by all audio models in this directory. C99, with no dynamic allocation. */
#ifndef TCN_HOST_SOUND_H_
#define TCN_HOST_SOUND_H_

#include "tcn_host.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
  uint32_t write_index;  /* index in `history` of the next sample to write */
  uint32_t sample_count; /* samples received for the current model call */
  uint32_t frame_count;  /* frames written to the input tensor for that call */
} tcn_sound_state;

typedef struct {
  int32_t re, im;
} tcn_complex;

/* A value of the FFT, which its power later replaces. */
typedef union {
  tcn_complex value;
  uint64_t power;
} tcn_bin;

/* The constants of one frequency bin. */
typedef struct {
  uint16_t index;         /* in the FFT's bit-reversed output */
  uint16_t rising_weight; /* in the triangular filter whose rising slope covers the bin, times 65536 */
} tcn_bin_entry;

/* The parameters, tables and buffers of a LogMel layer; array lengths are in brackets. Qn is a fixed-point format
   with n fraction bits. A twiddle factor has its Q15 cosine in the lower 16 bits, and its sine in the upper. */
typedef struct {
  uint32_t frame_length, frame_step, bands, fft_length;
  uint32_t call_samples;         /* samples per model call */
  uint32_t first_end;            /* samples of a call that complete its first frame */
  int32_t sample_scale;          /* the fixed-point value of the amplitude 1 */
  float max_amplitude;           /* larger samples could overflow the FFT, and are clipped */
  int32_t power_fraction_bits;   /* of `power_floor` and of each bin's power */
  uint64_t power_floor;          /* added to each band's power before the logarithm */
  const tcn_bin_entry* bins;     /* [fft_length / 2] in the order of their frequencies */
  const int16_t* window;         /* [frame_length] Q15 window function */
  const int32_t* fft_twiddles;   /* [fft_length / 8 * 3] the three factors of each butterfly of the first pass */
  const int32_t* split_twiddles; /* [fft_length / 4] the factors that separate the spectra, from bin 1 */
  const uint16_t* edges;         /* [bands + 2] first bin at or above each edge of the triangular filters */
  const float* expected;         /* [bands] expected last frame of the self-test */
  const float* tolerances;       /* [bands] maximum absolute differences from `expected` */
  int32_t* history;              /* [frame_length] ring buffer of the latest samples */
  tcn_bin* spectrum;             /* [fft_length / 2] FFT scratch buffer */
  float* frame;                  /* [bands] latest log-mel frame */
  tcn_sound_state* state;
} tcn_front_end;

/* A block of audio samples. */
typedef struct {
  const float* floats; /* in [-1, 1]; or null to use `pcm` */
  const int16_t* pcm;
  uint32_t count;
} tcn_block;

/** A callback that runs after each model call.
    @param outputs The model's outputs, valid until the callback returns.
    @param context The pointer that was passed together with the callback. */
typedef void (*tcn_listener)(const float* outputs, void* context);

/** Feed audio to the front end, and invoke the model after every `front_end->call_samples` samples.
    @param engine The model.
    @param front_end Its front end.
    @param block Any number of samples.
    @param outputs Receives the outputs of each model call.
    @param listener Called after each model call; may be null.
    @param context Passed to `listener`.
    @return TCN_OK, TCN_FAILED, or TCN_BAD_INPUT with the state unchanged. */
tcn_status tcn_sound_hear(const tcn_engine* engine, const tcn_front_end* front_end, tcn_block block, float* outputs,
                          tcn_listener listener, void* context);

/** Discard all buffered samples.
    @param front_end The front end to reset. */
void tcn_sound_clear(const tcn_front_end* front_end);

/** Run the self-test of an audio model, including its front end, and reset both.
    @param engine The model.
    @param front_end Its front end.
    @param test Its self-test.
    @param outputs A scratch buffer for the outputs of one model call.
    @return TCN_OK, TCN_WRONG_OUTPUT or TCN_FAILED. */
tcn_status tcn_sound_check(const tcn_engine* engine, const tcn_front_end* front_end, const tcn_test* test,
                           float* outputs);

#ifdef __cplusplus
}
#endif

#endif /* TCN_HOST_SOUND_H_ */
