"""The report of an export."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from keras_tcn_layers.streaming.cost_report import describe_cost
from keras_tcn_layers.tflite.datasets.split import UNCALIBRATED_ORIGIN
from keras_tcn_layers.tflite.extensions.trigger.event_score import EventTaskScore
from keras_tcn_layers.tflite.ir.op_traits import count_graph_macs
from keras_tcn_layers.tflite.pipeline.plan_search import TradeOff
from keras_tcn_layers.tflite.pipeline.result import Attempt, ExportResult
from keras_tcn_layers.tflite.report_formatting import (
    Row,
    format_accuracy_rows,
    format_arena_rows,
    format_attempt_row,
    format_compatibility_rows,
    format_error_row,
    format_event_score_rows,
    format_html,
    format_memory_rows,
    format_text,
    format_trigger_rows,
)
from keras_tcn_layers.tflite.spec.metadata import FrontEndEntry, PortEntry, TriggerEntry, get_class_count
from keras_tcn_layers.tflite.targets.micro.memory import MicroReport
from keras_tcn_layers.tflite.verification.accuracy import Accuracy, EventAgreement
from keras_tcn_layers.tflite.verification.task import TaskScore


@dataclass
class Report:
    """The properties of an exported TFLite model. The field names are the keys of `--json`.

    `str(report)` formats it as text, and a notebook displays it as a table.

    Attributes:
        path: The path of the TFLite model.
        size_bytes: Its size.
        kind: "window", or the location of a stream's state: "internal" or "external".
        quantize: The quantization mode, or None for float32.
        inputs: The metadata of each input.
        outputs: The metadata of each output.
        ops: The number of ops of each type.
        multiply_accumulates: The number of multiply-accumulates per call.
        receptive_field: The model's receptive field or, if a layer reads the entire window, the largest
            receptive field of its TCNs.
        cached: As for `Stream`. None for a window model.
        reason: As for `Stream`. None for a window model.
        warmup: As for `Stream`.
        checked_on: A description of the inputs on which `accuracy` was measured.
        data_overlaps: Whether those inputs share rows with the calibration inputs.
        accuracy: The error of each output against Keras. Its sample counts are in windows.
        tasks: The Keras and TFLite scores of each output that has labels.
        attempts: With quantize="auto", each mode that was tried.
        labels: The names of the first output's channels.
        sample_rate: The number of samples per second, or None.
        front_end: The metadata of the audio front end, or None.
        trigger: The metadata of the trigger, or None.
        events: For a quantized model with a trigger, the agreement of its events with the float model's.
        event_score: With a trigger and labelled recordings as `validation`, the misses, false alarms and
            detection latency of the Keras model and the TFLite model; otherwise None.
        span: The number of outputs that a stream returns per window.
        latency_us: The median microseconds per `TFLiteModel` call, on this machine with one thread.
        micro: The estimated resources on TFLite Micro, or None for another target.
        trade_offs: For a stream on TFLite Micro, the nearest faster and nearest smaller plans, if any.
        host_scales: Whether the host must apply a scaling in addition to each tensor's quantization.
        c_files: The paths of the generated firmware sources.
        android_files: The paths of the generated Android files.
    """

    path: str
    size_bytes: int
    kind: str
    quantize: str | None
    inputs: list[PortEntry]
    outputs: list[PortEntry]
    ops: dict[str, int]
    multiply_accumulates: int
    receptive_field: int | None
    cached: bool | None
    reason: str | None
    warmup: int
    checked_on: str
    data_overlaps: bool
    accuracy: list[Accuracy]
    tasks: list[TaskScore]
    attempts: list[Attempt]
    labels: list[str]
    sample_rate: float | None
    front_end: FrontEndEntry | None
    trigger: TriggerEntry | None
    events: list[EventAgreement]
    event_score: EventTaskScore | None
    span: int
    latency_us: float
    micro: MicroReport | None
    trade_offs: list[TradeOff]
    host_scales: bool
    c_files: list[str]
    android_files: list[str]

    @property
    def max_error(self) -> float:
        """The largest absolute error of any output."""
        return max(entry.max_error for entry in self.accuracy)

    @property
    def task(self) -> TaskScore | None:
        """The score of the first output that has labels, or None."""
        return self.tasks[0] if self.tasks else None

    def as_dict(self) -> dict[str, Any]:
        """Return the fields, `max_error` and `task` as a JSON-serializable dict."""
        task = dataclasses.asdict(self.task) if self.task else None
        return dataclasses.asdict(self) | {"max_error": self.max_error, "task": task}

    def __str__(self) -> str:
        return format_text(f"Wrote {self.path}", self._build_sections())

    def _repr_html_(self) -> str:
        """Return the rows of `str(self)` as an HTML table, which notebooks display."""
        return format_html(f"Wrote {self.path}", self._build_sections())

    def _build_sections(self) -> list[list[Row]]:
        """Return the rows of each section, in display order."""
        file_rows = [Row("firmware", path) for path in self.c_files]
        file_rows += [Row("app", path) for path in self.android_files]
        return [
            self._build_summary_rows(),
            self._build_interface_rows(),
            self._build_verification_rows(),
            self._build_cost_rows(),
            file_rows,
        ]

    def _build_summary_rows(self) -> list[Row]:
        """Return the rows that decide a deployment: size, memory, error, task score and speed."""
        model_type = "window" if self.kind == "window" else f"stream with {self.kind} state"
        rows = [Row("TFLite model", f"{model_type}, {self.quantize or 'float32'}, {self.size_bytes:,} bytes")]
        if self.micro:
            rows += format_memory_rows(self.micro, self.size_bytes)
        elif self.reason:
            # LiteRT has no RAM estimate, but `reason` states the size of the state.
            rows.append(Row("stream", self.reason))
        rows += map(format_error_row, self.accuracy)
        for task in self.tasks:
            rows.append(Row("task score", f"{task.output}: {task}, on {task.describe_samples()}"))
        if self.event_score:
            rows += format_event_score_rows(self.event_score, self.labels)
        if self.micro:
            estimate = f"about {self.micro.instructions:,} per call on a Cortex-M4 (estimated; not cycles)"
            rows.append(Row("instructions", estimate))
            rows += format_compatibility_rows(self.micro)
        else:
            rows.append(self._build_latency_row())
        return rows

    def _build_interface_rows(self) -> list[Row]:
        """Return the rows that describe how to call the model."""
        rows = []
        for label, ports in (("input", self.inputs), ("output", self.outputs)):
            rows += [Row(label, f"{port['name']}: {port['dtype']} {tuple(port['shape'])}") for port in ports]
        if self.sample_rate:
            rows.append(Row("sample rate", f"{self.sample_rate:g} Hz"))
        if self.front_end:
            frames = "{bands} bands of {frame_length} samples, every {frame_step}".format(**self.front_end)
            rows.append(Row("front end", f"{frames}: the firmware and TFLiteModel compute it from samples"))
        if self.host_scales:
            rows.append(
                Row("scaling", "left to the host: the generated firmware and provided hosts apply it")
            )
        if self.receptive_field:
            rows.append(Row("receptive field", f"{self.receptive_field:,} steps"))
        if self.cached is not None:
            rows.append(Row("warm-up", f"{self.warmup:,} outputs"))
        if self.trigger:
            class_count = get_class_count(self.outputs[0])
            rows += format_trigger_rows(
                self.trigger, self.events, self.labels, class_count, is_quantized=bool(self.quantize)
            )
            if self.tasks and not self.event_score:
                reason = "not measured: it requires `validation` recordings with class labels"
                rows.append(Row("event score", reason, is_detail=True))
        return rows

    def _build_verification_rows(self) -> list[Row]:
        """Return the rows with the details of the comparison with Keras."""
        window_count = self.accuracy[0].samples
        sample_description = f"{window_count * self.span:,} outputs"
        if self.span > 1:
            sample_description += f" of {window_count:,} windows"
        rows = [Row("checked against Keras", f"{sample_description}, from {self.checked_on}")]
        for index, accuracy in enumerate(self.accuracy):
            rows += format_accuracy_rows(accuracy, self.labels if index == 0 else [])
        rows += map(format_attempt_row, self.attempts)
        return rows

    def _build_cost_rows(self) -> list[Row]:
        """Return the rows with the details of the computation and memory."""
        rows = [
            Row("ops", ", ".join(f"{op_type} ({op_count})" for op_type, op_count in self.ops.items())),
            Row("multiply-accumulates", f"{self.multiply_accumulates:,} per call"),
        ]
        if self.micro:
            if self.reason:
                rows.append(Row("stream", self.reason))
            rows += format_arena_rows(self.micro, self.trade_offs)
            rows.append(self._build_latency_row())
        return rows

    def _build_latency_row(self) -> Row:
        return Row("latency", f"{self.latency_us:,.1f} microseconds per call on this machine, one thread")


def build_report(result: ExportResult, c_files: list[Path], android_files: list[Path]) -> Report:
    """Return the report of an export.

    Args:
        result: The accepted candidate and the record of the search.
        c_files: The paths of the generated firmware sources.
        android_files: The paths of the generated Android files.
    """
    candidate = result.candidate
    planner = result.prepared.planner
    artifact = candidate.artifact
    split = candidate.comparison.split
    is_calibrated = candidate.options.is_integer
    model = artifact.model
    metadata = artifact.metadata
    micro_report = artifact.memory
    if micro_report:
        micro_report = dataclasses.replace(micro_report, checked=bool(candidate.verification.target_runner))
    return Report(
        path=str(candidate.options.path),
        size_bytes=len(artifact.content),
        kind=metadata["kind"],
        quantize=model.mode,
        inputs=metadata["inputs"],
        outputs=metadata["outputs"],
        ops=artifact.module.count_ops(),
        multiply_accumulates=count_graph_macs(artifact.module.main),
        receptive_field=result.prepared.receptive_field,
        cached=metadata["cached"],
        reason=describe_cost(planner, candidate.plan) if planner else None,
        warmup=metadata["warmup"],
        checked_on=split.origin if is_calibrated or not split.profile else UNCALIBRATED_ORIGIN,
        data_overlaps=is_calibrated and split.overlaps,
        accuracy=candidate.verification.accuracy,
        tasks=list(candidate.tasks),
        attempts=list(result.attempts),
        labels=metadata.get("labels", []),
        sample_rate=metadata.get("sample_rate"),
        front_end=metadata.get("front_end"),
        trigger=metadata.get("trigger"),
        events=list(candidate.events),
        event_score=candidate.event_score,
        span=model.signature.span,
        latency_us=artifact.latency_us,
        micro=micro_report,
        trade_offs=list(result.trade_offs),
        host_scales=not all(x.is_identity for x in (*model.input_scalings, *model.output_scalings)),
        c_files=list(map(str, c_files)),
        android_files=list(map(str, android_files)),
    )
