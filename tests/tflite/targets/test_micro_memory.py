"""The report's RAM and flash, against the Arm compiler's output and against linked programs."""

import subprocess

import numpy as np
import pytest
from keras import layers

from keras_tcn_layers import TCN, LogMel, TFLiteModel, Trigger
from keras_tcn_layers.tflite.ir.graph import Graph, Module, Op, Tensor
from keras_tcn_layers.tflite.targets.micro import host_memory, library_memory
from tests.support.firmware import export_firmware
from tests.support.oracle import build_sequential, make_random_array
from tests.support.toolchains import require_tools

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
CORE_FLAGS = {
    "Cortex-M4F": ["-mcpu=cortex-m4", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16"],
    "Cortex-M0+": ["-mcpu=cortex-m0plus"],
}
# The dtype and ops of exported models, and the flash and peak stack of their programs on a Cortex-M4F and a
# Cortex-M0+, built as in docs/benchmarks.md. The flash excludes the objects of the generated C files.
LINKED_PROGRAMS = [
    ("int8", "ADD CONV_2D FULLY_CONNECTED RESHAPE SLICE", (46669, 50621), (996, 988)),
    (
        "int8",
        "ADD ASSIGN_VARIABLE CALL_ONCE CONCATENATION FULLY_CONNECTED IF PAD "
        "READ_VARIABLE RESHAPE SLICE VAR_HANDLE",
        (48622, 53798),
        (980, 1020),
    ),
    ("int8", "ADD CONCATENATION CONV_2D MAX_POOL_2D RESHAPE SOFTMAX", (47715, 56799), (980, 996)),
    ("int16", "ADD CONCATENATION FULLY_CONNECTED", (27630, 37246), (656, 732)),
    ("float32", "ADD CONCATENATION FULLY_CONNECTED", (47566, 52190), (656, 708)),
    ("float32", "FULLY_CONNECTED RESHAPE", (34318, 38902), (504, 592)),
]


def build_module(dtype, op_types):
    """Return a module with one op of each type in the string `op_types`, on tensors of `dtype`."""
    tensors = [Tensor((4,), dtype)]
    ops = []
    for op_type in op_types.split():
        tensors.append(Tensor((4,), dtype))
        ops.append(Op(op_type, (tensors[-2],), (tensors[-1],)))
    return Module(Graph((tensors[0],), (tensors[-1],), tuple(ops)))


def measure_objects(directory, flags):
    """Compile the C files in `directory`, and return their total flash and static RAM."""
    require_tools("arm-none-eabi-gcc", "arm-none-eabi-size")
    command = ["arm-none-eabi-gcc", *flags, "-mthumb", "-O2", "-fdata-sections", "-c", *directory.glob("*.c")]
    subprocess.run(command, cwd=directory, check=True)
    table = subprocess.check_output(["arm-none-eabi-size", "--totals", *directory.glob("*.o")], text=True)
    text_bytes, data_bytes, bss_bytes = map(int, table.splitlines()[-1].split()[:3])
    return text_bytes + data_bytes, data_bytes + bss_bytes


@pytest.fixture(scope="module", params=["sensors", "audio"])
def exported_firmware(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("firmware")
    options = {"streaming": True, "check_data": False}
    if request.param == "audio":
        model = build_sequential((1000, 1), LogMel(8000), TCN([4, 4]), layers.Dense(5, "softmax"))
        calibration = 0.1 * make_random_array(4000, 1)
        options |= {"quantize": None, "trigger": Trigger(0.5, average=30)}
    else:
        normalization = layers.Normalization(mean=np.zeros(40), variance=np.linspace(1, 2, 40))
        model = build_sequential((16, 40), normalization, TCN(8), layers.Dense(2))
        calibration = make_random_array(400, 40)
        options |= {"batch_size": 2, "tolerance": 1, "columns": [f"température {i}" for i in range(40)]}
    return directory / "c", export_firmware(directory, model, calibration=calibration, **options)


@pytest.mark.slow
@pytest.mark.parametrize("core", CORE_FLAGS)
def test_host_estimates_match_the_compiled_sources(exported_firmware, core):
    c_directory, report = exported_firmware
    flash_bytes, ram_bytes = measure_objects(c_directory, CORE_FLAGS[core])
    metadata = TFLiteModel(report.path).metadata
    assert host_memory.estimate_host_flash(metadata) == pytest.approx(
        flash_bytes - report.size_bytes, rel=0.1
    )
    if report.front_end:  # Its output buffer is defined in the C++ file.
        ram_bytes += 4 * np.prod(report.outputs[0]["shape"])
    assert 0 <= report.micro.ring_bytes + report.micro.buffer_bytes - ram_bytes < 8


@pytest.mark.slow
def test_io_bytes_equal_the_static_arrays_of_the_example_program(exported_firmware):
    c_directory, report = exported_firmware
    require_tools("arm-none-eabi-g++", "arm-none-eabi-size")
    command = ["arm-none-eabi-g++", "-DTCN_MODEL_EXAMPLE", "-c", "tcn_model_example.cpp", "-o", "example.obj"]
    subprocess.run(command, cwd=c_directory, check=True)
    table = subprocess.check_output(["arm-none-eabi-size", c_directory / "example.obj"], text=True)
    assert report.micro.io_bytes == int(table.splitlines()[-1].split()[2])


@pytest.mark.parametrize(("dtype", "op_types", "flash_sizes", "stack_sizes"), LINKED_PROGRAMS)
def test_library_estimates_match_linked_programs(dtype, op_types, flash_sizes, stack_sizes):
    module = build_module(dtype, op_types)
    for flash_bytes in flash_sizes:
        assert library_memory.estimate_library_flash(module) == pytest.approx(flash_bytes, rel=0.2)
    assert max(stack_sizes) <= library_memory.estimate_stack_size(module) < max(stack_sizes) + 600


def test_repeated_ops_and_shared_code_are_counted_once():
    def estimate_flash(op_types):
        return library_memory.estimate_library_flash(build_module("float32", op_types))

    assert estimate_flash("ADD ADD ADD") == estimate_flash("ADD")
    first_cost = estimate_flash("ADD MAXIMUM") - estimate_flash("ADD")
    second_cost = estimate_flash("ADD MAXIMUM MINIMUM") - estimate_flash("ADD MAXIMUM")
    assert 0 < second_cost < first_cost / 2


def test_kernels_that_set_errno_add_the_c_library_data_once():
    add_bytes, softmax_bytes, two_kernel_bytes = (
        library_memory.estimate_library_ram(build_module("int8", op_types))
        for op_types in ("ADD", "SOFTMAX", "SOFTMAX TANH")
    )
    newlib_bytes, registration_bytes = 1073, 36
    assert softmax_bytes - add_bytes >= newlib_bytes
    assert two_kernel_bytes - softmax_bytes == registration_bytes
