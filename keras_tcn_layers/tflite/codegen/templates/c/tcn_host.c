/* Written by keras-tcn-layers; exporting again replaces this file. */
#include "tcn_host.h"

#include <math.h>
#include <string.h>

const char* tcn_message(tcn_status status) {
  switch (status) {
    case TCN_OK: return "ok";
    case TCN_NOT_STARTED: return "the model has not started: call its start function and check the returned status";
    case TCN_NO_ARENA:
      return "AllocateTensors failed: the arena is too small for these kernels (define a larger ..._ARENA_SIZE), "
             "or this TFLite Micro build does not support a tensor type; see its log";
    case TCN_WRONG_FLAGS:
      return "this code and TFLite Micro use different TfLiteTensor layouts: build both with "
             "-DTF_LITE_STATIC_MEMORY, or both without it";
    case TCN_FAILED: return "TFLite Micro failed to run the model; see its log";
    case TCN_WRONG_OUTPUT:
      return "self-test failed: the outputs differ from those recorded at export. Likely causes: an old TFLite Micro "
             "(update it), a faulty optimized kernel (try without CMSIS-NN or ESP-NN), compiler flags that differ "
             "from the library's, or files from different exports";
    case TCN_BAD_INPUT: return "an input is NaN or infinite, or a token id is out of range; the state is unchanged";
  }
  return "unknown status";
}

/* Return `value` with the scale and offset of element `i` applied. */
static float apply_scaling(const tcn_port* port, uint32_t i, float value) {
  if (port->channels == 0) return value;
  /* A Cortex-M0+ has no division instruction. */
  const uint32_t channel = i < port->channels ? i : port->channels == 1 ? 0 : i % port->channels;
  return value * port->scale[channel] + port->offset[channel];
}

/* Round `value` to the nearest integer, ties to even. Beyond 2^22, the result only has the right sign and at least
   that magnitude. lrintf would cost 30 instructions on a Cortex-M4. */
static int32_t round_to_int(float value) {
  /* Floats in [2^23, 2^24) are integers, so adding 1.5 * 2^23 (bits 0x4B400000) leaves the result in the mantissa. */
  const float sum = value + 12582912.0f;
  int32_t bits;
  memcpy(&bits, &sum, sizeof(bits));
  return (bits < 0 ? 0 : bits) - 0x4B400000;
}

/* Quantize like tcn_encode_part, for the int8 or int16 tensor whose largest value is `max_value`. */
static inline uint32_t quantize_part(const tcn_port* port, const float* values, void* tensor, uint32_t start_index,
                                     uint32_t count, int32_t max_value) {
  /* An int8 store may alias `*port`, so without local copies the compiler reloads its fields in every iteration. */
  const float *const scale = port->scale, *const offset = port->offset;
  const uint32_t channel_count = port->channels;
  uint32_t clipped_count = 0;
  for (uint32_t i = start_index, channel = start_index % channel_count; i < start_index + count; i++) {
    int32_t quantized = round_to_int(*values++ * scale[channel] + offset[channel]);
    if (++channel == channel_count) channel = 0;
    if (quantized > max_value || quantized < -max_value - 1) {
      quantized = quantized > 0 ? max_value : -max_value - 1;
      clipped_count++;
    }
    if (max_value == INT8_MAX) ((int8_t*)tensor)[i] = (int8_t)quantized;
    else ((int16_t*)tensor)[i] = (int16_t)quantized;
  }
  return clipped_count;
}

uint32_t tcn_encode_part(const tcn_port* port, const float* values, void* tensor, uint32_t start_index,
                         uint32_t count) {
  if (port->type == TCN_INT8) return quantize_part(port, values, tensor, start_index, count, INT8_MAX);
  if (port->type == TCN_INT16) return quantize_part(port, values, tensor, start_index, count, INT16_MAX);
  uint32_t clipped_count = 0;
  for (uint32_t i = start_index; i < start_index + count; i++) {
    const float value = *values++;
    const uint32_t limit_index = port->limit_count ? i % port->limit_count : 0;
    clipped_count += port->limit_count && (value < port->low[limit_index] || value > port->high[limit_index]);
    if (port->type == TCN_INT32) ((int32_t*)tensor)[i] = (int32_t)value;
    else ((float*)tensor)[i] = apply_scaling(port, i, value);
  }
  return clipped_count;
}

/* Return element `i` of `tensor`, dequantized and scaled. */
static float decode_element(const tcn_port* port, const void* tensor, uint32_t i) {
  switch (port->type) {
    case TCN_INT8: return apply_scaling(port, i, ((const int8_t*)tensor)[i]);
    case TCN_INT16: return apply_scaling(port, i, ((const int16_t*)tensor)[i]);
    case TCN_INT32: return apply_scaling(port, i, (float)((const int32_t*)tensor)[i]);
    default: return apply_scaling(port, i, ((const float*)tensor)[i]);
  }
}

