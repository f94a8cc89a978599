"""The generated firmware, compiled unmodified against a stub of TFLite Micro's API that calls its kernels."""

import ctypes
import subprocess
from dataclasses import replace

import keras
import numpy as np
import pytest
from keras import layers

from keras_tcn_layers import TCN, ExportError, TFLiteModel
from keras_tcn_layers.tflite.ir.graph import Quantization
from keras_tcn_layers.tflite.ir.op_traits import get_weighted_operands
from tests.support.export import EXPORT_KINDS, export_model, needs_micro, read_graph, replace_op
from tests.support.firmware import (
    BAD_INPUT,
    NAME_WITH_SPECIAL_CHARACTERS,
    NOT_STARTED,
    OK,
    RECORDING,
    WRONG_FLAGS,
    WRONG_OUTPUT,
    Board,
    export_firmware,
)
from tests.support.models import make_tcn
from tests.support.oracle import assert_close, build_sequential, make_random_array
from tests.support.toolchains import require_tools

pytestmark = pytest.mark.slow


@needs_micro
@pytest.mark.parametrize("mode", [None, "int8"])
def test_three_models_in_one_firmware_start_step_and_reset(tmp_path, mode):
    reports = {
        kind: export_firmware(tmp_path, stem=kind, quantize=mode, **options)
        for kind, options in EXPORT_KINDS.items()
    }
    board = Board(tmp_path / "c")
    for kind in EXPORT_KINDS:
        assert board.step(f"tcn_{kind}", RECORDING, RECORDING)[0] == NOT_STARTED
        assert board.library[f"tcn_{kind}_start"]() == OK
    hosts = {kind: TFLiteModel(report.path) for kind, report in reports.items()}
    for step in range(30):
        for kind, tflite_model in hosts.items():
            if step in (20, 25):
                tflite_model.reset()
                assert board.library[f"tcn_{kind}_{'reset' if step == 20 else 'self_test'}"]() == OK
            x = make_random_array(*reports[kind].inputs[0]["shape"], seed=step)
            expected = tflite_model(x)
            for non_finite in (np.nan, np.inf) if mode else ():
                assert board.step(f"tcn_{kind}", x * non_finite, expected)[0] == BAD_INPUT
            status, y = board.step(f"tcn_{kind}", x, expected)
            assert status == OK
            assert_close(y, expected, 0.04 if mode else 1e-5)


def corrupt_last_kernel_scale(graph):
    """Simulate the Arduino library's bug, which applies one filter's scale to all filters."""
    op = [op for op in graph.ops if get_weighted_operands(op)][-1]
    x, *weights = op.inputs
    weights = [
        replace(w, quantization=Quantization.from_scales(0.7 * np.array(w.quantization.scales)))
        for w in weights
    ]
    return replace_op(graph, op, replace(op, inputs=(x, *weights)))


def zero_first_kernel(graph):
    """Simulate the Helium kernel's bug with a convolution that leaves input rows unread."""
    op = next(op for op in graph.ops if get_weighted_operands(op))
    return replace_op(graph, op, op.with_input(1, replace(op.inputs[1], value=0 * op.inputs[1].value)))


@needs_micro
@pytest.mark.parametrize("kind", ["window", "external"])
@pytest.mark.parametrize("corrupt_graph", [corrupt_last_kernel_scale, zero_first_kernel])
def test_self_test_detects_faulty_kernel(tmp_path, kind, corrupt_graph):
    export_firmware(
        tmp_path, build_sequential((16, 3), make_tcn(), layers.Dense(3, "softmax")), **EXPORT_KINDS[kind]
    )
    board = Board(tmp_path / "c", corrupt_graph=corrupt_graph)
    assert board.library.tcn_model_start() == WRONG_OUTPUT
    assert b"Likely causes" in board.library.tcn_message(WRONG_OUTPUT)
    assert board.step("tcn_model", RECORDING, RECORDING)[0] == NOT_STARTED


@needs_micro
@pytest.mark.parametrize("mode", ["int8", "int16"])
@pytest.mark.parametrize("has_float_input", [False, True], ids=["host quantizes", "graph quantizes"])
def test_c_host_counts_clipped_values(tmp_path, mode, has_float_input):
    x = keras.Input((16, 3))
    model = keras.Model(x, make_tcn()(x * np.float32([2, 1, 0.5]) if has_float_input else x))
    report = export_firmware(tmp_path, model, quantize=mode, streaming=True)
    assert (report.inputs[0]["dtype"] == "float32") == has_float_input
    board = Board(tmp_path / "c")
    tflite_model = TFLiteModel(report.path)
    assert board.library.tcn_model_start() == OK
    for sample, expected_count in ((RECORDING[0], 0), ([99, 0, -99], 2), ([0, 1e4, 0], 3), (RECORDING[1], 3)):
        expected = tflite_model(np.float32([[sample]]))
        assert_close(board.step("tcn_model", sample, expected)[1], expected, 0.04)
        assert board.library.tcn_model_clipped() == tflite_model.clipped == expected_count
    board.library.tcn_model_reset()
    tflite_model.reset()
    assert board.library.tcn_model_clipped() == tflite_model.clipped == 0


