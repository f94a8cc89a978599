"""The Keras models that are benchmarked.

This package and keras-tcn are imported on demand, so that each process loads only the one that it measures.
"""

import keras
import numpy as np
import stock
from inputs import make_recording
from specs import ModelSpec


def build_model(spec: ModelSpec, is_peer: bool = False) -> keras.Model:
    """Build the model of `spec` with this package or, if `is_peer`, with keras-tcn.

    This package keeps its weight normalization, which keras-tcn lacks.
    """
    keras.config.set_dtype_policy("float32" if spec.dtype == "float32" else f"mixed_{spec.dtype}")
    if spec.builtin_model:
        return getattr(stock, spec.builtin_model)(spec)
    options = {
        "kernel_size": spec.kernel_size,
        "dilations": spec.dilations,
        "return_sequences": spec.return_sequences,
    }
    if is_peer:
        import tcn

        layer = tcn.TCN(
            spec.filters,
            nb_stacks=spec.stacks,
            use_skip_connections=False,
            use_batch_norm=spec.normalization == "batch",
            use_layer_norm=spec.normalization == "layer",
            **options,
        )
    elif spec.horizon:
        from keras_tcn_layers import Forecaster

        layer = Forecaster(spec.horizon, spec.filters)
        layer.adapt(make_recording(spec, 4000))
    else:
        from keras_tcn_layers import TCN

        if spec.fit_dilations:
            options["dilations"] = "fit"
        layer = TCN(spec.filters, stacks=spec.stacks, normalization=spec.normalization or "weight", **options)

    layers = [keras.Input((spec.steps if spec.has_static_length else None, spec.features))]
    if spec.masked and not is_peer:  # The peers ignore masks, so they do not pay for this layer.
        layers.append(keras.layers.Masking())
    if spec.augmented:
        layers += build_augmentation(spec.sample_rate)
    if spec.sample_rate:
        layers += build_front_end(spec.sample_rate, is_peer)
    layers.append(layer)
    if not spec.horizon:
        layers.append(keras.layers.Dense(1))
    elif is_peer:
        layers.append(keras.layers.Dense(spec.horizon * spec.features))
        layers.append(keras.layers.Reshape((spec.horizon, spec.features)))
    model = keras.Sequential(layers)
    if spec.horizon and not is_peer:
        # The head is initialized to zero, in which case the converter would remove the TCN.
        layer.head.kernel.assign(keras.random.normal(layer.head.kernel.shape))
    return model


def build_front_end(sample_rate: int, is_peer: bool) -> list[keras.Layer]:
    """Return layers that compute 40 mel bands for frames of 25 ms, 10 ms apart.

    The peer uses Keras's built-in `MelSpectrogram`.
    """
    if not is_peer:
        from keras_tcn_layers import LogMel

        return [LogMel(sample_rate)]
    frame_length = sample_rate // 40
    fft_length = 1 << frame_length.bit_length()
    spectrogram = keras.layers.MelSpectrogram(
        fft_length, sample_rate // 100, frame_length, sampling_rate=sample_rate, num_mel_bins=40
    )
    return [keras.layers.Flatten(), spectrogram, keras.layers.Permute((2, 1))]


def build_augmentation(sample_rate: int) -> list[keras.Layer]:
    """Return augmentation layers for audio at `sample_rate`, or for 3-axis sensors if it is 0."""
    from keras_tcn_layers import BackgroundNoise, RandomGain, RandomRotation3D

    if not sample_rate:
        return [RandomRotation3D(20), RandomGain(3)]
    noise = np.random.default_rng(2).normal(0, 0.1, 600 * sample_rate).astype("float32")  # 10 minutes.
    return [BackgroundNoise(noise), RandomGain(6)]