uint32_t tcn_encode(const tcn_port* port, const float* values, void* tensor) {
  return tcn_encode_part(port, values, tensor, 0, port->size);
}

void tcn_decode(const tcn_port* port, const void* tensor, float* values) {
  for (uint32_t i = 0; i < port->size; i++) values[i] = decode_element(port, tensor, i);
}

void tcn_rings_reset(const tcn_rings* rings) {
  for (uint32_t ring_index = 0; ring_index < rings->count; ring_index++) {
    const tcn_ring* ring = &rings->rings[ring_index];
    memset(ring->storage, ring->fill_byte, ring->offsets[0] * ring->row_bytes);
    rings->heads[ring_index] = 0;
  }
}

/* Copy `byte_count` bytes. A row is only a few words long, and memcpy can copy single bytes on a Cortex-M0+, so aligned
   rows are copied inline. */
static inline void copy_bytes(uint8_t* destination, const uint8_t* source, uint32_t byte_count) {
#ifdef __GNUC__
  if (((uintptr_t)destination | (uintptr_t)source | byte_count) % 4 == 0) {
    for (; byte_count >= 16; byte_count -= 16, destination += 16, source += 16) {
      memcpy(__builtin_assume_aligned(destination, 4), __builtin_assume_aligned(source, 4), 16);
    }
    for (; byte_count; byte_count -= 4, destination += 4, source += 4) {
      memcpy(__builtin_assume_aligned(destination, 4), __builtin_assume_aligned(source, 4), 4);
    }
    return;
  }
#endif
  memcpy(destination, source, byte_count);
}

void tcn_rings_read(const tcn_rings* rings, void* const* inputs) {
  for (uint32_t ring_index = 0; ring_index < rings->count; ring_index++) {
    const tcn_ring* ring = &rings->rings[ring_index];
    const uint32_t head = rings->heads[ring_index], capacity = ring->offsets[0], row_bytes = ring->row_bytes;
    const uint8_t* const storage = ring->storage;
    uint8_t* destination = (uint8_t*)inputs[ring->input_index] + ring->input_byte_offset;
    if (capacity - ring->offsets[ring->tap_count - 1] == ring->tap_count - 1) {
      /* The offsets descend, so here the taps are consecutive rows that start at the oldest, and may wrap around. */
      const uint32_t byte_count = ring->tap_count * row_bytes, bytes_to_end = (capacity - head) * row_bytes;
      copy_bytes(destination, storage + head * row_bytes, byte_count < bytes_to_end ? byte_count : bytes_to_end);
      if (byte_count > bytes_to_end) copy_bytes(destination + bytes_to_end, storage, byte_count - bytes_to_end);
      continue;
    }
    for (const uint32_t *offset = ring->offsets, *end = offset + ring->tap_count; offset < end; offset++) {
      /* With capacity 8 and head 2, offset 1 is row 1 and offset 3 wraps to row 7. */
      const uint32_t row = head >= *offset ? head - *offset : head + capacity - *offset;
      copy_bytes(destination, storage + row * row_bytes, row_bytes);
      destination += row_bytes;
    }
  }
}

void tcn_rings_write(const tcn_rings* rings, void* const* outputs) {
  for (uint32_t ring_index = 0; ring_index < rings->count; ring_index++) {
    const tcn_ring* ring = &rings->rings[ring_index];
    const uint32_t capacity = ring->offsets[0], row_bytes = ring->row_bytes;
    const uint8_t* source = (const uint8_t*)outputs[ring->output_index] + ring->output_byte_offset;
    uint32_t head = rings->heads[ring_index];
    for (uint32_t remaining = ring->rows_per_call; remaining > 0; remaining--, source += row_bytes) {
      copy_bytes(ring->storage + head * row_bytes, source, row_bytes);
      if (++head == capacity) head = 0;
    }
    rings->heads[ring_index] = head;
  }
}

/* Invoke the interpreter of `engine`, reading the ring buffers before and updating them after. */
static tcn_status invoke_with_state(const tcn_engine* engine) {
  tcn_rings_read(engine->rings, engine->input_data);
  if (engine->invoke()) return TCN_FAILED;
  tcn_rings_write(engine->rings, engine->output_data);
  return TCN_OK;
}

tcn_status tcn_run(const tcn_engine* engine, float* outputs) {
  if (invoke_with_state(engine) != TCN_OK) return TCN_FAILED;
  for (const tcn_port* port = engine->outputs; port < engine->outputs + engine->output_count; port++) {
    tcn_decode(port, engine->output_data[port->index], outputs);
    outputs += port->size;
  }
  return TCN_OK;
}

