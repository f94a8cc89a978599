"""Models for the stream and export tests, and their expected streaming outputs."""

from itertools import pairwise

import keras
import numpy as np
from keras import layers, ops, tree

from keras_tcn_layers import TCN, ResidualBlock, WeightNormConv1D
from tests.support.oracle import build_sequential, make_random_array, randomize_weights, to_numpy

WINDOW = 16
# The name of a model whose output for one example depends on the other examples of the batch.
BATCH_DEPENDENT = "batch_dependent"


def make_tcn(sequences=False, dilations=(1, 2), **arguments):
    """Return a small `TCN`. `sequences` is its `return_sequences`."""
    return TCN(4, dilations=dilations, return_sequences=sequences, **arguments)


def build_window_model(*model_layers):
    """Build a Sequential model of `model_layers` on `(WINDOW, 3)` inputs, with random weights."""
    return build_sequential((WINDOW, 3), *model_layers)


def build_branched_model():
    """Build a model with two series inputs, a static input, a nested model and dict outputs."""
    series = keras.Input((WINDOW, 3), name="series")
    other = keras.Input((WINDOW, 2), name="other")
    static = keras.Input((2,), name="static")
    inner = keras.Sequential([make_tcn(True, (2,)), layers.Dense(2)])
    x = layers.Concatenate()([inner(series) * 2.0 + other, ops.tanh(series[..., :1])])
    last = layers.Concatenate()([make_tcn(False, (1,))(x), static, x[:, -1]])
    outputs = {"each": layers.TimeDistributed(layers.Dense(2))(x), "last": layers.Dense(3)(last)}
    return randomize_weights(keras.Model([series, other, static], outputs))


def build_conditioned_model():
    """Build a model that repeats a static input along the time axis."""
    series = keras.Input((WINDOW, 3), name="series")
    static = keras.Input((2,), name="static")
    x = layers.Concatenate(name="condition")([series, layers.RepeatVector(WINDOW)(static)])
    return randomize_weights(keras.Model([series, static], make_tcn()(x)))


def build_masked_merge_model():
    """Build a model that adds a masked branch to an unmasked one."""
    series = keras.Input((WINDOW, 3))
    x = layers.Masking()(series)
    x = layers.Add()([keras.Sequential([make_tcn(True, (1,))])(x), layers.Dense(4)(series)])
    return randomize_weights(keras.Model(series, make_tcn(True, (2,))(x)))


def build_hybrid_model():
    """Build a TCN followed by an LSTM and causal attention."""
    series = keras.Input((WINDOW, 3))
    x = layers.LSTM(4, return_sequences=True)(make_tcn(True)(series))
    return randomize_weights(keras.Model(series, layers.MultiHeadAttention(2, 2)(x, x, use_causal_mask=True)))


def build_and_call_model(*model_layers):
    """Build a window model and call it once, which creates the weights of activation layers."""
    model = build_window_model(*model_layers)
    model(make_random_array(1, WINDOW, 3))
    return randomize_weights(model)


def build_functional_model(body, steps=WINDOW, name=None):
    """Build a Functional model that applies `body` to `(steps, 3)` inputs, with random weights."""
    x = keras.Input((steps, 3))
    return randomize_weights(keras.Model(x, body(x), name=name))


def add_position_encoding(x):
    """Add a constant per window position to `x`, and apply a TCN."""
    return make_tcn()(layers.Add()([x, ops.convert_to_tensor(make_random_array(1, WINDOW, 3, seed=7))]))


class CumulativeDense(layers.Dense):
    """A `Dense` subclass that, unlike its base class, mixes time steps."""

    def call(self, x):
        return ops.cumsum(super().call(x), axis=1)


class Subclassed(keras.Model):
    """A subclassed model, which has no layer graph."""

    def __init__(self):
        super().__init__()
        self.tcn = make_tcn(True)
        self.head = layers.Dense(2)

    def call(self, x):
        return self.head(self.tcn(x))


