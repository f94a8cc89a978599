"""The node types of a temporal graph.

A node represents one tensor of one window, and declares which rows of its inputs each of its rows reads. Its
rate, receptive field, lookahead and padding-free rows are derived from that declaration. Nodes only describe
a computation; `streaming.executor` evaluates them.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal

import numpy as np

from keras_tcn_layers.graph.keras_graph import Call
from keras_tcn_layers.layers.convolution import ConvWeights
from keras_tcn_layers.types import BackendTensor

type TensorFunction = Callable[..., BackendTensor]
# The shape of one row. Its sizes are integers, but slices of a Keras shape are typed as `int | None`.
type RowShape = Sequence[Any]


class Node:
    """A tensor of `length` rows. By default, row `i` reads row `i` of every input.

    Attributes:
        call: The call that this node was lowered from; None for a model input.
        inputs: The nodes that it reads.
        shape: Shape of one row, without the batch and time axes.
        dtype: Name of the data type.
        length: Number of rows in one window.
        rate: Number of samples between consecutive rows.
        period: Smallest window shift, in samples, that shifts this node and all its ancestors by an integer
            number of rows.
        padding_free_rows: The rows that do not depend on padding, and therefore have the same value in every
            window that contains them.
        lookahead: Number of trailing rows that future samples would change; infinite if all of them.
        receptive_field: Number of samples that one row depends on.
        macs: Multiply-accumulate operations per row; 0 if unknown.
        has_known_macs: Whether `macs` is known.
        is_cacheable: Whether its rows may be stored in a ring buffer.
        needs_float: Whether it stays in float in a quantized TFLite model.
    """

    macs = 0
    has_known_macs = True
    needs_float = False

    def __init__(self, call: Call | None, inputs: Sequence[Node], shape: RowShape, dtype: str) -> None:
        self.call = call
        self.inputs = tuple(inputs)
        self.shape = tuple(shape)
        self.dtype = dtype
        self.length: int = inputs[0].length if inputs else 1
        self.rate: Fraction = inputs[0].rate if inputs else Fraction(1)
        self.period: int = math.lcm(*(x.period for x in inputs))
        self.lookahead: float = max((x.lookahead for x in inputs), default=0)
        self.receptive_field: float = max((x.receptive_field for x in inputs), default=1)
        self.padding_free_rows = range(0)
        if len({x.rate for x in inputs}) == 1:
            self.padding_free_rows = range(
                max(x.padding_free_rows.start for x in inputs), min(x.padding_free_rows.stop for x in inputs)
            )
        # A mask is recomputed from its source rows instead of being cached.
        self.is_cacheable = dtype != "bool"

    @property
    def width(self) -> int:
        """The number of elements in one row."""
        return math.prod(self.shape)

    def set_macs(self, macs: int | None) -> None:
        """Set the number of multiply-accumulate operations per row to `macs`; None means unknown."""
        self.macs = macs or 0
        self.has_known_macs = macs is not None

    def get_required_rows(self, rows: np.ndarray, source: Node) -> np.ndarray:
        """Return the input rows that are needed to compute some rows of this node.

        Args:
            rows: Row indices of this node.
            source: One of `inputs`.

        Returns:
            Row indices of `source`, in any order. An index outside `range(source.length)` denotes padding.
        """
        return rows


class SeriesNode(Node):
    """A model input with a time axis. Each row is a sample, or an audio frame that the host computes.

    Args:
        index: Index among the model's inputs.
        length: Number of rows in one window.
        shape: Shape of one row.
        dtype: Name of the data type.
        rate: Number of samples between consecutive rows; the frame step for frames.
        receptive_field: Number of samples that one row covers; the frame length for frames.
    """

    def __init__(
        self, index: int, length: int, shape: RowShape, dtype: str, rate: int = 1, receptive_field: int = 1
    ) -> None:
        super().__init__(None, (), shape, dtype)
        self.index = index
        self.length = length
        self.rate = Fraction(rate)
        self.period = rate
        self.receptive_field = receptive_field
        self.padding_free_rows = range(length)
        self.is_cacheable = True


class PerStepNode(Node):
    """A function that is applied to each row independently.

    Attributes:
        function: Maps one tensor per input to the output tensor.
        supports_any_rank: Whether `function` receives tensors in their storage layout,
            `(batch, 1, rows, width)`, which saves reshapes. Otherwise it receives `(batch, rows, *shape)`.
    """

    def __init__(
        self,
        call: Call,
        inputs: Sequence[Node],
        shape: RowShape,
        dtype: str,
        function: TensorFunction,
        supports_any_rank: bool,
    ) -> None:
        super().__init__(call, inputs, shape, dtype)
        self.function = function
        self.supports_any_rank = supports_any_rank


class RecurrentNode(Node):
    """A recurrence over rows. It occurs only in unbounded streams.

    Attributes:
        widths: Width of each state tensor. The first is also the output width.
        function: Maps `(*inputs, state)` to `(output_rows, new_state)`, where a state is a list of tensors.
        is_unrolled: Whether `function` repeats its operations for each row.
    """

    def __init__(
        self,
        call: Call,
        inputs: Sequence[Node],
        widths: Sequence[int],
        dtype: str,
        function: Callable[..., tuple[BackendTensor, list[BackendTensor]]],
        is_unrolled: bool,
    ) -> None:
        super().__init__(call, inputs, widths[:1], dtype)
        self.widths = widths
        self.function = function
        self.is_unrolled = is_unrolled
        self.receptive_field = math.inf


class StridedNode(Node):
    """Base class of nodes whose row `i` reads input rows `start + i * stride + j * dilation`, `j < size`.

    Attributes:
        start: The first input row that row 0 reads. A negative value denotes left padding.
        stride: Number of input rows between consecutive output rows.
        size: Number of taps.
        dilation: Number of input rows between consecutive taps.
        fold: Number of narrower rows that each input row is split into before the formula is applied.
    """

    size = 1
    dilation = 1
    fold = 1

    def _set_geometry(self, length: int, start: int, stride: int) -> None:
        """Set `length`, `start` and `stride`, and the attributes that are derived from them."""
        [x] = self.inputs
        span = (self.size - 1) * self.dilation
        self.length = length
        self.start = start
        self.stride = stride
        self.rate = x.rate * stride / self.fold
        self.period = math.lcm(x.period, self.rate.numerator)
        self.receptive_field = x.receptive_field + span * x.rate

        def count_rows_before(input_row: int) -> int:
            """Return the number of rows whose last tap precedes `input_row`."""
            row_count = (input_row * self.fold - 1 - span - start) // stride + 1
            return min(max(row_count, 0), length)

        if x.padding_free_rows:
            # Ceiling division: the first row whose first tap reads a padding-free input row.
            first_row = -((start - x.padding_free_rows.start * self.fold) // stride)
            self.padding_free_rows = range(max(first_row, 0), count_rows_before(x.padding_free_rows.stop))
        if x.lookahead < math.inf:
            self.lookahead = length - count_rows_before(x.length - int(x.lookahead))
        else:
            self.lookahead = math.inf

    def get_tap_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return the input row that each tap of `rows` reads, with shape `(*rows.shape, size)`."""
        first_taps = self.start + rows[..., None] * self.stride
        return (first_taps + self.dilation * np.arange(self.size)) // self.fold

    def get_required_rows(self, rows: np.ndarray, source: Node) -> np.ndarray:
        """Return the rows of `source` that the taps of `rows` read."""
        return self.get_tap_rows(rows).ravel()


