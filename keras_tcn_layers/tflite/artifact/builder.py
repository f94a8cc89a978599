"""Assembly of a stateless model into a TFLite model with state, entry points and metadata."""

import json
import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from typing import cast

import numpy as np

from keras_tcn_layers.errors import ExportError
from keras_tcn_layers.graph.affine import Affine
from keras_tcn_layers.runtime import METADATA_NAME, TFLiteModel, has_time_axis
from keras_tcn_layers.tflite.artifact.saturation import Limits, count_warmup_calls, find_limits
from keras_tcn_layers.tflite.ir import flatbuffer
from keras_tcn_layers.tflite.ir.graph import EntryPoint, Graph, Module, Tensor
from keras_tcn_layers.tflite.native_logs import suppress_native_logs
from keras_tcn_layers.tflite.passes import state
from keras_tcn_layers.tflite.passes.schedule import schedule_ops
from keras_tcn_layers.tflite.passes.simplify import simplify_graph
from keras_tcn_layers.tflite.passes.static_shapes import make_inputs_static
from keras_tcn_layers.tflite.spec.metadata import (
    FrontEndEntry,
    Metadata,
    MonitorEntry,
    PortEntry,
    StateEntry,
    UserMetadata,
    get_format_version,
)
from keras_tcn_layers.tflite.spec.signature import Signature
from keras_tcn_layers.tflite.spec.stateless_model import StatelessModel
from keras_tcn_layers.tflite.targets.litert import LITERT
from keras_tcn_layers.tflite.targets.micro.memory import MicroReport
from keras_tcn_layers.tflite.targets.target import Target
from keras_tcn_layers.types import StateMode
from keras_tcn_layers.validation import INTEGER_MODES

# The default rank of a state input or output: `(batch, 1, rows, width)`.
_STATE_RANK = 4


@dataclass(frozen=True)
class HostOptions:
    """How a TFLite model will be run. The defaults suit a model that is built only for verification.

    Attributes:
        target: The runtime that executes the model.
        state: Whether a stream's state is internal or external.
        has_generated_host: Whether the host is this package's code, which applies the input and output
            scalings and never resizes a tensor.
        user_metadata: Additional metadata entries, such as labels.
        initial_state: The initial values of the state variables. Empty means zeros.
    """

    target: Target = LITERT
    state: StateMode = StateMode.EXTERNAL
    has_generated_host: bool = True
    user_metadata: UserMetadata = field(default_factory=UserMetadata)
    initial_state: Sequence[np.ndarray] = ()


@dataclass(frozen=True)
class Artifact:
    """A complete TFLite model.

    Attributes:
        module: The graphs and entry points.
        metadata: The metadata that hosts read.
        model: The stateless model that it was built from.
        host_options: The options that it was built with.
    """

    module: Module
    metadata: Metadata
    model: StatelessModel
    host_options: HostOptions

    @cached_property
    def content(self) -> bytes:
        """The serialized flatbuffer."""
        return flatbuffer.serialize_module(self.module)

    def create_runner(self) -> TFLiteModel:
        """Return a new `TFLiteModel` that runs `content` on LiteRT."""
        content = self.content
        with suppress_native_logs():
            return TFLiteModel(content)

    @cached_property
    def memory(self) -> MicroReport | None:
        """The estimated device resources, or None if the target has no memory model."""
        memory_model = self.host_options.target.memory_model
        return memory_model(self.module, self.metadata, len(self.content)) if memory_model else None

    @cached_property
    def latency_us(self) -> float:
        """The median microseconds per `TFLiteModel` call, on this machine with one thread."""
        runner = self.create_runner()
        zeros = self.model.signature.make_zero_inputs()
        inputs = zeros if len(zeros) > 1 else zeros[0]
        durations: list[float] = []
        deadline = time.perf_counter() + 0.1
        while len(durations) < 3 or (len(durations) < 500 and time.perf_counter() < deadline):
            start = time.perf_counter()
            runner(inputs)
            durations.append(time.perf_counter() - start)
        return 1e6 * statistics.median(durations)


def build_artifact(model: StatelessModel, host_options: HostOptions) -> Artifact:
    """Add state, saturation monitors, entry points and metadata to `model`.

    Args:
        model: The float or quantized stateless model.
        host_options: How the result will be run.

    Returns:
        The complete TFLite model.

    Raises:
        ExportError: If a call spans several windows that would share a known-future input.
    """
    signature = model.signature
    target = host_options.target
    _validate_chunk(signature)
    kind = host_options.state.value if signature.chunk else "window"
    scheduled_model = model.apply_passes(*target.final_passes, schedule_ops)
    state_entries: list[StateEntry] = []
    if kind == "internal":
        graph = state.add_state_variables(
            scheduled_model, target.max_variable_bytes, host_options.initial_state
        )
    else:
        graph, state_entries = state.add_state_io(scheduled_model, target.should_group_rings)
    # The C host does not exclude padding when it checks an input.
    limits = find_limits(scheduled_model, host_skips_padding=not host_options.has_generated_host)
    graph, monitors = _add_monitors(graph, scheduled_model, limits)
    # The C host addresses tensors by pointer, so their ranks do not matter to it.
    has_flexible_ports = host_options.has_generated_host and kind == "external"
    flexible_ports = {*graph.inputs, *graph.outputs} - {*scheduled_model.inputs} if has_flexible_ports else ()
    graph = target.rank_pass(graph, flexible_ports)
    if not host_options.has_generated_host:
        graph = make_inputs_static(graph, len(signature.inputs))
    graph = simplify_graph(graph)
    for entry in state_entries:
        ranks = len(graph.inputs[entry["input"]].shape), len(graph.outputs[entry["output"]].shape)
        if ranks != (_STATE_RANK, _STATE_RANK):
            entry["rank"] = ranks[0]

    input_names = [x.name for x in signature.inputs] + [f"taps/{i}" for i in range(len(state_entries))]
    output_names = [y.name for y in signature.outputs] + [f"rows/{i}" for i in range(len(state_entries))]
    output_names += [f"monitor/{i}" for i in range(len(graph.outputs) - len(output_names))]
    entry_points = {"serving_default": EntryPoint(graph, input_names, output_names)}
    if kind == "internal":
        entry_points["reset"] = state.build_reset_entry_point(graph)
    metadata = _build_metadata(
        scheduled_model, graph, kind, state_entries, limits, host_options.user_metadata
    )
    if monitors:
        metadata["monitors"] = monitors
    metadata_buffers = {
        **model.converter_metadata,
        METADATA_NAME: json.dumps(metadata, separators=(",", ":")).encode(),
    }
    return Artifact(Module(graph, entry_points, metadata_buffers), metadata, model, host_options)


