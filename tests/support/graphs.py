"""Random models from every layer type that a stream supports, and their expected streaming outputs."""

import keras
import numpy as np
from hypothesis import strategies as st
from keras import layers, ops

from keras_tcn_layers import TCN, LogMel
from tests.support.oracle import make_random_array, randomize_weights, to_numpy

INPUT_NAMES = ("temp", "hum")


def add_random_stage(rng, x, unbounded):
    """Apply a random layer or group of layers to `x`. Raises `ValueError` if the shapes are incompatible."""

    def choose_one(*options):
        return options[rng.integers(len(options))]

    kernel_size = choose_one(1, 2, 3, 4)
    width = choose_one(2, 4)
    activation = choose_one("tanh", "relu", None)
    stride, dilation = choose_one((1, 1), (1, 1), (1, 2), (1, 3), (2, 1), (3, 1))
    padding = choose_one("causal", "valid") if unbounded else choose_one("causal", "valid", "same")
    builtin_padding = "valid" if padding == "causal" else padding
    conv_options = {"strides": stride, "dilation_rate": dilation}

    def apply_tcn(x, padding="causal", width=width):
        dilations = choose_one((1,), (1, 2), (2, 3), (1, 2, 4))
        options = {
            "gated": choose_one(False, False, True),
            "skip_sum": choose_one(False, False, True),
            "padding": padding,
        }
        return TCN(width, choose_one(2, 3), dilations, return_sequences=True, **options)(x)

    def apply_u_net(x):
        downsampled = apply_tcn(layers.Conv1D(width, 2, strides=2, padding=choose_one("causal", "same"))(x))
        upsampled = choose_one(
            layers.UpSampling1D(2), layers.Conv1DTranspose(2, choose_one(2, 3, 4), 2, "same")
        )(downsampled)
        return layers.Concatenate()([x, upsampled[:, : x.shape[1] - upsampled.shape[1] or None]])

    def apply_2d_stage(x):
        """Apply two 2D layers over time and frequency, between reshapes."""
        bins = choose_one(1, x.shape[-1], x.shape[-1])
        x = choose_one(
            layers.Reshape((-1, bins, x.shape[-1] // bins)), lambda x: ops.expand_dims(x, choose_one(2, 3))
        )(x)
        for _ in range(2):
            x = apply_2d_layer(x)
        x = choose_one(lambda x: x, layers.Permute((1, 3, 2)), layers.BatchNormalization())(x)
        feature_shape = (x.shape[2] * x.shape[3],)
        if unbounded or choose_one(True, False):
            return layers.Reshape((-1, *feature_shape))(x)
        return ops.reshape(x, (-1, x.shape[1], *feature_shape))

    def apply_2d_layer(x):
        kernel_shape = (choose_one(1, 2, 3), choose_one(1, 2, x.shape[2]))
        step = choose_one(1, 2)
        stride_options = choose_one({}, {"strides": step}, {"dilation_rate": (choose_one(1, 2), step)})
        options = {"padding": builtin_padding, "activation": activation, **stride_options}
        return choose_one(
            lambda: layers.Conv2D(width, kernel_shape, **options),
            lambda: layers.Conv2D(
                4, kernel_shape, (choose_one(1, 2), step), builtin_padding, groups=choose_one(1, x.shape[-1])
            ),
            lambda: layers.DepthwiseConv2D(kernel_shape, depth_multiplier=choose_one(1, 2), **options),
            lambda: layers.SeparableConv2D(width, kernel_shape, **options),
            lambda: choose_one(layers.MaxPooling2D, layers.AveragePooling2D)(
                kernel_shape, (choose_one(1, 2), step), builtin_padding
            ),
            lambda: layers.Cropping2D(((choose_one(0, 2), 0), (choose_one(0, 1), 0))),
            lambda: keras.Sequential([layers.ZeroPadding2D(((2, 0), (step, 1))), layers.Conv2D(2, 3)]),
        )()(x)

    def apply_spectrogram(x):
        mode = choose_one("magnitude", "psd", "stft")
        return layers.STFTSpectrogram(mode, 4, choose_one(1, 2, 3), padding=builtin_padding)(x)

    stage_builders = [
        *[lambda: apply_2d_stage(x)] * 3,
        lambda: apply_spectrogram(x),
        lambda: LogMel(8000, 8, choose_one(1, 3, 9), bands=2)(x[..., :1] + 0.5) / 8,
        lambda: apply_tcn(x, "same" if padding == "same" else "causal"),
        lambda: layers.Conv1D(width, kernel_size, padding=padding, activation=activation, **conv_options)(x),
        lambda: layers.Conv1D(
            4, kernel_size, padding=padding, groups=choose_one(1, 2, x.shape[-1]), **conv_options
        )(x),
        lambda: layers.SeparableConv1D(
            width, kernel_size, padding=builtin_padding, activation=activation, **conv_options
        )(x),
        lambda: layers.DepthwiseConv1D(
            kernel_size, padding=builtin_padding, depth_multiplier=choose_one(1, 2), **conv_options
        )(x),
        lambda: choose_one(layers.MaxPooling1D, layers.AveragePooling1D)(
            kernel_size, stride, builtin_padding
        )(x),
        lambda: layers.Cropping1D((choose_one(1, 3), choose_one(0, 2)))(x),
        lambda: layers.Conv1D(width, kernel_size + 1)(layers.ZeroPadding1D((kernel_size, 0))(x)),
        lambda: layers.Add()([x, apply_tcn(x, width=x.shape[-1])]),
        lambda: layers.ReLU()(layers.BatchNormalization()(layers.Dense(width)(x))),
        lambda: x[:, 1::2] * 2,
        lambda: choose_one(layers.GRU, layers.LSTM, layers.SimpleRNN)(width, return_sequences=True)(x),
    ]
    window_only_builders = [
        lambda: layers.ZeroPadding1D((choose_one(0, 2), choose_one(0, 1)))(x),
        lambda: layers.UpSampling1D(choose_one(2, 3))(x),
        lambda: layers.Conv1DTranspose(
            width, kernel_size, choose_one(1, 2, 3), builtin_padding, activation=activation
        )(x),
        lambda: apply_u_net(x),
        lambda: x - ops.mean(x, 1, keepdims=True),
        lambda: layers.Bidirectional(choose_one(layers.GRU, layers.LSTM)(2, return_sequences=True))(x),
        lambda: layers.GRU(width, go_backwards=True, return_sequences=True)(x),
    ]
    if not unbounded:
        stage_builders += window_only_builders
    return choose_one(*stage_builders)()


def generate_model(seed, unbounded=False):
    """Return a random model for `seed`, and valid `Stream` arguments for it."""
    rng = np.random.default_rng(seed)
    steps = int(rng.integers(48, 64) if unbounded else rng.integers(8, 48))
    if rng.random() < 0.3:  # Dict inputs, which Keras sorts by key.
        x = {name: keras.Input((steps, 1), name=name) for name in INPUT_NAMES}
        y = layers.Concatenate()(list(x.values()))
    else:
        x = y = keras.Input((steps, 2))
    if rng.random() < 0.4:
        y = layers.Masking()(y)
    remaining_stages = rng.integers(1, 5)
    while remaining_stages:
        try:
            candidate = add_random_stage(rng, y, unbounded)
        except ValueError:
            continue
        if 2 <= candidate.shape[1] <= 100 and candidate.shape[2]:
            y = candidate
            remaining_stages -= 1
    heads = [lambda y: y, lambda y: y, lambda y: y[:, -1], TCN(3, dilations=(1, 2)), layers.LSTM(2)]
    if not unbounded:
        heads += [layers.GlobalAveragePooling1D(), layers.Flatten(), lambda y: y[:, 0]]
    model = randomize_weights(keras.Model(x, heads[rng.integers(len(heads))](y)), seed)
    span = int(rng.integers(1, min(y.shape[1], 4) + 1))
    options = {"span": span, "delay": int(rng.integers(0, min(y.shape[1] - span, 5) + 1))}
    if not unbounded:
        return model, options | {"every": int(rng.choice([1, 1, 2, 3, 4, 6, 50]))}
    total_stride = 1
    for operation in model.operations:
        total_stride *= getattr(operation, "strides", [getattr(operation, "frame_step", 1)])[0]
    total_stride *= 2 ** sum(type(operation).__name__ == "Multiply" for operation in model.operations)
    return model, options | {"every": total_stride * int(rng.choice([1, 2])), "unbounded": True}


def make_recording(steps, batch=2):
    """Return a random two-channel recording in which some steps are zero, for `Masking`."""
    return make_random_array(batch, steps, 2) * (make_random_array(batch, steps, 1, seed=9) > -0.8)


def to_model_inputs(model, x):
    """Convert the two-channel recording `x` to the input structure of `model`."""
    return {name: x[..., i : i + 1] for i, name in enumerate(INPUT_NAMES)} if len(model.inputs) > 1 else x


def run_generated_stream(stream, model, x, cuts):
    """Feed `x` to `stream` in chunks split at `cuts`, and return the outputs after the warm-up."""
    outputs = [stream(to_model_inputs(model, chunk)) for chunk in np.split(x, cuts, 1)]
    return np.concatenate(outputs, 1)[:, stream.warmup :]


def compute_expected_outputs(model, x, every, delay, span, unbounded=False):
    """Return the expected outputs for each full window of `x`; if `unbounded`, the last two prefixes."""
    steps = model.inputs[0].shape[1]
    ends = range(every, x.shape[1] + 1, every)
    if unbounded:
        ends = [end for end in ends if end >= steps][-2:]
        outputs = [
            to_numpy(
                model.call(
                    keras.tree.map_structure(ops.convert_to_tensor, to_model_inputs(model, x[:, :end]))
                )
            )
            for end in ends
        ]
    else:
        windows = [x[:, end - steps : end] for end in ends if end >= steps]
        outputs = np.split(to_numpy(model(to_model_inputs(model, np.concatenate(windows)))), len(windows))
    return np.concatenate(
        [y[:, None] if y.ndim == 2 else y[:, -delay - span : -delay or None] for y in outputs], 1
    )


seeds = st.integers(0, 10**6)
cuts = st.lists(st.integers(0, 100), max_size=2).map(sorted)
