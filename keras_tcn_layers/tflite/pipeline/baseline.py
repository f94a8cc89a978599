"""The stage that verifies and calibrates the float model, before it is quantized."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TextIO

from tqdm import tqdm

from keras_tcn_layers.runtime import Arrays
from keras_tcn_layers.tflite.artifact.builder import HostOptions, build_artifact
from keras_tcn_layers.tflite.artifact.recorder import TensorRecorder
from keras_tcn_layers.tflite.datasets.segments import Segments
from keras_tcn_layers.tflite.extensions.base import QuantizationCheck
from keras_tcn_layers.tflite.options import ExportOptions
from keras_tcn_layers.tflite.passes.scalings import inline_scalings
from keras_tcn_layers.tflite.pipeline.inputs import ExportInputs
from keras_tcn_layers.tflite.quantization.calibration import Stats, compute_stats, list_activations
from keras_tcn_layers.tflite.quantization.equalization import equalize_channels
from keras_tcn_layers.tflite.spec.stateless_model import StatelessModel
from keras_tcn_layers.tflite.verification.comparison import Comparison
from keras_tcn_layers.tflite.verification.verifier import verify_artifact

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Calibration:
    """A float model whose channels have been equalized, and the statistics of its activations."""

    model: StatelessModel
    stats: Stats


@dataclass(frozen=True)
class FloatBaseline:
    """A float model that matches Keras, and what its quantized models are verified with.

    Attributes:
        model: The float model.
        comparison: The Keras outputs, on data that includes any inputs that `checks` added.
        checks: The extensions' checks of quantized models.
        progress_stream: Where to draw progress bars, or None to draw none.
    """

    model: StatelessModel
    comparison: Comparison
    checks: Sequence[QuantizationCheck]
    progress_stream: TextIO | None

    @cached_property
    def calibration(self) -> Calibration:
        """The ranges for integer modes, which are measured on first use."""
        stats = self._measure_activations(self.model)
        equalized_model = equalize_channels(self.model, stats)
        if equalized_model is not self.model:
            stats = self._measure_activations(equalized_model)
        return Calibration(equalized_model, stats)

    def _measure_activations(self, model: StatelessModel) -> Stats:
        split = self.comparison.split
        assert split.extremes, "Integer modes require calibration data, which always has extremes."
        logger.info("Calibrating on %d segments", len(split.calibration))
        recorder, tensors = TensorRecorder(model), list_activations(model.graph)

        def record_tensors(segments: Segments) -> Iterator[Arrays]:
            calls = tqdm(
                recorder.run_after_warmup(segments),
                "Calibrating",
                unit=" calls",
                file=self.progress_stream,
                disable=self.progress_stream is None,
                delay=2,
                leave=False,
            )
            yield from recorder.read_tensors(tensors, calls)

        # The windows with the largest outputs are extremes too, so they are not held out.
        extremes = [split.extremes, *self.comparison.test_set.get_peak_segments()]
        extreme_batches = itertools.chain.from_iterable(map(record_tensors, extremes))
        return compute_stats(tensors, record_tensors(split.calibration), extreme_batches)


def verify_float_baseline(
    inputs: ExportInputs, float_model: StatelessModel, comparison: Comparison, options: ExportOptions
) -> FloatBaseline:
    """Verify `float_model` to float precision, so that no conversion error passes for quantization error.

    Args:
        inputs: The user's model and data, and the extensions.
        float_model: The converted model.
        comparison: The Keras model's outputs.
        options: The options with the quantization mode that is being tried.

    Returns:
        The baseline to quantize.

    Raises:
        ExportError: If `float_model` differs from Keras.
    """
    artifact = build_artifact(inline_scalings(float_model), HostOptions())
    verify_artifact(artifact, comparison, None)
    checks = []
    for extension in inputs.extensions:
        if check := extension.create_quantization_check(options, artifact, comparison):
            checks.append(check)
            comparison = comparison.with_extremes(check.split)
    return FloatBaseline(float_model, comparison, checks, inputs.progress_stream)
