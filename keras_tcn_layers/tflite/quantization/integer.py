"""Integer quantization: from a float model and its calibration statistics to an int8 or int16 model."""

from dataclasses import replace

from keras_tcn_layers.tflite.ir.graph import Graph, Op
from keras_tcn_layers.tflite.ir.op_traits import get_weighted_operands
from keras_tcn_layers.tflite.passes.matmul import select_matmul_ops
from keras_tcn_layers.tflite.passes.scalings import inline_input_scaling, is_precise_on_host
from keras_tcn_layers.tflite.quantization import scales
from keras_tcn_layers.tflite.quantization.calibration import Stats, propagate_stats
from keras_tcn_layers.tflite.quantization.precision import choose_precision
from keras_tcn_layers.tflite.quantization.rewrite import apply_quantization
from keras_tcn_layers.tflite.spec.quantization import QuantSpec, ScaleSharing
from keras_tcn_layers.tflite.spec.stateless_model import StatelessModel


def to_integers(model: StatelessModel, stats: Stats, dtype: str, sharing: ScaleSharing) -> StatelessModel:
    """Quantize the weights and activations of `model`.

    Args:
        model: A float model, after `legalize_integer_ops`.
        stats: The calibration statistics of its activations.
        dtype: The dtype of the quantized activations: "int8" or "int16". Kernels are always int8.
        sharing: The limits within which ring buffers, and the filters of a kernel, share a scale.

    Returns:
        The quantized model. An input scaling that a host cannot apply precisely is moved into its graph.

    Raises:
        ExportError: If an op has no `dtype` kernel, or no scale satisfies a kernel's constraints.
    """
    if sharing.max_filter_ratio is not None:
        model = replace(model, graph=select_matmul_ops(model.graph, sharing.max_filter_ratio))
        stats = propagate_stats(stats, model.graph)
    model = model.apply_passes(_copy_shared_constants)
    precision = choose_precision(model, dtype)
    activations = scales.compute_activation_quantization(model, precision, stats, dtype, sharing)
    for index, (x, scaling) in enumerate(zip(model.inputs, model.input_scalings, strict=True)):
        if not is_precise_on_host(scaling, activations.get(x)):
            model = inline_input_scaling(model, index)
            precision = choose_precision(model, dtype)
            activations = scales.compute_activation_quantization(model, precision, stats, dtype, sharing)
    kernels = scales.compute_kernel_quantization(model.graph, precision, activations, sharing)
    spec = QuantSpec(dtype, precision, activations, kernels)
    return replace(apply_quantization(model, spec, stats), sharing=sharing)


def _copy_shared_constants(graph: Graph) -> Graph:
    """Return `graph` with a copy of each non-weight float constant per use, so that scales can differ."""

    def copy_constants(op: Op) -> list[Op] | None:
        if get_weighted_operands(op):
            return None
        inputs = tuple(replace(x) if x.is_constant and x.is_float else x for x in op.inputs)
        return [replace(op, inputs=inputs)]

    return graph.rewrite_ops(copy_constants)
