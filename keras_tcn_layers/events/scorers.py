"""A common interface for computing the scores of Keras and TFLite models on a recording."""

import copy
import os
from collections.abc import Sequence
from typing import Any, override

import keras
import numpy as np

from keras_tcn_layers.events.records import list_output_steps
from keras_tcn_layers.events.segment_streaming import SegmentStreamer
from keras_tcn_layers.graph.audio import find_log_mel_layers
from keras_tcn_layers.runtime import Runner, TFLiteModel, Trigger
from keras_tcn_layers.streaming.stream import Stream
from keras_tcn_layers.validation import validate_int
from keras_tcn_layers.windows.index import gather_steps

type ScoredModel = keras.Model | Stream | TFLiteModel | str | os.PathLike[str]

# A window model receives overlapping windows, which are copied in batches of at most this many values.
_MAX_BATCH_VALUES = 2**24
# The default output rate of an audio window model that does not store its frame step.
_AUDIO_OUTPUTS_PER_SECOND = 100


class Scorer:
    """Computes a model's first output on consecutive steps.

    Args:
        runner: The runner of the model, which this object may reset.
        every: The number of steps between windows.
        span: The number of outputs per window.
        metadata: The model's "sample_rate", "columns" and "labels", each if known.
        trigger: The model's own trigger, if any.

    Raises:
        ValueError: If the model has several inputs.
    """

    def __init__(
        self, runner: Runner, every: int, span: int, metadata: dict[str, Any], trigger: Trigger | None = None
    ) -> None:
        if len(runner.inputs) != 1:
            raise ValueError(
                f"`model` must have one input. Received: inputs {[port.name for port in runner.inputs]}. "
                "Call its stream yourself, and pass the trigger's events to `score_events`."
            )
        self.runner = runner
        self.every = every
        self.span = span
        self.trigger = trigger
        self.sample_rate: float | None = metadata.get("sample_rate")
        self.columns: list[str] | None = metadata.get("columns")
        self.class_names: list[str] | None = metadata.get("labels")

    @property
    def step_shape(self) -> tuple[int, ...]:
        """The shape of one input step."""
        port = self.runner.inputs[0]
        return port.shape if port.streamed else port.shape[1:]

    def list_output_steps(self, step_count: int) -> np.ndarray:
        """Return the index of the step that completes each output of `step_count` steps, warm-up included."""
        return list_output_steps(step_count, self.every, self.span)

    def compute_scores(self, segments: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return the `(outputs, classes)` scores of each segment after a reset, without the warm-up."""
        raise NotImplementedError

    def _run_first_output(self, x: np.ndarray) -> np.ndarray:
        """Return the first output of the runner for the batch `x`."""
        outputs = self.runner(x)
        if isinstance(outputs, dict):
            return outputs[self.runner.outputs[0].name]
        return outputs[0] if isinstance(outputs, list) else outputs

    def _flatten_scores(self, scores: np.ndarray) -> np.ndarray:
        """Return `scores`, whose first axis indexes outputs, with shape `(outputs, classes)`."""
        if sum(size > 1 for size in scores.shape[1:]) > 1:
            raise ValueError(
                "The first output of `model` must be one score or one row of scores per step. Received: rows "
                f"of shape {scores.shape[1:]}. Reduce them in the model, for example with `keras.ops.max`."
            )
        return scores.reshape(len(scores), np.prod(scores.shape[1:], dtype=int)).astype("float32")


class StreamScorer(Scorer):
    """Runs a `Stream` or a streaming TFLite model."""

    runner: Stream | TFLiteModel

    @override
    def compute_scores(self, segments: Sequence[np.ndarray]) -> list[np.ndarray]:
        streamer = SegmentStreamer(self.runner, [len(values) for values in segments])
        return [self._score_segment(values, streamer) for values in segments]

    def _score_segment(self, values: np.ndarray, streamer: SegmentStreamer) -> np.ndarray:
        output_count = len(values) // self.every * self.span
        if output_count <= self.runner.warmup:
            return np.zeros((0, 1), "float32")
        batch = np.broadcast_to(values, (self.runner.batch_size, *values.shape))
        scores = streamer.stream_segment(lambda steps: self._run_first_output(batch[:, steps]), len(values))
        return self._flatten_scores(scores[self.runner.warmup : output_count])


class WindowScorer(Scorer):
    """Runs a window TFLite model on the windows at which its stream would return outputs."""

    @override
    def compute_scores(self, segments: Sequence[np.ndarray]) -> list[np.ndarray]:
        return list(map(self._score_segment, segments))

    def _score_segment(self, values: np.ndarray) -> np.ndarray:
        window = self.runner.inputs[0].shape[0]
        last_steps = self.list_output_steps(len(values))
        starts = last_steps[last_steps >= window - 1] - window + 1
        batch_size = max(1, _MAX_BATCH_VALUES // (window * values[0].size))
        blocks = []
        for offset in range(0, len(starts), batch_size):
            scores = self._run_first_output(
                gather_steps(values, starts[offset : offset + batch_size], window)
            )
            blocks.append(self._flatten_scores(scores[:, -1] if scores.ndim > 2 else scores))
        return np.concatenate(blocks) if blocks else np.zeros((0, 1), "float32")


def create_scorer(model: ScoredModel, every: int | None = None) -> Scorer:
    """Return the scorer of `model`. A stream's state is unaffected, because the scorer runs a copy.

    Args:
        model: A Keras model, a `Stream`, a `TFLiteModel` or the path of a .tflite file.
        every: The number of steps between windows. None means a stream's own value, the frame step for
            audio, and otherwise 1.

    Returns:
        The scorer.

    Raises:
        TypeError: If `model` has another type.
        ValueError: If `every` conflicts with a stream, or `model` has several inputs.
    """
    if every is not None:
        every = validate_int("every", every)
    if isinstance(model, keras.Model):
        try:
            model = Stream(model, every=every)
        except ValueError as error:
            error.add_note("To set `length`, `delay` or `unbounded`, pass `Stream(model, ...)` as `model`.")
            raise
    scorer: Scorer
    if isinstance(model, Stream):
        sample_rate = next((layer.sample_rate for layer in find_log_mel_layers(model.model)), None)
        scorer = StreamScorer(copy.deepcopy(model), model.every, model.span, {"sample_rate": sample_rate})
    elif isinstance(model, TFLiteModel | str | os.PathLike):
        scorer = _create_tflite_scorer(
            TFLiteModel(model.content if isinstance(model, TFLiteModel) else model), every
        )
    else:
        raise TypeError(
            "`model` must be a Keras model, a `Stream`, a `TFLiteModel` or the path of a .tflite file. "
            f"Received: {type(model).__name__}."
        )
    if every not in (None, scorer.every):
        raise ValueError(
            f"`model` is a stream with every={scorer.every}, which cannot change. Received: every={every}. "
            "Omit `every`."
        )
    return scorer


def _create_tflite_scorer(model: TFLiteModel, every: int | None) -> Scorer:
    """Return the scorer of `model`. `every` applies only to a window model."""
    metadata = dict(model.metadata)
    front_end = metadata.get("front_end", {})
    metadata.setdefault("sample_rate", front_end.get("sample_rate"))
    if metadata["chunk"]:
        return StreamScorer(model, metadata["every"], metadata.get("span", 1), metadata, model.trigger)
    if every is None and metadata.get("sound") and not front_end and metadata["sample_rate"]:
        every = round(metadata["sample_rate"] / _AUDIO_OUTPUTS_PER_SECOND)
    return WindowScorer(model, every or front_end.get("frame_step", 1), 1, metadata)
