/* Written by keras-tcn-layers; exporting again replaces this file. */
/* Input and output scaling, ring buffers and the self-test. C99, with no dynamic allocation.

   All models in this directory share this file, including those exported by earlier releases. Their generated
   code depends on the type names, the function names and the field order. */
#ifndef TCN_HOST_H_
#define TCN_HOST_H_

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
  TCN_OK,
  TCN_NOT_STARTED,  /* the model's start function was not called, or failed */
  TCN_NO_ARENA,     /* tensor allocation failed */
  TCN_WRONG_FLAGS,  /* TF_LITE_STATIC_MEMORY differs between this code and TFLite Micro */
  TCN_FAILED,       /* the interpreter returned an error */
  TCN_WRONG_OUTPUT, /* the self-test failed */
  TCN_BAD_INPUT     /* an input value is not finite, or a token id is out of range */
} tcn_status;

/** Describe a status code.
    @param status The result of another function.
    @return A static string with the error and its likely causes. */
const char* tcn_message(tcn_status status);

typedef enum { TCN_FLOAT32, TCN_INT8, TCN_INT16, TCN_INT32 } tcn_type;

/* A model input or output. `value * scale + offset` converts to an input tensor, or from an output tensor. */
typedef struct {
  const char* name;
  uint32_t index; /* among the interpreter's input or output tensors */
  tcn_type type;
  uint32_t size;     /* element count of the tensor */
  uint32_t channels; /* length of `scale` and `offset`, which repeat along the tensor; 0 for no scaling */
  const float* scale;
  const float* offset;
  uint32_t vocabulary;  /* number of token ids; 0 if the values are not tokens */
  uint32_t limit_count; /* length of `low` and `high`, the range to which the graph clips a float input; or 0 */
  const float* low;
  const float* high;
} tcn_port;

/* A ring buffer with the state of one batch element at one node of the graph. */
typedef struct {
  uint32_t input_index, input_byte_offset;   /* the input tensor that receives the taps, and the offset in it */
  uint32_t output_index, output_byte_offset; /* the output tensor with the new rows, and the offset in it */
  uint32_t row_bytes, rows_per_call, tap_count;
  const uint32_t* offsets; /* descending ages of the taps, where 1 is the newest row; offsets[0] is the capacity */
  uint8_t fill_byte;       /* value of every byte after a reset */
  uint8_t* storage;
} tcn_ring;

/* All ring buffers of a model. */
typedef struct {
  uint32_t count;
  const tcn_ring* rings;
  uint32_t* heads; /* for each ring buffer, the index of the next row to write */
} tcn_rings;

/* A float32 output that the graph also quantizes, clipping the values outside [low, high]. */
typedef struct {
  uint32_t output_index, size; /* index among the interpreter's output tensors, and element count */
  uint32_t warmup_calls;       /* calls after a reset that depend on the initial state, and are not counted */
  float low, high;
} tcn_monitor;

/* All monitors of a model. */
typedef struct {
  uint32_t count;
  const tcn_monitor* monitors;
  uint32_t* call_count; /* since the last reset; null if `count` is 0 */
} tcn_monitors;

/* The self-test data of one input: a row-major matrix. */
typedef struct {
  const float* values;
  uint32_t row_count, width;
} tcn_rows;

/* One expected output value of the self-test. */
typedef struct {
  uint32_t call_index, port_index, element_index;
  float expected, tolerance;
} tcn_check;

/* The self-test of a model. */
typedef struct {
  uint32_t calls;        /* number of model invocations */
  uint32_t repeat_count; /* consecutive time steps that use the same stored row */
  uint32_t check_count;
  const tcn_rows* inputs;  /* one for each input port */
  const tcn_check* checks; /* sorted by `call_index` */
} tcn_test;

/* A model and its interpreter. */
typedef struct {
  uint32_t input_count, output_count;
  uint32_t is_integer; /* nonzero for an integer-quantized model, which rejects NaN and infinity */
  const tcn_port *inputs, *outputs;
  const tcn_rings* rings;
  void **input_data, **output_data; /* data pointers of the interpreter's tensors */
  uint32_t* clipped;                /* count of values clipped since the last reset */
  int (*invoke)(void);              /* returns nonzero on failure */
  int (*clear_variables)(void);     /* returns nonzero on failure */
} tcn_engine;

