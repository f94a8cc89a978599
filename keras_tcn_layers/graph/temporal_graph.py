"""A Keras model lowered to a graph of nodes, for one window length."""

import math
import operator
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from keras import Model, layers, tree

from keras_tcn_layers.graph.affine import extract_affine
from keras_tcn_layers.graph.audio import find_log_mel_consumers
from keras_tcn_layers.graph.forecast_calls import (
    compute_stable_softplus,
    find_forecast_calls,
    get_future_input,
    is_softplus,
)
from keras_tcn_layers.graph.keras_graph import (
    Call,
    KerasGraph,
    SymbolicTensor,
    find_stateful_layer,
    get_keras_mask,
    with_mask,
)
from keras_tcn_layers.graph.layer_traits import count_call_macs, has_lookahead, is_batch_independent
from keras_tcn_layers.graph.lowering.builder import (
    LoweringContext,
    MaskedNode,
    attach_masks,
    flatten_nodes,
    make_unbounded_error,
)
from keras_tcn_layers.graph.lowering.elementwise import CallEvaluator
from keras_tcn_layers.graph.lowering.registry import lower_call
from keras_tcn_layers.graph.nodes import (
    Node,
    OpaqueNode,
    RowShape,
    SeriesNode,
    StaticInputNode,
    TensorFunction,
    UnpackNode,
    ViewNode,
)
from keras_tcn_layers.graph.shape_inference import (
    find_sequence_inputs,
    find_temporal_outputs,
    is_known_future,
    resolve_window_length,
    update_shapes_in_place,
)
from keras_tcn_layers.runtime import LogMelSpec, Port
from keras_tcn_layers.types import BackendTensor

# Substituted for an unspecified window length. A prime is unlikely to equal the size of another axis.
_PLACEHOLDER_LENGTH = 1009


@dataclass(frozen=True)
class Replacements:
    """The differences between a TFLite model and the Keras model that it is exported from.

    Attributes:
        calls: The function to call in place of a call's operation. None removes the call.
        dtypes: The dtype to use in place of a model input's dtype.
        front_end: The log-mel front end, if the host computes it and passes frames as the model's only input.
            `calls` then removes the front end's calls.
    """

    calls: Mapping[Call, TensorFunction | None] = field(default_factory=dict)
    dtypes: Mapping[SymbolicTensor, str] = field(default_factory=dict)
    front_end: LogMelSpec | None = None