def build_subclassed_model():
    """Build a `Subclassed` model with random weights."""
    model = Subclassed()
    model(make_random_array(1, WINDOW, 3))
    return randomize_weights(model)


CACHED_MODELS = {
    "last step": lambda: build_window_model(make_tcn(), layers.Dense(6), layers.Reshape((3, 2))),
    "sequence": lambda: build_window_model(
        layers.BatchNormalization(), make_tcn(True), layers.Dropout(0.5), layers.Softmax()
    ),
    "options": lambda: build_window_model(
        make_tcn(gated=True, separable=True, skip_sum=True, normalization="batch")
    ),
    "stock": lambda: build_window_model(
        layers.Conv1D(4, 2, padding="causal", dilation_rate=3, activation="relu"),
        layers.ZeroPadding1D((4, 0)),
        layers.DepthwiseConv1D(3, dilation_rate=2, depth_multiplier=2),
        layers.LayerNormalization(),
        layers.ZeroPadding1D((1, 0)),
        layers.SeparableConv1D(3, 2),
        WeightNormConv1D(3, 2, padding="causal"),
        ResidualBlock(2, 2, 2),
    ),
    "groups": lambda: build_window_model(
        layers.Conv1D(6, 3, padding="causal", groups=3),
        layers.Conv1D(4, 2, padding="causal", dilation_rate=6, groups=2, activation="tanh"),
    ),
    "activations": lambda: build_and_call_model(
        layers.Conv1D(4, 2, padding="causal", activation=layers.PReLU(shared_axes=[1])),
        layers.Dense(4, layers.LayerNormalization()),
        layers.Conv1D(4, 2, padding="causal", dilation_rate=6, activation=layers.Softmax(axis=2)),
        layers.Activation("glu"),
    ),
    "tokens": lambda: build_sequential((WINDOW,), layers.Embedding(5, 3, mask_zero=True), make_tcn(True)),
    "branches": build_branched_model,
    "masked merge": build_masked_merge_model,
}
# Each value is (builder, whether the stream caches more than its inputs, a regex for `Stream.reason`).
RECOMPUTING_MODELS = {
    "default dilations": (
        lambda: build_window_model(make_tcn(True, None)),
        True,
        'dilations="fit" in layer .* about',
    ),
    "masked last step": (
        lambda: build_window_model(layers.Masking(), make_tcn(name="t")),
        False,
        "'t'.*unbounded=True",
    ),
    "flatten": (
        lambda: build_window_model(make_tcn(True), layers.Flatten(), layers.Dense(2)),
        True,
        "Flatten",
    ),
    "pooling": (
        lambda: build_window_model(make_tcn(True), layers.MaxPooling1D(), make_tcn(True)),
        True,
        "padding",
    ),
    "width equals window": (
        lambda: build_window_model(layers.Dense(WINDOW), layers.GlobalAveragePooling1D()),
        True,
        "Global",
    ),
    "same": (lambda: build_window_model(make_tcn(True, padding="same")), True, "recomputing the window"),
    "bidirectional": (lambda: build_window_model(layers.Bidirectional(make_tcn())), False, "Bidirectional"),
    "over time": (
        lambda: build_window_model(make_tcn(True), layers.LayerNormalization(axis=1)),
        True,
        "LayerNormalization",
    ),
    "subclassed layer": (lambda: build_window_model(make_tcn(True), CumulativeDense(2)), True, "Cumulative"),
    "custom activation": (
        lambda: build_window_model(layers.Dense(2, lambda x: x - ops.mean(x, 1, True))),
        False,
        "Dense",
    ),
    "activation over time": (
        lambda: build_window_model(layers.Activation(layers.Lambda(lambda x: ops.cumsum(x, 1))), make_tcn()),
        False,
        "Activation",
    ),
    "dynamic length": (
        lambda: build_window_model(make_tcn(True), layers.EinsumDense("abc,cd->abd", (None, 3))),
        True,
        "EinsumDense",
    ),
    "conditioned": (build_conditioned_model, False, "'condition'"),
    "hybrid": (build_hybrid_model, True, "LSTM"),
    "subclassed model": (build_subclassed_model, False, "Subclassed"),
    "position code": (lambda: build_functional_model(add_position_encoding), False, "Add"),
    "scaled by its peak": (
        lambda: build_functional_model(lambda x: make_tcn()(x / ops.max(ops.abs(x))), name=BATCH_DEPENDENT),
        False,
        "Max",
    ),
}
UNBOUNDED_MODELS = {
    "lstm": lambda: build_sequential((None, 3), make_tcn(True), layers.LSTM(4), layers.Dense(2)),
    "masked gru": lambda: build_sequential(
        (None, 3), layers.Masking(), make_tcn(True), layers.GRU(3, return_sequences=True)
    ),
    "two masked recurrences": lambda: build_sequential(
        (None, 3),
        layers.Masking(),
        layers.LSTM(3, return_sequences=True),
        layers.GRU(2, return_sequences=True),
        make_tcn(True),
    ),
    "masked last step": lambda: build_sequential((None, 3), layers.Masking(), make_tcn()),
}


