"""A common scale for distances from a threshold, whatever the units of the scores and the direction."""

import numpy as np

from keras_tcn_layers.runtime import Trigger
from keras_tcn_layers.tflite.verification.accuracy import is_probability

# For scores in real units, the distance from the median to the threshold counts as this many logits.
_LOGITS_TO_THRESHOLD = 5


class ScoreScale:
    """Converts scores to logits, or to comparable units, that increase in the trigger's direction.

    Args:
        trigger: The trigger that reads the scores.
        scores: The float model's scores on the user's data, of shape `(outputs, classes)`.
        is_classifier: Whether the scores are probabilities or logits, and not in real units.

    Attributes:
        threshold_distances: The distance from each class's median score to its threshold, in logits.

    >>> scale = ScoreScale(Trigger(20, direction="below"), np.array([[110], [120], [130]]), False)
    >>> scale.compute_margins(np.array([[120], [20], [10]]), np.array([20])).ravel().tolist()
    [-5.0, 0.0, 0.5]
    """

    def __init__(self, trigger: Trigger, scores: np.ndarray, is_classifier: bool) -> None:
        self._are_probabilities = is_classifier and is_probability(scores)
        thresholds = trigger.get_thresholds(scores.shape[1])
        medians = np.median(scores, 0)
        self._units = np.full(len(thresholds), float(trigger.sign))
        if not is_classifier:
            # The median deviation is the fallback for a threshold that is near the median.
            distances = np.maximum(np.abs(thresholds - medians), np.median(np.abs(scores - medians), 0))
            self._units *= np.maximum(distances, 1e-5 * np.abs(thresholds) + 1e-30) / _LOGITS_TO_THRESHOLD
        self.threshold_distances = -self.compute_margins(medians, thresholds)

    def compute_margins(self, scores: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
        """Return how far `scores` are past `thresholds`, in logits. The last axis of both is the class."""
        return self._to_logits(scores) - self._to_logits(thresholds)

    def _to_logits(self, scores: np.ndarray) -> np.ndarray:
        values = np.asarray(scores, "float64")
        if self._are_probabilities:
            values = np.clip(values, 1e-30, 1 - 1e-7)
            values = np.log(values / (1 - values))
        return values / self._units
