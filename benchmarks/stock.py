"""Published architectures, built from Keras's built-in layers."""

import keras
from keras import layers
from specs import ModelSpec


def build_wake_word_model(spec: ModelSpec) -> keras.Model:
    """Build a wake-word model on the log-mel frames of `spec`, from separable convolutions."""
    inputs = keras.Input((spec.steps, spec.features))
    separable_convs = [
        layers.SeparableConv1D(48, kernel_size, activation="relu") for kernel_size in (5, 7, 9, 9)
    ]
    strided_conv = layers.Conv1D(32, 5, strides=3, activation="relu")
    return keras.Sequential([inputs, strided_conv, *separable_convs, layers.Flatten(), layers.Dense(1)])


def build_wavenet_model(spec: ModelSpec) -> keras.Model:
    """Build the standard WaveNet of guitar amplifier models: two stacks of ten layers, with summed skips."""
    x = h = keras.Input((spec.steps, spec.features))
    skips = None
    for width in (16, 8):
        h = layers.Conv1D(width, 1, use_bias=False)(h)
        if skips is not None:
            skips = layers.Conv1D(width, 1, use_bias=False)(skips)
        for dilation in (2**i for i in range(10)):
            z = layers.Conv1D(width, 3, padding="causal", dilation_rate=dilation)(h)
            z = layers.Activation("tanh")(layers.Add()([z, layers.Conv1D(width, 1, use_bias=False)(x)]))
            skips = z if skips is None else layers.Add()([skips, z])
            h = layers.Add()([h, layers.Conv1D(width, 1)(z)])
    return keras.Model(x, layers.Conv1D(1, 1)(skips))


def build_conv1d_tcn(spec: ModelSpec) -> keras.Model:
    """Build the TCN of `spec` and its head from causal `Conv1D` layers, without normalization."""
    inputs = x = keras.Input((spec.steps, spec.features))
    for dilation in spec.dilations * spec.stacks:
        branch = x
        for _ in range(2):
            branch = layers.Conv1D(
                spec.filters, spec.kernel_size, padding="causal", dilation_rate=dilation, activation="relu"
            )(branch)
        shortcut = x if x.shape[-1] == spec.filters else layers.Conv1D(spec.filters, 1)(x)
        x = layers.ReLU()(layers.Add()([shortcut, branch]))
    return keras.Model(inputs, layers.Dense(1)(x if spec.return_sequences else x[:, -1]))
