"""`NodeBuilder`, which creates the nodes of one call, and the types that lowering rules exchange."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from keras import layers, ops

from keras_tcn_layers.graph.affine import to_float64
from keras_tcn_layers.graph.keras_graph import Call, SymbolicTensor, with_mask
from keras_tcn_layers.graph.lowering.geometry import AxisGeometry
from keras_tcn_layers.graph.nodes import (
    Node,
    OpaqueNode,
    Operator,
    PerStepNode,
    SlidingWindowNode,
    TensorFunction,
    ViewNode,
)
from keras_tcn_layers.layers.convolution import ConvWeights
from keras_tcn_layers.layers.sequence_context import BlockOps
from keras_tcn_layers.layers.step_grid import EVERY_STEP, StepGrid
from keras_tcn_layers.schedules.receptive_field import KernelExtent
from keras_tcn_layers.types import BackendTensor


@dataclass(frozen=True)
class MaskedNode:
    """The nodes of one Keras tensor.

    Attributes:
        node: The node of its values.
        mask: The node of its Keras mask, if it may have one. That node may evaluate to None at run time.
    """

    node: Node
    mask: Node | None = None


@dataclass(frozen=True)
class LoweringContext:
    """The properties of the stream or window that lowering rules depend on.

    Attributes:
        unbounded_series: The input node of an unbounded stream; None if the model runs on windows.
        is_window: Whether the node lengths are those of a model's actual window.
        every: The number of samples between consecutive windows of a stream; None for a single window.
    """

    unbounded_series: Node | None
    is_window: bool
    every: int | None

    @property
    def is_unbounded(self) -> bool:
        """Whether the stream covers all data so far, instead of a sliding window."""
        return self.unbounded_series is not None

    @property
    def sample_count(self) -> float:
        """The number of samples in the series of an unbounded stream; infinite for windows."""
        series = self.unbounded_series
        return math.inf if series is None else float(series.length * series.rate)

    def is_longer_than_series(self, node: Node) -> bool:
        """Return whether `node` has rows that precede the first sample of an unbounded stream."""
        return node.length * node.rate > self.sample_count


def make_unbounded_error(call: Call, reason: str) -> ValueError:
    """Return the error for a `call` that an unbounded stream does not support; `reason` is a verb phrase."""
    return ValueError(
        f"Cannot stream this model over all data so far (stateful or unbounded=True): layer {call.label} "
        f"{reason}. Stream a model that is not stateful over a sliding window instead: omit `unbounded`, and "
        "pass `length` if the model does not declare its window length."
    )


def flatten_nodes(inputs: Mapping[SymbolicTensor, MaskedNode]) -> list[Node]:
    """Return the node of each of `inputs`, followed by its mask node if it has one."""
    return [node for x in inputs.values() for node in (x.node, x.mask) if node]


def attach_masks(
    inputs: Mapping[SymbolicTensor, MaskedNode], tensors: Iterable[BackendTensor]
) -> dict[SymbolicTensor, BackendTensor]:
    """Reverse `flatten_nodes` on run-time values.

    Args:
        inputs: The nodes of a call's inputs.
        tensors: The value of each node of `flatten_nodes(inputs)`.

    Returns:
        The value of each input, with its Keras mask attached.
    """
    remaining = iter(tensors)
    return {
        x: with_mask(next(remaining), mask=next(remaining) if nodes.mask else None)
        for x, nodes in inputs.items()
    }


@dataclass(frozen=True)
class NodeBuilder(BlockOps[Node]):
    """The inputs of one call, and methods that create its nodes.

    It implements `BlockOps`, so a `TCN` is lowered by running its `compute_steps` on nodes. A node always has
    a row for every step, and the streaming planner selects the rows to compute, so the `StepGrid` arguments
    of that interface are ignored.

    Attributes:
        call: The call that is being lowered.
        inputs: The nodes of all its inputs, including a mask that is passed as an argument.
        context: The properties of the stream or window.
        mask: The node of the first input's mask, or None.
    """

    call: Call
    inputs: Mapping[SymbolicTensor, MaskedNode]
    context: LoweringContext
    mask: Node | None

    @classmethod
    def from_call(
        cls, call: Call, inputs: Mapping[SymbolicTensor, MaskedNode], context: LoweringContext
    ) -> NodeBuilder:
        """Return the builder of `call`. A mask argument overrides the mask of the first of its `inputs`."""
        mask = inputs[call.mask].node if call.mask else inputs[call.inputs[0]].mask
        return cls(call, inputs, context, mask)

    @property
    def layer(self) -> layers.Layer:
        """The layer or operation that is called."""
        return self.call.operation

    @property
    def input_node(self) -> Node:
        """The node of the first input."""
        return self.inputs[self.call.inputs[0]].node

    @property
    def dtype(self) -> str:
        """The dtype of the first output, and of the nodes that this builder computes."""
        return self.call.outputs[0].dtype

    @property
    def has_extra_inputs(self) -> bool:
        """Whether the call has an input other than one sequence and its mask, such as an initial state."""
        return len(self.inputs) > (2 if self.call.mask else 1)

    def drop_mask(self) -> NodeBuilder:
        """Return a copy of this builder without a mask, for a layer that ignores masks."""
        return replace(self, mask=None)

    def map_steps(self, function: TensorFunction, *inputs: Node, width: int | None = None) -> Node:
        """Return a node that applies a function to each row independently.

        Args:
            function: Maps one tensor per input to the output. It must address channels as axis -1, because
                tensors with one channel axis are passed as `(batch, 1, rows, channels)`.
            *inputs: Nodes of equal length.
            width: The number of output channels, if the row shape differs from that of the first input.
        """
        shape = inputs[0].shape if width is None else (width,)
        return PerStepNode(self.call, inputs, shape, self.dtype, function, supports_any_rank=len(shape) == 1)

    def apply_mask(self, x: Node, grid: StepGrid = EVERY_STEP) -> Node:
        """Return `x` with the rows that `self.mask` excludes set to zero."""
        return x if self.mask is None else self.map_steps(_zero_masked_rows, x, self.mask)

    def select_steps(self, x: Node, input_grid: StepGrid, output_grid: StepGrid) -> Node:
        """Return `x`, which has a row for every step."""
        return x

    def apply_convolution(
        self, x: Node, weights: ConvWeights, extent: KernelExtent, output_grid: StepGrid = EVERY_STEP
    ) -> Node:
        """Return the convolution of `x` with a copy of `weights`, zero-padded by `extent` to its length."""
        bias = None if weights.bias is None else to_float64(weights.bias)
        weights = replace(weights, kernel=to_float64(weights.kernel), bias=bias)
        return self.build_sliding_window_node(
            x,
            [weights],
            size=extent.taps,
            length=x.length,
            dilation=extent.dilation,
            left_padding=extent.left_context,
        )

    def apply_sliding_window(self, x: Node, operator: Operator, time_axis: AxisGeometry) -> Node:
        """Return a node that slides an operator along time, with Keras's padding rules.

        Args:
            x: The input node.
            operator: Convolution weights, a pooling type or a `SlidingFunction`.
            time_axis: The window's geometry along the rows of `x`.

        Raises:
            ValueError: If `x` is shorter than the window, or if an unbounded stream has "same" padding.
        """
        if time_axis.output_length < 1:
            raise ValueError(
                f"Layer {self.call.label} requires at least {time_axis.span + 1} input steps. Received: "
                f"{time_axis.length} steps. Pass a larger `length`."
            )
        if self.context.is_unbounded and time_axis.padding == "same" and time_axis.span:
            raise make_unbounded_error(self.call, 'has padding="same"')
        return self.build_sliding_window_node(
            x,
            operator,
            size=time_axis.size,
            length=time_axis.output_length,
            stride=time_axis.stride,
            dilation=time_axis.dilation,
            left_padding=time_axis.left_padding,
        )

    def build_sliding_window_node(
        self,
        x: Node,
        operator: Operator,
        *,
        size: int,
        length: int,
        stride: int = 1,
        dilation: int = 1,
        left_padding: int = 0,
    ) -> Node:
        """Return a node that slides an operator along time, with an explicit length and padding.

        Args:
            x: The input node.
            operator: Convolution weights, a pooling type or a `SlidingFunction`.
            size: Number of taps.
            length: Number of output rows. Taps beyond the end of `x` read padding.
            stride: Number of input rows between consecutive outputs.
            dilation: Number of input rows between consecutive taps.
            left_padding: Number of padding rows before `x`.

        Raises:
            ValueError: If the stream is unbounded and the node depends on future samples.
        """
        if left_padding:
            x = self.zero_warmup_rows(x)
        node = SlidingWindowNode(
            self.call,
            x,
            operator,
            self.dtype,
            size=size,
            length=length,
            start=-left_padding,
            stride=stride,
            dilation=dilation,
        )
        self.check_causal(node)
        return node

    def select_row(self, x: Node, row: int) -> Node:
        """Return the row of `x` at index `row`, as a value without a time axis."""
        view = ViewNode(self.call, x, length=1, start=row)
        return OpaqueNode(self.call, [view], lambda rows: ops.squeeze(rows, 1))

    def check_causal(self, node: Node) -> None:
        """Raise a `ValueError` if the stream is unbounded and `node` depends on future samples."""
        if self.context.is_unbounded and node.lookahead:
            raise make_unbounded_error(self.call, "looks ahead to future steps")

    def build_warmup_mask(self, x: Node) -> Node | None:
        """Return a node that is 1 at each row of `x`, and 0 during the warm-up before its first row.

        In an unbounded stream, the first row of a layer with "valid" padding comes several samples after the
        start. The stream also runs the layer before that, and those results must not reach later layers.

        Returns:
            The node, or None if `x` has no warm-up or the stream has a window.
        """
        series = self.context.unbounded_series
        if series is None or x.length * x.rate >= self.context.sample_count:
            return None

        def make_ones(samples: BackendTensor) -> BackendTensor:
            return ops.ones((*samples.shape[:3], 1), x.dtype)

        ones = PerStepNode(self.call, [series], (1,), x.dtype, make_ones, supports_any_rank=True)
        return ViewNode(self.call, ones, x.length, start=0, stride=int(x.rate / series.rate))

    def zero_warmup_rows(self, x: Node) -> Node:
        """Return `x` with zeros during its warm-up (see `build_warmup_mask`), as left padding requires."""
        warmup_mask = self.build_warmup_mask(x)
        if warmup_mask is None:
            return x
        return PerStepNode(
            self.call,
            [x, warmup_mask],
            x.shape,
            x.dtype,
            lambda rows, mask: ops.where(mask > 0.5, rows, 0),
            supports_any_rank=True,
        )


def _zero_masked_rows(x: BackendTensor, mask: BackendTensor | None) -> BackendTensor:
    """Return `x` with zeros where `mask` is false."""
    return x if mask is None else ops.where(ops.cast(mask, "bool"), x, 0)
