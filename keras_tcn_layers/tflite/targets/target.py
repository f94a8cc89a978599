"""The record that describes a runtime. Other code reads its fields, and never branches on the target."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

from keras_tcn_layers.errors import ExportError
from keras_tcn_layers.runtime import TFLiteModel
from keras_tcn_layers.tflite.ir.graph import Graph, Module, Op, Pass, Tensor
from keras_tcn_layers.tflite.spec.metadata import Metadata
from keras_tcn_layers.tflite.spec.quantization import ScaleSharing
from keras_tcn_layers.tflite.targets.micro import memory


@dataclass(frozen=True, kw_only=True)
class Target:
    """The capabilities, graph passes and cost parameters of a TFLite runtime.

    Attributes:
        name: The runtime's name in error messages.
        modes: The supported values of `quantize`.
        find_unsupported_op: Returns a description of an op if the runtime cannot run it, else None.
        passes: Applied in order to the converted float graph.
        passes_by_mode: Applied after `passes`, keyed by the value of `quantize`.
        final_passes: Applied after quantization, and also to a model that stays in float.
        rank_pass: Applied last, to the graph with its state. It also receives the inputs and outputs
            whose leading axes of size 1 it may change.
        has_fft: Whether the graph can compute `LogMel`. Otherwise the host computes it.
        supports_loops: Whether a long recurrence may remain a WHILE op.
        has_fast_dilation: Whether a dilated convolution is as fast as an undilated one.
        max_slices: The largest number of SLICE ops that is preferred to one GATHER.
        max_slices_by_mode: Overrides of `max_slices`, keyed by the value of `quantize`.
        baseline_sharing: The most accurate scale sharing for an integer model.
        candidate_sharings: Cheaper alternatives, cheapest first. One is selected only if its accuracy is
            close to the baseline's.
        copy_cost: The cost per invocation of one element of internal state, in multiply-accumulates.
        max_variable_bytes: The approximate size of the variables that internal state is split into.
        should_group_rings: Whether external ring buffers share input and output tensors.
        memory_model: Estimates the RAM and flash from a model, its metadata and its serialized size. If
            None, `max_ram` limits only the state.
        default_ram: If `max_ram` is not set, a stream may use this many bytes or the RAM of the
            corresponding window model, whichever is larger.
        open_interpreter: Opens a model in the runtime's interpreter, for verification in addition to
            LiteRT. Returns None if that interpreter is not installed.
    """

    name: str
    modes: tuple[str | None, ...]
    find_unsupported_op: Callable[[Op], str | None] = lambda op: None
    passes: tuple[Pass, ...] = ()
    passes_by_mode: Mapping[str | None, tuple[Pass, ...]] = field(default_factory=dict)
    final_passes: tuple[Pass, ...] = ()
    rank_pass: Callable[[Graph, Collection[Tensor]], Graph] = lambda graph, flexible_ports: graph
    has_fft: bool
    supports_loops: bool
    has_fast_dilation: bool
    max_slices: float
    max_slices_by_mode: Mapping[str | None, float] = field(default_factory=dict)
    baseline_sharing: ScaleSharing
    candidate_sharings: tuple[ScaleSharing, ...]
    copy_cost: float
    max_variable_bytes: float
    should_group_rings: bool
    memory_model: Callable[[Module, Metadata, int], memory.MicroReport] | None = None
    default_ram: float = math.inf
    open_interpreter: Callable[[bytes, Module], TFLiteModel | None] | None = None

    def validate_graph(self, graph: Graph) -> None:
        """Check that the runtime supports every op of `graph` and its subgraphs.

        Args:
            graph: The graph to check, in its final dtypes.

        Raises:
            ExportError: If an op is unsupported. The message lists each such op and its source layer.
        """
        unsupported_ops = {
            f"{description}, from {op.origin}"
            for op in graph.iter_all_ops()
            if (description := self.find_unsupported_op(op))
        }
        if unsupported_ops:
            raise ExportError(
                f"{self.name} cannot run {'; '.join(sorted(unsupported_ops))}. Replace the layers that use "
                "these ops, or omit `target` and `c_dir` to export for LiteRT."
            )
