"""Per-channel affine transforms, and their extraction from scaling and normalization layers."""

from dataclasses import dataclass

import keras
import numpy as np
from keras import layers, ops
from numpy.typing import ArrayLike

from keras_tcn_layers.graph.keras_graph import Call
from keras_tcn_layers.layers.backend_ops import is_converting
from keras_tcn_layers.types import BackendTensor

# TensorFlow's converter folds an offset into the bias of the next kernel, which then sums raw values and
# cancels them in float32. It cannot fold across `maximum(x, FUSION_BARRIER)`, which the exporter removes.
FUSION_BARRIER = np.float32(-3e38)
# Folding a larger offset, in units of the scaled values, loses more than 8 of float32's 24 bits.
MAX_FOLDED_OFFSET = 256


@dataclass(frozen=True)
class Affine:
    """The transform `(x - center) * scale + shift` along the last axis.

    Subtracting `center` before scaling avoids a loss of precision on inputs with a large mean.

    Attributes:
        center: Float64 vector, with one value per channel or one for all channels.
        scale: Float64 vector of the same length.
        shift: Float64 vector of the same length.
    """

    center: np.ndarray
    scale: np.ndarray
    shift: np.ndarray

    @classmethod
    def from_parameters(cls, center: ArrayLike = 0, scale: ArrayLike = 1, shift: ArrayLike = 0) -> Affine:
        """Return the transform with the given scalars or vectors, broadcast to a common length."""
        parameters = np.broadcast_arrays(*(np.atleast_1d(value) for value in (center, scale, shift)))
        return cls(*(np.array(parameter, "float64") for parameter in parameters))

    @property
    def offset(self) -> np.ndarray:
        """The offset of the equivalent form `x * scale + offset`."""
        return self.shift - self.center * self.scale

    @property
    def is_identity(self) -> bool:
        """Whether the transform returns its input unchanged."""
        return bool((self.scale == 1).all() and not self.offset.any())

    def compose_with(self, other: Affine) -> Affine:
        """Return the transform that applies `self` and then `other`."""
        shift = (self.shift - other.center) * other.scale + other.shift
        return Affine.from_parameters(self.center, self.scale * other.scale, shift)

    def get_inverse(self) -> Affine:
        """Return the inverse transform."""
        return Affine(self.shift, 1 / self.scale, self.center)

    def __call__(self, x: BackendTensor) -> BackendTensor:
        """Return the transformed `x`, computed in at least float32 precision."""
        x = ops.cast(x, keras.backend.result_type(x.dtype, "float32"))
        center = ops.convert_to_tensor(self.center, x.dtype)
        scale = ops.convert_to_tensor(self.scale, x.dtype)
        shift = ops.convert_to_tensor(self.shift, x.dtype)
        if self.center.any():
            x = _prevent_fusion(x - center, self.center * self.scale)
        # If only the scale were folded, channels in different units would share one quantization scale.
        x = _prevent_fusion(x * scale, self.center * self.scale)
        return _prevent_fusion(x + shift, self.shift) if self.shift.any() else x


def _prevent_fusion(x: BackendTensor, offset: np.ndarray) -> BackendTensor:
    """Return `x`, behind a fusion barrier if it is being converted and results from a large `offset`."""
    if is_converting() and np.abs(offset).max() > MAX_FOLDED_OFFSET:
        return ops.maximum(x, FUSION_BARRIER)
    return x


IDENTITY = Affine.from_parameters()


def extract_affine(call: Call) -> Affine | None:
    """Return the affine transform that a call computes with its layer's current weights.

    Args:
        call: Any call of a `KerasGraph`.

    Returns:
        The transform of a `Rescaling`, `Normalization` or `BatchNormalization` layer that acts on the last
        axis in inference mode. None for any other call.
    """
    layer = call.operation
    layer_type = type(layer)
    parameters: tuple[ArrayLike, ArrayLike, ArrayLike]  # Center, scale and shift.
    if layer_type is layers.Rescaling:
        parameters = 0, to_float64(layer.scale), to_float64(layer.offset)
    elif layer_type is layers.Normalization:
        mean = to_float64(layer.mean)
        std = np.maximum(to_float64(layer.variance) ** 0.5, keras.config.epsilon())
        parameters = (0, std, mean) if layer.invert else (mean, 1 / std, 0)
    elif layer_type is layers.BatchNormalization and layer.axis in (-1, len(call.inputs[0].shape) - 1):
        gamma = to_float64(layer.gamma if layer.scale else 1)
        beta = to_float64(layer.beta if layer.center else 0)
        std = (to_float64(layer.moving_variance) + layer.epsilon) ** 0.5
        parameters = to_float64(layer.moving_mean), gamma / std, beta
    else:
        return None
    arrays = np.broadcast_arrays(*(np.atleast_1d(parameter) for parameter in parameters))
    is_on_last_axis = arrays[0].size == arrays[0].shape[-1]
    if not is_on_last_axis or call.kwargs.get("training"):
        return None
    return Affine(*(np.array(array.ravel(), "float64") for array in arrays))


def to_float64(value: object) -> np.ndarray:
    """Return a float64 NumPy copy of `value`: a variable, a tensor, an array or a number."""
    is_array_like = isinstance(value, int | float | list | tuple | np.ndarray)
    return np.array(value if is_array_like else ops.convert_to_numpy(value), "float64")
