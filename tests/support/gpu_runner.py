"""Run TFLite models on LiteRT's GPU accelerator. It is a script, so a driver crash fails only one test."""

import sys

import numpy as np
from ai_edge_litert.compiled_model import CompiledModel
from ai_edge_litert.hardware_accelerator import HardwareAccelerator
from ai_edge_litert.options import GpuOptions, Options
from runtime import TFLiteModel


class GpuModel(TFLiteModel):
    """A `TFLiteModel` that runs on the GPU accelerator, with the CPU as a fallback."""

    def _create_interpreter(self, content, num_threads):
        super()._create_interpreter(content, num_threads)
        options = Options(
            HardwareAccelerator.GPU | HardwareAccelerator.CPU, gpu_options=GpuOptions(enforce_f32=True)
        )
        compiled = CompiledModel.from_buffer(content, options=options)
        self.compiled = compiled
        input_buffers = compiled.create_input_buffers(0)
        output_buffers = compiled.create_output_buffers(0)
        output_details = self._interpreter.get_output_details()
        self._set_tensor = lambda i, x: input_buffers[i].write(np.ascontiguousarray(x))
        self._get_tensor = lambda i: (
            output_buffers[i]
            .read(int(np.prod(output_details[i]["shape"])), output_details[i]["dtype"])
            .reshape(output_details[i]["shape"])
        )
        self._invoke_graph = lambda: compiled.run_by_index(0, input_buffers, output_buffers)
        self._buffer_counts = len(input_buffers), len(output_buffers)

    def _get_tensor_indices(self):
        return tuple(map(range, self._buffer_counts))


if __name__ == "__main__":
    for stem in sys.argv[1:]:
        model = GpuModel(f"{stem}.tflite")
        np.savez(
            f"{stem}_out.npz",
            y=model(np.load(f"{stem}.npy")),
            is_fully_accelerated=model.compiled.is_non_cpu_fully_accelerated(),
        )
