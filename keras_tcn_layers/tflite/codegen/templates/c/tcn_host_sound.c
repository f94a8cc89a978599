/* Written by keras-tcn-layers; exporting again replaces this file. */
/* Samples and spectra are 32-bit fixed-point values, so a core needs no FPU. The window and every FFT pass but the
   last halve them, and the exporter selects a `sample_scale` at which they cannot overflow. */
#include "tcn_host_sound.h"

#include <math.h>
#include <string.h>

/* With -Os, calls of the INLINE functions would nearly double the cost on a Cortex-M0+. Inlined into their caller, the
   loops of the NOINLINE functions would run out of registers. */
#ifdef __GNUC__
#define INLINE inline __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
#else
#define INLINE inline
#define NOINLINE
#endif

typedef union {
  float value;
  int32_t bits;
} float_bits;

/* The primitives below have two variants with identical results:
   - load, store: read a bin, or write it and return the next bin's address;
   - multiply: `value` times a signed 16-bit `factor`, shifted right by 16 bits;
   - rotate: half of (re + i im) * (cosine - i sine), for the Q15 factors in `twiddle`;
   - multiply_accumulate: `sum` plus `value` times an unsigned 16-bit `factor`;
   - square: the 64-bit square of `value`. */
#if defined(__GNUC__) && defined(__thumb2__) && defined(__ARM_FEATURE_DSP)
/* GCC does not select these instructions for the equivalent C. */
static INLINE tcn_complex load(const tcn_bin* bin) {
  tcn_complex value;
  __asm__("ldrd %0, %1, %2" : "=r"(value.re), "=r"(value.im) : "Q"(*bin));
  return value;
}

static INLINE tcn_bin* store(tcn_bin* bin, tcn_complex value) {
  __asm__ volatile("strd %1, %2, [%0], #8" : "+&r"(bin) : "r"(value.re), "r"(value.im) : "memory");
  return bin;
}

static INLINE int32_t multiply(int32_t value, int32_t factor) {
  __asm__("smulwb %0, %1, %2" : "=r"(value) : "r"(value), "r"(factor));
  return value;
}

static INLINE tcn_complex rotate(int32_t re, int32_t im, int32_t twiddle) {
  int32_t sum, subtrahend;
  __asm__("smulwt %0, %1, %2" : "=r"(sum) : "r"(im), "r"(twiddle));
  __asm__("smlawb %0, %1, %2, %3" : "=r"(sum) : "r"(re), "r"(twiddle), "r"(sum));
  __asm__("smulwt %0, %1, %2" : "=r"(subtrahend) : "r"(re), "r"(twiddle));
  return (tcn_complex){sum, multiply(im, twiddle) - subtrahend};
}

static INLINE uint64_t multiply_accumulate(uint64_t sum, uint32_t value, uint32_t factor) {
  __asm__("umlal %Q0, %R0, %1, %2" : "+&r"(sum) : "r"(value), "r"(factor));
  return sum;
}

static INLINE uint64_t square(int32_t value) { return (uint64_t)((int64_t)value * value); }
#else
static INLINE tcn_complex load(const tcn_bin* bin) { return bin->value; }

static INLINE tcn_bin* store(tcn_bin* bin, tcn_complex value) {
  bin->value = value;
  return bin + 1;
}

/* A Cortex-M0+ has no 64-bit product, and the library call for one is slower than products of 16-bit halves. */
static INLINE int32_t multiply(int32_t value, int32_t factor) {
  return (value >> 16) * factor + ((value & 0xFFFF) * factor >> 16);
}

static INLINE tcn_complex rotate(int32_t re, int32_t im, int32_t twiddle) {
  const int32_t cosine = (int16_t)twiddle, sine = twiddle >> 16;
  return (tcn_complex){multiply(re, cosine) + multiply(im, sine), multiply(im, cosine) - multiply(re, sine)};
}

static INLINE uint64_t multiply_accumulate(uint64_t sum, uint32_t value, uint32_t factor) {
  return sum + ((uint64_t)((value >> 16) * factor) << 16) + (value & 0xFFFF) * factor;
}

static INLINE uint64_t square(int32_t value) {
  const uint32_t magnitude = (uint32_t)(value < 0 ? -value : value), high = magnitude >> 16, low = magnitude & 0xFFFF;
  return ((uint64_t)(high * high) << 32 | low * low) + ((uint64_t)(high * low) << 17);
}
#endif

