"""Generation of the files with which an Android app runs a TFLite model."""

import json
from importlib import resources
from pathlib import Path
from string import Template

from keras_tcn_layers.tflite.artifact.builder import Artifact
from keras_tcn_layers.tflite.codegen.c_sources import compute_checksum, make_identifier, validate_port_types


def generate_android_sources(artifact: Artifact, path: Path, directory: Path) -> dict[Path, bytes]:
    """Generate the asset, Java sources and Gradle script for `artifact`.

    Args:
        artifact: The TFLite model.
        path: The model's output path, which determines the asset and example names.
        directory: The output directory, laid out as an app's `src/main`.

    Returns:
        The content of each file, by path.

    Raises:
        ExportError: If an input or output has an unsupported dtype.
    """
    templates = resources.files(__package__) / "templates/java"
    metadata = artifact.metadata
    validate_port_types(metadata, "Android class")
    class_name = f"{make_identifier(path.stem, directory).title().replace('_', '')}Example"
    # JSON string escapes are valid in Java, and the result is ASCII.
    substitutions = {
        "asset": json.dumps(path.name),
        "inputs": len(metadata["inputs"]),
        "outputs": len(metadata["outputs"]),
    }
    example_path = directory / f"java/tcn/{class_name}.java"
    # Do not overwrite the example of another model whose name maps to the same class name.
    if (
        example_path.is_file()
        and f"ASSET = {substitutions['asset']};".encode() not in example_path.read_bytes()
    ):
        class_name += compute_checksum(path.name)
    example_source = Template((templates / "Example.java.in").read_text()).substitute(
        substitutions, example=class_name
    )
    return {
        directory / "assets" / path.name: artifact.content,
        directory / "java/tcn/TcnModel.java": (templates / "TcnModel.java").read_bytes(),
        directory / f"java/tcn/{class_name}.java": example_source.encode(),
        directory / "tcn.gradle.kts": (templates / "tcn.gradle.kts").read_bytes(),
    }
