"""TFLite Micro's op substitutions on hand-built graphs, and its target for cores without DSP instructions."""

import numpy as np
import pytest

from keras_tcn_layers.tflite.ir.builder import OpBuilder, make_int32_constant
from keras_tcn_layers.tflite.ir.graph import ABSENT, Quantization, Tensor
from keras_tcn_layers.tflite.targets.micro.substitution_passes import (
    convert_strided_slices,
    fold_dequantization,
)
from tests.support.firmware import export_firmware
from tests.support.tflite_graphs import (
    assert_equivalent_graphs,
    build_graph,
    list_op_types,
    make_random_constant,
    run_graph,
)

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("index", "begin", "end", "masks", "expected_ops"),
    [
        (np.s_[:, 1:3, :2], [0, 1, 3], [0, 3, 2], {"begin_mask": 5, "end_mask": 1}, "SLICE"),
        (np.s_[:, -3:-1, 2:99], [0, -3, 2], [2, -1, 99], {}, "SLICE"),
        (np.s_[:, -1], [0, -1, 0], [2, 0, 4], {"shrink_axis_mask": 2}, "SLICE RESHAPE"),
        (np.s_[:, ::2], [0, 0, 0], [2, 5, 4], {}, "STRIDED_SLICE"),
    ],
)
def test_strided_slice_is_converted_only_at_stride_1(index, begin, end, masks, expected_ops):
    values = np.arange(40, dtype="float32").reshape(2, 5, 4)
    builder, x = OpBuilder(), Tensor(values.shape)
    strides = [1, getattr(index[1], "step", None) or 1, 1]
    inputs = [x, *map(make_int32_constant, (begin, end, strides))]
    y = builder.add_op("STRIDED_SLICE", inputs, Tensor(values[index].shape), **masks)
    rewritten = convert_strided_slices(build_graph(builder, [x], [y]))
    assert list_op_types(rewritten) == expected_ops.split()
    if expected_ops != "STRIDED_SLICE":
        np.testing.assert_array_equal(run_graph(rewritten, [values])[0], values[index], strict=True)


@pytest.mark.parametrize(("dtype", "scale", "zero_point"), [("int8", 0.03, -77), ("int16", 1e-4, 0)])
@pytest.mark.parametrize("other_use", [None, "output", "op"])
def test_dequantization_is_folded_only_if_all_consumers_are_matmuls(dtype, scale, zero_point, other_use):
    builder, x = OpBuilder(), Tensor((5, 8), dtype, Quantization.from_scales(scale, zero_point))
    real = builder.add_op("DEQUANTIZE", [x], Tensor(x.shape))
    outputs = [
        builder.add_op("FULLY_CONNECTED", [real, make_random_constant(3, 8), bias], Tensor((5, 3)))
        for bias in (ABSENT, make_random_constant(3))
    ]
    if other_use:
        outputs.append(real if other_use == "output" else builder.add_op("RELU", [real], Tensor(x.shape)))
    graph = build_graph(builder, [x], outputs)
    rewritten = fold_dequantization(graph)
    assert list_op_types(rewritten)[0] == ("DEQUANTIZE" if other_use else "CAST")
    assert_equivalent_graphs(rewritten, graph)


@pytest.mark.parametrize(
    ("target", "mode", "has_matmuls"),
    [("micro", "int16", True), ("micro-no-dsp", "int16", False), ("micro-no-dsp", "int8", True)],
)
def test_only_int16_avoids_matmuls_without_dsp_instructions(tmp_path, target, mode, has_matmuls):
    report = export_firmware(tmp_path, target=target, quantize=mode, streaming=True, tolerance=1)
    assert ("FULLY_CONNECTED" in report.ops) == has_matmuls
