/* Writes deterministic rows to the generated ring buffers, and prints every tap in hexadecimal. */
#include <stdio.h>

#include "tcn_model.h"

static uint8_t input_data[TCN_MODEL_INPUT_TENSORS][1024], output_data[TCN_MODEL_OUTPUT_TENSORS][1024];

#ifdef __arm__
extern void _start(void);
__attribute__((section(".vectors"), used)) static void (*const vectors[])(void) = {(void (*)(void))0x20010000, _start};
#endif

int main(void) {
  void* inputs[TCN_MODEL_INPUT_TENSORS];
  void* outputs[TCN_MODEL_OUTPUT_TENSORS];
  for (int i = 0; i < TCN_MODEL_INPUT_TENSORS; i++) inputs[i] = input_data[i];
  for (int i = 0; i < TCN_MODEL_OUTPUT_TENSORS; i++) outputs[i] = output_data[i];
  for (int step = 0; step < 40; step++) {
    if (step % 30 == 0) tcn_rings_reset(&tcn_model_rings);
    tcn_rings_read(&tcn_model_rings, inputs);
    for (int i = TCN_MODEL_INPUTS; i < TCN_MODEL_INPUT_TENSORS; i++) {
      for (int offset = 0; offset < 1024; offset++) printf("%02x", input_data[i][offset]);
      puts("");
    }
    for (int i = 0; i < TCN_MODEL_OUTPUT_TENSORS; i++) {
      for (int offset = 0; offset < 1024; offset++) output_data[i][offset] = (uint8_t)((step * 31 + i * 17 + offset * 7) % 113);
    }
    tcn_rings_write(&tcn_model_rings, outputs);
  }

  float values[TCN_MODEL_INPUT_0_SIZE + TCN_MODEL_OUTPUT_0_SIZE], tensor[TCN_MODEL_INPUT_0_SIZE];
  for (int i = 0; i < TCN_MODEL_INPUT_0_SIZE; i++) values[i] = (float)(i - 6) * 1.25f;
  tcn_encode(&tcn_model_inputs[0], values, tensor);
  for (size_t offset = 0; offset < sizeof(tensor); offset++) printf("%02x", ((uint8_t*)tensor)[offset]);
  puts("");
  for (const char* character = tcn_model_inputs[0].name; *character; character++) printf("%02x", (uint8_t)*character);
  puts("");
  return 0;
}
