"""Finds the float tensors from which a host counts the values that QUANTIZE ops clip.

Each QUANTIZE is traced backwards to the tensors that first contain its values, so that a value which a
stream caches is counted once. If those are model inputs, the host compares the inputs with limits. Any
other tensor becomes an additional output of the graph: a monitor.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from keras_tcn_layers.tflite.ir.graph import Op, Tensor, filter_float_tensors
from keras_tcn_layers.tflite.ir.op_traits import parse_op_types
from keras_tcn_layers.tflite.spec.stateless_model import StatelessModel

_LOSSLESS_COPY_OPS = parse_op_types(
    "BROADCAST_TO CONCATENATION EXPAND_DIMS PACK PAD RESHAPE SQUEEZE TILE TRANSPOSE"
)
_SLICING_OPS = parse_op_types("GATHER SLICE STRIDED_SLICE")
_MASKING_OPS = parse_op_types("SELECT SELECT_V2")


@dataclass(frozen=True)
class Limits:
    """The range of values that are not clipped: one bound for all channels, or one per channel."""

    low: tuple[float, ...]
    high: tuple[float, ...]

    def invert_affine(self, scale: np.ndarray | float, offset: np.ndarray | float) -> Limits:
        """Return the limits of `x`, given that these are the limits of `x * scale + offset`.

        >>> Limits((-1.0,), (3.0,)).invert_affine(-2.0, 1.0)
        Limits(low=(-1.0,), high=(1.0,))
        """
        bounds = np.array([self.low, self.high])
        with np.errstate(divide="ignore", invalid="ignore"):
            # A channel that is multiplied by zero is never clipped.
            bounds = np.where(np.equal(scale, 0), [[-np.inf], [np.inf]], (bounds - offset) / scale)
        return Limits(tuple(bounds.min(0).tolist()), tuple(bounds.max(0).tolist()))

    def intersect(self, other: Limits) -> Limits:
        """Return the range of values that are within both these limits and `other`."""
        low = np.maximum(self.low, other.low)
        high = np.minimum(self.high, other.high)
        return Limits(tuple(low.tolist()), tuple(high.tolist()))

    def to_float32(self) -> tuple[list[float], list[float]]:
        """Return `low` and `high` as finite float32 values, which JSON and C can represent."""
        max_float32 = np.finfo("float32").max
        low, high = np.clip([self.low, self.high], -max_float32, max_float32).astype("float32").tolist()
        return low, high


def find_limits(model: StatelessModel, host_skips_padding: bool) -> dict[Tensor, Limits]:
    """Return the limits of each model input or intermediate tensor that a host must check.

    Args:
        model: The model. The result is empty if it has no float-to-integer QUANTIZE op.
        host_skips_padding: Whether the host excludes masked steps when it checks an input.
    """
    tracer = _Tracer(model)
    padded_inputs = {
        tensor
        for tensor, spec in zip(model.inputs, model.signature.inputs, strict=True)
        if host_skips_padding and spec.padding is not None
    }
    limits_by_tensor: dict[Tensor, Limits] = {}
    for op in model.graph.ops:
        if op.op_type != "QUANTIZE" or not op.inputs[0].is_float:
            continue
        integer_range = np.iinfo(op.output.dtype)
        low, high = op.output.dequantize_values(
            np.array([integer_range.min - 0.5, integer_range.max + 0.5])
        ).tolist()
        limits = Limits((low,), (high,))
        sources = (
            tracer.trace_to_inputs(op.inputs[0], limits, set(model.inputs), through_masks=False)
            or tracer.trace_to_inputs(op.inputs[0], limits, padded_inputs, through_masks=True)
            or tracer.trace_copies(op.inputs[0], limits)
        )
        for tensor, source_limits in sources.items():
            limits_by_tensor[tensor] = source_limits.intersect(limits_by_tensor.get(tensor, source_limits))
    return limits_by_tensor


def count_warmup_calls(model: StatelessModel) -> Mapping[Tensor, int]:
    """Return, for each tensor, the number of calls after a reset in which it may depend on the empty state.

    For example, a stream's first difference is the first sample minus zero, which is not a saturation.
    """
    signature = model.signature
    max_calls = math.ceil(signature.warmup * signature.every / (signature.chunk or 1))
    call_counts = {state_tensors.state_input: max_calls for state_tensors in model.state_tensors}
    # Starting from the upper bound, each iteration resolves one more level of ring buffers.
    while True:
        for op in model.graph.ops:
            call_count = max((call_counts.get(x, 0) for x in op.inputs), default=0)
            call_counts.update(dict.fromkeys(op.outputs, call_count))
        tap_counts = {
            state_tensors.state_input: min(
                max_calls,
                math.ceil(state_tensors.ring.length / state_tensors.ring.rows)
                + call_counts.get(state_tensors.state_output, 0),
            )
            for state_tensors in model.state_tensors
        }
        if tap_counts.items() <= call_counts.items():
            return call_counts
        call_counts.update(tap_counts)


class _Tracer:
    """Follows a float tensor backwards through ops and ring buffers."""

    def __init__(self, model: StatelessModel) -> None:
        self._producers = model.graph.get_producers()
        self._ring_sources = {
            state_tensors.state_input: state_tensors.state_output for state_tensors in model.state_tensors
        }

    def trace_to_inputs(
        self, tensor: Tensor, limits: Limits, inputs: set[Tensor], through_masks: bool
    ) -> dict[Tensor, Limits]:
        """Return the limits of `inputs`; empty unless `tensor` is a scaled copy of only those."""
        visited: dict[Tensor, Limits] = {}
        pending = [(tensor, limits)]
        while pending:
            tensor, limits = pending.pop()
            if tensor in visited:
                if visited[tensor] != limits:
                    return {}
                continue
            visited[tensor] = limits
            if tensor in inputs:
                continue
            op = self._producers.get(tensor)
            if op and (operand_limits := _invert_arithmetic(op, limits)):
                pending.append((op.inputs[0], operand_limits))
                continue
            sources = self._get_copy_sources(tensor, through_masks)
            if sources is None or (len(limits.low) > 1 and not _is_channel_preserving(op, tensor, sources)):
                return {}
            pending += [(source, limits) for source in sources]
        return {tensor: limits for tensor, limits in visited.items() if tensor in inputs}

    def trace_copies(self, tensor: Tensor, limits: Limits) -> dict[Tensor, Limits]:
        """Return the limits of the tensors that `tensor` is copied from, except boolean masks."""
        origins = []
        visited = set()
        pending = [tensor]
        while pending:
            tensor = pending.pop()
            if tensor in visited:
                continue
            visited.add(tensor)
            sources = self._get_copy_sources(tensor, through_masks=False)
            if sources is not None:
                pending += sources
            elif not _is_cast_mask(self._producers.get(tensor), limits):
                origins.append(tensor)
        return dict.fromkeys(origins, limits)

    def _get_copy_sources(self, tensor: Tensor, through_masks: bool) -> list[Tensor] | None:
        """Return the non-constant tensors that `tensor` is copied from, or None if it is not a copy."""
        if tensor in self._ring_sources:
            return [self._ring_sources[tensor]]
        op = self._producers.get(tensor)
        if op is None or op.activation != "NONE":
            return None
        is_mask = through_masks and op.op_type in _MASKING_OPS
        if op.op_type in _LOSSLESS_COPY_OPS or is_mask or _is_time_slice(op):
            return [x for x in filter_float_tensors(op.inputs) if not x.is_constant]
        return None


def _is_time_slice(op: Op) -> bool:
    """Return whether `op` selects steps and keeps every feature. A dropped feature may have any range."""
    if op.op_type not in _SLICING_OPS:
        return False
    shape = op.inputs[0].shape
    return shape[-1:] == op.output.shape[-1:] and math.prod(shape[1:-2]) == 1


def _is_channel_preserving(op: Op | None, tensor: Tensor, sources: list[Tensor]) -> bool:
    """Return whether `op` copies `sources` to `tensor` without changing the channel axis."""
    is_transpose = op is not None and op.op_type == "TRANSPOSE"
    return not is_transpose and all(source.shape[-1:] == tensor.shape[-1:] for source in sources)


def _is_cast_mask(op: Op | None, limits: Limits) -> bool:
    """Return whether `op` casts booleans, and `limits` contain both 0 and 1."""
    is_cast = op is not None and op.op_type == "CAST" and op.inputs[0].dtype == "bool"
    return is_cast and limits.low[0] <= 0 and limits.high[0] >= 1


def _invert_arithmetic(op: Op, limits: Limits) -> Limits | None:
    """Return the limits of the first operand, if `op` combines it with one constant per channel."""
    if op.op_type not in ("ADD", "SUB", "MUL", "DIV") or op.activation != "NONE":
        return None
    operand, constant = op.inputs
    is_per_channel = constant.is_constant and constant.size == max(constant.shape[-1:], default=1)
    if not is_per_channel or operand.shape[-1:] != op.output.shape[-1:]:
        return None
    values = constant.array.ravel().astype("float64")
    if op.op_type in ("ADD", "SUB"):
        return limits.invert_affine(1, values if op.op_type == "ADD" else -values)
    return limits.invert_affine(values if op.op_type == "MUL" else 1 / values, 0)