class TemporalGraph:
    """The nodes of a model, built with the current weights of its layers.

    Args:
        graph: The model's graph. The shapes of its tensors are updated in place to the window length.
        length: The window length, for a model whose input length is unspecified.
        series_length: The number of samples in the input series, if it differs from the window length.
        unbounded: Whether the series is all data since the start of the stream, instead of a sliding window.
            `series_length` must then exceed every receptive field.
        every: The number of samples between consecutive windows of a stream; None for a single window.
        replacements: Changes to apply for a TFLite model.

    Attributes:
        keras_graph: The `graph` argument.
        unbounded: The `unbounded` argument.
        window: The window length; None if neither the model nor `length` specifies it.
        series_length: The number of samples in the input series.
        is_window: Whether the node lengths are those of a model's actual window.
        streamed_inputs: The model inputs that share the time axis.
        temporal_tensors: The tensors of `keras_graph` that have time on axis 1.
        nodes: The nodes that the outputs depend on, in topological order.
        outputs: The node of each model output. An output without a time axis is an `OpaqueNode`.

    Raises:
        ValueError: If the window length is ambiguous, conflicts with the model or is too short for a layer;
            if a required shape is unknown; or if `unbounded` is True and a layer does not support it.
    """

    def __init__(
        self,
        graph: KerasGraph,
        length: int | None = None,
        *,
        series_length: int | None = None,
        unbounded: bool = False,
        every: int | None = None,
        replacements: Replacements | None = None,
    ) -> None:
        self.keras_graph = graph
        self._every = every
        self._replacements = replacements or Replacements()
        self._float_calls = find_forecast_calls(graph)
        primary_inputs, secondary_inputs = find_sequence_inputs(graph)
        self.window = resolve_window_length(graph, primary_inputs + secondary_inputs, length, unbounded)
        self.series_length = series_length or self.window or _PLACEHOLDER_LENGTH
        self.is_window = bool(self.window and not series_length) and isinstance(graph.model, Model)
        update_shapes_in_place(graph, primary_inputs + secondary_inputs, self.window or _PLACEHOLDER_LENGTH)
        if secondary_inputs:
            # A first pass finds the tensors on the primary time axis, which `is_known_future` requires.
            self._lower_calls(primary_inputs, unbounded=False)
            secondary_inputs = [
                x for x in secondary_inputs if not is_known_future(graph, x, self.temporal_tensors)
            ]
        self._lower_calls(primary_inputs + secondary_inputs, unbounded)
        self.outputs = [self._nodes_by_tensor[y].node for y in graph.outputs]
        self.nodes = _sort_topologically(self.outputs)

    @property
    def receptive_field(self) -> float:
        """The number of samples that the last output step depends on; infinite if it may be all of them."""
        return max(node.receptive_field for node in self.outputs)

    @property
    def series_node(self) -> SeriesNode:
        """The node of the first streamed input."""
        node = self._nodes_by_tensor[self.streamed_inputs[0]].node
        if isinstance(node, ViewNode):
            node = node.inputs[0]
        assert isinstance(node, SeriesNode)
        return node

    def with_series_length(self, series_length: int) -> TemporalGraph:
        """Return the graph of the same model for an input series of `series_length` samples."""
        return TemporalGraph(
            self.keras_graph,
            self.window,
            series_length=series_length,
            every=self._every,
            replacements=self._replacements,
        )

    def get_ports(self) -> list[Port]:
        """Return a description of each model input.

        Returns:
            One `Port` per input. Its shape excludes the batch axis, and the time axis of a streamed input.

        Raises:
            ValueError: If an input is not numeric, or has an unknown size on another axis.
        """
        ports = []
        for x in self.keras_graph.inputs:
            is_streamed = x in self.streamed_inputs
            shape: RowShape = x.shape[2:] if is_streamed else x.shape[1:]
            is_numeric = x.dtype == "bool" or "float" in x.dtype or "int" in x.dtype
            if None in shape or not is_numeric:
                raise ValueError(
                    f"Input '{x.name}' must be numeric, and only its batch and time axes may have an unknown "
                    f"size. Received: dtype={x.dtype}, shape={x.shape}. Specify the other sizes in "
                    "`keras.Input`."
                )
            dtype = np.dtype("float32" if "float16" in x.dtype else x.dtype)
            embedding_size = self.keras_graph.get_embedding_size(x)
            id_range = (-embedding_size, embedding_size) if embedding_size else None
            is_audio = dtype.kind == "f" and bool(find_log_mel_consumers(self.keras_graph, x))
            ports.append(Port(x.name, tuple(shape), dtype, is_streamed, id_range, is_audio=is_audio))
        return ports

    def _lower_calls(self, streamed_inputs: list[SymbolicTensor], unbounded: bool) -> None:
        """Create the node of every tensor, with `streamed_inputs` as the inputs that have a time axis."""
        self.unbounded = unbounded
        self.streamed_inputs = [x for x in self.keras_graph.inputs if x in streamed_inputs]
        self.temporal_tensors = set(self.streamed_inputs)
        self._nodes_by_tensor: dict[SymbolicTensor, MaskedNode] = {}
        for index, (x, port) in enumerate(zip(self.keras_graph.inputs, self.get_ports(), strict=True)):
            node = self._build_series_node(index, x, port) if port.streamed else StaticInputNode(index)
            self._nodes_by_tensor[x] = MaskedNode(node)
        unbounded_series = self.series_node if streamed_inputs and unbounded else None
        context = LoweringContext(unbounded_series, self.is_window, self._every)
        for call in self.keras_graph.calls:
            for y, output in zip(call.outputs, self._lower_call(call, context), strict=True):
                self._nodes_by_tensor[y] = output
                if not isinstance(output.node, OpaqueNode):
                    self.temporal_tensors.add(y)

    def _build_series_node(self, index: int, x: SymbolicTensor, port: Port) -> Node:
        """Return the node of the streamed input `x`, which has `index` among the model's inputs."""
        front_end = self._replacements.front_end
        if front_end is None:
            dtype = self._replacements.dtypes.get(x, x.dtype)
            return SeriesNode(index, self.series_length, port.shape, dtype)
        frame_count = front_end.count_frames(self.series_length)
        # The host emits one frame per frame step from the start of the stream, so its first frames begin
        # before the first sample. They are cropped.
        warmup_count = self.series_length // front_end.frame_step - frame_count if self.unbounded else 0
        series = SeriesNode(
            index,
            warmup_count + frame_count,
            (front_end.bands,),
            "float32",
            rate=front_end.frame_step,
            receptive_field=front_end.frame_length,
        )
        if not warmup_count:
            return series
        return ViewNode(self.keras_graph.get_consumers(x)[0], series, frame_count, start=warmup_count)

    def _lower_call(self, call: Call, context: LoweringContext) -> list[MaskedNode]:
        """Return one node per output of `call`: from a lowering rule if one applies, otherwise opaque."""
        function = self._replacements.calls.get(call, call.operation)
        inputs = {x: self._nodes_by_tensor[x] for x in call.inputs}
        if function is None:
            return [inputs[call.inputs[0]]]
        outputs = None
        if inputs and self.temporal_tensors.issuperset(inputs.keys() - {get_future_input(call)}):
            outputs = lower_call(call, _bind_arguments(call, function), inputs, context)
        return outputs or self._lower_opaque_call(call, function, inputs)

    def _lower_opaque_call(
        self, call: Call, function: TensorFunction, inputs: dict[SymbolicTensor, MaskedNode]
    ) -> list[MaskedNode]:
        """Return one node per output of `call`, computed by calling `function` on the entire `inputs`."""
        sequences = [inputs[x].node for x in inputs if x in self.temporal_tensors]
        if self.unbounded and (sequences or find_stateful_layer(call.operation)):
            raise make_unbounded_error(call, "may depend on the entire window")
        if type(function) is layers.Normalization and (affine := extract_affine(call)):
            # Use a copy of the statistics: they are not weights, and a later `adapt` would change them.
            function = lambda x, **_: with_mask(affine(x), mask=get_keras_mask(x))  # noqa: E731
        if call in self._float_calls and is_softplus(call):
            function = compute_stable_softplus
        # Read an unpacked input from its opaque source, which still has its mask attached. This avoids
        # splitting it into rows and concatenating them again.
        sources = {
            x: MaskedNode(source.node.inputs[0]) if isinstance(source.node, UnpackNode) else source
            for x, source in inputs.items()
        }
        evaluate_call = _bind_arguments(call, function)
        call_node = OpaqueNode(
            call,
            flatten_nodes(sources),
            lambda *tensors: evaluate_call(attach_masks(sources, tensors)),
            is_batch_independent=is_batch_independent(call),
            has_sequence_input=bool(sequences),
        )
        call_node.needs_float = call in self._float_calls
        call_node.set_macs(count_call_macs(call, leading_axis_count=1))
        temporal_outputs = find_temporal_outputs(call, self.temporal_tensors)
        outputs = []
        for index, y in enumerate(call.outputs):
            node = OpaqueNode(call, [call_node], operator.itemgetter(index))
            outputs.append(
                _unpack_rows(call, y, node, sequences) if y in temporal_outputs else MaskedNode(node)
            )
        return outputs


