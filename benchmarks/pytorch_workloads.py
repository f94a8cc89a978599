"""Workloads on plain PyTorch modules: pytorch-tcn and `torch.nn.LSTM`."""

from collections.abc import Callable

import pytorch_tcn
import torch
from inputs import make_batch
from measurement import Workload, measure_peak_memory
from specs import ModelSpec


def enable_fast_gpu_kernels() -> None:
    """Enable cuDNN's autotuning and TensorFloat-32. JAX uses both by default."""
    torch.backends.cudnn.benchmark = True
    torch.set_float32_matmul_precision("high")  # Convolutions and LSTMs use TensorFloat-32 by default.


def prepare_tcn_task(spec: ModelSpec, task: str, device: str = "cpu", compile_mode: str = "") -> Workload:
    """Prepare a workload on pytorch-tcn.

    Args:
        spec: The model and its input shape.
        task: "train", "predict", "stream" or "memory".
        device: The device of the weights and the inputs.
        compile_mode: The `mode` of `torch.compile`, or "" to run eagerly.

    Returns:
        The workload.
    """
    if task == "memory":
        return measure_peak_memory(lambda: prepare_tcn_task(spec, "train"))
    dilations = spec.dilations * spec.stacks
    normalization = f"{spec.normalization}_norm" if spec.normalization else None
    filters = [spec.filters] * len(dilations)
    tcn = pytorch_tcn.TCN(
        spec.features, filters, spec.kernel_size, dilations, dropout=0.0, use_norm=normalization
    )
    head = torch.nn.Linear(spec.filters, spec.horizon * spec.features or 1)
    x, y = (torch.tensor(array, device=device) for array in make_batch(spec))
    x = x.transpose(1, 2)[..., : 1 if task == "stream" else None].contiguous()

    def forward(x: torch.Tensor) -> torch.Tensor:
        features = tcn(x, inference=task == "stream")
        return head(features.transpose(1, 2) if spec.return_sequences else features[..., -1])

    if compile_mode:
        forward = torch.compile(forward, mode=compile_mode)
    return _prepare_step(torch.nn.ModuleList([tcn, head]), forward, x, y, task, spec.dtype)


def prepare_lstm_task(spec: ModelSpec, task: str, device: str = "cpu") -> Workload:
    """Prepare `task`, "train" or "predict", on an LSTM of `spec.lstm_units`. On a GPU it runs in cuDNN."""
    lstm = torch.nn.LSTM(spec.features, spec.lstm_units)
    head = torch.nn.Linear(spec.lstm_units, 1)
    x, y = (torch.tensor(array, device=device) for array in make_batch(spec))
    x = x.transpose(0, 1).contiguous()  # cuDNN's layout is time-major.

    def forward(x: torch.Tensor) -> torch.Tensor:
        features, _ = lstm(x)
        return head(features).transpose(0, 1) if spec.return_sequences else head(features[-1])

    return _prepare_step(torch.nn.ModuleList([lstm, head]), forward, x, y, task, spec.dtype)


def _prepare_step(
    module: torch.nn.Module,
    forward: Callable[[torch.Tensor], torch.Tensor],
    x: torch.Tensor,
    y: torch.Tensor,
    task: str,
    dtype: str,
) -> Workload:
    """Return a step of `task` that computes `forward(x)` in `dtype`, with the weights of `module`.

    Like Keras's `*_on_batch` methods, it copies the loss or the outputs to the host, which waits for the GPU.
    """
    if x.is_cuda:
        enable_fast_gpu_kernels()
    module.to(x.device).train(task == "train")
    optimizer = torch.optim.Adam(module.parameters(), fused=True)

    def compute_outputs() -> torch.Tensor:
        if dtype == "float32":
            return forward(x)
        with torch.autocast(x.device.type, getattr(torch, dtype)):
            return forward(x).float()

    def train_step() -> float:
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(compute_outputs().reshape(y.shape), y)
        loss.backward()
        optimizer.step()
        return loss.item()

    @torch.no_grad()
    def predict_step() -> torch.Tensor:
        return compute_outputs().cpu()

    return train_step if task == "train" else predict_step
