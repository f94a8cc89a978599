"""Export of models that contain `LogMel`.

LiteRT computes the layer inside the TFLite model. TFLite Micro has no FFT, so there the generated firmware
computes it, and the TFLite model receives frames.

In float32, an FFT's rounding error is proportional to the amplitude of the whole frame, so the logarithm of
a quiet band next to a loud tone can have a large error. The Keras reference therefore computes its FFT in
float64, as LiteRT and `TFLiteModel` do. This module separately bounds the difference between the float32
layer, as it was trained, and that reference, on linear amplitudes.
"""

from typing import override

import keras
import numpy as np
from keras import layers, ops

from keras_tcn_layers.errors import ExportError
from keras_tcn_layers.graph.audio import find_log_mel_consumers, find_log_mel_layers
from keras_tcn_layers.graph.keras_graph import Call, KerasGraph
from keras_tcn_layers.layers.backend_ops import enable_float64_fft
from keras_tcn_layers.layers.log_mel import LogMel
from keras_tcn_layers.layers.pcm import MAX_AMPLITUDE
from keras_tcn_layers.runtime import LogMelSpec
from keras_tcn_layers.tflite.artifact.builder import Artifact
from keras_tcn_layers.tflite.codegen.c_sources import CFragment
from keras_tcn_layers.tflite.codegen.front_end import format_front_end
from keras_tcn_layers.tflite.conversion.device import use_cpu
from keras_tcn_layers.tflite.conversion.prepare import HostedFrontEnd
from keras_tcn_layers.tflite.datasets.distribution_checks import SKIP_CHECK_HINT
from keras_tcn_layers.tflite.datasets.loader import LabelledData
from keras_tcn_layers.tflite.datasets.segments import Recordings
from keras_tcn_layers.tflite.datasets.training_statistics import StatisticsProbe, has_augmentation
from keras_tcn_layers.tflite.extensions.base import Extension
from keras_tcn_layers.tflite.options import ExportOptions
from keras_tcn_layers.tflite.spec.metadata import SelfTest, UserMetadata
from keras_tcn_layers.tflite.spec.signature import Signature
from keras_tcn_layers.tflite.verification.evaluation import EvaluationSet

# The maximum error of a band's amplitude, relative to the amplitude of its frame.
_MAX_AMPLITUDE_ERROR = 1e-5
# The number of frames on which that error is measured.
_FRAME_COUNT = 512
_PCM_GAIN = 2**15
# Layers that are the identity at inference, and may therefore precede a `LogMel` that the host computes.
# `KerasGraph` already omits this package's augmentation layers.
_IDENTITY_LAYERS = (layers.Dropout, layers.GaussianDropout, layers.GaussianNoise, layers.Identity)


class AudioExtension(Extension):
    """Validates audio data for a model with `LogMel`, and moves that layer to the firmware on Micro."""

    @property
    @override
    def is_active(self) -> bool:
        return bool(find_log_mel_layers(self.graph.model))

    @override
    def find_hosted_front_end(self) -> HostedFrontEnd | None:
        return _find_hosted_front_end(self.graph, self.options)

    @override
    def validate_data(self, signature: Signature, data: LabelledData, argument_name: str) -> None:
        subject = f"the {argument_name} data"
        input_layers = [layer for layer in self._input_layers if layer.compute_dtype == "float32"]
        if self.options.check_data:
            if input_layers:
                _check_audio_amplitude(data.recordings, subject)
            # Added noise raises the statistics as a gain would, and `fit` has already rejected PCM.
            if not has_augmentation(self.graph.model):
                _check_pcm_gain(self.graph.model, data.recordings, subject)
        if argument_name == "calibration":
            for layer in input_layers:
                _check_fft_rounding(layer, data.recordings)

    @override
    def get_metadata(self, keras_outputs: EvaluationSet | None) -> UserMetadata:
        has_float_audio = self._input_layers and "float" in self.graph.inputs[0].dtype
        return UserMetadata(sound=True) if has_float_audio else UserMetadata()

    @override
    def generate_c_sources(self, name: str, artifact: Artifact, self_test: SelfTest) -> CFragment:
        metadata = artifact.metadata
        spec = LogMelSpec(**metadata["front_end"])
        call_samples = metadata["chunk"] or metadata["window"] or 0
        first_end = spec.get_first_frame_end(metadata["window"]) if metadata["chunk"] else spec.frame_length
        return CFragment(
            format_front_end(name, spec, call_samples, first_end, self_test),
            host_name="tcn_host_sound",
            example_template="example_sound.cpp.in",
            input_size=call_samples,
        )

    @property
    def _input_layers(self) -> list[LogMel]:
        """The `LogMel` layers that read the model's first input directly."""
        return find_log_mel_consumers(self.graph, self.graph.inputs[0])


def resolve_sample_rate(model: keras.Model, sample_rate: float | None) -> float | None:
    """Determine the sample rate of an export.

    Args:
        model: The user's model.
        sample_rate: The `sample_rate` argument of the export.

    Returns:
        The rate of the model's `LogMel` layers if they share one, and otherwise `sample_rate`.

    Raises:
        ExportError: If `sample_rate` differs from the rate of those layers.
    """
    rates = {layer.sample_rate for layer in find_log_mel_layers(model)}
    if len(rates) != 1:
        return sample_rate
    [rate] = rates
    if sample_rate not in (None, rate):
        raise ExportError(
            f"The model's LogMel is configured for {rate:g} Hz. Received: sample_rate={sample_rate!r}. "
            "Omit `sample_rate`."
        )
    return rate