/* Write half of the products of `count` `samples` and `window` coefficients to `output`. */
static void apply_window(int32_t* output, const int32_t* samples, const int16_t* window, uint32_t count) {
  const int32_t* const end = output + count;
  for (; count % 4; count--) *output++ = multiply(*samples++, *window++);
  for (; output != end; output += 4, samples += 4, window += 4) {
    const int32_t x[4] = {samples[0], samples[1], samples[2], samples[3]};
    output[0] = multiply(x[0], window[0]);
    output[1] = multiply(x[1], window[1]);
    output[2] = multiply(x[2], window[2]);
    output[3] = multiply(x[3], window[3]);
  }
}

/* Replace four values with their DFT, in bit-reversed order. */
static INLINE void compute_butterfly(tcn_complex x[4]) {
  const tcn_complex sum = {x[0].re + x[2].re, x[0].im + x[2].im}, difference = {x[0].re - x[2].re, x[0].im - x[2].im};
  const tcn_complex odd_sum = {x[1].re + x[3].re, x[1].im + x[3].im};
  const tcn_complex odd_difference = {x[1].re - x[3].re, x[1].im - x[3].im};
  x[0] = (tcn_complex){sum.re + odd_sum.re, sum.im + odd_sum.im};
  x[1] = (tcn_complex){sum.re - odd_sum.re, sum.im - odd_sum.im};
  x[2] = (tcn_complex){difference.re + odd_difference.im, difference.im - odd_difference.re};
  x[3] = (tcn_complex){difference.re - odd_difference.im, difference.im + odd_difference.re};
}

/* Split the transform of the 4 * `stride` values at `a` into four transforms of `stride` halved values. */
static void split_transform(tcn_bin* a, uint32_t stride, const int32_t* twiddles, uint32_t twiddle_step) {
  tcn_bin *b = a + stride, *c = b + stride, *d = c + stride;
  const tcn_bin* const end = b;
  do {
    tcn_complex x[4] = {load(a), load(b), load(c), load(d)};
    compute_butterfly(x);
    a = store(a, (tcn_complex){x[0].re >> 1, x[0].im >> 1});
    b = store(b, rotate(x[1].re, x[1].im, twiddles[1]));
    c = store(c, rotate(x[2].re, x[2].im, twiddles[0]));
    d = store(d, rotate(x[3].re, x[3].im, twiddles[2]));
    twiddles += twiddle_step;
  } while (a != end);
}

/* Compute the in-place FFT of `spectrum`, with output in bit-reversed order. */
static NOINLINE void compute_fft(const tcn_front_end* front_end) {
  uint32_t size = front_end->fft_length / 2; /* of each remaining transform */
  tcn_bin *const start = front_end->spectrum, *const end = start + size;
  for (uint32_t twiddle_step = 3; size > 4; size /= 4, twiddle_step *= 4) {
    for (tcn_bin* a = start; a < end; a += size) split_transform(a, size / 4, front_end->fft_twiddles, twiddle_step);
  }
  /* The last pass needs no twiddle factors. */
  for (tcn_bin* a = start; size == 4 && a < end; a += 4) {
    tcn_complex x[4] = {a[0].value, a[1].value, a[2].value, a[3].value};
    compute_butterfly(x);
    a[0].value = x[0];
    a[1].value = x[1];
    a[2].value = x[2];
    a[3].value = x[3];
  }
  for (tcn_bin* a = start; size == 2 && a < end; a += 2) {
    const tcn_complex even = a[0].value, odd = a[1].value;
    a[0].value = (tcn_complex){even.re + odd.re, even.im + odd.im};
    a[1].value = (tcn_complex){even.re - odd.re, even.im - odd.im};
  }
}

/* The FFT treated the even and odd samples as real and imaginary parts. Separate their spectra, and replace each bin
   from 1 with its power. */
