/* Feeds `samples` to the front end that front_end.h defines, and prints the bits of each log-mel value. */
#include <stdio.h>
#include <string.h>

#include "tcn_host_sound.h"

#include "front_end.h"

#ifdef __arm__
void _start(void);
__attribute__((section(".vectors"))) void (*const vectors[])(void) = {(void (*)(void))0x20100000, _start};
#endif

static uint32_t tensor[256];

static int print_frame(void) {
  for (uint32_t i = 0; i < model_front_end.bands; i++) printf("%lu\n", (unsigned long)tensor[i]);
  return 0;
}

int main(void) {
  const tcn_port port = {.type = TCN_FLOAT32};
  const tcn_rings rings = {0};
  void* inputs[] = {tensor};
  uint32_t clipped_count = 0;
  const tcn_engine engine = {1, 0, 0, &port, 0, &rings, inputs, 0, &clipped_count, print_frame, 0};
  const tcn_block block = {samples, 0, sizeof(samples) / sizeof(*samples)};
  const tcn_status status = tcn_sound_hear(&engine, &model_front_end, block, 0, 0, 0);
  printf("%lu\n", (unsigned long)clipped_count);
  return status;
}
