"""NumPy reference implementations, in float64 and independent of the package, and general test helpers."""

import os
import subprocess
import sys

import keras
import numpy as np
import pytest
import scipy.signal

ACTIVATIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "tanh": np.tanh,
    "linear": lambda x: x,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}


def to_numpy(x):
    """Convert a tensor of any backend to a NumPy array."""
    return keras.ops.convert_to_numpy(x)


def randomize_weights(layer, seed=0):
    """Randomize the weights of `layer` and return it. Zero biases would hide mask and state bugs."""
    rng = np.random.default_rng(seed)
    for weight in layer.weights:
        shape = tuple(weight.shape)
        if weight.name in ("gain", "gamma", "moving_variance"):
            weight.assign(rng.uniform(0.6, 1.3, shape).astype(weight.dtype))
        elif weight.name not in ("mean", "variance", "count"):
            scale = 0.3 if len(shape) < 2 else np.prod(shape[:-1]) ** -0.5
            weight.assign(rng.normal(0, scale, shape).astype(weight.dtype))
    return layer


def make_random_array(*shape, seed=0):
    """Return a float32 array of `shape` from the standard normal distribution."""
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def assert_close(actual, expected, tolerance=1e-4):
    """Assert equal shapes, and a difference of at most `tolerance * max(1, max(abs(expected)))`."""
    actual, expected = to_numpy(actual), to_numpy(expected)
    assert actual.shape == expected.shape
    scale = max(1.0, np.abs(expected).max(initial=0))
    np.testing.assert_allclose(actual, expected, atol=tolerance * scale, rtol=0, equal_nan=False)


def _get_weights(layer):
    return {weight.name: to_numpy(weight).astype("float64") for weight in layer.weights}


def _get_tap_inputs(x, kernel_size, dilation, padding):
    """Return, for each kernel tap, `x` padded and shifted to the steps that the tap reads."""
    span = (kernel_size - 1) * dilation
    left = span if padding == "causal" else span // 2
    padded = np.pad(x, [(0, 0), (left, span - left), (0, 0)])
    return [padded[:, j * dilation : j * dilation + x.shape[1]] for j in range(kernel_size)]


def compute_convolution(layer, x, dilation=1, padding="causal"):
    """Return the output of the convolution `layer` for `x`, including weight normalization."""
    weights = _get_weights(layer)
    kernel = weights["kernel"]
    if "gain" in weights:
        kernel = weights["gain"] * kernel / np.sqrt((kernel**2).sum((0, 1)))
    taps = _get_tap_inputs(x, len(kernel), dilation, padding)
    if isinstance(layer, keras.layers.DepthwiseConv1D):
        return sum(tap * k[:, 0] for tap, k in zip(taps, kernel, strict=True))
    return sum(tap @ k for tap, k in zip(taps, kernel, strict=True)) + weights.get("bias", 0)


def _apply_normalization(layer, x, step_mask, training):
    weights = _get_weights(layer)
    if isinstance(layer, keras.layers.LayerNormalization):
        mean, variance = x.mean(-1, keepdims=True), x.var(-1, keepdims=True)
    elif training:
        mean, variance = x[step_mask[..., 0]].mean(0), x[step_mask[..., 0]].var(0)
    else:
        mean, variance = weights["moving_mean"], weights["moving_variance"]
    return (x - mean) / np.sqrt(variance + 1e-3) * weights["gamma"] + weights["beta"]


def compute_tcn_sequence(tcn, x, mask=None, training=False):
    """Return the expected output of `tcn` for `x` with `return_sequences=True`, computing every step."""
    config = tcn.get_config()
    activation = ACTIVATIONS[config["activation"]]
    padding = config["padding"]
    step_mask = (np.ones(x.shape[:2], bool) if mask is None else mask)[..., None]
    if config["go_backwards"]:
        x, step_mask = x[:, ::-1], step_mask[:, ::-1]
    x = np.where(step_mask, x.astype("float64"), 0)
    skips = []
    for block, dilation in zip(tcn.blocks, list(config["dilations"]) * config["stacks"], strict=True):
        h = x
        for i in range(2):
            if config["separable"]:
                h = compute_convolution(block.depthwise[i], h, dilation, padding)
            h = compute_convolution(block.convs[i], h, dilation, padding)
            if config["normalization"] in ("batch", "layer"):
                h = _apply_normalization(block.norms[i], h, step_mask, training)
            if config["gated"]:
                a, b = np.split(h, 2, axis=-1)
                h = np.tanh(a) * ACTIVATIONS["sigmoid"](b) * step_mask
            else:
                h = activation(h) * step_mask
        skips.append(activation(h) if config["activate_branch"] else h)
        if not config["skip_sum"] or block is not tcn.blocks[-1]:
            shortcut = x if x.shape[-1] == h.shape[-1] else compute_convolution(block.projection, x)
            x = activation(skips[-1] + shortcut) * step_mask
    if not config["skip_sum"]:
        return x
    projections = iter(tcn.skip_projections)
    width = skips[-1].shape[-1]
    return (
        sum(h if h.shape[-1] == width else compute_convolution(next(projections), h) for h in skips)
        * step_mask
    )