static NOINLINE void compute_power_spectrum(const tcn_front_end* front_end) {
  tcn_bin* const spectrum = front_end->spectrum;
  const int32_t* twiddle = front_end->split_twiddles;
  const tcn_bin_entry* low_entry = front_end->bins + 1;
  const tcn_bin_entry* high_entry = front_end->bins + front_end->fft_length / 2 - 1;
  do {
    tcn_bin *const low_bin = spectrum + low_entry->index, *const high_bin = spectrum + high_entry->index;
    const tcn_complex low = load(low_bin), high = load(high_bin);
    const tcn_complex even = {(low.re + high.re) >> 1, (low.im - high.im) >> 1};
    const tcn_complex odd = rotate(low.im + high.im, high.re - low.re, *twiddle++);
    low_bin->power = square(even.re + odd.re) + square(even.im + odd.im);
    high_bin->power = square(even.re - odd.re) + square(even.im - odd.im);
  } while (++low_entry <= --high_entry);
}

/* Return the fixed-point `power` as a float with at least 20 significant bits. */
static INLINE float convert_power(uint64_t power, int32_t fraction_bits) {
  int32_t exponent = -fraction_bits;
  for (; power >> 32; power >>= 12) exponent += 12;
  /* Adding to the exponent's bits avoids a float multiplication, and the library's conversion of a uint64_t. */
  float_bits result = {(float)(uint32_t)power};
  result.bits += exponent * (1 << 23);
  return result.value;
}

/* Apply the mel filter bank, writing each band's power plus the floor to `frame`. Between two adjacent edges one
   triangular filter falls and the next rises, and their weights sum to 1. */
static NOINLINE void apply_mel_filters(const tcn_front_end* front_end) {
  const tcn_bin* const spectrum = front_end->spectrum;
  const tcn_bin_entry* entry = front_end->bins + front_end->edges[0];
  uint64_t band_power = 0;
  for (uint32_t edge = 0; edge <= front_end->bands; edge++) {
    /* A weighted power has 80 bits, so its upper and lower word are summed separately. */
    uint64_t upper_sum = 0, lower_sum = 0;
    for (const tcn_bin_entry* const end = front_end->bins + front_end->edges[edge + 1]; entry != end; entry++) {
      const uint64_t power = (tcn_bin){load(spectrum + entry->index)}.power;
      band_power += power;
      upper_sum = multiply_accumulate(upper_sum, (uint32_t)(power >> 32), entry->rising_weight);
      lower_sum = multiply_accumulate(lower_sum, (uint32_t)power, entry->rising_weight);
    }
    const uint64_t rising_sum = (upper_sum << 16) + (lower_sum >> 16);
    if (edge) front_end->frame[edge - 1] = convert_power(band_power - rising_sum, front_end->power_fraction_bits);
    band_power = rising_sum + front_end->power_floor;
  }
}

/* Replace `count` positive `values` with their natural logarithms, with an error below 4e-5. */
static void apply_log(float* values, uint32_t count) {
  for (float* value = values; value != values + count; value++) {
    const int32_t bits = (float_bits){*value}.bits;
    /* A Chebyshev fit of the mantissa's logarithm, ln(1.5 + x), with x in Q16 and coefficients in Q24. */
    const int32_t x = (bits >> 7 & 0xFFFF) - 0x8000;
    int32_t result = multiply(500095, x) - 930030;
    result = multiply(result, x) + 1651368;
    result = multiply(result, x) - 3718450;
    result = multiply(result, x) + 11184832;
    result = multiply(result, x) + 6802525;
    *value = (float)(result + ((bits >> 23) - 127) * 11629080 /* ln(2) */) * (1.0f / (1 << 24));
  }
}

/* Compute the log-mel frame of the latest frame_length samples. */
static void compute_frame(const tcn_front_end* front_end) {
  int32_t* const samples = (int32_t*)front_end->spectrum;
  const uint32_t newer_count = front_end->state->write_index, older_count = front_end->frame_length - newer_count;
  apply_window(samples, front_end->history + newer_count, front_end->window, older_count);
  apply_window(samples + older_count, front_end->history, front_end->window + older_count, newer_count);
  const uint32_t padding_count = front_end->fft_length - front_end->frame_length;
  memset(samples + front_end->frame_length, 0, padding_count * sizeof(*samples));
  compute_fft(front_end);
  compute_power_spectrum(front_end);
  apply_mel_filters(front_end);
  apply_log(front_end->frame, front_end->bands);
}

