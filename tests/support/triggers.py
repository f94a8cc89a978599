"""A row-by-row oracle for `Trigger`, and random cases for comparing hosts with it."""

import numpy as np

from keras_tcn_layers import Trigger


def simulate_trigger(scores, trigger):
    """Return, for each row of `scores`, the class that fires or -1, and the sorted active classes."""
    class_count = scores.shape[1]
    thresholds = np.float32(np.broadcast_to(trigger.threshold, class_count))
    release = trigger.threshold if trigger.release_threshold is None else trigger.release_threshold
    release_thresholds = np.float32(np.broadcast_to(release, class_count))
    reaches, select = (np.greater_equal, max) if trigger.direction == "above" else (np.less_equal, min)
    active_classes = set()
    last_event_row = -np.inf
    results = [(-1, [])] * min(trigger.average - 1, len(scores))
    for row in range(trigger.average - 1, len(scores)):
        means = sum(np.float32(scores[row - trigger.average + 1 : row + 1])) / np.float32(trigger.average)
        active_classes = {k for k in active_classes if reaches(means[k], release_thresholds[k])}
        excluded = {*trigger.ignore, *(active_classes if len(set(thresholds)) > 1 else ())}
        candidates = [k for k in range(class_count) if k not in excluded and reaches(means[k], thresholds[k])]
        event = select(candidates, key=means.__getitem__, default=-1)
        if event < 0 or event in active_classes or row - last_event_row <= trigger.pause:
            event = -1
        else:
            active_classes.add(event)
            last_event_row = row
        results.append((event, sorted(active_classes)))
    return results


def list_events(results):
    """Return the `(row, class)` events in the `results` of `simulate_trigger`."""
    return [(row, event) for row, (event, _) in enumerate(results) if event >= 0]


def make_random_case(seed):
    """Return a trigger and 96 rows of scores, which contain NaN and often tie with a threshold in float32."""
    rng = np.random.default_rng(seed)
    class_count = rng.choice([1, 3, 4])
    scores = (rng.integers(-4, 5, (96, class_count)) / 10).repeat(rng.integers(1, 4, 96), 0)[:96]
    scores[rng.integers(96), rng.integers(class_count)] = np.nan
    direction, sign = [("above", 1), ("below", -1)][rng.integers(2)]
    sizes = [None, class_count]
    threshold = rng.integers(-1, 3, sizes[rng.integers(2)])
    release_threshold = np.min(threshold) - rng.integers(0, 3, sizes[rng.integers(2)])
    trigger = Trigger(
        sign * threshold / 10,
        average=rng.choice([1, 2, 3]),
        pause=rng.choice([0, 0, 1, 5]),
        ignore=[(), (0,), (0, 2)][rng.integers(3)] if class_count > 1 else (),
        release_threshold=sign * release_threshold / 10 if rng.random() < 0.7 else None,
        direction=direction,
    )
    return trigger, np.float32(scores)
