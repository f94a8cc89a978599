"""Computation of the scale and zero point of each activation and kernel of the integer ops."""

from collections.abc import Iterable, Mapping

import numpy as np

from keras_tcn_layers.errors import ExportError
from keras_tcn_layers.tflite.ir.graph import Graph, Op, Quantization, Tensor, filter_float_tensors
from keras_tcn_layers.tflite.ir.op_traits import (
    FIXED_OUTPUT_QUANTIZATION,
    SAME_SCALE_OPS,
    get_weighted_operands,
)
from keras_tcn_layers.tflite.quantization.bias import get_float_bias
from keras_tcn_layers.tflite.quantization.calibration import Stats, TensorStats
from keras_tcn_layers.tflite.quantization.scale_limits import MIN_SCALE, compute_min_scales
from keras_tcn_layers.tflite.quantization.weights import compute_filter_scales
from keras_tcn_layers.tflite.spec.quantization import Precision, ScaleSharing
from keras_tcn_layers.tflite.spec.stateless_model import StatelessModel

# A raised scale reaches earlier ops only through shared scales, so a few passes are enough.
_MAX_PASSES = 32


def _get_data_inputs(op: Op) -> list[Tensor]:
    """Return the float inputs of `op`, except its kernel and bias."""
    operands = get_weighted_operands(op)
    return filter_float_tensors([operands.data] if operands else op.inputs)


def compute_activation_quantization(
    model: StatelessModel, precision: Precision, stats: Stats, dtype: str, sharing: ScaleSharing
) -> dict[Tensor, Quantization]:
    """Choose the scale and zero point of each activation from its calibrated range.

    The tensors of an op in `SAME_SCALE_OPS` share a scale, as do a ring buffer's input and output.

    Args:
        model: A float model.
        precision: The ops and inputs that stay in float.
        stats: The calibration statistics.
        dtype: The dtype of the quantized activations: "int8" or "int16".
        sharing: Its `max_ring_ratio` limits which ring buffers share a scale.

    Returns:
        The quantization of each quantized input and each float tensor of an integer op, except weights.

    Raises:
        ExportError: If no scale satisfies the constraints of an op's kernel.
    """
    groups = _ScaleGroups(stats)
    groups.add_tensors(x for x in filter_float_tensors(model.graph.inputs) if x not in precision.float_inputs)
    integer_ops = [op for op in model.graph.ops if op not in precision.float_ops]
    fixed_quantizations = {}
    for op in integer_ops:
        tensors = _get_data_inputs(op) + filter_float_tensors(op.outputs)
        groups.add_tensors(tensors)
        if op.op_type in SAME_SCALE_OPS:
            groups.merge_groups(tensors)
        elif op.op_type in FIXED_OUTPUT_QUANTIZATION:
            fixed_quantizations[op.output] = FIXED_OUTPUT_QUANTIZATION[op.op_type][dtype]
    quantized_states = [
        state
        for state in model.state_tensors
        if state.state_input.is_float and state.state_input not in precision.float_inputs
    ]
    for state in quantized_states:
        groups.add_tensors([state.state_output])
        groups.merge_groups([state.state_input, state.state_output])
    if sharing.max_ring_ratio > 1:
        groups.merge_similar_groups([state.state_input for state in quantized_states], sharing.max_ring_ratio)

    quantizations = {}
    for group in groups.list_groups():
        low, high = groups.compute_range(group[0])
        row_count = max(groups.get_stats(x).row_count for x in group)
        quantization = _fit_quantization(low, high, row_count, dtype)
        for x in group:
            if x in fixed_quantizations and _can_represent_range(fixed_quantizations[x], low, high, dtype):
                quantization = fixed_quantizations[x]
        quantizations.update(dict.fromkeys(group, quantization))
    return _apply_scale_limits(quantizations, integer_ops, groups, dtype)


def _apply_scale_limits(
    calibrated: Mapping[Tensor, Quantization], ops: list[Op], groups: _ScaleGroups, dtype: str
) -> dict[Tensor, Quantization]:
    """Return `calibrated` with every scale raised to the minimum that the kernels of `ops` accept.

    A tensor that is zero except for rounding, such as the mean of centered values, is calibrated below it.
    """
    quantizations = dict(calibrated)
    for _ in range(_MAX_PASSES):
        limiting_op = None
        for op in ops:
            for tensor, min_scale in compute_min_scales(op, quantizations, dtype).items():
                raised = Quantization.from_scales(min_scale, quantizations[tensor].zero_point)
                if raised.scale > quantizations[tensor].scale:
                    quantizations.update(dict.fromkeys(groups.get_group(tensor), raised))
                    limiting_op = op
        if limiting_op is None:
            return quantizations
    assert limiting_op
    raise ExportError(
        f"No {dtype} scale satisfies the kernel of {limiting_op.op_type} in {limiting_op.origin}: its output "
        "shares a scale with an input whose values are too large. Normalize that input, or export without "
        "quantization."
    )


