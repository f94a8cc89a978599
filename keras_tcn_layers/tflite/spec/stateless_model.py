"""A converted model, before it has its state and metadata."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from keras_tcn_layers.graph.affine import Affine
from keras_tcn_layers.streaming.plan import RingBufferSpec
from keras_tcn_layers.tflite.ir.graph import Graph, Op, Pass, Tensor
from keras_tcn_layers.tflite.spec.quantization import ScaleSharing
from keras_tcn_layers.tflite.spec.signature import Signature


@dataclass(frozen=True)
class StateTensors:
    """The graph input and output that read and update one ring buffer."""

    ring: RingBufferSpec
    state_input: Tensor
    state_output: Tensor


@dataclass(frozen=True)
class StatelessModel:
    """A graph from the model's inputs and the ring buffers' rows to its outputs and their new rows.

    Attributes:
        input_scalings: The affine transform that the host applies to each input.
        output_scalings: The affine transform that the host applies to each output.
        cached: Whether a stream caches intermediate activations; None for a window.
        converter_metadata: The metadata that the converter wrote, such as the minimum runtime version.
        mode: The quantization mode, or None for float32.
        sharing: The limits for sharing quantization scales, or None if the graph has none.
    """

    graph: Graph
    signature: Signature
    rings: Sequence[RingBufferSpec]
    input_scalings: Sequence[Affine]
    output_scalings: Sequence[Affine]
    cached: bool | None
    converter_metadata: Mapping[str, bytes]
    mode: str | None = None
    sharing: ScaleSharing | None = None

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        """The graph inputs, excluding state inputs."""
        return self.graph.inputs[: len(self.signature.inputs)]

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        """The graph outputs, excluding state outputs."""
        return self.graph.outputs[: len(self.signature.outputs)]

    @property
    def state_tensors(self) -> list[StateTensors]:
        """The state input and output of each ring buffer."""
        taps = self.graph.inputs[len(self.inputs) :]
        new_rows = self.graph.outputs[len(self.outputs) :]
        return list(map(StateTensors, self.rings, taps, new_rows, strict=True))

    def apply_passes(self, *passes: Pass) -> StatelessModel:
        """Return a copy with `passes` applied to the graph in order."""
        graph = self.graph
        for rewrite in passes:
            graph = rewrite(graph)
        return replace(self, graph=graph)


def find_downstream_tensors(
    graph: Graph,
    starts: Iterable[Tensor],
    rings: Sequence[StateTensors],
    propagates: Callable[[Op, set[Tensor]], bool],
) -> set[Tensor]:
    """Return `starts` and the tensors reachable via `rings` or ops with `propagates(op, reachable)`."""
    reachable = set(starts)
    size = -1
    while size != len(reachable):
        size = len(reachable)
        for op in graph.ops:
            if propagates(op, reachable):
                reachable.update(op.outputs)
        reachable.update(ring.state_input for ring in rings if ring.state_output in reachable)
    return reachable
