#!/usr/bin/env python3
"""Export a saved Keras model to TFLite, and verify the TFLite model's outputs against Keras."""

import argparse
import contextlib
import csv
import importlib
import json
import logging
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any


def parse_names(text: str) -> list[str]:
    """Split the comma-separated `text` into names. A name that contains a comma is quoted, as in CSV."""
    return [name.strip() for name in next(csv.reader([text], skipinitialspace=True), [])]


def parse_class_indices(text: str) -> list[int]:
    """Split the comma-separated `text` into class indices."""
    return list(map(int, parse_names(text)))


def parse_threshold(text: str) -> float | list[float]:
    """Parse `text` as one threshold, or as comma-separated thresholds with one per class."""
    return list(map(float, parse_names(text))) if "," in text else float(text)


def build_parser() -> argparse.ArgumentParser:
    """Return the command's argument parser."""
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "model",
        type=Path,
        nargs="?",
        help="a Keras 2 or 3 model (.keras, .h5 or .json); it may contain keras-tcn layers",
    )
    add("--weights", type=Path, metavar="FILE", help="the weights file for a JSON architecture")
    add("-o", "--output", type=Path, help="the output path (default: MODEL with the suffix .tflite)")
    add("--length", type=int, metavar="N", help="the window length, for a variable-length model")
    add("--batch-size", type=int, default=1, metavar="N", help="the TFLite model's batch size (default: 1)")
    add(
        "--import",
        dest="modules",
        action="append",
        default=[],
        metavar="MODULE",
        help="a module or .py file to import first, to register custom layers; may be repeated",
    )
    add("--json", action="store_true", help="print the report as JSON")
    add = parser.add_argument_group("streaming").add_argument
    add("--streaming", action="store_true", help="accept only new samples per call, instead of full windows")
    add("--every", type=int, metavar="N", help="samples per output (default: 1, or LogMel's frame_step)")
    add("--chunk", type=int, metavar="N", help="samples per call, a multiple of --every")
    add(
        "--delay",
        type=int,
        metavar="N",
        help="for sequence outputs, return the step N steps before the end of the window",
    )
    add("--span", type=int, default=1, metavar="N", help="for sequence outputs, return N steps per window")
    add(
        "--max-ram", type=int, metavar="BYTES", help="select the fastest streaming plan within this RAM limit"
    )
    add("--unbounded", action="store_true", help="use all previous samples instead of a sliding window")
    add(
        "--state",
        choices=["internal", "external"],
        help="store the state in the model (internal) or in the host (external); "
        "default: external with --c-dir, otherwise internal",
    )
    add = parser.add_argument_group("quantization").add_argument
    add(
        "--quantize",
        choices=["auto", "dynamic", "float16", "int8", "int16"],
        help="the mode; auto selects the first of int8, int16 and float32 that passes verification",
    )
    add(
        "--calibration",
        type=Path,
        action="extend",
        nargs="+",
        metavar="PATH",
        help="calibration data: CSV logs, WAV files, directories, globs, .npy or .npz files; may be repeated",
    )
    add("--columns", type=parse_names, metavar="A,B,C", help="the table columns to use as input features")
    add(
        "--tolerance",
        type=float,
        metavar="X",
        help="the maximum RMS error of a channel, divided by its standard deviation (default: 0.15)",
    )
    add(
        "--validation",
        type=Path,
        metavar="FILE",
        help="an .npz file of inputs `x` and labels `y`, on which to evaluate the TFLite model",
    )
    add(
        "--task-tolerance",
        type=float,
        metavar="X",
        help="the maximum relative increase in loss (default: 0.1) or decrease in accuracy (default: 0.02)",
    )
    add(
        "--no-check-data",
        dest="check_data",
        action="store_false",
        help="skip the check that the data matches the training distribution",
    )
    add = parser.add_argument_group("devices").add_argument
    add(
        "--target",
        choices=["litert", "micro", "micro-no-dsp"],
        default="litert",
        help="the target runtime (default: litert); micro-no-dsp suits int16 on a Cortex-M0+ or M3",
    )
    add("--c-dir", type=Path, metavar="DIR", help="also write C sources to DIR; implies --target micro")
    add("--android-dir", type=Path, metavar="DIR", help="also write an Android asset and Java sources to DIR")
    add("--labels", type=parse_names, metavar="A,B,C", help="the names of the output channels")
    add("--sample-rate", type=float, metavar="HZ", help="the input sample rate, for the generated code")
    add = parser.add_argument_group("events and alarms from a stream").add_argument
    add(
        "--trigger",
        type=parse_threshold,
        metavar="THRESHOLD",
        help="report a class whose mean score reaches THRESHOLD: one number, or A,B,C with one per class",
    )
    add(
        "--trigger-direction",
        choices=["above", "below"],
        help="whether high or low scores raise an alarm (default: above)",
    )
    add(
        "--trigger-release-threshold",
        type=parse_threshold,
        metavar="THRESHOLD",
        help="the level that the mean score must pass to end an alarm (default: that of --trigger)",
    )
    add(
        "--trigger-average",
        type=int,
        metavar="N",
        help="the number of outputs in the moving average (default: 1)",
    )
    add(
        "--trigger-pause",
        type=int,
        metavar="N",
        help="the number of outputs after an event during which no event is reported (default: 0)",
    )
    add(
        "--trigger-ignore",
        type=parse_class_indices,
        metavar="I,J",
        help="indices of classes that never trigger, or '' for none (default: class 0 of a softmax)",
    )
    return parser


