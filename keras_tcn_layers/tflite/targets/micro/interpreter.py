"""Execution of a TFLite model in the `tflite-micro` Python interpreter."""

import importlib.util
import subprocess
import sys
from collections.abc import Sequence

from keras_tcn_layers.errors import ExportError
from keras_tcn_layers.runtime import TFLiteModel
from keras_tcn_layers.tflite.ir.graph import Module
from keras_tcn_layers.tflite.targets.micro.memory import compute_desktop_arena_size

_TRIAL_SCRIPT = """
import sys
import numpy
from tflite_micro.python.tflite_micro.runtime import Interpreter

arena_size, input_count = map(int, sys.argv[1:])
interpreter = Interpreter.from_bytes(sys.stdin.buffer.read(), arena_size=arena_size)
for i in range(input_count):
    details = interpreter.get_input_details(i)
    interpreter.set_input(numpy.zeros(details["shape"], details["dtype"]), i)
interpreter.invoke()
"""


class MicroModel(TFLiteModel):
    """A `TFLiteModel` that runs in the `tflite-micro` interpreter.

    Args:
        content: The bytes of the TFLite model.
        arena_size: The arena size in bytes, at least the report's `arena_size_desktop`.
    """

    def __init__(self, content: bytes, arena_size: int) -> None:
        self._arena_size = arena_size
        super().__init__(content)

    def _create_interpreter(self, content: bytes, num_threads: int) -> None:
        from tflite_micro.python.tflite_micro.runtime import Interpreter

        self._interpreter = micro = Interpreter.from_bytes(content, arena_size=self._arena_size)
        self._set_tensor = lambda index, x: micro.set_input(x.copy(), index)
        self._get_tensor = lambda index: micro.get_output(index).copy()
        self._invoke_graph = micro.invoke

    def _get_tensor_indices(self) -> tuple[Sequence[int], Sequence[int]]:
        state_count = len(self.metadata["state"])
        monitor_count = len(self.metadata.get("monitors", []))
        return range(len(self.inputs) + state_count), range(len(self.outputs) + state_count + monitor_count)

    def _reset_variables(self) -> None:
        self._interpreter.reset()


def open_if_installed(content: bytes, module: Module) -> MicroModel | None:
    """Open a model in the `tflite-micro` interpreter, after a trial invocation in a subprocess.

    Args:
        content: The bytes of the TFLite model.
        module: The same model in parsed form, used to compute the arena size.

    Returns:
        The model, or None if `tflite-micro` is not installed.

    Raises:
        ExportError: If the interpreter cannot load or invoke the model.
    """
    if not importlib.util.find_spec("tflite_micro"):
        return None
    arena_size = compute_desktop_arena_size(module)
    # TFLite Micro reports the cause of a failure only on stderr, and may abort the process.
    command = [sys.executable, "-P", "-c", _TRIAL_SCRIPT, str(arena_size), str(len(module.main.inputs))]
    result = subprocess.run(command, input=content, capture_output=True)
    if result.returncode:
        error_log = " ".join(result.stderr.decode(errors="replace").split("Traceback")[0].split())
        raise ExportError(
            f"TFLite Micro cannot run this model: {error_log[:300] or 'the interpreter crashed'}. "
            "Replace the layer that uses the failing op, or use target='litert'."
        )
    return MicroModel(content, arena_size)