def make_series(model, steps, batch=2):
    """Return a random array for each input of `model`. Some steps are zero, for `Masking`."""
    shapes = [x.shape[1:] for x in model.inputs] if hasattr(model, "inputs") else [(WINDOW, 3)]
    arrays = []
    for seed, shape in enumerate(shapes):
        if shape == (WINDOW,):
            arrays.append(np.random.default_rng(seed).integers(0, 5, (batch, steps)))
        elif len(shape) == 1:
            arrays.append(make_random_array(batch, *shape, seed=seed))
        else:
            mask = make_random_array(batch, steps, 1, seed=9) > -0.5
            arrays.append(make_random_array(batch, steps, *shape[1:], seed=seed) * mask)
    return arrays


def slice_steps(arrays, start, stop):
    """Slice steps `start:stop` from the series in `arrays`. Static inputs are unchanged."""
    parts = [x[:, start:stop] if x.shape[1] > 2 else x for x in arrays]
    return parts if len(parts) > 1 else parts[0]


def compute_expected_stream(model, arrays, every=1, length=WINDOW):
    """Return the last output step of `model` for each full window, or for each prefix if `length` is None."""
    ends = [end for end in range(every, arrays[0].shape[1] + 1, every) if end >= (length or 0)]
    inputs = [slice_steps(arrays, end - length if length else 0, end) for end in ends]
    if length and model.name != BATCH_DEPENDENT:
        # An eager call costs about the same at any batch size, so all windows share one call.
        batch = tree.map_structure(lambda *windows: np.concatenate(windows), *inputs)
        outputs_by_head = zip(
            *(np.split(to_numpy(y), len(ends)) for y in tree.flatten(model(batch))), strict=True
        )
    else:
        outputs_by_head = [list(map(to_numpy, tree.flatten(model(x)))) for x in inputs]
    forecast_shapes = [(3, 2)]
    return [
        np.stack([y[:, -1] if y.ndim > 2 and y.shape[1:] not in forecast_shapes else y for y in outputs], 1)
        for outputs in zip(*outputs_by_head, strict=True)
    ]


def run_stream(stream, arrays, cuts):
    """Feed `arrays` to `stream` in chunks split at `cuts`, and return the outputs after the warm-up."""
    bounds = [0, *cuts, arrays[0].shape[1]]
    chunk_outputs = [
        tree.flatten(stream(slice_steps(arrays, start, stop))) for start, stop in pairwise(bounds)
    ]
    return [np.concatenate(parts, 1)[:, stream.warmup :] for parts in zip(*chunk_outputs, strict=True)]