def parse_options(arguments: Sequence[str] | None) -> dict[str, Any]:
    """Parse the command line. A usage error exits with status 2.

    Args:
        arguments: The command-line arguments, or None for `sys.argv[1:]`.

    Returns:
        The keyword arguments for `run_export`.
    """
    parser = build_parser()
    options = vars(parser.parse_args(arguments))
    if options["model"] is None:
        # --calibration consumes all following paths, to support shell globs, so the last is the model.
        if len(options["calibration"] or []) < 2:
            parser.error("the model argument is required")
        options["model"] = options["calibration"].pop()
    trigger_keys = ("average", "pause", "ignore", "direction", "release_threshold")
    trigger_options = {key: options.pop(f"trigger_{key}") for key in trigger_keys}
    trigger_options = {key: value for key, value in trigger_options.items() if value is not None}
    if options["trigger"] is not None:
        options["trigger"] = {"threshold": options["trigger"], **trigger_options}
    elif trigger_options:
        parser.error(
            f"--trigger-{next(iter(trigger_options)).replace('_', '-')} requires --trigger THRESHOLD"
        )
    options["json_report"] = options.pop("json")
    return options


def run_export(
    model: Path,
    output: Path | None,
    weights: Path | None,
    modules: list[str],
    json_report: bool,
    trigger: dict[str, Any] | None,
    **options: Any,
) -> str:
    """Load a saved model and export it.

    Args:
        model: The path of the saved Keras model.
        output: The path of the TFLite model, or None for `model` with the suffix `.tflite`.
        weights: The path of the weights, if `model` is a JSON architecture.
        modules: Module names or `.py` paths to import before loading, to register custom layers.
        json_report: Whether to format the report as JSON instead of text.
        trigger: Arguments for `Trigger`, or None for no trigger.
        **options: Arguments for `export_tflite`.

    Returns:
        The formatted export report.

    Raises:
        ValueError: If `model` does not exist, or cannot be loaded or exported.
    """
    if not model.exists():
        raise ValueError(
            f"Model file '{model}' does not exist. Pass a file saved with `model.save('model.keras')`."
        )
    # Importing the package loads Keras, which reads these variables only once.
    os.environ["KERAS_BACKEND"] = "tensorflow"
    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"  # A GPU's reduced precision would fail the comparison.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # Native libraries log to file descriptor 2 on import, so redirect the descriptor itself.
    with open(os.devnull, "w") as null_stream, open(os.dup(2), "w") as original_stderr:
        os.dup2(null_stream.fileno(), 2)
        try:
            from keras_tcn_layers import Trigger, export_tflite
            from keras_tcn_layers.importers.load import load_model

            for module in modules:
                is_file = module.endswith(".py")
                sys.path.insert(0, str(Path(module).parent if is_file else Path.cwd()))
                importlib.import_module(Path(module).stem if is_file else module)
            keras_model = load_model(model, weights, options["length"])
        finally:
            os.dup2(original_stderr.fileno(), 2)
    logging.getLogger("tensorflow").setLevel(logging.ERROR)
    options["trigger"] = Trigger(**trigger) if trigger else None
    report = export_tflite(keras_model, output or model.with_suffix(".tflite"), **options)
    return json.dumps(report.as_dict(), indent=2) if json_report else str(report)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command: print the report to stdout, or a one-line error to stderr.

    Args:
        arguments: The command-line arguments, or None for `sys.argv[1:]`.

    Returns:
        The exit status: 0 on success, 1 on an error, or 130 on an interrupt.
    """
    options = parse_options(arguments)
    signal.signal(signal.SIGINT, _handle_interrupt)
    try:
        # Reserve stdout for the report: discard anything that the user's modules print.
        with (
            open(os.devnull, "w") as null_stream,
            contextlib.redirect_stdout(null_stream),
            warnings.catch_warnings(),
        ):
            warnings.showwarning = _print_package_warning
            report = run_export(**options)
    except (Exception, KeyboardInterrupt) as error:
        # Libraries may wrap KeyboardInterrupt in another exception, so check whether the handler ran.
        if signal.getsignal(signal.SIGINT) is signal.SIG_DFL:
            print("error: interrupted; no file was changed", file=sys.stderr)
            return 130
        is_user_error = isinstance(error, ValueError | OSError)
        message = str(error) if is_user_error else f"{type(error).__name__}: {error}"
        print(f"error: {' '.join(message.split())[:1000]}", file=sys.stderr)
        return 1
    try:
        print(report, flush=True)
    except BrokenPipeError:
        # The reader, such as `head`, has exited. Python would fail again when it flushes at shutdown.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


def _print_package_warning(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
    """Print `message` if `category` belongs to this package, as for skipped files. Ignore other warnings."""
    if category.__module__.startswith("keras_tcn_layers."):
        print(f"warning: {message}", file=sys.stderr)


def _handle_interrupt(signal_number: int, frame: object) -> None:
    """Raise `KeyboardInterrupt`, and restore the default handler so that `main` can detect the interrupt."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    raise KeyboardInterrupt


if __name__ == "__main__":
    sys.exit(main())
