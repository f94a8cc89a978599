/* Written by keras-tcn-layers; exporting again replaces this file. */
#include "tcn_host_trigger.h"

#include <string.h>

/* Return the moving average of the score of `class_index`. All hosts sum in float32 from the oldest row to the
   newest, so that their rounding is identical. */
static float compute_mean_score(const tcn_trigger* trigger, uint32_t class_index) {
  const uint32_t size = trigger->average * trigger->classes;
  const uint32_t oldest_offset = trigger->state->head * trigger->classes;
  float total = 0;
  for (uint32_t i = oldest_offset + class_index; i < size; i += trigger->classes) total += trigger->recent[i];
  for (uint32_t i = class_index; i < oldest_offset; i += trigger->classes) total += trigger->recent[i];
  return total / (float)trigger->average;
}

/* Return whether `value` is NaN. Tests the bits of a volatile copy, because -ffast-math removes isnan and inverts
   comparisons. */
static int is_nan(float value) {
  const volatile float stored = value;
  const float loaded = stored;
  uint32_t bits;
  memcpy(&bits, &loaded, sizeof(bits));
  return (bits & 0x7FFFFFFF) > 0x7F800000;
}

/* Return `value`, negated for a trigger that fires below its threshold. Negation is exact, so such a trigger is the
   usual one on the negated values. */
static float apply_direction(const tcn_trigger* trigger, float value) { return trigger->is_below ? -value : value; }

/* Restart the countdown of each class whose new score passes its idle bound, and advance the others. */
static void update_countdowns(const tcn_trigger* trigger, const float* scores) {
  const float* bound = trigger->idle_bounds;
  uint16_t* countdown = trigger->countdowns;
  for (const float* const end = scores + trigger->classes; scores < end; scores++, bound++, countdown++) {
    if (trigger->is_below ? *scores < *bound : *scores > *bound) *countdown = (uint16_t)trigger->average;
    else if (*countdown) --*countdown;
  }
}

/* Append one row of `scores`, and queue an event if the most extreme candidate class is not already active. */
static void process_row(const tcn_trigger* trigger, const float* scores) {
  tcn_trigger_state* const state = trigger->state;
  memcpy(trigger->recent + state->head * trigger->classes, scores, trigger->classes * sizeof(float));
  if (trigger->countdowns) update_countdowns(trigger, scores);
  if (++state->head == trigger->average) state->head = 0;
  if (state->row_count < trigger->warmup + trigger->average) state->row_count++;
  if (state->row_count < trigger->warmup + trigger->average) return;

  int32_t best_class = TCN_NO_EVENT;
  float best_mean = 0;
  for (uint32_t class_index = 0; class_index < trigger->classes; class_index++) {
    if (trigger->ignored[class_index]) continue;
    if (trigger->countdowns && !trigger->countdowns[class_index]) {
      trigger->spent[class_index] = 0;
      continue;
    }
    const float mean = apply_direction(trigger, compute_mean_score(trigger, class_index));
    const float threshold = trigger->thresholds ? trigger->thresholds[class_index] : trigger->threshold;
    const float release_threshold = trigger->release_thresholds ? trigger->release_thresholds[class_index] : threshold;
    if (is_nan(mean) || mean < apply_direction(trigger, release_threshold)) {
      trigger->spent[class_index] = 0;
      continue;
    }
    /* An active class blocks the others only if they share its threshold. */
    if (trigger->thresholds && trigger->spent[class_index]) continue;
    if (mean >= apply_direction(trigger, threshold) && (best_class == TCN_NO_EVENT || mean > best_mean)) {
      best_class = (int32_t)class_index;
      best_mean = mean;
    }
  }
  if (state->pause_remaining) {
    state->pause_remaining--;
  } else if (best_class != TCN_NO_EVENT && !trigger->spent[best_class]) {
    trigger->events[state->event_count++] = best_class;
    trigger->spent[best_class] = 1;
    state->pause_remaining = trigger->pause;
  }
}

void tcn_trigger_update(const tcn_trigger* trigger, const float* scores) {
  trigger->state->event_count = trigger->state->read_index = 0;
  for (uint32_t row = 0; row < trigger->rows; row++) process_row(trigger, scores + row * trigger->classes);
}

int32_t tcn_trigger_next(const tcn_trigger* trigger) {
  tcn_trigger_state* const state = trigger->state;
  return state->read_index < state->event_count ? trigger->events[state->read_index++] : TCN_NO_EVENT;
}

int tcn_trigger_is_active(const tcn_trigger* trigger, int32_t class_index) {
  if (class_index == TCN_ANY_CLASS) return memchr(trigger->spent, 1, trigger->classes) != NULL;
  return (uint32_t)class_index < trigger->classes && trigger->spent[class_index];
}

void tcn_trigger_clear(const tcn_trigger* trigger) {
  memset(trigger->spent, 0, trigger->classes);
  memset(trigger->state, 0, sizeof(*trigger->state));
}
