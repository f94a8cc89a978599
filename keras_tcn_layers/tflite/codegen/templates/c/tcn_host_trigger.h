/* Written by keras-tcn-layers; exporting again replaces this file. */
/* Event detection from a stream's scores, shared by all models in this directory. C99, with no dynamic allocation. */
#ifndef TCN_HOST_TRIGGER_H_
#define TCN_HOST_TRIGGER_H_

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define TCN_NO_EVENT (-1)
#define TCN_ANY_CLASS (-2)

typedef struct {
  uint32_t row_count;       /* score rows since the last reset, saturating at warmup + average */
  uint32_t head;            /* index of the oldest row of `recent` */
  uint32_t pause_remaining; /* rows to skip before another event can fire */
  uint32_t event_count;     /* events of the last model call */
  uint32_t read_index;      /* index in `events` of the next event to return */
} tcn_trigger_state;

/* The parameters and buffers of a trigger; array lengths are in brackets.
   Models exported by earlier releases initialize these fields by name, so the names must not change, and
   zero must be the default of each field after `state`. */
typedef struct {
  float threshold;        /* mean score at which a class fires, unless `thresholds` is set */
  uint32_t average;       /* length of the moving average, in rows */
  uint32_t pause;         /* rows after an event in which no other fires */
  uint32_t warmup;        /* rows to discard after a reset */
  uint32_t classes;       /* scores per row */
  uint32_t rows;          /* score rows per model call */
  const uint8_t* ignored; /* [classes] nonzero for a class that never fires */
  float* recent;          /* [average * classes] ring buffer of the latest score rows */
  uint8_t* spent;         /* [classes] nonzero from an event until the mean passes the release threshold */
  int32_t* events;        /* [rows] class indices of the events of the last model call */
  tcn_trigger_state* state;
  const float* thresholds;         /* [classes] null if the classes share `threshold`, and so compete */
  const float* release_thresholds; /* [classes] null if each equals the class's threshold */
  uint8_t is_below;                /* nonzero to fire on means at or below the threshold, instead of at or above */
  /* If set, these spare a core without an FPU the mean of every class whose scores are far from firing. */
  const float* idle_bounds; /* [classes] a mean of scores that do not pass the bound releases the class */
  uint16_t* countdowns;     /* [classes] rows until `recent` has no score that passes the bound */
} tcn_trigger;

/** Detect the events of one model call, discarding any unread events of the previous call.
    @param trigger The trigger to update.
    @param scores `trigger->rows * trigger->classes` scores, row-major. */
void tcn_trigger_update(const tcn_trigger* trigger, const float* scores);

/** Dequeue the next event of the last update.
    @param trigger The trigger to read.
    @return The event's class index, or TCN_NO_EVENT if none is left. */
int32_t tcn_trigger_next(const tcn_trigger* trigger);

/** Check whether an alarm is active after the last update.
    @param trigger The trigger to read.
    @param class_index The class to check, or TCN_ANY_CLASS.
    @return 1 if the class has fired and its mean has not passed the release threshold since. Otherwise 0, also if
    `class_index` is out of range. */
int tcn_trigger_is_active(const tcn_trigger* trigger, int32_t class_index);

/** Discard all scores and events, and restart the warm-up.
    @param trigger The trigger to reset. */
void tcn_trigger_clear(const tcn_trigger* trigger);

#ifdef __cplusplus
}
#endif

#endif /* TCN_HOST_TRIGGER_H_ */