def _find_hosted_front_end(graph: KerasGraph, options: ExportOptions) -> HostedFrontEnd | None:
    """Return the `LogMel` front end of `graph` if the host must compute it for `options.target`."""
    log_mels = find_log_mel_layers(graph.model)
    if not log_mels or options.target.has_fft:
        return None
    subject = f"{options.target.name} has no FFT for layer '{log_mels[0].name}', so the firmware computes it"
    if not options.c_dir:
        raise ExportError(f"{subject}. Pass `c_dir` (--c-dir), or omit `target` to export for LiteRT.")
    if options.android_dir:
        raise ExportError(
            f"{subject}, but an Android app needs a TFLite model that contains the layer. Export twice: "
            "once with `c_dir`, and once with `android_dir`."
        )
    calls = _find_front_end_calls(graph)
    if calls is None or len(log_mels) > 1:
        raise ExportError(
            f"{subject}. This requires a Sequential or Functional model with one input, read by only one "
            "plain LogMel. Move other preprocessing after that layer or out of the model, or export for "
            "LiteRT."
        )
    front_end = calls[-1].operation.front_end
    if options.batch_size > 1:
        raise ExportError(
            f"{subject}, for one series. Received: batch_size={options.batch_size}. Pass batch_size=1."
        )
    if options.streaming and options.every % front_end.frame_step:
        raise ExportError(
            f"{subject}, one frame for each {front_end.frame_step} samples. Received: every={options.every}. "
            f"Pass a multiple of {front_end.frame_step}, or omit `every`."
        )
    return HostedFrontEnd(front_end, len(calls))


def _find_front_end_calls(graph: KerasGraph) -> tuple[Call, ...] | None:
    """Return the chain of calls from the only input of `graph` through a `LogMel`, or None."""
    calls: list[Call] = []
    tensors = graph.inputs
    while len(tensors) == 1 and tensors[0] not in graph.outputs and len(graph.get_consumers(tensors[0])) == 1:
        [call] = graph.get_consumers(tensors[0])
        calls.append(call)
        if type(call.operation) is LogMel:
            return tuple(calls)
        if type(call.operation) not in _IDENTITY_LAYERS or call.kwargs.get("training"):
            break
        tensors = call.outputs
    return None


def compute_amplitude_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """Compute the largest error of a band's amplitude, relative to the amplitude of its frame.

    Args:
        actual: Log-power frames of shape `(..., bands)`.
        expected: The same frames, computed with a float64 FFT.

    Returns:
        The largest relative error. An amplitude is the square root of a power.
    """
    actual, expected = (np.exp(x.astype("float64") / 2) for x in (actual, expected))
    return float((np.abs(actual - expected) / np.linalg.norm(expected, axis=-1, keepdims=True)).max())


@use_cpu()
def _check_fft_rounding(layer: LogMel, recordings: Recordings) -> None:
    """Raise an `ExportError` if `layer` differs from its float64 FFT on frames sampled from `recordings`."""
    windows = recordings.get_full_segments().sample_windows(layer.frame_length, _FRAME_COUNT)
    samples = windows.make_batches()[-1].arrays[0]
    actual = ops.convert_to_numpy(layer(samples))
    with enable_float64_fft():
        expected = ops.convert_to_numpy(layer(samples))
    if (error := compute_amplitude_error(actual, expected)) > _MAX_AMPLITUDE_ERROR:
        raise ExportError(
            f"In Keras, the bands of layer '{layer.name}' have an error of {error:.2g} relative to their "
            f"frame's amplitude, and rounding explains at most {_MAX_AMPLITUDE_ERROR:g}, so the TFLite model "
            "would differ. Check that the layer computes the same function as `LogMel`, in float32."
        )


def _check_audio_amplitude(recordings: Recordings, subject: str) -> None:
    """Raise an `ExportError` if `recordings` are not scaled to ±1, as WAV files and firmware PCM are."""
    samples = recordings.get_rows(0)
    if (peak := max(float(samples.max()), -float(samples.min()))) > MAX_AMPLITUDE:
        raise ExportError(
            f"In {subject}, the audio has a peak amplitude of {peak:,.0f}, and LogMel expects values within "
            "±1. Divide 16-bit PCM by 32,768, for training too, or read WAV files with `read_recordings`. "
            f"{SKIP_CHECK_HINT}"
        )


def _check_pcm_gain(model: keras.Model, recordings: Recordings, subject: str) -> None:
    """Raise an `ExportError` if the statistics in `model` are those of `recordings` as unscaled PCM.

    Args:
        model: The user's model.
        recordings: Audio within ±1.
        subject: The name of `recordings` in the error message.
    """
    probe = StatisticsProbe(model, recordings)
    layer = probe.hidden_layer
    if layer is None:
        return
    amplified_windows = [
        x * _PCM_GAIN if spec.has_time_axis and not spec.is_integer else x
        for x, spec in zip(probe.windows, recordings.data_spec.inputs, strict=True)
    ]
    moments = probe.moments[layer]
    shift, amplified_shift = (
        np.mean(
            np.abs(probe.observe_rows(layer, windows).mean(0) - moments.mean) / np.maximum(moments.std, 1e-12)
        )
        for windows in (probe.windows, amplified_windows)
    )
    if shift > 1 / 2 and amplified_shift < shift / 3:
        raise ExportError(
            f"The statistics of layer '{layer.name}' match {subject} times {_PCM_GAIN:,}, and not the data "
            "itself, as if the model was trained on unscaled 16-bit PCM. WAV files and the device's audio "
            f"are scaled to ±1. Divide 16-bit PCM by {_PCM_GAIN:,} and train again. {SKIP_CHECK_HINT}"
        )
