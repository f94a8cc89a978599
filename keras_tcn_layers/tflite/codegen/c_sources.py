"""Generation of the C and C++ sources with which firmware runs a TFLite model."""

import math
import os
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from string import Template

import numpy as np

from keras_tcn_layers.errors import ExportError
from keras_tcn_layers.tflite.artifact.builder import Artifact
from keras_tcn_layers.tflite.codegen.c_syntax import (
    format_array,
    format_float,
    format_float_array,
    format_string,
    format_string_array,
    format_table,
)
from keras_tcn_layers.tflite.codegen.export_id import add_export_id
from keras_tcn_layers.tflite.codegen.generated_files import is_generated_file
from keras_tcn_layers.tflite.spec.metadata import Metadata, PortEntry, SelfTest
from keras_tcn_layers.tflite.targets.micro.ops import format_resolver_calls

_TFLITE_TYPE_NAMES = {
    "float32": "kTfLiteFloat32",
    "int8": "kTfLiteInt8",
    "int16": "kTfLiteInt16",
    "int32": "kTfLiteInt32",
}
_SUFFIX_BY_TEMPLATE = {
    "model.h.in": ".h",
    "ops.h.in": "_ops.h",
    "run.cpp.in": "_run.cpp",
}
_RESERVED_NAMES = ("tcn", "tcn_host", "tcn_host_sound", "tcn_host_trigger", "tcn_rings")


@dataclass(frozen=True)
class CFragment:
    """An extension's part of the firmware sources.

    Attributes:
        definitions: C text for the model's `.c` file.
        host_name: The name, without a suffix, of the `.c` and `.h` templates that use `definitions`.
        example_template: The template that replaces the default example, if any.
        input_size: The number of values that the caller passes, if it differs from the input tensor's.
    """

    definitions: str
    host_name: str
    example_template: str | None = None
    input_size: int | None = None


def make_identifier(stem: str, directory: Path) -> str:
    """Return a C identifier for a model, which is also the stem of its source files.

    Args:
        stem: The TFLite model's file name, without the suffix.
        directory: The output directory. A checksum is appended if another model there uses the identifier.
    """
    name = "_".join(["tcn", *re.findall("[a-z0-9]+", stem.lower())])[:48].rstrip("_")
    name = f"{name}_model" if name in _RESERVED_NAMES else name
    checksum = compute_checksum(stem)
    unique_name = f"{name}_{checksum}"
    header_path = directory / f"{name}.h"
    owner_match = None
    if header_path.is_file():
        owner_match = re.search(rb"for model (\w+);", header_path.read_bytes()[:200])
    has_other_owner = owner_match is not None and owner_match[1].decode() != checksum
    is_in_use = has_other_owner or (directory / f"{unique_name}.h").exists()
    # The header of a model called "x_ops" would collide with the op resolver of one called "x".
    has_reserved_suffix = name.endswith(("_ops", "_run", "_example"))
    return unique_name if is_in_use or has_reserved_suffix or not stem.isascii() else name


def compute_checksum(stem: str) -> str:
    """Return the CRC-32 of `stem` as 8 hexadecimal digits."""
    return f"{zlib.crc32(os.fsencode(stem)):08x}"


def validate_port_types(metadata: Metadata, host: str) -> None:
    """Check that a generated host supports the dtype of every input and output.

    Args:
        metadata: The TFLite model's metadata.
        host: The name of the host, for the error message.

    Raises:
        ExportError: If a dtype is unsupported.
    """
    for port in metadata["inputs"] + metadata["outputs"]:
        if port["dtype"] not in _TFLITE_TYPE_NAMES:
            raise ExportError(
                f"The {host} does not support {port['dtype']} tensors. Cast '{port['name']}' to float32 or "
                "int32."
            )


