"""Export firmware sources, and run them as a shared library against a stub of TFLite Micro."""

import ctypes
import re
import subprocess

import numpy as np
from keras import layers

from keras_tcn_layers import export_tflite
from keras_tcn_layers.tflite.ir import flatbuffer
from keras_tcn_layers.tflite.ir.graph import Module
from tests.support.models import make_tcn
from tests.support.oracle import build_sequential, make_random_array
from tests.support.paths import HOSTS_DIRECTORY
from tests.support.toolchains import require_tools

# Must be escaped in C, Java and JSON string literals.
NAME_WITH_SPECIAL_CHARACTERS = 'a*"; ??! \\ é'
RECORDING = make_random_array(400, 3)
OK, NOT_STARTED, NO_ARENA, WRONG_FLAGS, FAILED, WRONG_OUTPUT, BAD_INPUT = range(7)
TFLITE_TYPE_CODES = {"float32": 1, "int32": 2, "int16": 7, "int8": 9}


class Tensor(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("bytes", ctypes.c_size_t), ("type", ctypes.c_int))


class Board:
    """A firmware directory built as a shared library. `corrupt_graph` simulates a faulty runtime."""

    def __init__(self, directory, flags=("-DTF_LITE_STATIC_MEMORY",), corrupt_graph=None):
        require_tools("gcc", "g++")
        resolver_methods = {
            name
            for path in directory.glob("*_ops.h")
            for name in re.findall(r"resolver\.(\w+)", path.read_text())
        }
        flags = [*flags, "-O1", "-fPIC", "-Wall", "-Wextra", "-Werror", "-I", HOSTS_DIRECTORY]
        flags += [f"-D{method}=Add" for method in resolver_methods]
        subprocess.run(
            ["gcc", "-std=c11", "-c", *flags, HOSTS_DIRECTORY / "stand_in.c", *directory.glob("*.c")],
            cwd=directory,
            check=True,
        )
        sources = [*directory.glob("*.cpp"), *directory.glob("*.o")]
        library_path = directory / "board.so"
        subprocess.run(["g++", "-std=c++17", "-shared", *flags, *sources, "-o", library_path], check=True)
        self.library = ctypes.CDLL(library_path)
        self.directory = directory
        self.corrupt_graph = corrupt_graph
        self.models = {}
        self.library.tcn_message.restype = ctypes.c_char_p
        pointer, integer = ctypes.c_void_p, ctypes.c_int
        self.callbacks = {
            "open": ctypes.CFUNCTYPE(integer, pointer)(self.open_model),
            "invoke": ctypes.CFUNCTYPE(integer, pointer)(self.invoke_model),
            "tensor": ctypes.CFUNCTYPE(pointer, pointer, integer, integer)(self.get_tensor_address),
        }
        for name, callback in self.callbacks.items():
            pointer.in_dll(self.library, f"stand_in_{name}").value = ctypes.cast(callback, pointer).value

    def open_model(self, address):
        from tflite_micro.python.tflite_micro.runtime import Interpreter

        for header in self.directory.glob("*.h"):
            size_match = re.search(r"_DATA_SIZE (\d+)", header.read_text())
            if not size_match:
                continue
            if ctypes.addressof(ctypes.c_char.in_dll(self.library, f"{header.stem}_data")) == address:
                module = flatbuffer.parse_module(ctypes.string_at(address, int(size_match[1])))
        graph = self.corrupt_graph(module.main) if self.corrupt_graph else module.main
        arrays = [[np.zeros(x.shape, x.dtype) for x in group] for group in (graph.inputs, graph.outputs)]
        tensors = [
            [Tensor(x.ctypes.data, x.nbytes, TFLITE_TYPE_CODES[x.dtype.name]) for x in group]
            for group in arrays
        ]
        interpreter = Interpreter.from_bytes(flatbuffer.serialize_module(Module(graph)), arena_size=10**6)
        self.models[address] = (interpreter, arrays, tensors)
        return 0

    def invoke_model(self, address):
        interpreter, (inputs, outputs), _ = self.models[address]
        for i, x in enumerate(inputs):
            interpreter.set_input(x, i)
        interpreter.invoke()
        for i, y in enumerate(outputs):
            y[...] = interpreter.get_output(i)
        return 0

    def get_tensor_address(self, address, is_output, index):
        return ctypes.addressof(self.models[address][2][is_output][index])

    def step(self, name, x, output_template):
        """Call `<name>_step` on `x`, and return its status and an output shaped like `output_template`."""
        x, y = np.ascontiguousarray(x, "float32"), np.zeros(output_template.shape, "float32")
        return self.library[f"{name}_step"](ctypes.c_void_p(x.ctypes.data), ctypes.c_void_p(y.ctypes.data)), y


def export_firmware(directory, model=None, stem="model", **options):
    model = model or build_sequential((16, 3), layers.Rescaling(0.5, 0.2), make_tcn(), layers.Dense(2))
    options = {
        "quantize": "int8",
        "calibration": RECORDING,
        "c_dir": directory / "c",
        "verbose": False,
    } | options
    return export_tflite(model, directory / f"{stem}.tflite", **options)
