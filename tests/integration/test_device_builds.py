"""The build steps of docs/microcontrollers.md and docs/android.md.

TFLite Micro is replaced by stubs that have the directory layout of the real libraries.
"""

import re
import shutil
import subprocess
import sys

import pytest
from keras import layers

from keras_tcn_layers import TCN
from keras_tcn_layers.tflite.ir import flatbuffer
from tests.support.export import EXPORT_KINDS, export_model
from tests.support.firmware import export_firmware
from tests.support.oracle import build_sequential, make_random_array
from tests.support.paths import HOSTS_DIRECTORY, ROOT, TEMPLATES_DIRECTORY
from tests.support.toolchains import require_tools

pytestmark = pytest.mark.slow

ANDROID_GUIDE = (ROOT / "docs/android.md").read_text("utf-8")
MICROCONTROLLER_GUIDE = (ROOT / "docs/microcontrollers.md").read_text("utf-8")
MAIN_SOURCE = '#include "tcn_model.h"\nint main(void) { return tcn_model_start(); }\n'


@pytest.fixture(scope="module")
def c_directory(tmp_path_factory):
    """The generated C sources of an int8 streaming model."""
    directory = tmp_path_factory.mktemp("export")
    export_firmware(directory, streaming=True)
    return directory / "c"


def write_files(directory, text_by_path):
    for name, text in text_by_path.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def write_micro_stub(directory, c_directory):
    """Write a TFLite Micro stub to `directory`, with the resolver methods that `c_directory` calls."""
    shutil.copytree(HOSTS_DIRECTORY / "tensorflow", directory / "tensorflow")
    shutil.copy(HOSTS_DIRECTORY / "stand_in.c", directory)
    resolver_methods = re.findall(r"resolver\.(\w+)", (c_directory / "tcn_model_ops.h").read_text())
    with (directory / "tensorflow/lite/micro/micro_mutable_op_resolver.h").open("a") as header:
        header.writelines(f"#define {name} Add\n" for name in resolver_methods)


def run_command(*command):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


# A mock board that builds with the host compiler, using the C and C++ standards of Arduino's Mbed core.
ARDUINO_PLATFORM = """name=Mock
version=1.0.0
flags=-c -DARDUINO=10819 -DTF_LITE_STATIC_MEMORY {includes} "{source_file}"
recipe.c.o.pattern=gcc -std=gnu11 {flags} -o "{object_file}"
recipe.cpp.o.pattern=g++ -std=gnu++14 {flags} -o "{object_file}"
recipe.preproc.macros=g++ -std=gnu++14 -w -x c++ -E -CC {flags} -o "{preprocessed_file_path}"
recipe.ar.pattern=ar rcs "{archive_file_path}" "{object_file}"
recipe.c.combine.pattern=g++ {object_files} "{build.path}/{archive_file}" -o "{build.path}/firmware"
"""


@pytest.mark.parametrize("header", ["TensorFlowLite.h", "Chirale_TensorFlowLite.h", None])
def test_documented_arduino_sketch_builds_with_each_library(tmp_path, c_directory, header):
    """With `header=None` the sketch includes no library, and Google's library must still be detected."""
    require_tools("arduino-builder")
    [sketch] = re.findall(r"```cpp\n(#include <TensorFlowLite.h>.*?)```", MICROCONTROLLER_GUIDE, re.DOTALL)
    sketch = sketch.replace("#include <TensorFlowLite.h>", f"#include <{header}>" if header else "")
    shutil.copytree(c_directory, tmp_path / "sketch")
    write_micro_stub(tmp_path / "libraries/Micro/src", c_directory)
    files = {
        "sketch/sketch.ino": sketch,
        "libraries/Micro/library.properties": "name=Micro\nversion=1\nauthor=\nmaintainer=\nsentence=\n"
        "paragraph=\ncategory=Other\nurl=\narchitectures=*\n",
        f"libraries/Micro/src/{header or 'TensorFlowLite.h'}": "",
        "hardware/mock/host/platform.txt": ARDUINO_PLATFORM,
        "hardware/mock/host/boards.txt": "board.name=Board\nboard.build.core=core\nboard.build.board=MOCK\n",
        "hardware/mock/host/cores/core/Arduino.h": "#pragma once\n"
        "static struct { void begin(int) {} template <class T> void println(T) {} } Serial;\n",
        "hardware/mock/host/cores/core/main.cpp": "void setup(); void loop();\n"
        "int main() { setup(); loop(); }\n",
        "build/.keep": "",
    }
    write_files(tmp_path, files)
    arguments = [
        *("-hardware", "/usr/share/arduino-builder"),
        *("-hardware", tmp_path / "hardware"),
        *("-tools", "/usr/bin"),
        *("-libraries", tmp_path / "libraries"),
        *("-build-path", tmp_path / "build"),
        *("-fqbn", "mock:host:board"),
    ]
    run_command("arduino-builder", "-compile", *arguments, tmp_path / "sketch/sketch.ino")
    assert b"tcn_model_step" in (tmp_path / "build/firmware").read_bytes()


def format_stub_target(name):
    """Return the CMake commands that define the TFLite Micro stub as the target `name`."""
    return f"add_library({name} STATIC micro/stand_in.c)\ntarget_include_directories({name} PUBLIC micro)\n"


