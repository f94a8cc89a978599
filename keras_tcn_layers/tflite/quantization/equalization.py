"""Channel equalization for model inputs and outputs whose channels differ widely in magnitude.

An integer tensor has a single scale, so a small channel next to a large one would quantize to zero.
Equalization folds a per-channel factor into the adjacent kernel, and the inverse factor into the host's
input or output scaling.
"""

from dataclasses import replace

import numpy as np

from keras_tcn_layers.graph.affine import Affine
from keras_tcn_layers.tflite.ir.graph import Graph, Op, Tensor, filter_float_tensors, make_constant
from keras_tcn_layers.tflite.ir.op_traits import (
    DATA_MOVEMENT_OPS,
    KERNEL_INDEX,
    get_weighted_operands,
    parse_op_types,
)
from keras_tcn_layers.tflite.quantization.bias import get_float_bias
from keras_tcn_layers.tflite.quantization.calibration import Stats, TensorStats
from keras_tcn_layers.tflite.quantization.weights import expand_along_axis
from keras_tcn_layers.tflite.spec.stateless_model import StatelessModel

# Inputs are equalized if the ratio between their channels' peak magnitudes exceeds this.
_MAX_INPUT_PEAK_RATIO = 4
# An output is equalized if a channel's standard deviation is below this many int8 quantization steps.
_MIN_STEPS_PER_STD = 8
_CHANNEL_PRESERVING_OPS = parse_op_types("CONCATENATION GATHER PAD SELECT SELECT_V2 SLICE STRIDED_SLICE")

# The peak magnitude of each channel, by tensor.
type _ChannelPeaks = dict[Tensor, np.ndarray]


def equalize_channels(model: StatelessModel, stats: Stats) -> StatelessModel:
    """Rescale the input and output channels of `model` to similar ranges.

    Args:
        model: A float model.
        stats: The calibration statistics of `model`.

    Returns:
        An equivalent model that must be calibrated again, or `model` itself if nothing was rescaled.
    """
    model = _equalize_inputs(model, stats)
    for index in range(len(model.outputs)):
        model = _equalize_output(model, index, stats)
    return model


def _equalize_inputs(model: StatelessModel, stats: Stats) -> StatelessModel:
    peaks = {
        x: np.maximum(-stats[x].channel_mins, stats[x].channel_maxes)
        for x, input_spec in zip(model.inputs, model.signature.inputs, strict=True)
        if x.is_float and input_spec.shape and not input_spec.vocabulary_size
    }
    nonzero_peaks = np.concatenate([[], *(peak[peak > 0] for peak in peaks.values())])
    if not len(nonzero_peaks) or nonzero_peaks.max() <= _MAX_INPUT_PEAK_RATIO * nonzero_peaks.min():
        return model
    peaks = {x: np.where(peak > 0, peak, nonzero_peaks.min()) for x, peak in peaks.items()}
    graph = _fold_input_scales(model, peaks)
    if graph is None:
        return model
    scalings = [
        scaling.compose_with(Affine.from_parameters(scale=1 / peaks[x])) if x in peaks else scaling
        for x, scaling in zip(model.inputs, model.input_scalings, strict=True)
    ]
    return replace(model, graph=graph, input_scalings=scalings)