def generate_c_sources(
    artifact: Artifact, self_test: SelfTest, path: Path, directory: Path, fragments: Sequence[CFragment]
) -> dict[Path, bytes]:
    """Generate the firmware sources for `artifact`.

    Args:
        artifact: The TFLite model, built for TFLite Micro.
        self_test: The test that the firmware runs at start-up.
        path: The model's output path, which determines the C identifier.
        directory: The output directory.
        fragments: The contributions of the export's extensions.

    Returns:
        The content of each file, by path, in writing order.

    Raises:
        ExportError: If an input or output has an unsupported dtype.
    """
    metadata = artifact.metadata
    memory = artifact.memory
    assert memory
    name = make_identifier(path.stem, directory)
    validate_port_types(metadata, "C host")
    first_input = metadata["inputs"][0]
    resolver_calls = format_resolver_calls(artifact.module)
    substitutions = {
        "name": name,
        "NAME": name.upper(),
        "checksum": compute_checksum(path.stem),
        "defines": "\n".join(
            f"#define {name.upper()}_{key} {value}"
            for key, value in _build_defines(artifact, memory.variables, fragments).items()
        ),
        "desktop_arena": memory.arena_size_desktop,
        "helium_arena": memory.arena_size_helium,
        "arena": memory.arena_size,
        "esp_arena": memory.arena_size_esp_nn,
        "op_count": len(resolver_calls),
        "op_calls": "\n".join(f"  TF_LITE_ENSURE_STATUS(resolver.{call});" for call in resolver_calls),
        "first_type": _TFLITE_TYPE_NAMES[first_input["dtype"]],
        "first_bytes": math.prod(first_input["shape"]) * np.dtype(first_input["dtype"]).itemsize,
        "integer": int(metadata["integer"]),
    }
    definitions = [
        f'/* Written by keras-tcn-layers; exporting again replaces this file. */\n#include "{name}.h"',
        "#include <stdalign.h>",
        format_string_array(f"{name}_columns", metadata.get("columns", [])),
        format_string_array(f"{name}_labels", metadata.get("labels", [])),
        _format_ports(name, "inputs", metadata["inputs"]),
        _format_ports(name, "outputs", metadata["outputs"]),
        _format_ring_buffers(name, metadata),
        format_monitors(name, metadata),
        _format_self_test(name, self_test),
        format_array(
            f"alignas(16) const unsigned char {name}_data[]", (f"0x{byte:02x}" for byte in artifact.content)
        ),
    ]
    host_names = ["tcn_host"]
    example_template = "example.cpp.in"
    for fragment in fragments:
        definitions.append(fragment.definitions)
        host_names.append(fragment.host_name)
        example_template = fragment.example_template or example_template
    templates = resources.files(__package__) / "templates/c"
    sources = {
        name + suffix: Template((templates / file_name).read_text()).substitute(substitutions)
        for file_name, suffix in (_SUFFIX_BY_TEMPLATE | {example_template: "_example.cpp"}).items()
    }
    sources |= {f"{name}.c": "\n\n".join(definitions) + "\n"}
    sources |= {
        file_name: (templates / file_name).read_text()
        for host_name in host_names
        for file_name in (f"{host_name}.h", f"{host_name}.c")
    }
    for file_name in ("CMakeLists.txt", "idf_component.yml"):
        # Keep build files that the user wrote.
        if not (directory / file_name).is_file() or is_generated_file(directory / file_name):
            sources[file_name] = (templates / file_name).read_text()
    return {directory / file_name: text.encode() for file_name, text in add_export_id(name, sources).items()}


def _build_defines(
    artifact: Artifact, variable_count: int, fragments: Sequence[CFragment]
) -> dict[str, int | str]:
    """Return the values of the header's macros for `artifact`, by unprefixed name."""
    metadata = artifact.metadata
    graph = artifact.module.main
    sample_rate = float(metadata.get("sample_rate", 0))
    defines: dict[str, int | str] = {
        "SAMPLE_RATE": int(sample_rate) if sample_rate.is_integer() else f"{sample_rate!r}f",
        "WINDOW": metadata["window"] or 0,
        "CHUNK": metadata["chunk"] or 0,
        "EVERY": metadata["every"] or 0,
        "DELAY": metadata["delay"] or 0,
        "SPAN": metadata["span"] or 0,
        "WARMUP": metadata["warmup"],
        "COLUMNS": len(metadata.get("columns", [])),
        "LABELS": len(metadata.get("labels", [])),
        "HAS_FRONT_END": int("front_end" in metadata),
        "HAS_TRIGGER": int("trigger" in metadata),
    }
    directions = {"INPUT": (metadata["inputs"], graph.inputs), "OUTPUT": (metadata["outputs"], graph.outputs)}
    for direction, (ports, tensors) in directions.items():
        sizes = [math.prod(port["shape"]) for port in ports]
        if direction == "INPUT":
            sizes = [fragment.input_size for fragment in fragments if fragment.input_size] or sizes
        defines |= {
            f"{direction}_SIZE": sum(sizes),
            f"{direction}S": len(sizes),
            f"{direction}_TENSORS": len(tensors),
        }
        defines |= {f"{direction}_{i}_SIZE": size for i, size in enumerate(sizes)}
    return defines | {"VARIABLES": variable_count, "DATA_SIZE": len(artifact.content)}


