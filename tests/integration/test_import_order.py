"""The package's imports run in one direction."""

import ast
import graphlib
import importlib.metadata

import pytest

import keras_tcn_layers
from tests.support.paths import ROOT

PACKAGE = "keras_tcn_layers"
# A module may import only from its own layer and from earlier ones.
LAYERS = [
    *("errors", "types", "validation", "progress", "runtime", "schedules", "io", "windows"),
    *("layers", "graph"),
    *("streaming", "inspection", "importers", "events", "tflite.native_logs", "tflite.ir", "tflite.spec"),
    *("tflite.passes", "tflite.targets", "tflite.options", "tflite.conversion", "tflite.datasets"),
    *("tflite.artifact", "tflite.quantization", "tflite.verification", "tflite.codegen", "tflite.extensions"),
    *("tflite.pipeline", "tflite.report_formatting", "tflite.report", "tflite.temporary_files"),
    *("tflite.writer", "tflite.export", "backtesting"),
]
# `TCN.summary` imports its formatter when it is called.
ALLOWED_BACKWARD_IMPORTS = {("layers.tcn", "inspection.summary")}


@pytest.fixture(scope="module")
def imports():
    """The names that each module imports, anywhere in its source, by its path within the package."""
    imports = {}
    for path in (ROOT / PACKAGE).rglob("*.py"):
        module = ".".join(path.relative_to(ROOT / PACKAGE).with_suffix("").parts)
        imports[module] = set()
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom):
                assert not node.level, f"{module} has a relative import"
                imports[module] |= {f"{node.module}.{alias.name}" for alias in node.names}
            elif isinstance(node, ast.Import):
                imports[module] |= {alias.name for alias in node.names}
    return imports


@pytest.fixture(scope="module")
def dependencies(imports):
    """The modules of the package that each module imports."""
    dependencies = {module: set() for module in imports if module not in ("__init__", "tflite.__init__")}
    for module in dependencies:
        for name in imports[module]:
            if name.partition(".")[0] == PACKAGE:
                name = name.removeprefix(f"{PACKAGE}.")
                parent = name.rpartition(".")[0]
                candidates = [name, f"{name}.__init__", parent, f"{parent}.__init__"]
                [dependency, *_] = (candidate for candidate in candidates if candidate in imports)
                if (module, dependency) not in ALLOWED_BACKWARD_IMPORTS:
                    dependencies[module].add(dependency)
    return dependencies


def get_layer_index(module):
    [index] = (i for i, layer in enumerate(LAYERS) if f"{module}.".startswith(f"{layer}."))
    return index


def test_modules_import_only_from_earlier_layers(dependencies):
    backward_imports = [
        (module, dependency)
        for module in dependencies
        for dependency in dependencies[module]
        if get_layer_index(dependency) > get_layer_index(module)
    ]
    assert "tflite.options" in dependencies["tflite.export"]
    assert backward_imports == []


def test_modules_have_no_import_cycle(dependencies):
    order = list(graphlib.TopologicalSorter(dependencies).static_order())
    assert order.index("layers.tcn") < order.index("tflite.export")


def test_only_two_modules_know_the_flatbuffer_schema(imports):
    modules = {module for module, names in imports.items() if any("schema" in name for name in names)}
    assert modules == {"runtime", "tflite.ir.flatbuffer"}


def test_runtime_imports_nothing_from_the_package(dependencies):
    assert dependencies["runtime"] == set()


def test_readers_do_not_import_tensorflow(imports):
    assert not [
        name
        for module in imports
        if module.startswith("io.")
        for name in imports[module]
        if "tensorflow" in name
    ]


def test_version_equals_that_of_the_distribution():
    assert keras_tcn_layers.__version__ == importlib.metadata.version("keras-tcn-layers")
