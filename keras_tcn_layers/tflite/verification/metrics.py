"""Accuracy and loss with sample weights, masks and unlabelled samples, reduced as `model.evaluate` does."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import keras
import numpy as np
from keras import ops

from keras_tcn_layers.graph.forecast_outputs import find_forecast_outputs
from keras_tcn_layers.graph.keras_graph import KerasGraph
from keras_tcn_layers.tflite.conversion.device import use_cpu
from keras_tcn_layers.tflite.spec.signature import OutputSpec
from keras_tcn_layers.tflite.verification.accuracy import ClassifierType, get_decision_threshold
from keras_tcn_layers.types import UNLABELLED


class Metric(Protocol):
    """A function that reduces labels and outputs to a score.

    The leading axes of `weights` and `mask` are those of `outputs`. A masked element is excluded, whereas
    one of weight zero counts in the divisor of Keras's default loss reduction.
    """

    def __call__(
        self,
        labels: np.ndarray,
        outputs: np.ndarray,
        weights: np.ndarray | None = None,
        mask: np.ndarray | None = None,
    ) -> float:
        """Return the score of `outputs` against `labels`, with optional `weights` and `mask`."""


@dataclass(frozen=True)
class AccuracyMetric:
    """The weighted fraction of correct classes.

    Attributes:
        threshold: The decision threshold of a binary output; None for a categorical one.
    """

    threshold: float | None

    def __call__(
        self,
        labels: np.ndarray,
        outputs: np.ndarray,
        weights: np.ndarray | None = None,
        mask: np.ndarray | None = None,
    ) -> float:
        """Return the accuracy of `outputs` against the class indices in `labels`."""
        classes = outputs.argmax(-1) if self.threshold is None else outputs >= self.threshold
        return _compute_weighted_mean(classes == labels, weights, mask, divides_by_weights=True)


@dataclass(frozen=True)
class LossMetric:
    """The weighted mean of a Keras loss.

    Attributes:
        loss: A `keras.Loss` or a loss function.
    """

    loss: keras.Loss

    def __call__(
        self,
        labels: np.ndarray,
        outputs: np.ndarray,
        weights: np.ndarray | None = None,
        mask: np.ndarray | None = None,
    ) -> float:
        """Return the mean loss of `outputs` against `labels`."""
        function = self.loss.call if isinstance(self.loss, keras.Loss) else self.loss
        with use_cpu():  # On a GPU, a class index that is out of range yields NaN instead of an error.
            values = function(*(ops.convert_to_tensor(x, "float32") for x in (labels, outputs)))
        divides_by_weights = getattr(self.loss, "reduction", None) == "mean_with_sample_weight"
        return _compute_weighted_mean(
            np.asarray(ops.convert_to_numpy(values)), weights, mask, divides_by_weights
        )


def get_loss_metric(model: keras.Model, index: int, outputs: Sequence[OutputSpec]) -> tuple[str, Metric]:
    """Return the compiled loss of one output as a metric.

    Args:
        model: The user's model.
        index: The index of the output.
        outputs: The specifications of all outputs.

    Returns:
        The name and the metric of the loss, which is the mean squared error if none was compiled.
    """
    loss = _get_compiled_loss(model, index, outputs)
    name = str(getattr(loss, "name", None) or getattr(loss, "__name__", "loss"))
    return "mse" if name == "mean_squared_error" else name, LossMetric(loss)


def get_unlabelled_values(model: keras.Model, index: int, outputs: Sequence[OutputSpec]) -> list[int]:
    """Return the labels of a classifier's output that are not scored.

    Args:
        model: The user's model.
        index: The index of the output.
        outputs: The specifications of all outputs.

    Returns:
        -1, and the `ignore_class` of the compiled loss if it has one.
    """
    loss = _get_compiled_loss(model, index, outputs)
    ignore_class = loss.get_config().get("ignore_class") if isinstance(loss, keras.Loss) else None
    return [UNLABELLED] if ignore_class is None else [UNLABELLED, ignore_class]


def match_class_labels(
    classifier_type: ClassifierType, labels: np.ndarray, outputs: np.ndarray, unlabelled_values: Sequence[int]
) -> tuple[Metric, np.ndarray, np.ndarray] | None:
    """Interpret `labels` as the classes of a classifier's `outputs`.

    Args:
        classifier_type: "binary" or "categorical".
        labels: Class indices, one-hot rows or binary labels.
        outputs: The Keras model's values.
        unlabelled_values: The labels that are not scored.

    Returns:
        The accuracy metric, the class indices and the mask of labelled elements; or None if `labels` are
        not classes of `outputs`.
    """
    class_count = outputs.shape[-1]
    if labels.size == outputs.size:
        labels = labels.reshape(outputs.shape)
        is_labelled = ~np.isin(labels, unlabelled_values)
        if classifier_type == "categorical":
            # `one_hot` encodes -1 as a row of zeros.
            return AccuracyMetric(None), labels.argmax(-1), (is_labelled & (labels != 0)).any(-1)
        are_classes = np.isin(labels[is_labelled], (0, 1)).all()
        return (AccuracyMetric(get_decision_threshold(outputs)), labels, is_labelled) if are_classes else None
    if labels.size * class_count != outputs.size:
        return None
    labels = labels.reshape(outputs.shape[:-1])
    is_labelled = ~np.isin(labels, unlabelled_values)
    are_classes = np.isin(labels[is_labelled], np.arange(class_count)).all()
    return (AccuracyMetric(None), labels, is_labelled) if are_classes else None


def expand_to_rank(values: np.ndarray, rank: int) -> np.ndarray:
    """Return `values` with trailing axes of size 1 appended, up to `rank` axes."""
    return values.reshape(values.shape + (1,) * (rank - values.ndim))


def _get_compiled_loss(model: keras.Model, index: int, outputs: Sequence[OutputSpec]) -> keras.Loss:
    """Return the loss that `model` was compiled with for output `index`, or else the mean squared error.

    The quantiles of a `Forecaster` always have its own loss, because their labels lack the last axis.
    """
    for forecast in find_forecast_outputs(KerasGraph(model)):
        if forecast.output_index == index and forecast.layer.quantiles and not forecast.is_reshaped:
            return forecast.layer.get_loss()
    identifier = getattr(model, "loss", None)
    if isinstance(identifier, Mapping):
        identifier = identifier.get(outputs[index].name)
    elif isinstance(identifier, list | tuple):
        identifier = identifier[index] if len(identifier) == len(outputs) else None
    return keras.losses.get(identifier or "mse")


def _compute_weighted_mean(
    values: np.ndarray, weights: np.ndarray | None, mask: np.ndarray | None, divides_by_weights: bool
) -> float:
    """Return the mean of `values * weights` where `mask` is true, or NaN if the divisor is zero.

    The divisor is the sum of `weights` if `divides_by_weights`, and otherwise the element count.
    """
    arrays = [
        values,
        np.ones(()) if weights is None else weights,
        np.ones((), bool) if mask is None else mask,
    ]
    rank = max(array.ndim for array in arrays)
    values, weights, mask = np.broadcast_arrays(*(expand_to_rank(array, rank) for array in arrays))
    values, weights = values[mask], weights[mask]
    divisor = weights.sum(dtype="float64") if divides_by_weights else weights.size
    return float((values * weights).sum(dtype="float64") / divisor) if divisor else float("nan")