def _format_self_test(name: str, self_test: SelfTest) -> str:
    """Return the C definition of `<name>_test`, which contains `self_test`."""
    arrays = [format_float_array(f"stored_{i}", np.ravel(x)) for i, x in enumerate(self_test["rows"])]
    row_entries = [[f"stored_{i}", *np.shape(x)] for i, x in enumerate(self_test["rows"])]
    checks = [[*check[:3], *map(format_float, check[3:])] for check in self_test["checks"]]
    return "\n".join(
        [
            "#ifndef TCN_NO_SELF_TEST",
            *arrays,
            format_table("static const tcn_rows stored[]", row_entries),
            format_table("static const tcn_check checks[]", checks),
            f"const tcn_test {name}_test = "
            f"{{{self_test['calls']}, {self_test['dwell']}, {len(checks)}, stored, checks}};",
            "#endif",
        ]
    )


def _format_ports(name: str, direction: str, ports: list[PortEntry]) -> str:
    """Return the C definition of `<name>_<direction>`, which describes `ports`."""
    arrays = []

    def define_array_pair(prefix: str, **values_by_suffix: list[float]) -> list[object]:
        """Define two arrays, and return their length and names (null pointers if empty)."""
        [length] = {len(values) for values in values_by_suffix.values()}
        if not length:
            return [0, 0, 0]
        for suffix, values in values_by_suffix.items():
            arrays.append(format_float_array(f"{prefix}_{suffix}", values))
        return [length, *(f"{prefix}_{suffix}" for suffix in values_by_suffix)]

    rows = []
    for i, port in enumerate(ports):
        tensor_fields = [
            format_string(port["name"]),
            port["index"],
            f"TCN_{port['dtype'].upper()}",
            math.prod(port["shape"]),
        ]
        scaling_fields = define_array_pair(
            f"{direction}_{i}", scale=port.get("scale", []), offset=port.get("offset", [])
        )
        limit_fields = define_array_pair(
            f"{direction}_{i}", low=port.get("low", []), high=port.get("high", [])
        )
        rows.append([*tensor_fields, *scaling_fields, port.get("vocabulary", 0), *limit_fields])
    return "\n".join([*arrays, format_table(f"const tcn_port {name}_{direction}[]", rows)])


def _format_ring_buffers(name: str, metadata: Metadata) -> str:
    """Return the C definition of `<name>_rings`, with storage for the state in `metadata`."""
    arrays = []
    rows: list[list[object]] = []
    for entry in metadata["state"]:
        row_bytes = entry["width"] * np.dtype(entry["dtype"]).itemsize
        # The byte offsets of the next ring buffer in the entry's input and output tensors.
        read_offset = 0
        write_offset = 0
        for ring in entry["rings"] * metadata["batch_size"]:
            offsets_name = f"offsets_{len(rows)}"
            storage_name = f"storage_{len(rows)}"
            tap_count = len(ring["offsets"])
            arrays.append(format_array(f"static const uint32_t {offsets_name}[]", ring["offsets"]))
            arrays.append(f"alignas(4) static uint8_t {storage_name}[{ring['offsets'][0] * row_bytes}];")
            locations = [entry["input"], read_offset, entry["output"], write_offset]
            fill_byte = entry["fill"] & 0xFF
            rows.append(
                [*locations, row_bytes, ring["rows"], tap_count, offsets_name, fill_byte, storage_name]
            )
            read_offset += tap_count * row_bytes
            write_offset += ring["rows"] * row_bytes
    if not rows:
        return f"const tcn_rings {name}_rings = {{0, 0, 0}};"
    arrays += [
        format_table("static const tcn_ring rings[]", rows),
        f"static uint32_t heads[{len(rows)}];",
    ]
    return "\n".join([*arrays, f"const tcn_rings {name}_rings = {{{len(rows)}, rings, heads}};"])


def format_monitors(name: str, metadata: Metadata) -> str:
    """Return the C definition of `<name>_monitors`, for the saturation monitors in `metadata`."""
    rows = [
        [entry["output"], entry["size"], entry["warmup_calls"]]
        + [format_float(limit) for limit in (entry["low"], entry["high"])]
        for entry in metadata.get("monitors", [])
    ]
    if not rows:
        return f"const tcn_monitors {name}_monitors = {{0, 0, 0}};"
    return "\n".join(
        [
            format_table("static const tcn_monitor monitors[]", rows),
            "static uint32_t call_count;",
            f"const tcn_monitors {name}_monitors = {{{len(rows)}, monitors, &call_count}};",
        ]
    )
