"""The quantization parameters of a graph, which are selected before it is rewritten."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from keras_tcn_layers.tflite.ir.graph import Op, Quantization, Tensor
from keras_tcn_layers.validation import INTEGER_MODES


@dataclass(frozen=True)
class ScaleSharing:
    """Maximum magnitude ratios at which values share a quantization scale.

    Attributes:
        max_ring_ratio: For ring buffers, which a host can then pass as one tensor.
        max_filter_ratio: For a kernel's filters, on a runtime with only per-tensor matmul scales. None
            if the runtime has per-filter scales.
        modes: The values of `quantize` for which this sharing is a candidate.
    """

    max_ring_ratio: float = 1
    max_filter_ratio: float | None = None
    modes: Collection[str] = field(default=INTEGER_MODES, repr=False)


@dataclass(frozen=True)
class Precision:
    """The ops and graph inputs that stay in float. All others are quantized."""

    float_ops: frozenset[Op]
    float_inputs: frozenset[Tensor]


@dataclass(frozen=True)
class QuantSpec:
    """Each op's precision and each tensor's parameters.

    Attributes:
        dtype: The dtype of the activations, "int8" or "int16". Kernels are int8.
        activations: The quantization parameters of each float tensor that an integer op reads or writes.
        kernels: The scales of each integer op's kernel.
    """

    dtype: str
    precision: Precision
    activations: Mapping[Tensor, Quantization]
    kernels: Mapping[Op, Quantization]
