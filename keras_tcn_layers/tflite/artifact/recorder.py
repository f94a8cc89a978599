"""Execution of a stateless model with access to its intermediate tensors."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from keras_tcn_layers.runtime import Arrays, RingBuffers
from keras_tcn_layers.tflite.datasets.segments import Segments
from keras_tcn_layers.tflite.ir import flatbuffer
from keras_tcn_layers.tflite.ir.graph import Module, Tensor
from keras_tcn_layers.tflite.passes.state import add_state_io
from keras_tcn_layers.tflite.spec.stateless_model import StatelessModel

# Limits on one batch of recorded tensors, which bound the memory use.
_MAX_BATCH_VALUES = 2**22
_MAX_BATCH_CALLS = 1024


class TensorRecorder:
    """Runs a model with LiteRT's built-in kernels, preserving every intermediate tensor.

    Inputs are in the user's units: the recorder applies the audio front end and the input scalings.

    Args:
        model: The model to run.
    """

    def __init__(self, model: StatelessModel) -> None:
        self._model = model
        self._frame_buffer = model.signature.create_frame_buffer()
        graph, state_entries = add_state_io(model, grouped=False)
        self._tensor_indices = flatbuffer.get_tensor_indices(graph)
        self._interpreter = Interpreter(
            model_content=flatbuffer.serialize_module(Module(graph)),
            experimental_preserve_all_tensors=True,
            experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
        )
        self._interpreter.allocate_tensors()
        self._ring_buffers = [
            (
                self._tensor_indices[state_tensors.state_input],
                self._tensor_indices[state_tensors.state_output],
                RingBuffers([state_entry], model.signature.batch_size),
            )
            for state_tensors, state_entry in zip(model.state_tensors, state_entries, strict=True)
        ]

    def run_calls(self, arrays: Arrays) -> Iterator[int]:
        """Reset the state, and run the model on one batch.

        Args:
            arrays: One array per input.

        Yields:
            After each call, the number of windows processed so far.
        """
        signature = self._model.signature
        for _, _, ring_buffer in self._ring_buffers:
            ring_buffer.reset()
        if self._frame_buffer:
            self._frame_buffer.reset()
        step_count = signature.count_steps(arrays)
        chunk = signature.chunk or step_count
        for start in range(0, step_count, chunk):
            inputs = signature.slice_steps(arrays, slice(start, start + chunk))
            self._invoke_model(signature.select_last_window(inputs))
            yield (start + chunk) // signature.every

    def run_after_warmup(self, segments: Segments) -> Iterator[int]:
        """Run the model on each of `segments`.

        Yields:
            After each call past the warm-up, the number of windows processed since the last reset.
        """
        signature = self._model.signature
        min_steps = signature.steady_state_steps if signature.is_unbounded else 0
        for batch in segments.make_batches(min_steps, prepend_warmup=bool(signature.chunk)):
            for arrays in batch.split_into_groups(signature.batch_size):
                yield from (
                    window_count for window_count in self.run_calls(arrays) if window_count > signature.warmup
                )

    def _invoke_model(self, inputs: Arrays) -> None:
        """Run one call on `inputs`, and update the ring buffers."""
        interpreter = self._interpreter
        if self._frame_buffer:
            inputs = [self._frame_buffer(*inputs)]
        for tensor, scaling, x in zip(self._model.inputs, self._model.input_scalings, inputs, strict=True):
            if not scaling.is_identity:
                x = (x - scaling.center) * scaling.scale + scaling.shift
            interpreter.set_tensor(self._tensor_indices[tensor], tensor.quantize_values(x))
        for input_index, _, ring_buffer in self._ring_buffers:
            ring_buffer.read_taps()
            interpreter.set_tensor(input_index, ring_buffer.taps[0])
        interpreter.invoke()
        for _, output_index, ring_buffer in self._ring_buffers:
            ring_buffer.append_rows([interpreter.get_tensor(output_index)])

    def read_tensors(self, tensors: Sequence[Tensor], calls: Iterable[object]) -> Iterator[Arrays]:
        """Read the stored values of `tensors` after each call.

        Args:
            tensors: The tensors to read.
            calls: An iterable that runs the model, from `run_calls` or `run_after_warmup`.

        Yields:
            For each batch of calls, one array per tensor, with the calls along a new first axis.
        """
        indices = [self._tensor_indices[tensor] for tensor in tensors]
        values_per_call = sum(tensor.size for tensor in tensors)
        calls_per_batch = min(_MAX_BATCH_CALLS, 1 + _MAX_BATCH_VALUES // (1 + values_per_call))
        values = (list(map(self._interpreter.get_tensor, indices)) for _ in calls)
        for batch in itertools.batched(values, calls_per_batch, strict=False):
            yield [np.array(tensor_values) for tensor_values in zip(*batch, strict=True)]
