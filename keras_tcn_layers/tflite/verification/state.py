"""Checks of a streaming model's state that a comparison of its steady-state outputs does not cover."""

from collections import deque
from dataclasses import replace

import numpy as np

from keras_tcn_layers.errors import ExportError
from keras_tcn_layers.runtime import Arrays, Runner
from keras_tcn_layers.tflite.artifact.builder import Artifact, HostOptions, build_artifact
from keras_tcn_layers.tflite.artifact.recorder import TensorRecorder
from keras_tcn_layers.tflite.datasets.segments import Batch
from keras_tcn_layers.tflite.spec.signature import Signature
from keras_tcn_layers.tflite.spec.stateless_model import StatelessModel
from keras_tcn_layers.types import TIME_AXIS

# The maximum number of state values that may be copied while one window is fed to a model.
_MAX_COPIED_VALUES = 2**31
_CALLS_AFTER_RESET = 8
_CALLS_WITH_FULL_STATE = 32


def check_reset(runner: Runner, signature: Signature, batch: Batch, runtime_name: str) -> None:
    """Check that the outputs after a reset do not depend on the inputs before it.

    Only the outputs during the warm-up would differ, and the comparison with Keras skips those.

    Args:
        runner: The streaming TFLite model.
        signature: Its inputs and outputs.
        batch: Test inputs.
        runtime_name: The name of the interpreter, for the error message.

    Raises:
        ExportError: If the state persists across a reset.
    """
    results = []
    for first_call in (_CALLS_AFTER_RESET, 3 * _CALLS_AFTER_RESET):
        runner.run(_slice_calls(signature, batch, first_call, _CALLS_AFTER_RESET))
        runner.reset()
        results.append(runner.run(_slice_calls(signature, batch, 0, _CALLS_AFTER_RESET)))
    if not all(np.array_equal(a, b, equal_nan=True) for a, b in zip(*results, strict=True)):
        raise ExportError(
            f"On {runtime_name}, the TFLite model's state survives a reset. Pass state='external'."
        )


def is_too_long_to_fill(artifact: Artifact) -> bool:
    """Return whether `artifact` has an internal state that is too slow to fill by calling the model.

    Each call copies the whole state, so the time is quadratic in the window length.
    """
    signature = artifact.model.signature
    if artifact.metadata["kind"] != "internal":
        return False
    call_count = (signature.window or signature.receptive_field) // (signature.chunk or 1)
    state_size = signature.batch_size * sum(ring.length * ring.width for ring in artifact.model.rings)
    return call_count * state_size > _MAX_COPIED_VALUES


def check_variables(artifact: Artifact, batch: Batch) -> None:
    """Check that state variables behave like the host's ring buffers, starting from the same full state.

    Args:
        artifact: A TFLite model with internal state.
        batch: Test inputs.

    Raises:
        ExportError: If the outputs with internal and with external state differ.
    """
    model = artifact.model
    warmup_call_count = max(-(-ring.length // ring.rows) for ring in model.rings)
    warmup_inputs = _slice_calls(model.signature, batch, 0, warmup_call_count)
    external_runner = build_artifact(model, HostOptions()).create_runner()
    external_runner.run(warmup_inputs)
    host_options = replace(artifact.host_options, initial_state=_compute_state(model, warmup_inputs))
    internal_runner = build_artifact(model, host_options).create_runner()
    inputs = _slice_calls(model.signature, batch, warmup_call_count, _CALLS_WITH_FULL_STATE)
    tolerance = 1e-2 if model.mode else 1e-4
    if artifact.metadata["integer"]:
        tolerance = 0.1  # The recorder's kernels may round an integer state differently.
    for actual, expected in zip(internal_runner.run(inputs), external_runner.run(inputs), strict=True):
        if not np.allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max(), equal_nan=True):
            raise ExportError(
                "On LiteRT, the TFLite model's variables do not keep its state. Pass state='external'."
            )


def _slice_calls(signature: Signature, batch: Batch, first_call: int, call_count: int) -> Arrays:
    """Return the inputs of `call_count` calls from `first_call`, repeating the first series of `batch`."""
    chunk = signature.chunk or 1
    steps = np.arange(first_call * chunk, (first_call + call_count) * chunk) % batch.step_count
    return signature.slice_steps(batch.split_into_groups(signature.batch_size)[0], steps)


def _compute_state(model: StatelessModel, arrays: Arrays) -> Arrays:
    """Return the rows of each ring buffer of `model` after the inputs `arrays`, oldest first."""
    recorder = TensorRecorder(model)
    state_outputs = [tensors.state_output for tensors in model.state_tensors]
    histories = [deque[np.ndarray](maxlen=ring.length) for ring in model.rings]
    for values in recorder.read_tensors(state_outputs, recorder.run_calls(arrays)):
        for history, rows_by_call in zip(histories, values, strict=True):
            history.extend(rows_by_call)
    return [
        np.concatenate(history, TIME_AXIS)[:, :, -ring.length :]
        for history, ring in zip(histories, model.rings, strict=True)
    ]
