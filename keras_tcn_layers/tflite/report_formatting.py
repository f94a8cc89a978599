"""Formatting of an export's results as table rows, and of those rows as text or HTML."""

import html
from collections.abc import Sequence
from dataclasses import dataclass

from keras_tcn_layers.tflite.extensions.trigger.event_score import EventErrors, EventTaskScore
from keras_tcn_layers.tflite.pipeline.plan_search import TradeOff
from keras_tcn_layers.tflite.pipeline.result import Attempt
from keras_tcn_layers.tflite.spec.metadata import TriggerEntry
from keras_tcn_layers.tflite.targets.micro.memory import MicroReport
from keras_tcn_layers.tflite.verification.accuracy import Accuracy, EventAgreement, format_percent

_MAX_CLASSES_SHOWN = 20
_LABEL_WIDTH = 22


@dataclass(frozen=True)
class Row:
    """One row of the report.

    Attributes:
        label: The text of the left column.
        value: The text of the right column.
        is_detail: Whether the row is indented under the preceding one.
    """

    label: str
    value: str
    is_detail: bool = False


def format_text(title: str, sections: Sequence[Sequence[Row]]) -> str:
    """Return `title` and the rows of `sections` as aligned text, with a blank line between sections."""
    blocks = ["\n".join(map(_format_text_row, rows)) for rows in sections if rows]
    return f"{title}\n" + "\n\n".join(blocks)


def format_html(title: str, sections: Sequence[Sequence[Row]]) -> str:
    """Return an HTML table with `title` as its caption and one body per section. All text is escaped."""
    lines = ["<table>", f'<caption style="text-align: left">{html.escape(title)}</caption>']
    for rows in filter(None, sections):
        lines += ['<tbody style="border-top: 1px solid gray">', *map(_format_html_row, rows), "</tbody>"]
    return "\n".join([*lines, "</table>"])


def format_memory_rows(micro: MicroReport, model_bytes: int) -> list[Row]:
    """Return the rows with the RAM and flash in `micro`, of firmware whose model has `model_bytes` bytes."""
    buffer_bytes = micro.ring_bytes + micro.buffer_bytes + micro.io_bytes
    ram = (
        f"{micro.total_ram:,} bytes: {micro.arena_size:,} arena, {buffer_bytes:,} buffers, "
        f"{micro.library_bytes:,} library data, {micro.stack_bytes:,} stack"
    )
    flash = (
        f"about {micro.total_flash:,} bytes of firmware: {model_bytes:,} TFLite model, "
        f"{micro.total_flash - model_bytes:,} code that runs it"
    )
    return [Row("total RAM", ram), Row("total flash", flash)]


def format_error_row(accuracy: Accuracy) -> Row:
    """Return the row that summarizes the error of the output that `accuracy` describes."""
    return Row(
        "error against Keras",
        f"{accuracy.output}: RMS {format_percent(accuracy.relative_rms)} of the standard deviation, "
        f"maximum {accuracy.max_error:.2g}",
    )


def format_compatibility_rows(micro: MicroReport) -> list[Row]:
    """Return the rows that state where the model of `micro` was run, and which libraries cannot run it."""
    if micro.checked:
        status = "verified in the tflite-micro interpreter, with its reference kernels"
    else:
        status = (
            "NOT RUN: tflite-micro is not installed (extra `micro`, Linux x86-64); only ops and types were "
            "checked"
        )
    rows = [Row("TFLite Micro", status)]
    for library_name, op_types in micro.missing_ops.items():
        rows.append(Row("will not run with", f"{library_name}, which lacks {', '.join(op_types)}"))
    return rows


def format_arena_rows(micro: MicroReport, trade_offs: Sequence[TradeOff]) -> list[Row]:
    """Return the rows with the arena sizes in `micro`, and the alternative plans in `trade_offs`."""
    rows = [
        Row("arena", f"{micro.arena_size:,} bytes with CMSIS-NN, {micro.arena_size_esp_nn:,} with ESP-NN"),
        Row(
            "basis",
            f"computed for a 32-bit device, with a margin; {micro.variables} variables",
            is_detail=True,
        ),
    ]
    for trade_off in trade_offs:
        label = "smaller plan" if trade_off.max_ram < micro.total_ram else "faster plan"
        cost = f"about {trade_off.instructions:,} instructions per call"
        rows.append(Row(label, f"max_ram={trade_off.max_ram} would cost {cost}"))
    return rows


def format_accuracy_rows(accuracy: Accuracy, labels: Sequence[str]) -> list[Row]:
    """Return the rows with the worst channels and the per-class agreement of one output.

    Args:
        accuracy: The error of the output.
        labels: The class names. They are used only if there is one per class.
    """
    worst_error = _format_channel_error(accuracy.worst_channel, accuracy.relative_rms)
    rows = [
        Row("error", f"{accuracy.output}: maximum {accuracy.max_error:.2g}"),
        Row("worst channel", worst_error, is_detail=True),
    ]
    if accuracy.extremes_rms is not None:
        extremes_error = _format_channel_error(accuracy.extremes_channel, accuracy.extremes_rms)
        rows.append(Row("at the extremes", extremes_error, is_detail=True))
    has_names = len(labels) == len(accuracy.classes)
    # The lowest agreement is first, and classes without samples are last.
    ranked_classes = sorted(
        accuracy.classes, key=lambda entry: entry.agreed / entry.samples if entry.samples else 2
    )
    for entry in sorted(ranked_classes[:_MAX_CLASSES_SHOWN], key=lambda entry: entry.label):
        class_name = labels[entry.label] if has_names else entry.label
        agreement = f"agrees on {entry.agreed} of {entry.samples}" if entry.samples else "no samples"
        rows.append(Row(f"class {class_name}", agreement, is_detail=True))
    return rows