class ViewNode(StridedNode):
    """The rows of `x`, cropped, zero-padded, strided, unfolded or reshaped. Nothing is computed or cached.

    With `fold=2`, each input row is split in two, so the view has twice the rows at half the width:

    >>> series = SeriesNode(0, length=3, shape=(8,), dtype="float32")
    >>> view = ViewNode(None, series, length=6, start=0, fold=2)
    >>> view.shape, view.get_tap_rows(np.arange(6)).ravel().tolist()
    ((4,), [0, 0, 1, 1, 2, 2])
    """

    def __init__(self, call: Call, x: Node, length: int, start: int, stride: int = 1, fold: int = 1) -> None:
        super().__init__(call, [x], x.shape if fold == 1 else [x.width // fold], x.dtype)
        self.fold = fold
        self.is_cacheable = False
        self._set_geometry(length, start, stride)

    @classmethod
    def from_reshape(cls, call: Call, x: Node, shape: RowShape) -> ViewNode:
        """Return a view of all rows of `x`, each reshaped to `shape`."""
        view = cls(call, x, x.length, 0)
        view.shape = tuple(shape)
        return view


@dataclass(frozen=True)
class SlidingFunction:
    """An arbitrary function of a fixed number of consecutive rows.

    Attributes:
        function: Maps `(x, output_count, stride)` to the output rows. `x` has shape `(batch, rows, *shape)`,
            in the row shape of the input, and output `i` reads it from row `i * stride` on.
        shape: Shape of one output row.
        macs: Multiply-accumulate operations per output row.
        needs_float: Whether it stays in float in a quantized TFLite model.
    """

    function: Callable[[BackendTensor, int, int], BackendTensor]
    shape: tuple[int, ...]
    macs: int
    needs_float: bool = False


type PoolType = Literal["max", "average"]
# A convolution, with one `ConvWeights` per channel group; a pooling type; or an arbitrary function.
type Operator = list[ConvWeights] | PoolType | SlidingFunction


class SlidingWindowNode(StridedNode):
    """An `operator` that slides along the rows of `x`: a convolution, a pooling or a spectrogram.

    A causal window of 3 taps with dilation 2 starts 4 rows before its input. Rows 0 to 3 read padding:

    >>> series = SeriesNode(0, length=10, shape=(1,), dtype="float32")
    >>> node = SlidingWindowNode(None, series, "average", "float32", size=3, length=10, start=-4, dilation=2)
    >>> node.get_tap_rows(np.array([0, 9])).tolist()
    [[-4, -2, 0], [5, 7, 9]]
    >>> int(node.receptive_field), node.lookahead, node.padding_free_rows
    (5, 0, range(4, 10))
    """

    def __init__(
        self,
        call: Call,
        x: Node,
        operator: Operator,
        dtype: str,
        *,
        size: int,
        length: int,
        start: int = 0,
        stride: int = 1,
        dilation: int = 1,
    ) -> None:
        super().__init__(call, [x], x.shape, dtype)
        if isinstance(operator, SlidingFunction):
            self.shape = operator.shape
            self.macs = operator.macs
            self.needs_float = operator.needs_float
        elif isinstance(operator, list):
            # A depthwise kernel has shape `(taps, channels, depth_multiplier)`.
            widths = [math.prod(group.kernel.shape[1 if group.depthwise else 2 :]) for group in operator]
            self.shape = (sum(widths),)
            self.macs = sum(group.kernel.size for group in operator)
        self.operator = operator
        self.size = size
        self.dilation = dilation
        self._set_geometry(length, start, stride)

    def get_tap_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return the input row that each tap of `rows` reads, with shape `(*rows.shape, size)`."""
        tap_rows = super().get_tap_rows(rows)
        # Max pooling reads the nearest row in place of padding: a duplicate does not change the maximum.
        return tap_rows.clip(0, self.inputs[0].length - 1) if self.operator == "max" else tap_rows


class OpaqueNode(Node):
    """A function of entire tensors. Its result is one value per window, which has no rows to cache.

    Attributes:
        function: Maps one value per input to the result.
        is_batch_independent: Whether `function` is known to process each batch element independently, so that
            several windows can share a batch.
        has_sequence_input: Whether it reads a sequence that spans the window.
    """

    def __init__(
        self,
        call: Call | None,
        inputs: Sequence[Node],
        function: TensorFunction,
        is_batch_independent: bool = True,
        has_sequence_input: bool = False,
    ) -> None:
        super().__init__(call, inputs, (), "")
        self.function = function
        self.is_batch_independent = is_batch_independent
        self.has_sequence_input = has_sequence_input
        self.length = 1
        self.padding_free_rows = range(0)
        self.is_cacheable = False
        if has_sequence_input:
            self.receptive_field = math.inf
        else:
            self.receptive_field = max(
                (x.receptive_field + (x.length - 1) * x.rate for x in inputs), default=1
            )

    def get_required_rows(self, rows: np.ndarray, source: Node) -> np.ndarray:
        """Return all rows of `source`, for any `rows`."""
        return np.arange(source.length)


class GlobalPoolNode(OpaqueNode):
    """The maximum or mean over all rows of `source`, which `function` computes from `partial_results`."""

    def __init__(
        self, call: Call, source: Node, partial_results: Sequence[Node], function: TensorFunction
    ) -> None:
        super().__init__(call, partial_results, function, has_sequence_input=True)
        self.source = source


class StaticInputNode(OpaqueNode):
    """The model input at `index`, which is not streamed: it is passed in full at each call."""

    def __init__(self, index: int) -> None:
        super().__init__(None, (), lambda x: x)
        self.index = index


class UnpackNode(Node):
    """The rows of an opaque value `x` that has a time axis."""

    def __init__(self, x: OpaqueNode, length: int, shape: RowShape, dtype: str, lookahead: float) -> None:
        super().__init__(x.call, [x], shape, dtype)
        self.length = length
        self.lookahead = lookahead
        self.is_cacheable = False

    def get_required_rows(self, rows: np.ndarray, source: Node) -> np.ndarray:
        """Return the only row of the opaque `source`, for any `rows`."""
        return np.zeros(1, int)