def _fold_input_scales(model: StatelessModel, input_peaks: _ChannelPeaks) -> Graph | None:
    """Return `model.graph` for inputs divided by `input_peaks`, or None if no kernel absorbs the scales."""
    # The first traversal finds the ring buffers that store input values.
    reachable_peaks = _propagate_peaks(model.graph, input_peaks, strict=False) or {}
    state_peaks = {
        state.state_input: reachable_peaks[state.state_output]
        for state in model.state_tensors
        if state.state_output in reachable_peaks
    }
    peaks = _propagate_peaks(model.graph, input_peaks | state_peaks, strict=True)
    if peaks is None or not peaks.keys().isdisjoint(model.outputs):
        return None
    peaks_by_op = {
        op: peaks[op.inputs[0]] for op in model.graph.ops if _can_fold_scale(op) and op.inputs[0] in peaks
    }
    if any(op.inputs[KERNEL_INDEX].shape[-1] % len(peak) for op, peak in peaks_by_op.items()):
        return None

    def rescale_kernel(op: Op) -> list[Op] | None:
        if op not in peaks_by_op:
            return None
        kernel = op.inputs[KERNEL_INDEX].array
        expand_channels = np.repeat if op.op_type == "DEPTHWISE_CONV_2D" else np.tile
        factors = expand_channels(peaks_by_op[op], kernel.shape[-1] // len(peaks_by_op[op]))
        return [op.with_input(KERNEL_INDEX, make_constant(kernel * factors))]

    return model.graph.rewrite_ops(rescale_kernel)


def _can_fold_scale(op: Op) -> bool:
    """Return whether a per-channel scale of `op`'s input can be folded into its kernel."""
    return bool(get_weighted_operands(op)) and op.op_type != "TRANSPOSE_CONV" and not op.needs_float


def _propagate_peaks(graph: Graph, source_peaks: _ChannelPeaks, strict: bool) -> _ChannelPeaks | None:
    """Return `source_peaks` extended through the data movement ops of `graph`.

    If `strict`, return None when a rescaled tensor is read by an op whose result the rescaling would corrupt.
    """
    peaks = dict(source_peaks)
    for op in graph.ops:
        if peaks.keys().isdisjoint(op.inputs) or _can_fold_scale(op):
            continue
        # Constant zeros are ignored, because they are invariant under scaling.
        operands = [x for x in filter_float_tensors(op.inputs) if not x.is_constant or x.array.any()]
        output_peak = None
        if op.op_type in DATA_MOVEMENT_OPS:
            output_peak = _infer_output_peak(op, [peaks.get(x) for x in operands], strict)
        computes_mask = op.op_type == "NOT_EQUAL" and len(operands) == 1
        if output_peak is not None:
            peaks[op.outputs[0]] = output_peak
        elif strict and not computes_mask:
            return None
    return peaks


def _infer_output_peak(op: Op, input_peaks: list[np.ndarray | None], strict: bool) -> np.ndarray | None:
    """Return the channel peaks of the data movement `op`'s output, or None if it mixes unequal channels.

    `input_peaks` has None for each input that is not rescaled.
    """
    shape = op.outputs[0].shape
    if op.op_type == "CONCATENATION" and op.get_int_option("axis") % len(shape) == len(shape) - 1:
        if len(input_peaks) < len(op.inputs):
            return None
        pairs = zip(input_peaks, op.inputs, strict=True)
        return np.concatenate([np.ones(x.shape[-1]) if peak is None else peak for peak, x in pairs])
    known_peaks = [peak for peak in input_peaks if peak is not None]
    if strict and len(known_peaks) < len(input_peaks):
        return None
    if any(not np.array_equal(peak, known_peaks[0]) for peak in known_peaks):
        return None
    if op.op_type == "RESHAPE":
        period = np.lcm(len(known_peaks[0]), shape[-1])
        rows = np.resize(known_peaks[0], period).reshape(-1, shape[-1])
        return rows[0] if (rows == rows[0]).all() else None
    if op.op_type in _CHANNEL_PRESERVING_OPS and shape[-1:] == (len(known_peaks[0]),):
        return known_peaks[0]
    return None


def _equalize_output(model: StatelessModel, index: int, stats: Stats) -> StatelessModel:
    y = model.outputs[index]
    has_channels = len(y.shape) > 1
    if not has_channels or y not in stats or not model.output_scalings[index].scale.all():
        return model
    if not _has_low_resolution_channel(stats[y]):
        return model
    equalizer = _OutputEqualizer(model.graph)
    inverse = equalizer.normalize_tensor(y, stats[y].channel_mins, stats[y].channel_maxes)
    if not equalizer.replacements:
        return model
    scalings = list(model.output_scalings)
    scalings[index] = inverse.compose_with(scalings[index])
    return replace(model, graph=model.graph.rewrite_ops(equalizer.replacements.get), output_scalings=scalings)


def _has_low_resolution_channel(stats: TensorStats) -> bool:
    """Return whether a coarsely quantized channel would gain resolution from a separate scale."""
    tensor_range = stats.high - stats.low
    channel_ranges = stats.channel_maxes - stats.channel_mins
    is_coarse = stats.std < _MIN_STEPS_PER_STD * tensor_range / 256
    return bool((is_coarse & (channel_ranges > 0) & (channel_ranges < tensor_range / 1.5)).any())


class _OutputEqualizer:
    """Rescales the kernels that produce an output of `graph`, so that each channel lies in [-1, 1].

    Attributes:
        replacements: The replacement of each rescaled op, for `Graph.rewrite_ops`.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._producers = graph.get_producers()
        self._consumers = graph.get_consumers()
        self.replacements: dict[Op, list[Op]] = {}

    def normalize_tensor(self, y: Tensor, mins: np.ndarray, maxes: np.ndarray) -> Affine:
        """Map the channels of `y` from [`mins`, `maxes`] to [-1, 1] where possible; return the inverse."""
        op = self._producers.get(y)
        channel_count = len(mins)
        identity = Affine.from_parameters(scale=np.ones(channel_count))
        if op is None or len(self._consumers[y]) + self._graph.outputs.count(y) > 1:
            return identity
        if op.op_type == "RESHAPE" and self._is_channel_aligned(op.inputs[0], channel_count):
            width = op.inputs[0].shape[-1]
            inverse = self.normalize_tensor(op.inputs[0], np.resize(mins, width), np.resize(maxes, width))
            return Affine.from_parameters(
                scale=inverse.scale[:channel_count], shift=inverse.offset[:channel_count]
            )
        if op.op_type == "CONCATENATION" and op.activation == "NONE":
            bounds = np.cumsum([x.shape[-1] for x in op.inputs])
            if bounds[-1] != channel_count:
                return identity
            input_mins = np.split(mins, bounds[:-1])
            input_maxes = np.split(maxes, bounds[:-1])
            inverses = list(map(self.normalize_tensor, op.inputs, input_mins, input_maxes, strict=True))
            return Affine.from_parameters(
                scale=np.concatenate([inverse.scale for inverse in inverses]),
                shift=np.concatenate([inverse.offset for inverse in inverses]),
            )
        return self._fold_into_kernel(op, mins, maxes) or identity

    def _is_channel_aligned(self, x: Tensor, channel_count: int) -> bool:
        """Return whether reshaping `x` to `channel_count` channels maps each channel to a single one."""
        width = x.shape[-1] if x.shape else 1
        # If a concatenation is reshaped into several rows, only some rows of a channel might be rescaled.
        is_concatenated = x in self._producers and self._producers[x].op_type == "CONCATENATION"
        return width == channel_count or (width % channel_count == 0 and not is_concatenated)

    def _fold_into_kernel(self, op: Op, mins: np.ndarray, maxes: np.ndarray) -> Affine | None:
        """Fold the normalization into `op`'s weights and return its inverse, or None if impossible."""
        operands = get_weighted_operands(op)
        if operands is None or op.activation not in ("NONE", "RELU"):
            return None
        # ReLU commutes with a positive scale, but not with an offset.
        offset = np.zeros_like(mins) if op.activation == "RELU" else (mins + maxes) / 2
        half_range = maxes - offset
        constant_channel_scale = np.where(maxes, np.abs(maxes), 1)
        scale = np.where(half_range > 1e-6 * np.abs(maxes), half_range, constant_channel_scale)
        kernel = operands.kernel.array
        kernel = kernel / expand_along_axis(scale, operands.indices.filter_axis, kernel.ndim)
        bias = (get_float_bias(operands) - offset) / scale
        new_op = op.with_input(KERNEL_INDEX, make_constant(kernel))
        self.replacements[op] = [new_op.with_input(operands.indices.bias, make_constant(bias))]
        return Affine.from_parameters(scale=scale, shift=offset)
