"""The losses of `Forecaster`, and the weighting of windows whose scales differ."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_tcn_layers.types import BackendTensor

# A window's gradient is limited to this multiple of this quantile of the gradients in its batch.
_MAX_GRADIENT_RATIO = 20
_REFERENCE_QUANTILE = 0.75


@keras.saving.register_keras_serializable(package="keras_tcn_layers")
class RelativeMeanSquaredError(keras.losses.Loss):
    """Computes the mean of `((y_true - y_pred) / sizes) ** 2`.

    Args:
        sizes: The error scale of each target.
        name: The name of the loss.
        **kwargs: The arguments of `keras.losses.Loss`.
    """

    def __init__(self, sizes: Sequence[float], name: str = "relative_mse", **kwargs: Any) -> None:
        super().__init__(name=name, **kwargs)
        self.sizes = list(sizes)

    def call(self, y_true: BackendTensor, y_pred: BackendTensor) -> BackendTensor:
        """Compute the loss of each forecast step.

        Args:
            y_true: The labels, with the shape of `y_pred`. Axes of size 1 may be omitted.
            y_pred: The forecasts, of shape `(batch, horizon, targets)`.

        Returns:
            A tensor of shape `(batch, horizon)`.

        Raises:
            ValueError: If the shapes differ. Labels are never broadcast.
        """
        validate_label_shape(y_true.shape, y_pred.shape)
        errors = ops.reshape(y_true, ops.shape(y_pred)) - y_pred
        return ops.mean(ops.square(errors / ops.convert_to_tensor(self.sizes, errors.dtype)), -1)

    def get_config(self) -> dict[str, Any]:
        """Return the constructor arguments."""
        return {**super().get_config(), "sizes": self.sizes}


@keras.saving.register_keras_serializable(package="keras_tcn_layers")
class QuantileLoss(keras.losses.Loss):
    """Computes the mean pinball loss, `max(q * e, (q - 1) * e)` with `e = (y_true - y_pred) / sizes`.

    Args:
        quantiles: The probability `q` of each entry of the forecasts' last axis.
        sizes: The error scale of each target.
        name: The name of the loss.
        **kwargs: The arguments of `keras.losses.Loss`.
    """

    def __init__(
        self, quantiles: Sequence[float], sizes: Sequence[float], name: str = "quantile_loss", **kwargs: Any
    ) -> None:
        super().__init__(name=name, **kwargs)
        self.quantiles = list(quantiles)
        self.sizes = list(sizes)

    def call(self, y_true: BackendTensor, y_pred: BackendTensor) -> BackendTensor:
        """Compute the loss of each forecast step.

        Args:
            y_true: The labels, of shape `(batch, horizon, targets)`. Axes of size 1 may be omitted.
            y_pred: The forecasts, of shape `(batch, horizon, targets, quantiles)`.

        Returns:
            A tensor of shape `(batch, horizon)`.

        Raises:
            ValueError: If the shapes do not match. Labels are broadcast only over the quantiles.
        """
        validate_label_shape(y_true.shape, y_pred.shape[:-1])
        errors = ops.reshape(y_true, (*ops.shape(y_pred)[:-1], 1)) - y_pred
        errors = errors / ops.expand_dims(ops.convert_to_tensor(self.sizes, errors.dtype), -1)
        quantiles = ops.convert_to_tensor(self.quantiles, errors.dtype)
        return ops.mean(ops.maximum(quantiles * errors, (quantiles - 1) * errors), (-2, -1))

    def get_config(self) -> dict[str, Any]:
        """Return the constructor arguments."""
        return {**super().get_config(), "quantiles": self.quantiles, "sizes": self.sizes}


def validate_label_shape(label_shape: Sequence[int | None], forecast_shape: Sequence[int | None]) -> None:
    """Raise a `ValueError` unless the shapes are equal, apart from the batch axis and axes of size 1."""
    label_dims = [size for size in label_shape[1:] if size != 1]
    forecast_dims = [size for size in forecast_shape[1:] if size != 1]
    if None not in label_dims and label_dims != forecast_dims:
        raise ValueError(
            f"Labels must be (batch, horizon, targets), like the forecasts: {tuple(forecast_shape)}. "
            f"Received: {tuple(label_shape)}. Put the time axis before the target axis, and omit the "
            "features that are not targets. `forecaster.make_windows` returns labels of that shape."
        )


def scale_gradient(x: BackendTensor, weights: BackendTensor, is_enabled: BackendTensor) -> BackendTensor:
    """Return `x` unchanged, but multiply its gradient by `weights`.

    This has the effect of sample weights that depend on the model's input, which a Keras loss cannot read.
    Outlying gradients are clipped, because a nearly constant window of a large series has a huge weight.

    Args:
        x: A tensor whose first axis is the batch.
        weights: A tensor that broadcasts to the shape of `x`.
        is_enabled: A scalar that is 1 to modify the gradient, or 0 to keep it.
    """

    @ops.custom_gradient
    def apply_identity(x: BackendTensor, weights: BackendTensor, is_enabled: BackendTensor) -> Any:
        def compute_gradients(*args: BackendTensor, upstream: BackendTensor = None) -> Any:
            gradient = args[0] if upstream is None else upstream  # PyTorch passes it by keyword.
            weighted = gradient * weights
            sizes = ops.mean(ops.abs(weighted), tuple(range(1, len(x.shape))), keepdims=True)
            limit = _MAX_GRADIENT_RATIO * ops.quantile(sizes, _REFERENCE_QUANTILE)
            weighted = weighted * ops.where(sizes > limit, limit / sizes, 1)
            gradient = ops.where(is_enabled > 0, weighted, gradient)
            return gradient, ops.zeros_like(weights), ops.zeros_like(is_enabled)

        return x * 1, compute_gradients

    return apply_identity(x, ops.stop_gradient(weights), is_enabled)
