"""The last stage of an export: generate the sources that `c_dir` and `android_dir` request."""

from pathlib import Path

from keras_tcn_layers.tflite.codegen.android import generate_android_sources
from keras_tcn_layers.tflite.codegen.c_sources import generate_c_sources, make_identifier
from keras_tcn_layers.tflite.pipeline.inputs import ExportInputs
from keras_tcn_layers.tflite.pipeline.result import ExportResult


def generate_device_sources(
    inputs: ExportInputs, result: ExportResult
) -> tuple[dict[Path, bytes], dict[Path, bytes]]:
    """Generate the device sources for the model in `result`.

    Args:
        inputs: The options, which name the output directories, and the extensions.
        result: The verified model and its self-test.

    Returns:
        The contents of the firmware's files and of the Android app's files, by path. Either may be empty.

    Raises:
        ExportError: If a host does not support the type of an input or output.
    """
    options, artifact, self_test = inputs.options, result.candidate.artifact, result.self_test
    c_files, android_files = {}, {}
    if options.c_dir:
        assert self_test
        name = make_identifier(options.path.stem, options.c_dir)
        fragments = [
            extension.generate_c_sources(name, artifact, self_test) for extension in inputs.extensions
        ]
        c_files = generate_c_sources(
            artifact, self_test, options.path, options.c_dir, list(filter(None, fragments))
        )
    if options.android_dir:
        android_files = generate_android_sources(artifact, options.path, options.android_dir)
    return c_files, android_files
