/* Passes the float in argv[1] to each check of the C host that must handle NaN, and prints the results. */
#include <stdio.h>
#include <stdlib.h>

#include "tcn_host_sound.h"
#include "tcn_host_trigger.h"

static float value, input_tensor[1], output_tensor[1];

static int invoke(void) {
  output_tensor[0] = value;
  return 0;
}

static int clear_variables(void) { return 0; }

int main(int argc, char** argv) {
  if (argc != 2) return 1;
  value = strtof(argv[1], NULL);
  const float zero = 0, one = 1;
  const tcn_port port = {.type = TCN_FLOAT32, .size = 1, .channels = 1, .scale = &one, .offset = &zero};
  const tcn_rings rings = {0};
  void *inputs[] = {input_tensor}, *outputs[] = {output_tensor};
  uint32_t clipped = 0, call_count = 0;
  tcn_engine engine = {1, 1, 0, &port, &port, &rings, inputs, outputs, &clipped, invoke, clear_variables};
  const tcn_rows rows = {&zero, 1, 1};
  const tcn_check check = {.expected = 1, .tolerance = 0.1f};
  const tcn_test test = {1, 1, 1, &rows, &check}, empty_test = {0};
  printf("self_test_passes %d\n", tcn_self_test(&engine, &test) == TCN_OK);

  float recent_score = 0, output = 0;
  int32_t history = 0;
  tcn_sound_state sound_state;
  const tcn_front_end front_end = {.frame_length = 1, .bands = 1, .expected = &one, .tolerances = &check.tolerance,
                                   .history = &history, .frame = &value, .state = &sound_state};
  printf("frame_check_passes %d\n", tcn_sound_check(&engine, &front_end, &empty_test, &output) == TCN_OK);

  const tcn_port token_port = {.type = TCN_FLOAT32, .size = 1, .vocabulary = 5};
  engine.inputs = &token_port;
  printf("token_is_accepted %d\n", tcn_step(&engine, &value, &output) == TCN_OK);

  const tcn_port integer_port = {.type = TCN_INT32, .size = 1};
  engine.inputs = &integer_port;
  printf("integer_is_accepted %d\n", tcn_step(&engine, &value, &output) == TCN_OK);

  const tcn_monitor monitor = {.size = 1, .low = 0, .high = 2};
  const tcn_monitors monitors = {1, &monitor, &call_count};
  printf("value_is_in_range %d\n", tcn_monitors_count_clipped(&monitors, outputs) == 0);

  uint8_t is_ignored = 0, is_disarmed = 0;
  int32_t event;
  tcn_trigger_state trigger_state = {0};
  const tcn_trigger trigger = {.threshold = 0.5f, .average = 1, .classes = 1, .rows = 1, .ignored = &is_ignored,
                               .recent = &recent_score, .spent = &is_disarmed, .events = &event,
                               .state = &trigger_state};
  tcn_trigger_update(&trigger, &value);
  printf("trigger_fires %d\n", tcn_trigger_next(&trigger) == 0);
  return 0;
}