/** Encode the inputs, invoke the model once and decode the outputs.
    @param engine The model.
    @param inputs The unquantized values of all input ports, concatenated.
    @param outputs Receives the values of all output ports, concatenated.
    @return TCN_OK, TCN_FAILED, or TCN_BAD_INPUT with the state unchanged. */
tcn_status tcn_step(const tcn_engine* engine, const float* inputs, float* outputs);

/** Reset the ring buffers, the variables and the clipped count.
    @param engine The model.
    @return TCN_OK or TCN_FAILED. */
tcn_status tcn_reset(const tcn_engine* engine);

/** Run the stored inputs, compare the outputs with those recorded at export, and reset the state.
    @param engine The model.
    @param test Its self-test.
    @return TCN_OK, TCN_WRONG_OUTPUT or TCN_FAILED. */
tcn_status tcn_self_test(const tcn_engine* engine, const tcn_test* test);

/* Low-level functions, for a custom host. */

/** Scale and quantize the values of an input.
    @param port The input port.
    @param values `port->size` unquantized values.
    @param tensor The data of the input tensor to write.
    @return The number of clipped values. */
uint32_t tcn_encode(const tcn_port* port, const float* values, void* tensor);

/** Scale and quantize a contiguous range of an input.
    @param port The input port.
    @param values `count` unquantized values.
    @param tensor The data of the input tensor to write.
    @param start_index The index in `tensor` of the first element to write.
    @param count The number of elements to write.
    @return The number of clipped values. */
uint32_t tcn_encode_part(const tcn_port* port, const float* values, void* tensor, uint32_t start_index,
                         uint32_t count);

/** Test an array for NaN and infinity, also under -ffast-math.
    @param values The array.
    @param count Its length.
    @return 1 if every value is finite, otherwise 0. */
int tcn_are_finite(const float* values, uint32_t count);

/** Compare two values, also under -ffast-math.
    @param value The actual value.
    @param expected The expected value.
    @param tolerance The maximum absolute difference.
    @return 1 if `value` is finite and within `tolerance` of `expected`, otherwise 0. */
int tcn_is_close(float value, float expected, float tolerance);

/** Dequantize and scale the values of an output.
    @param port The output port.
    @param tensor The data of the output tensor to read.
    @param values Receives `port->size` values. */
void tcn_decode(const tcn_port* port, const void* tensor, float* values);

/** Fill the ring buffers with the initial state. Also required before the first step.
    @param rings The model's ring buffers. */
void tcn_rings_reset(const tcn_rings* rings);

/** Copy the taps to the state inputs. Call this before each Invoke.
    @param rings The model's ring buffers.
    @param inputs `inputs[i]` is the data of the interpreter's input tensor i. */
void tcn_rings_read(const tcn_rings* rings, void* const* inputs);

/** Append the new rows from the state outputs. Call this after each Invoke.
    @param rings The model's ring buffers.
    @param outputs `outputs[i]` is the data of the interpreter's output tensor i. */
void tcn_rings_write(const tcn_rings* rings, void* const* outputs);

/** Restart the warm-up of the monitors. Call this whenever the state is reset.
    @param monitors The model's monitors. */
void tcn_monitors_reset(const tcn_monitors* monitors);

/** Count the values clipped inside the graph. Call this once after each Invoke.
    @param monitors The model's monitors.
    @param outputs `outputs[i]` is the data of the interpreter's output tensor i.
    @return The number of clipped values, excluding those that tcn_encode counts. */
uint32_t tcn_monitors_count_clipped(const tcn_monitors* monitors, void* const* outputs);

/** Invoke the model on inputs that are already encoded, update the ring buffers and decode the outputs.
    @param engine The model.
    @param outputs Receives the values of all output ports, concatenated.
    @return TCN_OK or TCN_FAILED. */
tcn_status tcn_run(const tcn_engine* engine, float* outputs);

/** Get one row of the self-test's input sequence.
    @param test The self-test.
    @param port_index The index of the input port.
    @param row_index The index of the row, counted across all calls.
    @return `test->inputs[port_index].width` values. */
const float* tcn_test_row(const tcn_test* test, uint32_t port_index, uint32_t row_index);

/** Compare the output tensors with the expected values of one self-test call.
    @param engine The model.
    @param test Its self-test.
    @param call_index The index of the call that produced the outputs.
    @return TCN_OK or TCN_WRONG_OUTPUT. */
tcn_status tcn_test_outputs(const tcn_engine* engine, const tcn_test* test, uint32_t call_index);

#ifdef __cplusplus
}
#endif

#endif /* TCN_HOST_H_ */