@needs_micro
def test_missing_compiler_flag_fails_at_start_without_self_test(tmp_path):
    export_firmware(tmp_path)
    board = Board(tmp_path / "c", flags=["-DTCN_NO_SELF_TEST"])
    assert board.library.tcn_model_start() == WRONG_FLAGS
    assert b"TF_LITE_STATIC_MEMORY" in board.library.tcn_message(WRONG_FLAGS)
    assert not hasattr(board.library, "tcn_model_test")


@needs_micro
def test_header_defines_metadata_and_example_runs(tmp_path):
    model = build_sequential((16, 3), make_tcn(True), layers.Dense(2))
    names = [NAME_WITH_SPECIAL_CHARACTERS, "*/ #error", "温"]
    metadata_options = {"columns": names, "labels": names[:2], "sample_rate": 12.5}
    export_firmware(tmp_path, model, streaming=True, every=2, chunk=4, delay=3, **metadata_options)
    header = (tmp_path / "c/tcn_model.h").read_text()
    assert all(
        f"TCN_MODEL_{line}\n" in header
        for line in ("EVERY 2", "CHUNK 4", "DELAY 3", "LABELS 2", "SAMPLE_RATE 12.5f")
    )
    board = Board(tmp_path / "c", flags=["-DTF_LITE_STATIC_MEMORY", "-DTCN_MODEL_EXAMPLE"])
    assert list((ctypes.c_char_p * 4).in_dll(board.library, "tcn_model_columns")) == [
        *map(str.encode, names),
        None,
    ]
    assert board.library.main() == OK
    with pytest.raises(ExportError, match="2 channels"):
        export_firmware(tmp_path, model, labels=names)


class CustomConv1D(layers.Conv1D):
    """A subclass, which the exporter converts without lowering it."""


@pytest.mark.parametrize("options", [{}, {"streaming": True, "every": 4}])
@pytest.mark.parametrize("layer_class", [layers.Conv1D, CustomConv1D])
def test_export_avoids_op_configurations_that_some_runtimes_miscompute(tmp_path, layer_class, options):
    model = build_sequential(
        (32, 3), layer_class(8, 8, strides=4, padding="causal"), TCN(8), layers.Dense(4), layers.Dense(2)
    )
    model.layers[2].kernel.assign(model.layers[2].kernel * [0.01, 0.01, 0.01, 1])
    model.layers[3].kernel.assign(model.layers[3].kernel * [[100], [100], [100], [1]])
    ops = read_graph(export_firmware(tmp_path, model, tolerance=9, **options)).ops
    scale_counts = {len(op.inputs[1].quantization.scales) for op in ops if op.op_type == "FULLY_CONNECTED"}
    assert scale_counts == {1}
    convolutions = [op for op in ops if op.op_type == "CONV_2D"]
    # A kernel with unequal filters keeps its per-channel scales, as a convolution.
    assert any(len(op.inputs[1].quantization.scales) > 1 for op in convolutions)
    assert options or any(op.options["stride_w"] == 4 for op in convolutions)
    for op in convolutions:
        length, kernel_size = (x.shape[2] for x in op.inputs[:2])
        assert (length - kernel_size) % op.options["stride_w"] == 0 and op.options["dilation_w_factor"] == 1


def test_per_tensor_scale_is_used_only_within_error_tolerance(tmp_path):
    model = build_sequential((16, 3), TCN([16, 16], normalization=None), layers.Dense(2))
    assert "CONV_2D" not in export_firmware(tmp_path, model, streaming=True).ops
    # One large filter, which does not affect the output because its ReLU is always zero.
    conv = model.layers[0].blocks[1].convs[0]
    conv.kernel.assign(
        keras.ops.concatenate([-40 * keras.ops.abs(conv.kernel[..., :1]), conv.kernel[..., 1:]], -1)
    )
    report = export_firmware(tmp_path, model, streaming=True)
    assert report.ops["CONV_2D"] and report.accuracy[0].relative_rms < 0.08


def test_shape_a_estimates_match_emulator_measurements(tmp_path):
    """On the emulator, a step used 350,000 instructions and 10,000 bytes. ESP-NN copies a filter twice."""
    model = keras.Sequential([keras.Input((256, 8)), TCN([64] * 6), layers.Dense(1)])
    data = make_random_array(400, 8)
    report = export_firmware(tmp_path, model, calibration=data, **EXPORT_KINDS["external"])
    assert report.micro.instructions == pytest.approx(350_000, rel=0.1) and "not cycles" in str(report)
    assert 10_000 < report.micro.arena_size < 1.4 * 10_000 and report.micro.total_ram <= 30_000
    window_memory = export_firmware(tmp_path, model, calibration=data).micro
    assert window_memory.arena_size_esp_nn > window_memory.arena_size + 2 * 3 * 64 * 64
    for flag, size in (
        ("-DESP_PLATFORM", window_memory.arena_size_esp_nn),
        ("-mcpu=cortex-m4", window_memory.arena_size),
    ):
        require_tools("arm-none-eabi-gcc")
        source = f'#include "tcn_model.h"\n_Static_assert(TCN_MODEL_ARENA_SIZE == {size}, "");'
        command = ["arm-none-eabi-gcc", flag, "-fsyntax-only", "-xc", "-I", tmp_path / "c", "-"]
        subprocess.run(command, input=source, text=True, check=True)


def test_upsampling_exports_without_tile_op(tmp_path):
    model = build_sequential((16, 3), layers.MaxPooling1D(), layers.UpSampling1D(), make_tcn())
    assert "TILE" not in export_model(tmp_path, model, target="micro")[1].ops