def get_output_steps(tcn, mask):
    """Return a `(batch, steps)` one-hot array of the step that `tcn` outputs without `return_sequences`."""
    one_hot = np.zeros(mask.shape, "float32")
    for row, step_mask in zip(one_hot, mask[:, ::-1] if tcn.go_backwards else mask, strict=True):
        steps = np.flatnonzero(step_mask)
        if len(steps):
            row[steps[len(steps) // 2 if tcn.padding == "same" else -1]] = 1
    return one_hot


def compute_gradients(function, layer, x):
    """Return the gradients of `function(x)` with respect to `x` and `layer`'s weights, on any backend."""
    variables = layer.trainable_variables
    x = keras.ops.convert_to_tensor(x)
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = function(x)
        gradients = [tf.convert_to_tensor(g) for g in tape.gradient(loss, [x, *[v.value for v in variables]])]
    elif keras.backend.backend() == "jax":
        import jax

        def compute_loss(values):
            with keras.StatelessScope(list(zip(variables, values[1:], strict=True))):
                return function(values[0])

        gradients = jax.jit(jax.grad(compute_loss))([x, *[v.value for v in variables]])
    else:
        import torch

        x.requires_grad_()
        gradients = torch.autograd.grad(function(x), [x, *[v.value for v in variables]])
    return [to_numpy(g) for g in gradients]


def build_sequential(shape, *layers, seed=0, **input_arguments):
    """Build a Sequential model of `layers` on inputs of `shape`, with random weights."""
    return randomize_weights(keras.Sequential([keras.Input(shape, **input_arguments), *layers]), seed)


def run_python(*arguments, **environment):
    """Run Python with `arguments` in a subprocess, with `environment` added, and capture its output."""
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env={**os.environ, **environment})


tensorflow_only = pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="requires TensorFlow")


def compute_log_mel(audio, rate, length, step, bands, min_frequency=20, max_frequency=None):
    """Return the log-mel frames of `(batch, samples, 1)` audio, using SciPy's window and an explicit DFT."""
    fft_length = 2 ** int(np.ceil(np.log2(length)))
    starts = range(0, audio.shape[1] - length + 1, step)
    frames = np.stack([audio[:, start : start + length, 0] for start in starts], 1).astype("float64")
    bins = np.arange(fft_length // 2 + 1)
    dft_matrix = np.exp(-2j * np.pi * np.outer(np.arange(length), bins) / fft_length)
    power = abs(frames * scipy.signal.get_window("hann", length) @ dft_matrix) ** 2

    def to_mel(frequency):
        return 2595 * np.log10(1 + frequency / 700)

    corners = np.linspace(to_mel(min_frequency), to_mel(max_frequency or rate / 2), bands + 2)
    mel_filters = [
        np.interp(to_mel(bins * rate / fft_length), corners[i : i + 3], [0, 1, 0]) for i in range(bands)
    ]
    return np.log(power @ np.transpose(mel_filters) + 1e-6)


def make_test_audio(samples, batch=1, seed=0):
    """Return `(batch, samples, 1)` audio: noise plus a frequency-modulated tone, with varying amplitude."""
    rng = np.random.default_rng(seed)
    t = np.arange(samples)
    amplitude = 10 ** rng.uniform(-3, -0.8, (batch, samples // 100 + 1)).repeat(100, 1)[:, :samples]
    tone = np.sin(t + 300 * np.sin(t / 400 + rng.uniform(0, 6, (batch, 1))))
    return (amplitude * (tone + rng.normal(0, 0.5, (batch, samples))))[..., None].astype("float32")


def compute_events(scores, threshold, average=1, pause=0, ignore=(0,)):
    """Return the `(row, class)` events of a trigger on `scores`, evaluating one row at a time."""
    events = []
    disarmed = set()
    for t in range(average - 1, len(scores)):
        mean = np.mean(scores[t - average + 1 : t + 1], 0)
        disarmed = {k for k in disarmed if mean[k] >= threshold}
        best = max((k for k in range(len(mean)) if k not in ignore), key=lambda k: mean[k])
        if mean[best] >= threshold and best not in disarmed and (not events or t - events[-1][0] > pause):
            events.append((t, best))
            disarmed.add(best)
    return events
