"""Inject a fault into each stage of an export, and check that verification against Keras rejects it.

Each function is patched in the module that looks it up, because `from ... import` copies the reference.
"""

from dataclasses import replace

import keras
import pytest
from keras import layers, ops

from keras_tcn_layers import ExportError, TFLiteModel
from keras_tcn_layers.streaming import executor, plan
from keras_tcn_layers.tflite.artifact import builder
from keras_tcn_layers.tflite.conversion import converter, inference_copy, prepare
from keras_tcn_layers.tflite.ir import flatbuffer
from keras_tcn_layers.tflite.ir.graph import make_constant
from keras_tcn_layers.tflite.ir.op_traits import get_weighted_operands
from keras_tcn_layers.tflite.passes import state
from keras_tcn_layers.tflite.pipeline import baseline, quantize
from keras_tcn_layers.tflite.quantization import bias, integer, scales
from keras_tcn_layers.tflite.targets.micro import interpreter
from keras_tcn_layers.tflite.targets.micro.interpreter import MicroModel
from keras_tcn_layers.tflite.verification.comparison import Comparison
from tests.support.export import EXPORT_KINDS, export_model, needs_micro, replace_op
from tests.support.models import build_window_model, make_tcn
from tests.support.oracle import build_sequential, make_random_array

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]
MISMATCH_PATTERN = "differs from Keras|RMS error"
INT8 = {"quantize": "int8", "calibration": make_random_array(300, 3)}
INTERNAL_STATE = EXPORT_KINDS["internal"]
EXTERNAL_STATE = EXPORT_KINDS["external"]
UNBOUNDED = EXTERNAL_STATE | {"unbounded": True}
MICRO = {"target": "micro"}
# A model factory and its export options, for each way of computing the Keras reference.
MODEL_CASES = {
    "window": (lambda: build_window_model(make_tcn(True), layers.GRU(2)), {}),
    "streaming": (lambda: build_window_model(make_tcn(True), layers.GRU(2)), INTERNAL_STATE),
    "unbounded": (lambda: build_sequential((None, 3), make_tcn(True), layers.GRU(2)), UNBOUNDED),
    "unbounded, static length": (lambda: build_window_model(make_tcn(True), layers.GRU(2)), UNBOUNDED),
    "stateful": (
        lambda: build_sequential(
            (4, 3), make_tcn(True, stateful=True), layers.GRU(2, stateful=True), batch_size=2
        ),
        INTERNAL_STATE,
    ),
    "mixed precision": (
        lambda: build_window_model(make_tcn(True, dtype="mixed_bfloat16"), layers.GRU(2)),
        {},
    ),
}


def build_default_model():
    return build_window_model(layers.Rescaling(0.5, 0.3), make_tcn(), layers.Dense(2))


def assert_export_fails(directory, model, message_pattern, **options):
    """Assert that exporting `model` raises an error that matches `message_pattern`, and writes no file."""
    with pytest.raises(ExportError, match=message_pattern):
        export_model(directory, model, **options)
    assert not list(directory.iterdir())


def negate_last_kernel(graph_or_model):
    """Return a copy of a `Graph` or `StatelessModel` in which the last kernel is negated."""
    if hasattr(graph_or_model, "graph"):
        return replace(graph_or_model, graph=negate_last_kernel(graph_or_model.graph))
    graph = graph_or_model
    *_, last_op = (
        op for op in graph.ops if op.op_type in ("CONV_2D", "FULLY_CONNECTED") and get_weighted_operands(op)
    )
    kernel = last_op.inputs[1]
    return replace_op(graph, last_op, last_op.with_input(1, replace(kernel, value=-kernel.value)))


def patch_return_value(monkeypatch, owner, name, transform):
    """Patch the function `name` of the module or class `owner` to apply `transform` to its result."""
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: transform(original(*args, **kwargs)))


@pytest.mark.parametrize("case", MODEL_CASES)
def test_wrong_activation_in_the_inference_copy_is_rejected(tmp_path, monkeypatch, case):
    original = inference_copy._LayerCopier.get_overrides

    def get_faulty_overrides(self, layer):
        overrides = original(self, layer)
        if hasattr(layer, "blocks") or hasattr(layer, "convs"):
            return overrides | {"activation": keras.activations.tanh}
        return overrides

    monkeypatch.setattr(inference_copy._LayerCopier, "get_overrides", get_faulty_overrides)
    build_model, options = MODEL_CASES[case]
    assert_export_fails(tmp_path, build_model(), MISMATCH_PATTERN, **options)


