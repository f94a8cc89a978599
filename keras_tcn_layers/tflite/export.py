"""`export_tflite`, which runs the stages of an export in order."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

import keras

from keras_tcn_layers.errors import ExportError
from keras_tcn_layers.graph.audio import get_frame_step
from keras_tcn_layers.progress import select_progress_stream
from keras_tcn_layers.runtime import Trigger
from keras_tcn_layers.tflite.conversion.device import use_cpu
from keras_tcn_layers.tflite.extensions.audio import resolve_sample_rate
from keras_tcn_layers.tflite.options import ExportOptions, resolve_state, resolve_target
from keras_tcn_layers.tflite.pipeline.device_sources import generate_device_sources
from keras_tcn_layers.tflite.pipeline.inputs import load_inputs
from keras_tcn_layers.tflite.pipeline.quantization_search import search_quantization
from keras_tcn_layers.tflite.report import Report, build_report
from keras_tcn_layers.tflite.writer import check_destination, write_files
from keras_tcn_layers.validation import validate_names


@use_cpu()
def export_tflite(
    model: keras.Model,
    path: str | os.PathLike[str],
    *,
    length: int | None = None,
    batch_size: int = 1,
    streaming: bool = False,
    every: int | None = None,
    chunk: int | None = None,
    delay: int | None = None,
    span: int = 1,
    unbounded: bool = False,
    state: str | None = None,
    max_ram: int | None = None,
    quantize: str | None = None,
    calibration: object = None,
    columns: Sequence[str] | None = None,
    tolerance: float | None = None,
    validation: object = None,
    task_tolerance: float | None = None,
    check_data: bool = True,
    sample_rate: float | None = None,
    target: str = "litert",
    c_dir: str | os.PathLike[str] | None = None,
    android_dir: str | os.PathLike[str] | None = None,
    labels: Sequence[str] | None = None,
    trigger: Trigger | None = None,
    verbose: bool = True,
) -> Report:
    """Convert `model` to a TFLite model, verify it against Keras, and write it to `path`.

    Args:
        model: A built Keras model. It is not modified.
        path: The output path. If the export fails, an existing file is unchanged.
        length: The window length in steps, for a model that accepts any length.
        batch_size: The TFLite model's batch size.
        streaming: Whether the TFLite model accepts new samples, as `Stream` does, instead of windows.
        every: The number of samples per output of a stream. None means 1, or the hop of a `LogMel` layer.
        chunk: The number of samples per call of a stream: `every` (the default), or a multiple of it.
        delay: For a sequence output, selects the step that a stream returns; see `Stream`.
        span: For a sequence output, the number of steps that a stream returns per window; see `Stream`.
        unbounded: Whether a stream uses its entire history instead of a window.
        state: "internal" if the TFLite model stores a stream's state, or "external" if the caller does.
            None means "external" with `c_dir`, whose sources are that caller, and otherwise "internal".
        max_ram: A limit in bytes: on the report's total RAM for TFLite Micro, and otherwise on the
            state. A stream uses the fastest plan within the limit. For TFLite Micro, None means the larger
            of 64 kB and the RAM needed to recompute the window.
        quantize: None, "dynamic", "float16", "int8", "int16" (16-bit activations), or "auto" for the
            first of int8, int16 and float32 that passes verification.
        calibration: Real inputs, as windows or recordings: an argument or result of `read_recordings`,
            arrays, DataFrames, a dict of arrays by input name, a dataset, or `.npy` or `.npz` files.
            Integer modes require it. Other modes use it for verification.
        columns: The names of the model's features, in input order. They select columns from a table.
        tolerance: The maximum RMS error, as a fraction of each output channel's standard deviation. None
            means 0.15. Above 0.5, it is also the fraction of a class's samples that may change class.
        validation: Inputs and labels: `(x, y)`, a dataset of such pairs, or an `.npz` file. The TFLite
            model is rejected if it scores significantly worse on them than the Keras model. For a
            `Forecaster`, recordings are sufficient, and the default is those of `calibration`. With a
            `trigger`, its misses and false alarms on labelled recordings are compared too.
        task_tolerance: The maximum relative increase in the loss (0.1 if None), or the maximum drop in
            accuracy (0.02 if None), on `validation`. It limits false alarms and the miss rate likewise.
        check_data: Whether to reject data that does not match the model's training distribution, or is
            insufficient for calibration.
        sample_rate: The number of samples per second, for the generated code. A `LogMel` layer supplies it.
        target: "litert", or "micro" to validate the model for TFLite Micro and verify it there.
            "micro-no-dsp" also selects the int16 kernels that are fastest on a Cortex-M0+ or M3.
        c_dir: The output directory for the firmware's C sources. It changes target="litert" to "micro".
        android_dir: The output directory for an Android app's asset and sources, laid out as `src/main`.
        labels: The names of the first output's channels, for the generated code.
        trigger: Converts a stream's scores to events in `TFLiteModel`, the firmware and the app. A
            quantized model's events are verified; see docs/events.md.
        verbose: Whether to print the report and, in a terminal or notebook, calibration progress.

    Returns:
        A `Report` of the TFLite model's size, error and cost.

    Raises:
        ValueError: If an argument is invalid, or the TFLite model would not match `model`.
    """
    if every is None:
        every = get_frame_step(model) if streaming else 1
    options = ExportOptions(
        path=Path(path),
        length=length,
        batch_size=batch_size,
        streaming=streaming,
        every=every,
        chunk=chunk,
        delay=delay,
        span=span,
        unbounded=unbounded,
        max_ram=max_ram,
        state=resolve_state(state, streaming, c_dir),
        quantize=quantize,
        is_auto=quantize == "auto",
        calibration=calibration,
        columns=validate_names("columns", columns),
        tolerance=tolerance,
        validation=validation,
        task_tolerance=task_tolerance,
        check_data=check_data,
        sample_rate=resolve_sample_rate(model, sample_rate),
        target=resolve_target(target, c_dir),
        c_dir=None if c_dir is None else Path(c_dir),
        android_dir=None if android_dir is None else Path(android_dir),
        labels=validate_names("labels", labels),
        trigger=trigger,
    )
    if keras.backend.backend() != "tensorflow":
        raise ExportError(
            f"The converter requires Keras's TensorFlow backend. Received: {keras.backend.backend()}. "
            "Save the model with `model.save('model.keras')` and run `tcn-export model.keras`."
        )
    check_destination(options.path, [options.c_dir, options.android_dir], [calibration, validation])
    inputs = load_inputs(model, options, select_progress_stream(sys.stderr, verbose))
    result = search_quantization(inputs)
    c_files, android_files = generate_device_sources(inputs, result)
    report = build_report(result, list(c_files), list(android_files))
    write_files({**c_files, **android_files, options.path: result.candidate.artifact.content})
    if verbose:
        print(report)
    return report
