import shutil
import tracemalloc

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_tcn_layers import TCN, runtime
from tests.support import oracle
from tests.support.export import export_model
from tests.support.models import (
    CACHED_MODELS,
    RECOMPUTING_MODELS,
    UNBOUNDED_MODELS,
    WINDOW,
    build_window_model,
    make_tcn,
    run_stream,
)
from tests.support.oracle import assert_close, build_sequential, make_random_array
from tests.support.streams import check_stream

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
states = pytest.mark.parametrize("state", ["internal", "external"])
BOUNDED = CACHED_MODELS | {
    name: RECOMPUTING_MODELS[name][0]
    for name in (
        "default dilations",
        "masked last step",
        "conditioned",
        "hybrid",
        "position code",
        "scaled by its peak",
    )
}


@states
@pytest.mark.parametrize("name", BOUNDED)
def test_bounded_stream_export(tmp_path, name, state):
    model = BOUNDED[name]()
    lite, report = export_model(tmp_path, model, streaming=True, state=state, batch_size=2, every=2, chunk=4)
    assert report.cached == (name in CACHED_MODELS or RECOMPUTING_MODELS[name][1])
    assert ("VAR_HANDLE" in report.ops) == (state == "internal")
    check_stream(lite, model, 2)


@states
@pytest.mark.parametrize("name", UNBOUNDED_MODELS)
def test_unbounded_stream_export(tmp_path, name, state):
    model = UNBOUNDED_MODELS[name]()
    lite, _ = export_model(
        tmp_path, model, streaming=True, state=state, batch_size=2, chunk=3, unbounded=True
    )
    check_stream(lite, model, 1, None, steps=9, cuts=(1, 5))


@settings(max_examples=20)
@given(
    st.lists(st.integers(1, 8), min_size=1, max_size=3),
    st.integers(1, 4),
    st.integers(1, 50),
    st.integers(1, 5),
    st.sampled_from([1, 1, 2, 3, 6, 12]),
    st.sampled_from(["internal", "external"]),
    st.lists(st.integers(0, 120), max_size=3).map(sorted),
)
def test_generated_models_and_chunkings(
    tmp_path_factory, dilations, kernel_size, length, every, outputs, state, cuts
):
    model = build_sequential((None, 3), TCN(4, kernel_size, dilations))
    options = {"length": length, "every": every, "chunk": every * outputs, "state": state}
    lite, _ = export_model(tmp_path_factory.mktemp("m"), model, streaming=True, **options)
    x = make_random_array(1, 120 + -120 % (every * outputs), 3)
    ends = [end for end in range(every, x.shape[1] + 1, every) if end >= length]
    expected = [oracle.compute_tcn_sequence(model.layers[0], x[:, end - length : end])[:, -1] for end in ends]
    assert_close(run_stream(lite, [x], cuts)[0], np.stack(expected, 1))


@states
def test_many_rings_of_equal_shape_are_paired(tmp_path, state):
    model, x = (
        build_sequential((None, 4), TCN(4, 2, [2] * 7, return_sequences=True)),
        make_random_array(1, 70, 4),
    )
    lite, _ = export_model(tmp_path, model, streaming=True, state=state, unbounded=True)
    assert_close(lite(x), oracle.compute_tcn_sequence(model.layers[0], x))


def test_litert_interpreter_streams_and_resets_without_the_host(tmp_path):
    model, x = build_window_model(make_tcn(True)), make_random_array(1, 20, 3)
    lite = Interpreter(export_model(tmp_path, model, streaming=True)[1].path)
    step, reset = lite.get_signature_runner("serving_default"), lite.get_signature_runner("reset")
    [name] = step.get_input_details()
    for _ in range(2):
        outputs = [step(**{name: x[:, t : t + 1]})["output_0"] for t in range(20)]
        assert_close(np.concatenate(outputs, 1), oracle.compute_tcn_sequence(model.layers[0], x))
        reset(unused=np.zeros(1, "float32"))


def test_external_state_io_is_independent_of_the_dilations(tmp_path):
    def measure_cost(scale):
        model = build_sequential((None, 3), make_tcn(dilations=(scale, 2 * scale)))
        lite, report = export_model(tmp_path, model, streaming=True, state="external", unbounded=True)
        taps = sum(len(ring["offsets"]) for bank in lite.metadata["state"] for ring in bank["rings"])
        return report.ops, report.multiply_accumulates, taps

    assert measure_cost(1) == measure_cost(100)


def test_every_reduces_the_cost_per_sample(tmp_path):
    model = build_window_model(make_tcn(True))
    dense, sparse = (export_model(tmp_path, model, streaming=True, every=n, chunk=4)[1] for n in (1, 4))
    assert sparse.multiply_accumulates < 0.6 * dense.multiply_accumulates


@states
def test_million_steps_cause_no_drift_or_memory_growth(tmp_path, state):
    model, x = build_window_model(make_tcn()), make_random_array(1, 10_000, 3)
    lite, _ = export_model(tmp_path, model, streaming=True, state=state, chunk=10)
    first = lite(x)[:, WINDOW:]
    for _ in range(97):
        lite(x)
    tracemalloc.start()
    for _ in range(2):
        np.testing.assert_array_equal(lite(x)[:, WINDOW:], first)
    grown = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert grown < 50_000
    assert_close(first[:, -1], model(x[:, -WINDOW:]))


def test_runtime_runs_standalone(tmp_path):
    model = build_window_model(make_tcn())
    _, report = export_model(tmp_path, model, streaming=True, state="external")
    shutil.copy(runtime.__file__, tmp_path / "runtime.py")
    code = (
        "import sys; sys.modules.update(keras=None, tensorflow=None, keras_tcn_layers=None)\n"
        "import runtime\n"
        "print(*runtime.TFLiteModel(sys.argv[1])([[[1, 1, 1]] * 16])[0, -1])"
    )
    result = oracle.run_python("-c", code, report.path, PYTHONPATH=str(tmp_path))
    assert_close(np.array(result.stdout.split(), float), model(np.ones((1, WINDOW, 3)))[0])