EXECUTABLE_TARGET = "add_executable(main main.c)\ntarget_link_libraries(main tcn)\n"
CMAKE_PROJECTS = {
    "pico, before": format_stub_target("pico-tflmicro") + "add_subdirectory(firmware)\n" + EXECUTABLE_TARGET,
    "pico, after": "add_subdirectory(firmware)\n" + format_stub_target("pico-tflmicro") + EXECUTABLE_TARGET,
    "upstream": format_stub_target("tflm_micro")
    + "add_library(tflm::micro ALIAS tflm_micro)\nadd_subdirectory(firmware)\n"
    + EXECUTABLE_TARGET,
    "user-defined target": format_stub_target("custom")
    + "set(TCN_MICRO_TARGET custom)\nadd_subdirectory(firmware)\n"
    + EXECUTABLE_TARGET,
    "default target": format_stub_target("tflite-micro") + "add_subdirectory(firmware)\n" + EXECUTABLE_TARGET,
    "zephyr": "add_library(zephyr_interface INTERFACE)\n"
    "target_include_directories(zephyr_interface INTERFACE micro)\n"
    "add_library(app STATIC main.c)\ntarget_link_libraries(app PUBLIC zephyr_interface)\n"
    "add_executable(main micro/stand_in.c)\ntarget_link_libraries(main app)\nadd_subdirectory(firmware)\n",
    "esp-idf": format_stub_target("esp-tflite-micro") + "set(ESP_PLATFORM 1)\n"
    "function(idf_component_register)\n"
    '  cmake_parse_arguments(ARG "" "" "SRCS;INCLUDE_DIRS;REQUIRES" ${ARGN})\n'
    "  add_library(tcn STATIC ${ARG_SRCS})\n  target_include_directories(tcn PUBLIC ${ARG_INCLUDE_DIRS})\n"
    "  target_link_libraries(tcn ${ARG_REQUIRES})\nendfunction()\nadd_subdirectory(firmware)\n"
    + EXECUTABLE_TARGET,
}


@pytest.mark.parametrize("project", CMAKE_PROJECTS)
def test_cmake_project_builds_after_a_single_configure_step(tmp_path, c_directory, project):
    require_tools("cmake")
    shutil.copytree(c_directory, tmp_path / "firmware")
    write_micro_stub(tmp_path / "micro", c_directory)
    preamble = "cmake_minimum_required(VERSION 3.13)\nproject(app C CXX)\n"
    write_files(tmp_path, {"CMakeLists.txt": preamble + CMAKE_PROJECTS[project], "main.c": MAIN_SOURCE})
    run_command("cmake", "-S", tmp_path, "-B", tmp_path / "build")
    run_command("cmake", "--build", tmp_path / "build")
    assert b"tcn_model_start" in (tmp_path / "build/main").read_bytes()


def test_android_guide_and_gradle_file_name_the_same_litert_release():
    gradle_script = (TEMPLATES_DIRECTORY / "java/tcn.gradle.kts").read_text()
    pattern = r"com\.google\.ai\.edge\.litert:(litert|litert-gpu):([\d.]+)"
    versions = dict(re.findall(pattern, gradle_script))
    assert re.findall(pattern, ANDROID_GUIDE) == [("litert-gpu", versions["litert"])]
    assert versions["litert-gpu"] == versions["litert"]
    # Older releases have a namespace clash under Android Gradle Plugin 9.
    assert tuple(map(int, versions["litert"].split("."))) >= (2, 3, 0)


def test_android_guide_and_example_state_how_to_record_audio():
    example = (TEMPLATES_DIRECTORY / "java/Example.java.in").read_text()
    for constant in ("RECORD_AUDIO", "CHANNEL_IN_MONO", "ENCODING_PCM_FLOAT", "READ_BLOCKING"):
        assert constant in ANDROID_GUIDE
        assert constant in example


def test_esp_idf_manifest_declares_tflite_micro_and_user_build_files_are_preserved(tmp_path, c_directory):
    assert "espressif/esp-tflite-micro:" in (c_directory / "idf_component.yml").read_text()
    user_files = {"CMakeLists.txt": "project(custom)", "idf_component.yml": "version: 1"}
    write_files(tmp_path, user_files)
    export_firmware(tmp_path, c_dir=tmp_path)
    assert {name: (tmp_path / name).read_text() for name in user_files} == user_files


@pytest.mark.parametrize("export_kind", ["window", "external"])
def test_vela_maps_every_op_to_the_ethos_u(tmp_path, export_kind):
    model = build_sequential(
        (61, 3), layers.Normalization(mean=1, variance=4), TCN(16), layers.Dense(4, "softmax")
    )
    options = {"quantize": "int8", "calibration": 1 + 2 * make_random_array(400, 3), "c_dir": tmp_path / "c"}
    _, report = export_model(tmp_path, model, **options, **EXPORT_KINDS[export_kind])
    arguments = "--accelerator-config", "ethos-u55-128", "--output-dir", tmp_path
    run_command(sys.executable, "-m", "ethosu.vela", report.path, *arguments)
    compiled_module = flatbuffer.parse_module((tmp_path / "model_vela.tflite").read_bytes())
    assert compiled_module.count_ops() == {"CUSTOM": 1}
    assert "keras_tcn_layers" in compiled_module.metadata
