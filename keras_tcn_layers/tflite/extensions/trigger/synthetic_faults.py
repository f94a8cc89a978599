"""Synthetic inputs that make a trigger fire, derived from calibration data that is all normal."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from keras_tcn_layers.runtime import Arrays, Trigger
from keras_tcn_layers.tflite.datasets.segments import Recordings, Segments
from keras_tcn_layers.tflite.verification.evaluation import concatenate_batches
from keras_tcn_layers.tflite.verification.reference import Reference

SEGMENT_COUNT = 8
_MAX_FEATURE_GROUPS = 16
_MAX_STEPS_PER_BATCH = 2**16
_BISECTION_COUNT = 3
# The smallest offset or spike, in standard deviations. Correlated features make a small one detectable.
_MIN_GAIN = 2**-6
# A fault that needs this many times the smallest gain is one that the model is not meant to detect.
_MAX_GAIN_RATIO = 16


class FaultType(Enum):
    """How a gain changes a feature. Offsets and spikes are in standard deviations."""

    AMPLIFY = auto()
    ATTENUATE = auto()
    POSITIVE_OFFSET = auto()
    NEGATIVE_OFFSET = auto()
    POSITIVE_SPIKE = auto()
    NEGATIVE_SPIKE = auto()


@dataclass(frozen=True, eq=False)
class Fault:
    """A change to some features.

    Attributes:
        fault_type: The transformation that is applied.
        feature_masks: For each input, a boolean array of a step's shape that selects the features.
    """

    fault_type: FaultType
    feature_masks: Arrays


class FaultInjector:
    """Injects faults into segments of `recordings`, and finds the gains at which the Keras model fires.

    Args:
        reference: The Keras model.
        recordings: The data whose means and standard deviations scale the faults.
        output_count: The number of consecutive windows in a segment, after the warm-up.

    Attributes:
        step_count: The length of a segment.
    """

    def __init__(self, reference: Reference, recordings: Recordings, output_count: int) -> None:
        self._reference = reference
        signature = self._signature = reference.signature
        first_end = reference.series_length if signature.is_unbounded else signature.steady_state_steps
        self._first_end = first_end + -first_end % signature.every
        step_count = self._first_end + (output_count - 1) * signature.every
        self.step_count = step_count + -step_count % (signature.chunk or 1)
        self._means, self._stds = [], []
        for index, port in enumerate(signature.inputs):
            rows = recordings.sample_rows(index).reshape(-1, *port.shape)
            self._means.append(rows.mean(0))
            self._stds.append(rows.std(0) * (port.vocabulary_size is None and port.dtype.kind != "b"))
        self._is_audio = signature.has_audio
        self._max_magnitude = max(1, np.abs(recordings.arrays[0]).max()) if self._is_audio else math.inf

    def sample_segments(self, segments: Segments) -> Arrays:
        """Return up to `SEGMENT_COUNT` windows of `step_count` steps from `segments`, as one batch."""
        windows = segments.sample_windows(self.step_count, SEGMENT_COUNT)
        return concatenate_batches(batch.arrays for batch in windows.make_batches(self.step_count))

    def list_faults(self) -> list[Fault]:
        """Return every fault type on all features and on each one. The first amplifies all features."""
        varying = [std > 0 for std in self._stds]
        if self._is_audio:
            return [Fault(FaultType.AMPLIFY, varying), Fault(FaultType.ATTENUATE, varying)]
        masks = [varying]
        if sum(mask.sum() for mask in varying) > 1:
            masks += self._iter_feature_groups(varying)
        return [Fault(fault_type, mask) for mask in masks for fault_type in FaultType]

    def inject_fault(self, segments: Arrays, fault: Fault, gain: float) -> Arrays:
        """Apply a fault to a copy of `segments`. Padding and token ids are unchanged.

        Args:
            segments: One array for each input, from `sample_segments`.
            fault: The fault type and the features that it affects.
            gain: A scale factor, or an offset in standard deviations.

        Returns:
            The modified arrays, in the dtypes of the inputs.
        """
        arrays = []
        for index, (x, port) in enumerate(zip(segments, self._signature.inputs, strict=True)):
            changed = self._transform_values(x, index, fault.fault_type, gain)
            changed = np.clip(changed, -self._max_magnitude, self._max_magnitude)
            if port.is_integer:
                changed = np.rint(changed)
            if port.dtype.kind in "iu":
                changed = np.clip(changed, np.iinfo(port.dtype).min, np.iinfo(port.dtype).max)
            is_selected = fault.feature_masks[index]
            if port.padding is not None:
                is_selected = is_selected & (x != port.padding).any(-1 if port.shape else (), keepdims=True)
            arrays.append(np.where(is_selected, changed, x).astype(port.dtype))
        return arrays

    def find_gains(
        self,
        segments: Arrays,
        faults: Sequence[Fault],
        classes: Sequence[int],
        trigger: Trigger,
        max_gain: float,
    ) -> dict[tuple[Fault, int], float]:
        """Find the smallest gain at which each fault moves each class's score to its threshold.

        Half of `segments` must reach the threshold or, if that never happens for a class, any one of them.

        Args:
            segments: One array for each input, from `sample_segments`.
            faults: The faults to try.
            classes: The indices of the classes that should fire.
            trigger: The trigger, for its thresholds and direction.
            max_gain: The largest gain to try.

        Returns:
            The gain by `(fault, class_index)`. Pairs that never fire are omitted.
        """
        gains = 2.0 ** np.arange(int(math.log2(max_gain)) + 1)
        # (faults, gains, segments, classes)
        margins = np.stack(
            [self._predict_margins(segments, [(x, gain) for gain in gains], trigger) for x in faults]
        )
        result = {}
        for class_index in classes:
            for reduce in (np.median, np.max):
                is_firing = reduce(margins[..., class_index], axis=2) >= 0
                upper_gains = {
                    x: gains[row.argmax()] for x, row in zip(faults, is_firing, strict=True) if row.any()
                }
                if upper_gains:
                    refined = self._search_gains(segments, upper_gains, class_index, trigger, reduce)
                    limit = _MAX_GAIN_RATIO * max(min(refined.values()), 0.5)
                    result.update({(x, class_index): gain for x, gain in refined.items() if gain <= limit})
                    break
        return result

    def _search_gains(
        self,
        segments: Arrays,
        upper_gains: dict[Fault, float],
        class_index: int,
        trigger: Trigger,
        reduce: Callable[..., np.ndarray],
    ) -> dict[Fault, float]:
        """Reduce each of `upper_gains`, which fires, to about the smallest gain that does."""

        def select_firing(lower_gains: dict[Fault, float]) -> dict[Fault, float]:
            margins = self._predict_margins(segments, list(lower_gains.items()), trigger)
            return dict(
                itertools.compress(lower_gains.items(), reduce(margins[..., class_index], axis=1) >= 0)
            )

        gains = dict(upper_gains)
        # Half of a gain above 1 is known not to fire.
        halved_gains = {x: gain for x, gain in gains.items() if gain <= 1}
        while halved_gains := {x: gain / 2 for x, gain in halved_gains.items() if gain > _MIN_GAIN}:
            halved_gains = select_firing(halved_gains)
            gains |= halved_gains
        for iteration in range(1, _BISECTION_COUNT + 1):
            gains |= select_firing({x: gain / 2 ** (0.5**iteration) for x, gain in gains.items()})
        return {x: float(gain) for x, gain in gains.items()}

    def _predict_margins(
        self, segments: Arrays, cases: Sequence[tuple[Fault, float]], trigger: Trigger
    ) -> np.ndarray:
        """Return how far Keras's scores are past the thresholds of `trigger`, in each segment's first window.

        The shape is `(cases, segments, classes)`. A NaN score has the margin -inf.
        """
        signature = self._signature
        segment_count = len(segments[0])
        start = self._first_end - (signature.window or self._first_end)
        batch_size = max(
            1, _MAX_STEPS_PER_BATCH // (segment_count * signature.estimate_cost(self._first_end))
        )
        batches = []
        for offset in range(0, len(cases), batch_size):
            arrays = concatenate_batches(
                self.inject_fault(segments, *case) for case in cases[offset : offset + batch_size]
            )
            arrays = signature.slice_steps(arrays, slice(start, self._first_end))
            if signature.is_unbounded:
                ends = self._reference.select_comparable_steps(np.array([self._first_end]))
                scores = self._reference.predict_prefixes(arrays, ends)[0][:, -1]
            else:
                scores = self._reference.predict_windows(arrays)[0]
            batches.append(scores[:, -1] if signature.outputs[0].has_time_axis else scores)
        scores = np.concatenate(batches).reshape(len(cases), segment_count, -1)
        margins = trigger.sign * (scores - trigger.get_thresholds(scores.shape[-1]))
        return np.where(np.isfinite(margins), margins, -np.inf)

    def _transform_values(self, x: np.ndarray, index: int, fault_type: FaultType, gain: float) -> np.ndarray:
        """Return the values `x` of input `index` with `fault_type` applied to all features at `gain`."""
        mean = self._means[index]
        offset = gain * self._stds[index]
        match fault_type:
            case FaultType.AMPLIFY:
                return mean + (x - mean) * max(gain, 1)
            case FaultType.ATTENUATE:
                return mean + (x - mean) / max(gain, 1)
            case FaultType.POSITIVE_OFFSET:
                return x + offset
            case FaultType.NEGATIVE_OFFSET:
                return x - offset
        changed = x.astype("float64")
        if self._signature.inputs[index].has_time_axis:
            # The newest step that the first window's output describes.
            step = max(self._first_end - 1 - self._signature.delay, 0)
            changed[:, step] += offset if fault_type is FaultType.POSITIVE_SPIKE else -offset
        return changed

    @staticmethod
    def _iter_feature_groups(varying: Arrays) -> Iterator[Arrays]:
        """Yield masks that each select one varying feature, or several if there are many."""
        indices = np.flatnonzero(np.concatenate([mask.ravel() for mask in varying]))
        ends = np.cumsum([mask.size for mask in varying])
        for group in np.array_split(indices, min(len(indices), _MAX_FEATURE_GROUPS)):
            parts = np.split(np.isin(np.arange(ends[-1]), group), ends[:-1])
            yield [part.reshape(mask.shape) for part, mask in zip(parts, varying, strict=True)]