def _validate_chunk(signature: Signature) -> None:
    """Reject a stream whose windows would share one value of a known-future input."""
    if signature.chunk in (None, signature.every):
        return
    for spec in signature.inputs:
        is_sequence = spec.future_source or has_time_axis(spec.shape, is_token_ids=bool(spec.embedding_size))
        if is_sequence and not spec.has_time_axis:
            raise ExportError(
                f"Input '{spec.name}' has its own time axis, so each window needs its own value, but a call "
                f"accepts only one. Received: chunk={signature.chunk}, every={signature.every}. Omit `chunk`."
            )


def _add_monitors(
    graph: Graph, model: StatelessModel, limits: Mapping[Tensor, Limits]
) -> tuple[Graph, list[MonitorEntry]]:
    """Return `graph` with each intermediate tensor in `limits` as an output, and the metadata of each."""
    tensors = [tensor for tensor in limits if tensor not in model.inputs]
    if not tensors:
        return graph, []
    outputs = (*graph.outputs, *(tensor for tensor in tensors if tensor not in graph.outputs))
    warmup_calls = count_warmup_calls(model)
    monitors = []
    for tensor in tensors:
        [low], [high] = limits[tensor].to_float32()
        monitors.append(
            MonitorEntry(
                output=outputs.index(tensor),
                size=tensor.size,
                warmup_calls=warmup_calls[tensor],
                low=low,
                high=high,
            )
        )
    return replace(graph, outputs=outputs), monitors


def _build_metadata(
    model: StatelessModel,
    graph: Graph,
    kind: str,
    state_entries: list[StateEntry],
    limits: Mapping[Tensor, Limits],
    user_metadata: UserMetadata,
) -> Metadata:
    """Return the metadata of `model`, whose final main graph is `graph`."""
    signature = model.signature
    is_stream = kind != "window"
    inputs = []
    outputs = []
    for index, input_spec in enumerate(signature.inputs):
        tensor = graph.inputs[index]
        scaling = model.input_scalings[index].compose_with(_make_dequantization_affine(tensor).get_inverse())
        inputs.append(
            _build_port_entry(input_spec.name, index, tensor, scaling, is_stream and input_spec.has_time_axis)
        )
        if input_spec.embedding_size:
            inputs[index]["vocabulary"] = input_spec.embedding_size
        if model.inputs[index] in limits:
            input_limits = limits[model.inputs[index]].invert_affine(scaling.scale, scaling.offset)
            inputs[index]["low"], inputs[index]["high"] = input_limits.to_float32()
            if input_spec.padding is not None:
                inputs[index]["padding"] = float(input_spec.padding)
    for index, output_spec in enumerate(signature.outputs):
        tensor = model.outputs[index]
        scaling = _make_dequantization_affine(tensor).compose_with(model.output_scalings[index])
        outputs.append(_build_port_entry(output_spec.name, index, tensor, scaling, is_stream))
        if (rank := len(graph.outputs[index].shape)) != len(tensor.shape):
            outputs[index]["rank"] = rank
    metadata: Metadata = {
        "format": 1,
        "kind": kind,
        "integer": model.mode in INTEGER_MODES,
        "batch_size": signature.batch_size,
        "window": signature.window,
        "chunk": signature.chunk,
        "every": signature.every if is_stream else None,
        "cached": model.cached,
        "delay": signature.delay if is_stream else None,
        "span": signature.span if is_stream else None,
        "warmup": signature.warmup * signature.span,
        "returns": signature.output_structure,
        "inputs": inputs,
        "outputs": outputs,
        "state": state_entries,
        **user_metadata,
    }
    if front_end := signature.front_end:
        # Defaults are omitted, so that older hosts can run the model.
        defaults = {x.name: x.default for x in fields(front_end)}
        parameters = {name: value for name, value in asdict(front_end).items() if value != defaults[name]}
        metadata["front_end"] = cast(FrontEndEntry, parameters)
    metadata["format"] = get_format_version(metadata)
    return metadata


def _make_dequantization_affine(tensor: Tensor) -> Affine:
    """Return the affine map from the stored values of `tensor` to real values."""
    return Affine.from_parameters(
        center=tensor.zero_point, scale=tensor.quantization.scale if tensor.quantization else 1
    )


def _build_port_entry(name: str, index: int, tensor: Tensor, scaling: Affine, is_streamed: bool) -> PortEntry:
    """Return the metadata of input or output `tensor`, to which the host applies `scaling`."""
    entry = PortEntry(
        name=name, index=index, shape=list(tensor.shape), dtype=tensor.dtype, streamed=is_streamed
    )
    if tensor.quantization or not scaling.is_identity:
        entry["scale"] = scaling.scale.astype("float32").tolist()
        entry["offset"] = scaling.offset.astype("float32").tolist()
    return entry
