"""The GPU benchmark cases, on JAX and PyTorch. They do not need TensorFlow."""

import itertools
from dataclasses import replace

from cases import A
from specs import Case, ModelSpec, Variant

GPU_GROUP = "GPU"
# The implementations, in the order of the table's columns.
GPU_COLUMNS = ["ours on JAX", "ours on PyTorch", "Conv1D on JAX", "Conv1D on PyTorch", "pytorch-tcn", "LSTM"]
_TINY = ModelSpec(8, 2, 4, 2, 2)


def make_gpu_case(spec: ModelSpec, task: str, device: str, try_compile: bool) -> Case:
    """Return a case that compares `task` with a `Conv1D` TCN, pytorch-tcn and an LSTM.

    Args:
        spec: The model and its input shape.
        task: "train" or "predict".
        device: "cuda" or "cpu". A backend that lacks it fails, instead of using another device.
        try_compile: Whether to add variants with `torch.compile`.

    Returns:
        The case. The LSTM is a reference, because it is a different network.
    """
    # By default, the first JAX process would reserve most of the GPU's memory.
    jax = {"KERAS_BACKEND": "jax", "JAX_PLATFORMS": device, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    torch = {"KERAS_BACKEND": "torch", "KERAS_TORCH_DEVICE": device}
    keras_options = {"task": task, "on_device": True}
    torch_options = {"task": task, "device": device}

    def add_compilation(variant: Variant, setting: str, **options: bool | str) -> list[Variant]:
        # In a shared process, `torch.compile` would recompile with dynamic shapes for the second model.
        label = f"{variant.label}, {setting}"
        compiled = replace(variant, label=label, options=variant.options | options, is_isolated=True)
        return [compiled] if try_compile else []

    def make_keras_variants(name: str, **spec_changes: str) -> list[Variant]:
        function = "keras_workloads.prepare_task"
        on_jax = Variant(f"{name} on JAX", function, keras_options, jax, spec_changes)
        on_torch = Variant(f"{name} on PyTorch", function, keras_options, torch, spec_changes)
        return [on_jax, on_torch, *add_compilation(on_torch, "compiled", jit_compile=True)]

    pytorch_tcn = Variant("pytorch-tcn", "pytorch_workloads.prepare_tcn_task", torch_options, torch)
    peers = [
        *make_keras_variants("Conv1D", builtin_model="build_conv1d_tcn"),
        pytorch_tcn,
        *add_compilation(pytorch_tcn, "compiled", compile_mode="default"),
        *add_compilation(pytorch_tcn, "CUDA graphs", compile_mode="reduce-overhead"),
    ]
    lstm_changes = {"dtype": "float32"} if device == "cpu" else {}  # Most CPUs have no bfloat16 LSTM.
    lstm = Variant("LSTM", "pytorch_workloads.prepare_lstm_task", torch_options, torch, lstm_changes)
    output_name = "Whole sequence" if spec.return_sequences else "Last step"
    name = f"{output_name}, batch {spec.batch_size:,}, {spec.dtype}: {task}"
    return Case(GPU_GROUP, name, spec, make_keras_variants("ours"), peers, [lstm])


def list_gpu_cases(is_smoke_test: bool = False) -> list[Case]:
    """Return the cases on shape A or, if `is_smoke_test`, on a tiny model on the CPU without compilation."""
    spec, batch_sizes, device = (_TINY, [2], "cpu") if is_smoke_test else (A, [32, 1024], "cuda")
    combinations = itertools.product(
        ["train", "predict"], [False, True], batch_sizes, ["float32", "bfloat16"]
    )
    return [
        make_gpu_case(
            replace(spec, return_sequences=return_sequences, batch_size=batch_size, dtype=dtype),
            task,
            device,
            try_compile=not is_smoke_test,
        )
        for task, return_sequences, batch_size, dtype in combinations
    ]
