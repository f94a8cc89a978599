"""Validation of a `Trigger` against the model's first output, and its metadata and C definitions."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import override

import numpy as np

from keras_tcn_layers.errors import ExportError
from keras_tcn_layers.runtime import Trigger
from keras_tcn_layers.tflite.artifact.builder import Artifact
from keras_tcn_layers.tflite.codegen.c_sources import CFragment
from keras_tcn_layers.tflite.codegen.c_syntax import (
    format_array,
    format_float,
    format_float_array,
    format_struct,
)
from keras_tcn_layers.tflite.extensions.base import Extension
from keras_tcn_layers.tflite.extensions.trigger.event_check import EventCheck, is_categorical
from keras_tcn_layers.tflite.options import ExportOptions
from keras_tcn_layers.tflite.spec.metadata import (
    Metadata,
    SelfTest,
    TriggerEntry,
    UserMetadata,
    get_class_count,
)
from keras_tcn_layers.tflite.spec.signature import Signature
from keras_tcn_layers.tflite.verification.accuracy import get_classifier_type, is_probability
from keras_tcn_layers.tflite.verification.comparison import Comparison
from keras_tcn_layers.tflite.verification.evaluation import EvaluationSet


class TriggerExtension(Extension):
    """Stores the `trigger` argument in the model, and verifies that quantization preserves its events."""

    @property
    @override
    def is_active(self) -> bool:
        return self.options.trigger is not None

    @override
    def get_metadata(self, keras_outputs: EvaluationSet | None) -> UserMetadata:
        return UserMetadata(trigger=build_trigger_entry(self._get_trigger(keras_outputs)))

    @override
    def create_quantization_check(
        self, options: ExportOptions, float_artifact: Artifact, comparison: Comparison
    ) -> EventCheck:
        options = replace(options, trigger=self._get_trigger(comparison.test_set))
        return EventCheck(options, comparison.reference, float_artifact.create_runner(), comparison.split)

    @override
    def generate_c_sources(self, name: str, artifact: Artifact, self_test: SelfTest) -> CFragment:
        return CFragment(format_trigger(name, artifact.metadata), host_name="tcn_host_trigger")

    def _get_trigger(self, keras_outputs: EvaluationSet | None) -> Trigger:
        """Return the user's trigger, validated and completed with `keras_outputs` if those are known."""
        trigger = self.options.trigger
        assert trigger
        if keras_outputs is None:
            return trigger
        return _resolve_trigger(
            trigger, keras_outputs.signature, keras_outputs.expected[0], self.options.labels
        )


def build_trigger_entry(trigger: Trigger) -> TriggerEntry:
    """Return the metadata of `trigger`, without the settings that have no effect, so old hosts can run it."""

    def simplify_threshold(value: float | Sequence[float]) -> float | list[float]:
        values = np.ravel(value).tolist()
        return values if len(np.unique(np.asarray(values, "float32"))) > 1 else values[0]

    entry = TriggerEntry(
        threshold=simplify_threshold(trigger.threshold),
        average=trigger.average,
        pause=trigger.pause,
        ignore=list(trigger.ignore or ()),
    )
    if trigger.release_threshold is not None:
        release_threshold = simplify_threshold(trigger.release_threshold)
        if release_threshold != entry["threshold"]:
            entry["release_threshold"] = release_threshold
    if trigger.direction != "above":
        entry["direction"] = trigger.direction
    return entry


def format_trigger(name: str, metadata: Metadata) -> str:
    """Return the C buffers and the `tcn_trigger` struct of the model `name`, from its `metadata`."""
    trigger = Trigger(**metadata["trigger"])
    class_count = get_class_count(metadata["outputs"][0])
    row_count = metadata["outputs"][0]["shape"][1]
    thresholds = trigger.get_thresholds(class_count)
    is_ignored = [int(k in metadata["trigger"]["ignore"]) for k in range(class_count)]
    release_thresholds = trigger.get_release_thresholds(class_count)
    # The margin exceeds the rounding error of the longest mean in float32.
    arrays = {"idle_bounds": release_thresholds - trigger.sign * (np.abs(release_thresholds) / 1024 + 1e-30)}
    if not trigger.has_shared_threshold:
        arrays["thresholds"] = thresholds
    if trigger.release_threshold is not None:
        arrays["release_thresholds"] = release_thresholds
    flags = {"is_below": 1} if trigger.direction == "below" else {}
    return "\n".join(
        [
            format_array("static const uint8_t ignored[]", is_ignored),
            *(format_float_array(key, values) for key, values in arrays.items()),
            f"static float recent[{trigger.average * class_count}];",
            f"static uint8_t spent[{class_count}];",
            f"static uint16_t countdowns[{class_count}];",
            f"static int32_t events[{row_count}];",
            "static tcn_trigger_state trigger_state;",
            format_struct(
                f"const tcn_trigger {name}_trigger",
                threshold=format_float(thresholds[0]),
                average=trigger.average,
                pause=trigger.pause,
                warmup=metadata["warmup"],
                classes=class_count,
                rows=row_count,
                **{key: key for key in ("ignored", "recent", "spent", "countdowns", "events", *arrays)},
                state="&trigger_state",
                **flags,
            ),
        ]
    )


def _resolve_trigger(
    trigger: Trigger, signature: Signature, scores: np.ndarray, labels: tuple[str, ...] | None
) -> Trigger:
    """Validate `trigger` on Keras's `scores` for the first output. Return it with an explicit `ignore`."""
    output = signature.outputs[0]
    subject = f"A trigger reads output '{output.name}'"
    row_shape = scores.shape[1 + output.has_time_axis :]
    if len(row_shape) > 1 or (signature.span > 1 and not output.has_time_axis):
        raise ExportError(
            f"{subject}, which must be one row of scores for each step of the stream. Its rows have shape "
            f"{row_shape}, with span={signature.span}. Reduce it to shape (batch, classes), for example with "
            "`keras.ops.max`."
        )
    class_count = math.prod(row_shape)
    scores = scores.reshape(-1, class_count)
    if trigger.ignore is None:
        has_background = trigger.direction == "above" and is_categorical(output, scores)
        trigger = replace(trigger, ignore=(0,) if has_background else ())
    try:
        thresholds = trigger.get_thresholds(class_count)[trigger.get_enabled_classes(class_count)]
        trigger.get_release_thresholds(class_count)
    except ValueError as error:
        raise ExportError(f"{subject}. {error}") from None
    if labels and len(labels) != class_count:
        raise ExportError(f"{subject}, whose only score is class 0 in an event. Pass one name in `labels`.")
    has_probabilities = get_classifier_type(output, scores) is not None and is_probability(scores)
    if has_probabilities and not ((thresholds > 0) & (thresholds < 1)).all():
        raise ExportError(
            f"{subject}, which contains probabilities. Received: threshold={trigger.threshold}. Pass a "
            "threshold between 0 and 1."
        )
    return trigger
