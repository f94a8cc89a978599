"""Format the benchmark results as Markdown tables and as a chart."""

import itertools
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

type Result = dict[str, Any]

# For each bar title, the suffix of the names of its cases.
CHART_SUFFIXES = {
    "Training step": ": train",
    "Prediction": ": predict",
    "TFLite, one window": ": window",
    "TFLite stream, one output": ": stream, external state",
    "Stream over a recording": ": Stream for 2,048 outputs",
}
# Chart labels by case name. An asterisk marks a comparison of different networks.
SHAPE_LABELS = {
    "A": "A",
    **dict.fromkeys(("1,024 x 3, last step", "1,024 x 3", "Fitted TCN(32)"), "Fitted TCN(32)*"),
    "Forecaster, large": "Forecaster, large*",
    "Sound, 1 s at 8 kHz": "Sound, 1 s at 8 kHz*",
}
DIFFERENT_NETWORKS_NOTE = (
    "Ratios to a doubling schedule compare different networks that cover the same window."
)


def format_measurement(value: float, group: str) -> str:
    """Format `value` as megabytes if `group` measures memory, and otherwise as a duration."""
    if "memory" in group:
        return f"{value:,.0f} MB"
    if value < 1e-3:
        return f"{value * 1e6:.3g} µs"
    if value < 1:
        return f"{value * 1e3:.3g} ms"
    return f"{value:.3g} s"


def format_row(result: Result) -> str:
    """Format `result` as a row of a Markdown table."""
    median = result["medians"][result["ours"]]
    peer_median = result["medians"][result["peer"]]
    note, peer_note = result["notes"]

    cell = format_measurement(median, result["group"])
    if settings := result["ours"].partition(", ")[2]:
        cell += f" ({settings})"
    if result["limit"]:
        cell += f", {result['limit'] / median:.0%} of the limit"
    if note:
        cell += f", {note}"

    peer_cell = f"{format_measurement(peer_median, result['group'])} ({result['peer']})"
    if peer_note:
        peer_cell += f", {peer_note}"

    ratio_cell = f"{result['ratio']:.3g}×"
    if "memory" not in result["group"]:  # Memory is measured once, so it has no quartiles.
        ratio_cell += " ({:.3g}–{:.3g})".format(*result["quartiles"])
    return f"| {result['name']} | {cell} | {peer_cell} | {ratio_cell} |"


def format_table(results: list[Result]) -> str:
    """Format `results` as Markdown, with a heading and a table per group."""
    sections = []
    for group, group_results in itertools.groupby(results, key=lambda result: result["group"]):
        sections.append(f"### {group}")
        if group.startswith("Fitted"):
            sections.append(DIFFERENT_NETWORKS_NOTE)
        header = ["| Case | Ours | Best peer | Ratio (quartiles) |", "|---|---|---|---|"]
        sections.append("\n".join([*header, *map(format_row, group_results)]))
    return "\n\n".join(sections)


def plot_chart(results: list[Result], path: Path) -> None:
    """Save a bar chart of the main speedups in `results` to `path`, if there are any."""
    ratio_by_name = {
        result["name"]: result["ratio"] for result in results if result["group"] != "Whole sequence"
    }
    bars = [
        (f"{title}: {label}", ratio_by_name[name + suffix], f"C{color_index}")
        for color_index, (title, suffix) in enumerate(CHART_SUFFIXES.items())
        for name, label in SHAPE_LABELS.items()
        if name + suffix in ratio_by_name
    ]
    sequence_results = [
        result for result in results if (result["group"], result["name"]) == ("Whole sequence", "A: train")
    ]
    bars += [("Whole-sequence training: A", result["ratio"], "C7") for result in sequence_results]
    if ratio := ratio_by_name.get("1,024 x 3, whole sequence: train"):
        bars.append(("Whole-sequence training: Fitted TCN(32)*", ratio, "C7"))
    if not bars:
        return
    labels, ratios, colors = zip(*bars, strict=True)
    figure = Figure(figsize=(7.5, 0.9 + 0.26 * len(bars)), layout="constrained")
    axes = figure.subplots()
    bar_container = axes.barh(labels, [ratio - 1 for ratio in ratios], left=1, color=colors)
    axes.bar_label(bar_container, [f"{ratio:.{int(ratio < 10)}f}×" for ratio in ratios], padding=3)
    axes.set(
        xscale="log",
        xlim=(0.45 * min(1.5, *ratios), 2.2 * max(ratios)),
        xlabel="speedup over the best peer setting\n* different networks that cover the same window",
    )
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