def format_trigger_rows(
    trigger: TriggerEntry,
    events: Sequence[EventAgreement],
    labels: Sequence[str],
    class_count: int,
    is_quantized: bool,
) -> list[Row]:
    """Return the rows with a trigger's settings, and the verification of its events.

    Args:
        trigger: The trigger's metadata.
        events: The agreement with the float model, for each verified class.
        labels: The class names, or an empty sequence.
        class_count: The number of channels of the first output.
        is_quantized: Whether the model is quantized, so that its events need verification.
    """

    def format_class(index: int) -> str:
        return f"class {index} ({labels[index]!r})" if labels else f"class {index}"

    def format_threshold(value: float | list[float]) -> str:
        return f"[{', '.join(map(format_threshold, value))}]" if isinstance(value, list) else f"{value:g}"

    settings = f"threshold {format_threshold(trigger['threshold'])}"
    if "direction" in trigger:
        settings = f"{trigger['direction']} {settings}"
    if "release_threshold" in trigger:
        settings += f", release {format_threshold(trigger['release_threshold'])}"
    rows = [
        Row("trigger", f"{settings}, average {trigger['average']}, pause {trigger['pause']}"),
        Row("ignores", ", ".join(map(format_class, trigger["ignore"])) or "no class", is_detail=True),
    ]
    rows += [Row("events", f"{format_class(entry.label)}: {entry}", is_detail=True) for entry in events]
    excluded_classes = {*trigger["ignore"], *(entry.label for entry in events)}
    unverified_classes = [index for index in range(class_count) if index not in excluded_classes]
    if is_quantized and unverified_classes:
        names = ", ".join(map(format_class, unverified_classes))
        rows.append(
            Row("not verified", f"{names}: no tested input is clearly past the threshold", is_detail=True)
        )
    return rows


def format_event_score_rows(score: EventTaskScore, labels: Sequence[str]) -> list[Row]:
    """Return the rows with a trigger's errors in Keras and in the TFLite model, in total and per class.

    Args:
        score: The total errors.
        labels: The class names, or an empty sequence.
    """

    def format_errors(errors: EventErrors) -> str:
        text = f"misses {errors.misses:,}"
        if score.events:
            text += f" ({errors.misses / score.events:.1%})"
        text += f", false alarms {errors.false_alarms:,}"
        if errors.false_alarms_per_hour is not None:
            text += f" ({errors.false_alarms_per_hour:,.1f} per hour)"
        if errors.median_latency is not None:
            text += f", median latency {round(errors.median_latency, 3):,g} {'s' if score.hours else 'steps'}"
        return text

    duration = f", in {score.hours:,.3g} hours" if score.hours else ""
    rows = [
        Row("event score", f"true events: {score.events:,}{duration}"),
        Row("Keras", format_errors(score.keras), is_detail=True),
        Row("TFLite model", format_errors(score.file), is_detail=True),
    ]
    if len(score.classes) > 1:
        ranked_classes = sorted(score.classes, key=lambda x: -x.file.misses - x.file.false_alarms)
        for entry in sorted(ranked_classes[:_MAX_CLASSES_SHOWN], key=lambda x: x.label or 0):
            class_name = labels[entry.label or 0] if labels else entry.label
            rows.append(Row(f"class {class_name}", str(entry), is_detail=True))
    return rows


def format_attempt_row(attempt: Attempt) -> Row:
    """Return the row with the outcome, error and cost of `attempt`."""
    clauses = ["rejected" if attempt.refusal else "passed"]
    if attempt.error is None:
        clauses.append(str(attempt.refusal))
    else:
        clauses.append(f"RMS error {format_percent(attempt.error)}")
        if attempt.task:
            clauses.append(str(attempt.task))
        if attempt.event_score:
            clauses.append(str(attempt.event_score))
        if attempt.instructions:
            cost = f"about {attempt.instructions:,} instructions"
        else:
            cost = f"{attempt.latency_us:,.1f} microseconds"
        clauses.append(f"{attempt.ram:,} bytes of RAM and {cost} per call")
    return Row(f"tried {attempt.quantize or 'float32'}", "; ".join(clauses))


def _format_channel_error(channel: int | None, relative_rms: float) -> str:
    return f"channel {channel}: an RMS error of {format_percent(relative_rms)} of its standard deviation"


def _format_text_row(row: Row) -> str:
    label = f"  {row.label}" if row.is_detail else row.label
    return f"  {label:<{_LABEL_WIDTH}} {row.value}"


def _format_html_row(row: Row) -> str:
    # Notebook style sheets right-align table cells by default.
    cell_style = "text-align: left; vertical-align: top"
    label_style = f"{cell_style}; padding-left: 2em; font-weight: normal" if row.is_detail else cell_style
    return (
        f'<tr><th scope="row" style="{label_style}">{html.escape(row.label)}</th>'
        f'<td style="{cell_style}">{html.escape(row.value)}</td></tr>'
    )
