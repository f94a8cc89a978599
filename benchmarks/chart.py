"""Plot the README's chart from the CPU results."""

from pathlib import Path

from matplotlib.figure import Figure
from report import format_ratio
from results import Result

_APPLICATIONS = "Fitted schedules, forecasts and sound"
# For each panel title, the label of each bar and the title of its result.
PANELS = {
    "The same network in each package (64 filters, windows of 256 time steps)": {
        "Training, one output per window": "Last step: A: train",
        "Prediction, one output per window": "Last step: A: predict",
        "Training, an output at every time step": "Whole sequence: A: train",
        "TFLite model, one window": "TFLite: A: window",
    },
    "Training a different network: this package's design against a standard TCN, on the same window": {
        "TCN sized to the window, one output": "Fitted against doubling: 256 x 8, last step: train",
        "TCN sized to the window, all outputs": "Fitted against doubling: 256 x 8, whole sequence: train",
        "Forecast of the next 96 time steps": f"{_APPLICATIONS}: Forecaster, large: train",
        "Audio model on 1-second clips": f"{_APPLICATIONS}: Sound, 1 s at 8 kHz: train",
    },
    "Streaming, against recomputing the whole window for each output": {
        "Keras model over a long recording": "Other calls: Default TCN(64): Stream for 2,048 outputs",
        "TFLite model, new sensor sample": "TFLite: Default TCN(64): stream, external state",
        "TFLite model, new audio frame": f"{_APPLICATIONS}: Sound, 1 s at 8 kHz: stream, external state",
    },
}


def plot_chart(results: list[Result], path: Path) -> None:
    """Save a bar chart of the ratios of `results` that `PANELS` lists to `path`, if there are any."""
    ratio_by_title = {result.title: result.ratio for result in results if result.ratio}
    panels = {
        heading: {label: ratio_by_title[title] for label, title in bars.items() if title in ratio_by_title}
        for heading, bars in PANELS.items()
    }
    panels = {heading: bars for heading, bars in panels.items() if bars}
    if not panels:
        return
    all_ratios = [ratio for bars in panels.values() for ratio in bars.values()]
    figure = Figure(figsize=(8, 0.8 + 0.45 * len(panels) + 0.28 * len(all_ratios)), layout="constrained")
    height_ratios = [len(bars) for bars in panels.values()]
    all_axes = figure.subplots(len(panels), sharex=True, squeeze=False, height_ratios=height_ratios)[:, 0]
    for index, (axes, (heading, bars)) in enumerate(zip(all_axes, panels.items(), strict=True)):
        ratios = list(bars.values())
        # A bar below 1 starts at its ratio, so that every label is right of the line at 1.
        starts = [min(ratio, 1) for ratio in ratios]
        container = axes.barh(
            list(bars), [abs(ratio - 1) for ratio in ratios], left=starts, color=f"C{index}"
        )
        axes.bar_label(container, list(map(format_ratio, ratios)), padding=3)
        axes.axvline(1, color="black", linewidth=0.8)
        # The heading starts at the figure's left edge, so it must not affect the horizontal layout.
        axes.set_title(" ")
        axes.annotate(heading, (0.01, 1.03), xycoords=("figure fraction", "axes fraction"), weight="bold")
        axes.invert_yaxis()
        axes.spines[["top", "right", "left"]].set_visible(False)
        axes.tick_params(axis="y", length=0)
    all_axes[-1].set(xscale="log", xlim=(0.85 * min(1, *all_ratios), 1.8 * max(all_ratios)))
    all_axes[-1].xaxis.set_major_formatter("{x:g}×")
    figure.supxlabel(
        "Speedup over the best alternative, keras-tcn or pytorch-tcn, on a CPU (1× is equal; log scale)",
        fontsize="medium",
    )
    figure.savefig(path, dpi=110)