int tcn_are_finite(const float* values, uint32_t count) {
  for (const float* value = values; value < values + count; value++) {
    uint32_t bits; /* -ffast-math would optimize isfinite away, so test the exponent bits. */
    memcpy(&bits, value, sizeof(bits));
    if ((bits & 0x7F800000) == 0x7F800000) return 0;
  }
  return 1;
}

int tcn_is_close(float value, float expected, float tolerance) {
  /* -ffast-math lets the compiler assume that a computed value is finite. A volatile copy prevents that. */
  const volatile float stored = value;
  const float loaded = stored;
  return tcn_are_finite(&loaded, 1) && fabsf(loaded - expected) <= tolerance;
}

void tcn_monitors_reset(const tcn_monitors* monitors) {
  if (monitors->count) *monitors->call_count = 0;
}

uint32_t tcn_monitors_count_clipped(const tcn_monitors* monitors, void* const* outputs) {
  uint32_t clipped_count = 0;
  for (uint32_t monitor_index = 0; monitor_index < monitors->count; monitor_index++) {
    const tcn_monitor* monitor = &monitors->monitors[monitor_index];
    if (*monitors->call_count < monitor->warmup_calls) continue;
    const float* const values = (const float*)outputs[monitor->output_index];
    for (const float* value = values; value < values + monitor->size; value++) {
      clipped_count += !tcn_are_finite(value, 1) || *value < monitor->low || *value > monitor->high;
    }
  }
  if (monitors->count && *monitors->call_count < UINT32_MAX) ++*monitors->call_count;
  return clipped_count;
}

/* Return whether `values` are finite where `port` requires it, and within its vocabulary if it has one. */
static int is_valid_input(const tcn_port* port, const float* values, uint32_t is_integer) {
  const int must_be_finite = is_integer || port->vocabulary || port->type != TCN_FLOAT32;
  if (must_be_finite && !tcn_are_finite(values, port->size)) return 0;
  for (uint32_t i = 0; port->vocabulary && i < port->size; i++) {
    if (values[i] < 0 || values[i] >= (float)port->vocabulary) return 0;
  }
  return 1;
}

tcn_status tcn_step(const tcn_engine* engine, const float* inputs, float* outputs) {
  uint32_t clipped_count = 0;
  for (const tcn_port* port = engine->inputs; port < engine->inputs + engine->input_count; port++) {
    if (!is_valid_input(port, inputs, engine->is_integer)) return TCN_BAD_INPUT;
    clipped_count += tcn_encode(port, inputs, engine->input_data[port->index]);
    inputs += port->size;
  }
  *engine->clipped += clipped_count;
  return tcn_run(engine, outputs);
}

tcn_status tcn_reset(const tcn_engine* engine) {
  tcn_rings_reset(engine->rings);
  *engine->clipped = 0;
  return engine->clear_variables() ? TCN_FAILED : TCN_OK;
}

const float* tcn_test_row(const tcn_test* test, uint32_t port_index, uint32_t row_index) {
  const tcn_rows* rows = &test->inputs[port_index];
  /* A multiplicative hash selects a stored row. It must match the exporter's, which computed the expected values. */
  const uint32_t key = row_index / test->repeat_count;
  const uint32_t hash = key * (key + 1) * 2654435761u >> 16;
  return rows->values + hash % rows->row_count * rows->width;
}

tcn_status tcn_test_outputs(const tcn_engine* engine, const tcn_test* test, uint32_t call_index) {
  for (const tcn_check* check = test->checks; check < test->checks + test->check_count; check++) {
    if (check->call_index != call_index) continue;
    const tcn_port* port = &engine->outputs[check->port_index];
    const float value = decode_element(port, engine->output_data[port->index], check->element_index);
    if (!tcn_is_close(value, check->expected, check->tolerance)) return TCN_WRONG_OUTPUT;
  }
  return TCN_OK;
}

tcn_status tcn_self_test(const tcn_engine* engine, const tcn_test* test) {
  tcn_status status = tcn_reset(engine);
  for (uint32_t call_index = 0; call_index < test->calls && status == TCN_OK; call_index++) {
    for (uint32_t port_index = 0; port_index < engine->input_count; port_index++) {
      const tcn_port* port = &engine->inputs[port_index];
      const uint32_t width = test->inputs[port_index].width, row_count = port->size / width;
      for (uint32_t i = 0; i < row_count; i++) {
        const float* values = tcn_test_row(test, port_index, call_index * row_count + i);
        tcn_encode_part(port, values, engine->input_data[port->index], i * width, width);
      }
    }
    status = invoke_with_state(engine);
    if (status == TCN_OK) status = tcn_test_outputs(engine, test, call_index);
  }
  return tcn_reset(engine) == TCN_OK ? status : TCN_FAILED;
}