@pytest.mark.parametrize("case", MODEL_CASES)
def test_clipped_output_of_the_executor_shared_with_stream_is_rejected(tmp_path, monkeypatch, case):
    patch_return_value(monkeypatch, executor._ChunkExecutor, "get_output", lambda y: ops.clip(y, -0.1, 0.1))
    build_model, options = MODEL_CASES[case]
    assert_export_fails(tmp_path, build_model(), MISMATCH_PATTERN, **options)


@pytest.mark.parametrize("options", [INTERNAL_STATE, UNBOUNDED])
def test_plan_that_reads_cached_rows_one_window_too_early_is_rejected(tmp_path, monkeypatch, options):
    patch_return_value(monkeypatch, plan, "CacheLookup", lambda lookup: replace(lookup, age=lookup.age + 1))
    assert_export_fails(tmp_path, build_default_model(), MISMATCH_PATTERN, **options)


def test_small_error_in_the_traced_convolution_is_rejected(tmp_path, monkeypatch):
    patch_return_value(monkeypatch, converter, "convolve_with_tensorflow", lambda y: 1.001 * y)
    assert_export_fails(tmp_path, build_default_model(), "differs from Keras")


@pytest.mark.parametrize("options", [{}, INT8 | {"tolerance": 100}])
def test_wrong_float_conversion_is_rejected_regardless_of_tolerance(tmp_path, monkeypatch, options):
    def corrupt_module(module):
        return replace(module, main=negate_last_kernel(module.main))

    patch_return_value(monkeypatch, flatbuffer, "parse_module", corrupt_module)
    assert_export_fails(tmp_path, build_default_model(), "differs from Keras", **options)


@pytest.mark.parametrize(
    ("module", "function_name", "options"),
    [
        (builder, "simplify_graph", {}),
        (baseline, "equalize_channels", INT8),
        (integer, "apply_quantization", INT8 | MICRO),
        (quantize, "to_dynamic", {"quantize": "dynamic"}),
        (state, "add_state_variables", INTERNAL_STATE),
    ],
)
def test_wrong_kernel_after_a_stage_is_rejected(tmp_path, monkeypatch, module, function_name, options):
    patch_return_value(monkeypatch, module, function_name, negate_last_kernel)
    assert_export_fails(tmp_path, build_default_model(), MISMATCH_PATTERN, **options)


@pytest.mark.parametrize(
    "options", [{}, INT8 | INTERNAL_STATE | {"android_dir": "app"}, INT8 | {"c_dir": "c"}]
)
def test_written_bytes_are_those_that_were_compared_with_keras(tmp_path, monkeypatch, options):
    """This proves that none of a target's passes changes the graph after verification."""
    content_by_model = {}
    compared_contents = []
    original_init = TFLiteModel.__init__
    original_compute_accuracy = Comparison.compute_accuracy

    def record_content(self, content, *args, **kwargs):
        content_by_model[self] = content
        original_init(self, content, *args, **kwargs)

    def record_comparison(self, runner, *args, **kwargs):
        compared_contents.append(content_by_model.get(runner))
        return original_compute_accuracy(self, runner, *args, **kwargs)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(TFLiteModel, "__init__", record_content)
    monkeypatch.setattr(Comparison, "compute_accuracy", record_comparison)
    export_model(tmp_path, build_default_model(), **options)
    assert (tmp_path / "model.tflite").read_bytes() in compared_contents


def test_inverted_input_scaling_is_rejected(tmp_path, monkeypatch):
    def invert_scaling(boundary):
        return replace(boundary, scaling=boundary.scaling.get_inverse())

    patch_return_value(monkeypatch, prepare, "find_input_affine", invert_scaling)
    assert_export_fails(tmp_path, build_default_model(), "differs from Keras", **INT8)


def test_quantization_ranges_that_clip_are_rejected(tmp_path, monkeypatch):
    def shrink_range(quantization):
        return replace(quantization, scales=(quantization.scale / 8,))

    patch_return_value(monkeypatch, scales, "_fit_quantization", shrink_range)
    assert_export_fails(tmp_path, build_default_model(), "In int8 on LiteRT.*no quantization|float16", **INT8)