def _fit_quantization(low: float, high: float, row_count: int, dtype: str) -> Quantization:
    """Return a quantization for the range [`low`, `high`], with headroom for values not in calibration."""
    limits = np.iinfo(dtype)
    if dtype == "int16":
        # One bit of headroom has a negligible cost at 16 bits.
        return Quantization.from_scales(max(2 * (max(-low, high) or 1) / limits.max, MIN_SCALE))
    # The smaller the calibration sample, the further new values can lie outside its range.
    headroom = 1 + 2 / row_count**0.5 if row_count else 1
    scale = max(headroom * ((high - low) or 1) / 255, MIN_SCALE)
    return Quantization.from_scales(scale, round(limits.min - headroom * low / scale))


def _can_represent_range(quantization: Quantization, low: float, high: float, dtype: str) -> bool:
    limits = np.iinfo(dtype)
    min_value = (limits.min - quantization.zero_point) * quantization.scale
    max_value = (limits.max + 1 - quantization.zero_point) * quantization.scale
    return min_value <= low and high <= max_value


class _ScaleGroups:
    """Disjoint sets of tensors that share a scale, with ranges from the calibration `stats`."""

    def __init__(self, stats: Stats) -> None:
        self._stats = stats
        self._groups: dict[Tensor, list[Tensor]] = {}

    def list_groups(self) -> list[list[Tensor]]:
        return list({id(group): group for group in self._groups.values()}.values())

    def get_group(self, tensor: Tensor) -> list[Tensor]:
        return self._groups[tensor]

    def add_tensors(self, tensors: Iterable[Tensor]) -> None:
        """Create a singleton group for each of `tensors` that has no group."""
        for tensor in tensors:
            self._groups.setdefault(tensor, [tensor])

    def merge_groups(self, tensors: list[Tensor]) -> None:
        """Merge the groups that contain `tensors`."""
        if not tensors:
            return
        merged_group = max((self._groups[x] for x in tensors), key=len)
        for tensor in tensors:
            group = self._groups[tensor]
            if group is not merged_group:
                merged_group += group
                self._groups.update(dict.fromkeys(group, merged_group))

    def merge_similar_groups(self, tensors: list[Tensor], max_ratio: float) -> None:
        """Merge groups of `tensors` whose combined range is at most `max_ratio` times the narrowest one."""
        narrowest = None
        min_width = 0.0
        for x in sorted(tensors, key=self._compute_range_width):
            if narrowest is None or self._compute_range_width(narrowest, x) > min_width * max_ratio:
                narrowest = x
                min_width = self._compute_range_width(x)
            self.merge_groups([narrowest, x])

    def get_stats(self, tensor: Tensor) -> TensorStats:
        return TensorStats.from_constant(tensor.array) if tensor.is_constant else self._stats[tensor]

    def compute_range(self, *tensors: Tensor) -> tuple[float, float]:
        """Return the minimum and maximum over the groups that contain `tensors`."""
        member_stats = [self.get_stats(member) for x in tensors for member in self._groups[x]]
        return min(stats.low for stats in member_stats), max(stats.high for stats in member_stats)

    def _compute_range_width(self, *tensors: Tensor) -> float:
        low, high = self.compute_range(*tensors)
        return high - low


def compute_kernel_quantization(
    graph: Graph, precision: Precision, activations: Mapping[Tensor, Quantization], sharing: ScaleSharing
) -> dict[Op, Quantization]:
    """Choose the int8 scales of each integer op's kernel.

    Args:
        graph: A float graph.
        precision: The ops that stay in float.
        activations: The result of `compute_activation_quantization`.
        sharing: If its `max_filter_ratio` is not None, FULLY_CONNECTED kernels get a per-tensor scale.

    Returns:
        The kernel quantization of each integer op with constant weights.
    """
    quantizations = {}
    for op in graph.ops:
        operands = get_weighted_operands(op)
        if operands is None or op in precision.float_ops:
            continue
        filter_axis = operands.indices.filter_axis
        # The bias must fit in 32 bits, and the output multiplier in the runtimes' fixed-point format.
        magnitudes = np.maximum(np.abs(get_float_bias(operands)), activations[op.output].scale)
        min_scales = magnitudes / 2**30 / activations[operands.data].scale
        scales = np.maximum(compute_filter_scales(operands.kernel.array, filter_axis), min_scales)
        if sharing.max_filter_ratio is not None and op.op_type == "FULLY_CONNECTED":
            scales = scales.max(keepdims=True)
        quantizations[op] = Quantization.from_scales(scales, axis=filter_axis)
    return quantizations