def _unpack_rows(call: Call, output: SymbolicTensor, node: OpaqueNode, sequences: list[Node]) -> MaskedNode:
    """Return the rows and the mask of `node`, the temporal `output` of an opaque `call` on `sequences`."""
    length = output.shape[1]
    if length is None or None in output.shape[2:]:
        raise ValueError(
            f"The output shape of layer {call.label} must be known on every axis but the batch axis. "
            f"Received: shape={output.shape}. Replace the layer with one that has a static output shape."
        )
    input_lookahead = max(x.lookahead * length / x.length for x in sequences)
    lookahead = math.inf if input_lookahead == math.inf or has_lookahead(call) else math.ceil(input_lookahead)
    # Whether the output has a mask is known only at run time, so the mask node may evaluate to None.
    opaque_mask = OpaqueNode(call, [node], get_keras_mask)
    mask = UnpackNode(opaque_mask, length, output.shape[2:-1], "bool", lookahead)
    return MaskedNode(UnpackNode(node, length, output.shape[2:], output.dtype, lookahead), mask)


def _bind_arguments(call: Call, function: TensorFunction) -> CallEvaluator:
    """Return a function that calls `function` with the arguments of `call`, given its input tensors."""

    def evaluate_call(tensors: Mapping[SymbolicTensor, BackendTensor]) -> list[BackendTensor]:
        args, kwargs = call.map_arguments(tensors.__getitem__)
        return tree.flatten(function(*args, **kwargs))

    return evaluate_call


def _sort_topologically(outputs: list[Node]) -> list[Node]:
    """Return `outputs` and their ancestors in depth-first post-order, which determines the order of ops."""
    visited: dict[Node, None] = {}  # An ordered set.
    stack = outputs[::-1]
    while stack:
        unvisited_inputs = [x for x in stack[-1].inputs if x not in visited]
        if unvisited_inputs:
            stack += unvisited_inputs[::-1]
        else:
            visited.setdefault(stack.pop())
    return list(visited)