def test_zeroed_bias_is_rejected(tmp_path, monkeypatch):
    patch_return_value(monkeypatch, bias, "compute_corrected_bias", lambda values: 0 * values)
    assert_export_fails(tmp_path, build_default_model(), "RMS error", **INT8)


def test_ring_buffers_in_the_wrong_order_are_rejected(tmp_path, monkeypatch):
    def reverse_rings(result):
        graph, state_entries = result
        return graph, [entry | {"rings": entry["rings"][::-1]} for entry in state_entries]

    patch_return_value(monkeypatch, state, "add_state_io", reverse_rings)
    assert_export_fails(tmp_path, build_default_model(), MISMATCH_PATTERN, **EXTERNAL_STATE)


@pytest.mark.parametrize(
    ("dilation", "message_pattern"),
    [(2, "differs"), (12_000, "variables do not keep")],
    ids=["short ring buffer", "ring buffer longer than the test data"],
)
def test_state_variables_that_are_never_assigned_are_rejected(
    tmp_path, monkeypatch, dilation, message_pattern
):
    def remove_assignments(graph):
        return graph.rewrite_ops(lambda op: [] if op.op_type == "ASSIGN_VARIABLE" else None)

    patch_return_value(monkeypatch, state, "add_state_variables", remove_assignments)
    model = build_sequential((None, 2), make_tcn(True, (1, dilation)), layers.Dense(1))
    assert_export_fails(tmp_path, model, message_pattern, unbounded=True, **INTERNAL_STATE)


def test_ineffective_reset_is_rejected_on_litert(tmp_path, monkeypatch):
    def remove_first_op(entry_point):
        return replace(entry_point, graph=replace(entry_point.graph, ops=entry_point.graph.ops[1:]))

    patch_return_value(monkeypatch, state, "build_reset_entry_point", remove_first_op)
    message_pattern = "On LiteRT, the TFLite model's state survives a reset"
    assert_export_fails(tmp_path, build_default_model(), message_pattern, **INTERNAL_STATE)


@needs_micro
def test_ineffective_reset_is_rejected_on_micro(tmp_path, monkeypatch):
    monkeypatch.setattr(MicroModel, "_reset_variables", lambda self: None)
    message_pattern = "On TFLite Micro, the TFLite model's state survives a reset"
    assert_export_fails(tmp_path, build_default_model(), message_pattern, **INTERNAL_STATE, **MICRO)


@needs_micro
@pytest.mark.parametrize("options", [{}, INT8])
def test_output_that_is_wrong_only_on_micro_is_rejected(tmp_path, monkeypatch, options):
    def open_faulty_model(content, arena_size):
        module = flatbuffer.parse_module(content)
        faulty_module = replace(module, main=negate_last_kernel(module.main), entry_points={})
        return MicroModel(flatbuffer.serialize_module(faulty_module), arena_size)

    monkeypatch.setattr(interpreter, "MicroModel", open_faulty_model)
    assert_export_fails(tmp_path, build_default_model(), "[Oo]n TFLite Micro, channel", **options, **MICRO)


@needs_micro
def test_undersized_arena_is_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(interpreter, "compute_desktop_arena_size", lambda module: 20_000)
    model = build_sequential((2000, 3), make_tcn(True))
    assert_export_fails(tmp_path, model, "TFLite Micro cannot run this model", **MICRO)


@pytest.mark.parametrize(
    ("corrupt_op", "message_pattern"),
    [
        (lambda op: replace(op, op_type="SPACE_TO_BATCH_ND"), "'head'.*Micro computes incorrectly"),
        (
            lambda op: replace(op, outputs=(replace(op.output, dynamic_shape=(-1, 2)),)),
            "'head'.*static shapes",
        ),
        (
            lambda op: op.with_input(2, make_constant(make_random_array(7))),
            "cannot run FULLY_CONNECTED in float32, which layer 'head'",
        ),
    ],
)
def test_error_for_an_unsupported_op_names_its_layer(tmp_path, monkeypatch, corrupt_op, message_pattern):
    def corrupt_last_op(module):
        last_op = module.main.ops[-1]
        return replace(module, main=replace_op(module.main, last_op, corrupt_op(last_op)))

    patch_return_value(monkeypatch, flatbuffer, "parse_module", corrupt_last_op)
    model = build_window_model(make_tcn(), layers.Dense(2, name="head"))
    assert_export_fails(tmp_path, model, message_pattern)
