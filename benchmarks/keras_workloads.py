"""Workloads on Keras models. Each `prepare_*` function returns a `Workload`."""

import importlib
import time
from dataclasses import replace

import keras
import numpy as np
from inputs import make_batch
from measurement import Call, CustomMeasurement, Workload, measure_peak_memory, time_call
from models import build_model
from specs import ModelSpec


def prepare_task(
    spec: ModelSpec,
    task: str,
    is_peer: bool = False,
    jit_compile: bool | str = "auto",
    on_device: bool = False,
) -> Workload:
    """Prepare a workload on a Keras model.

    Args:
        spec: The model and its input shape.
        task: "train", "predict", "eager", "first call" or "memory".
        is_peer: Whether to use keras-tcn instead of this package.
        jit_compile: The argument of `Model.compile`: XLA, or `torch.compile` on PyTorch.
        on_device: Whether the inputs are copied to the backend's device beforehand.

    Returns:
        The workload. It copies the loss or the outputs to the host, which waits for the device.
    """
    if task == "memory":
        importlib.import_module("tcn" if is_peer else "keras_tcn_layers")  # Exclude the import's memory.
        return measure_peak_memory(lambda: prepare_task(spec, "train", is_peer, jit_compile))
    if task == "first call":

        def time_first_call() -> float:
            start = time.perf_counter()
            prepare_task(spec, "train", is_peer, jit_compile)()
            return time.perf_counter() - start

        return CustomMeasurement(time_first_call)

    x, y = make_batch(spec)
    if on_device:
        if keras.backend.backend() == "torch":
            importlib.import_module("pytorch_workloads").enable_fast_gpu_kernels()
        x, y = map(keras.ops.convert_to_tensor, (x, y))
    model = build_model(spec, is_peer)
    model.compile("adam", "mse", jit_compile=jit_compile)
    if task == "train":
        return lambda: model.train_on_batch(x, y)
    if task == "predict":
        return lambda: model.predict_on_batch(x)
    return lambda: keras.ops.convert_to_numpy(model(x))


def prepare_eager_baseline(spec: ModelSpec) -> Call:
    """Prepare an eager call with a pooling layer in place of the TCN, to measure Keras's overhead."""
    x, _ = make_batch(spec)
    model = keras.Sequential(
        [keras.Input(x.shape[1:]), keras.layers.GlobalMaxPooling1D(), keras.layers.Dense(1)]
    )
    return lambda: keras.ops.convert_to_numpy(model(x))


def prepare_matmul_baseline(spec: ModelSpec, task: str) -> Workload:
    """Prepare a square matmul with as many multiply-accumulates as `task` on the full sequence of `spec`."""
    size = round(spec.full_sequence_macs ** (1 / 3))
    x = keras.random.normal([size, size])
    # Training runs three matmuls for each matmul of the forward pass.
    matmul_count = 3 if task == "train" else 1
    return CustomMeasurement(lambda: matmul_count * time_call(lambda: keras.ops.matmul(x, x)))


def prepare_stream_step(spec: ModelSpec) -> Call:
    """Prepare a `Stream` call on one sample."""
    from keras_tcn_layers import Stream

    stream = Stream(build_model(spec))
    sample = make_batch(spec)[0][:, :1]
    return lambda: stream(sample)


def prepare_backtest(spec: ModelSpec, is_peer: bool = False, jit_compile: bool = False) -> Workload:
    """Prepare 2,048 consecutive outputs: from a `Stream` or, if `is_peer`, from batches of windows."""
    sample_count = 2048 * spec.frame_step
    series = make_batch(replace(spec, steps=spec.steps + sample_count))[0][:1]
    model = build_model(spec, is_peer)
    if not is_peer:
        from keras_tcn_layers import Stream

        stream = Stream(model)
        return lambda: stream(series[:, :sample_count])
    model.compile(jit_compile=jit_compile)
    windows = np.lib.stride_tricks.sliding_window_view(series[0], spec.steps, 0).transpose(0, 2, 1)
    windows = windows[:: spec.frame_step]
    # Time 128 of the 2,048 windows, and extrapolate.
    batches = [np.ascontiguousarray(windows[start : start + 32]) for start in range(0, 128, 32)]
    model.predict_on_batch(batches[0])
    return CustomMeasurement(lambda: 16 * time_call(lambda: [model.predict_on_batch(x) for x in batches]))
