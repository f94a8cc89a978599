"""Calibration statistics: the range, mean and standard deviation of each tensor in a float graph."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from keras_tcn_layers.runtime import Arrays
from keras_tcn_layers.tflite.ir.graph import Graph, Tensor, filter_float_tensors


@dataclass(frozen=True)
class TensorStats:
    """Per-channel statistics of a tensor. Channels are the entries of its last axis.

    Attributes:
        channel_mins: The minimum over typical and extreme inputs.
        channel_maxes: The maximum over typical and extreme inputs.
        mean: The mean over typical inputs.
        std: The standard deviation over typical inputs.
        row_count: The number of values per channel that `mean` and `std` are computed from.
    """

    channel_mins: np.ndarray
    channel_maxes: np.ndarray
    mean: np.ndarray
    std: np.ndarray
    row_count: int

    @classmethod
    def from_constant(cls, value: np.ndarray) -> TensorStats:
        """Return statistics with the exact range of the constant `value`, and no samples."""
        return cls(value, value, np.zeros(1), np.zeros(1), row_count=0)

    @property
    def low(self) -> float:
        """The minimum over all channels and zero, which padding and an empty ring buffer contain."""
        return float(self.channel_mins.min(initial=0))

    @property
    def high(self) -> float:
        """The maximum over all channels and zero."""
        return float(self.channel_maxes.max(initial=0))


type Stats = Mapping[Tensor, TensorStats]


def list_activations(graph: Graph) -> list[Tensor]:
    """Return the float activations of `graph` that need calibration.

    Tensors used only by ops with `needs_float`, such as those inside a spectrogram, are excluded.
    """
    quantizable = {x for op in graph.ops if not op.needs_float for x in op.inputs + op.outputs}
    quantizable.update(graph.inputs + graph.outputs)
    return [x for x in filter_float_tensors(graph.list_tensors()) if x in quantizable and not x.is_constant]


def compute_stats(
    tensors: Sequence[Tensor], typical_batches: Iterable[Arrays], extreme_batches: Iterable[Arrays]
) -> Stats:
    """Accumulate the statistics of `tensors` from batches of their recorded values.

    Args:
        tensors: The tensors to calibrate.
        typical_batches: Each has one array per tensor, with invocations stacked on the first axis.
        extreme_batches: Batches in the same format that affect only the minimum and maximum.

    Returns:
        The statistics of each tensor.
    """
    accumulators = [_StatsAccumulator() for _ in tensors]
    for batches in (typical_batches, extreme_batches):
        for batch in batches:
            for accumulator, values in zip(accumulators, batch, strict=True):
                accumulator.add_values(values, is_typical=batches is typical_batches)
    return {x: accumulator.to_stats() for x, accumulator in zip(tensors, accumulators, strict=True)}


def make_placeholder_stats(graph: Graph) -> Stats:
    """Return the range [-1, 1] for each activation of `graph`, for estimating the quantized model's size."""
    return dict.fromkeys(list_activations(graph), TensorStats.from_constant(np.array([-1, 1])))


def propagate_stats(stats: Stats, graph: Graph) -> Stats:
    """Return `stats` extended across the RESHAPE ops that were added to `graph` after calibration."""
    extended_stats = dict(stats)
    for op in graph.ops:
        if op.op_type != "RESHAPE":
            continue
        x = op.inputs[0]
        if x in extended_stats:
            extended_stats.setdefault(op.output, extended_stats[x])
        elif x.is_constant:
            extended_stats.setdefault(op.output, TensorStats.from_constant(x.array))
        elif op.output in extended_stats:
            extended_stats[x] = extended_stats[op.output]
    return extended_stats


class _StatsAccumulator:
    """Running per-channel statistics of one tensor."""

    def __init__(self) -> None:
        self._mins = np.full(1, np.inf)
        self._maxes = np.full(1, -np.inf)
        self._sum = np.zeros(1)
        self._sum_of_squares = np.zeros(1)
        self._row_count = 0

    def add_values(self, values: np.ndarray, is_typical: bool) -> None:
        """Update the range with `values`, and also the moments if `is_typical`."""
        rows = values.reshape(-1, values.shape[-1] if values.ndim > 1 else 1)
        if not np.isfinite(rows).all():  # Non-finite values are masked, and a later op discards them.
            rows = np.nan_to_num(rows, posinf=0, neginf=0)
        self._mins = np.minimum(self._mins, rows.min(0))
        self._maxes = np.maximum(self._maxes, rows.max(0))
        if is_typical:
            self._sum = self._sum + rows.sum(0, "float64")
            self._sum_of_squares = self._sum_of_squares + np.einsum("ij,ij->j", rows, rows, dtype="float64")
            self._row_count += len(rows)

    def to_stats(self) -> TensorStats:
        mean = self._sum / max(self._row_count, 1)
        variance = np.maximum(self._sum_of_squares / max(self._row_count, 1) - mean**2, 0)
        return TensorStats(self._mins, self._maxes, mean, np.sqrt(variance), self._row_count)
