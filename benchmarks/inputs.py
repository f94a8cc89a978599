"""Random inputs for the benchmarks."""

import numpy as np
from specs import ModelSpec


def make_batch(spec: ModelSpec) -> tuple[np.ndarray, np.ndarray]:
    """Return random inputs and targets with the shapes of `spec`."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(spec.batch_size, spec.steps, spec.features)).astype("float32")
    if spec.masked:
        lengths = rng.integers(spec.steps // 2, spec.steps, (spec.batch_size, 1))
        x[np.arange(spec.steps) >= lengths] = 0
    if spec.horizon:
        return x, x[:, -spec.horizon :]
    y = x[:, :, :1] if spec.return_sequences else x[:, -1, :1]
    return (x / 10 if spec.sample_rate else x), y


def make_recording(spec: ModelSpec, extra_steps: int = 200) -> np.ndarray:
    """Return a random `(steps, features)` recording that is `extra_steps` longer than the window."""
    return np.random.default_rng(1).normal(size=(spec.steps + extra_steps, spec.features)).astype("float32")