/* Convert `count` float `samples` to fixed point in `output`. Return the number that exceed `max_amplitude`. */
static uint32_t convert_floats(const tcn_front_end* front_end, int32_t* output, const float* samples, uint32_t count) {
  const float scale = (float)front_end->sample_scale, limit = front_end->max_amplitude;
  uint32_t clipped_count = 0;
  for (uint32_t i = 0; i < count; i++) {
    float sample = samples[i];
    if (fabsf(sample) > limit) {
      sample = sample > 0 ? limit : -limit;
      clipped_count++;
    }
    output[i] = (int32_t)(sample * scale);
  }
  return clipped_count;
}

/* Move up to `max_count` samples from `block` to the ring buffer, stopping at its wrap-around point. Return the
   number of clipped samples. */
static uint32_t buffer_samples(const tcn_front_end* front_end, tcn_block* block, uint32_t max_count) {
  tcn_sound_state* const state = front_end->state;
  uint32_t count = front_end->frame_length - state->write_index, clipped_count = 0;
  if (count > max_count) count = max_count;
  if (count > block->count) count = block->count;
  int32_t* const destination = front_end->history + state->write_index;
  if (block->floats) {
    clipped_count = convert_floats(front_end, destination, block->floats, count);
    block->floats += count;
  } else {
    const int32_t scale = front_end->sample_scale >> 15;
    for (uint32_t i = 0; i < count; i++) destination[i] = block->pcm[i] * scale;
    block->pcm += count;
  }
  block->count -= count;
  state->sample_count += count;
  state->write_index += count;
  if (state->write_index == front_end->frame_length) state->write_index = 0;
  return clipped_count;
}

tcn_status tcn_sound_hear(const tcn_engine* engine, const tcn_front_end* front_end, tcn_block block, float* outputs,
                          tcn_listener listener, void* context) {
  if (block.floats && !tcn_are_finite(block.floats, block.count)) return TCN_BAD_INPUT;
  tcn_sound_state* const state = front_end->state;
  const tcn_port* const port = engine->inputs;
  while (block.count) {
    /* With first_end 80 and frame_step 160, frames end after 80, 240, 400, ... samples of a call. */
    const uint32_t frame_end = front_end->first_end + state->frame_count * front_end->frame_step;
    const uint32_t next_boundary = frame_end < front_end->call_samples ? frame_end : front_end->call_samples;
    *engine->clipped += buffer_samples(front_end, &block, next_boundary - state->sample_count);
    if (state->sample_count == frame_end) {
      compute_frame(front_end);
      void* const tensor = engine->input_data[port->index];
      const uint32_t start_index = state->frame_count++ * front_end->bands;
      *engine->clipped += tcn_encode_part(port, front_end->frame, tensor, start_index, front_end->bands);
    }
    if (state->sample_count == front_end->call_samples) {
      state->sample_count = state->frame_count = 0;
      if (tcn_run(engine, outputs) != TCN_OK) return TCN_FAILED;
      if (listener) listener(outputs, context);
    }
  }
  return TCN_OK;
}

void tcn_sound_clear(const tcn_front_end* front_end) {
  memset(front_end->history, 0, front_end->frame_length * sizeof(*front_end->history));
  memset(front_end->state, 0, sizeof(*front_end->state));
}

tcn_status tcn_sound_check(const tcn_engine* engine, const tcn_front_end* front_end, const tcn_test* test,
                           float* outputs) {
  tcn_status status = tcn_reset(engine);
  tcn_sound_clear(front_end);
  for (uint32_t call_index = 0; call_index < test->calls && status == TCN_OK; call_index++) {
    for (uint32_t i = 0; i < front_end->call_samples && status == TCN_OK; i++) {
      const tcn_block sample = {tcn_test_row(test, 0, call_index * front_end->call_samples + i), 0, 1};
      status = tcn_sound_hear(engine, front_end, sample, outputs, 0, 0);
    }
    if (status == TCN_OK) status = tcn_test_outputs(engine, test, call_index);
  }
  /* A classifier's outputs can be insensitive to synthetic audio, so also check the last log-mel frame. */
  for (uint32_t i = 0; i < front_end->bands && status == TCN_OK; i++) {
    if (!tcn_is_close(front_end->frame[i], front_end->expected[i], front_end->tolerances[i])) status = TCN_WRONG_OUTPUT;
  }
  tcn_sound_clear(front_end);
  return tcn_reset(engine) == TCN_OK ? status : TCN_FAILED;
}
