"""Exported triggers: which classes fire, and whether a quantized model fires where Keras does."""

import io

import keras
import numpy as np
import pytest
from keras import layers, ops

from keras_tcn_layers import TCN, ExportError, Trigger
from keras_tcn_layers.progress import select_progress_stream
from keras_tcn_layers.tflite.extensions.trigger import event_check
from tests.support import oracle
from tests.support.export import export_model, make_sliding_windows
from tests.support.triggers import list_events, simulate_trigger

pytestmark = pytest.mark.slow

WINDOW = 16


def make_noise(step_count, feature_count=1, seed=0):
    return np.random.default_rng(seed).normal(size=(step_count, feature_count)).astype("float32")


def make_energy_alarm(feature_count=1, limit=2.0, activation=ops.sigmoid):
    """Return a model with one score per feature: `activation(mean(x²) - limit)`."""
    inputs = keras.Input((WINDOW, feature_count))
    return keras.Model(inputs, activation(layers.GlobalAveragePooling1D()(inputs * inputs) - limit))


def get_events(tflite_model, recording):
    tflite_model.reset()
    tflite_model(recording[None])
    return [(index - tflite_model.warmup, k) for index, k in tflite_model.events]


def assert_same_events(tflite_model, model, recording, expected_classes, max_shift=2):
    scores = oracle.to_numpy(model(make_sliding_windows(recording, WINDOW)))
    trigger = tflite_model.trigger
    expected = list_events(simulate_trigger(scores, trigger))
    actual = get_events(tflite_model, recording)
    assert [k for _, k in actual] == [k for _, k in expected] == expected_classes
    assert np.abs(np.subtract(actual, expected)).max() <= max_shift


@pytest.mark.parametrize(("quantize", "limit"), [("auto", 2), ("int8", 2), ("int8", 30)])
def test_alarm_calibrated_on_normal_data_fires(tmp_path, quantize, limit):
    model = make_energy_alarm(limit=limit)
    trigger = Trigger(0.9, pause=50)
    options = {"quantize": quantize, "calibration": make_noise(2000), "trigger": trigger}
    tflite_model, report = export_model(tmp_path, model, streaming=True, **options)
    recording = make_noise(400, seed=1)
    recording[100:130] *= 10
    recording[250] = 30
    assert_same_events(tflite_model, model, recording, [0, 0])
    assert report.quantize in ("int8", "int16") and "on synthetic faults" in str(report)


@pytest.mark.parametrize(
    ("activation", "trigger"),
    [
        (lambda x: x, Trigger(4, release_threshold=2.5)),
        (lambda x: 0.01 * x, Trigger(0.04, release_threshold=0.025)),
        (lambda x: 125 - 20 * x, Trigger(45, average=2, release_threshold=75, direction="below")),
    ],
    ids=["anomaly score", "score within [0, 1]", "remaining life"],
)
def test_int8_alarm_in_real_units_is_calibrated_on_normal_data(tmp_path, activation, trigger):
    model = make_energy_alarm(limit=0, activation=activation)
    options = {"quantize": "int8", "calibration": make_noise(2000), "trigger": trigger}
    tflite_model, report = export_model(tmp_path, model, streaming=True, **options)
    recording = make_noise(400, seed=1)
    recording[100:150] *= 4
    recording[350:] += 20
    assert_same_events(tflite_model, model, recording, [0, 0])
    assert tflite_model.is_active() and tflite_model.metadata["format"] == 4
    assert f"release {trigger.release_threshold:g}" in str(report) and "on synthetic faults" in str(report)


def test_int8_ranges_cover_the_threshold_of_each_class(tmp_path):
    model = make_energy_alarm(2, limit=1, activation=lambda x: x)
    options = {"quantize": "int8", "calibration": make_noise(2000, 2), "trigger": Trigger([3, 5], pause=20)}
    tflite_model, _ = export_model(tmp_path, model, streaming=True, **options)
    recording = make_noise(400, 2, seed=1)
    recording[100:, 0] += 4
    recording[200:, 1] += 4
    assert_same_events(tflite_model, model, recording, [0, 1])
    assert tflite_model.trigger == Trigger([3, 5], pause=20, ignore=())


def test_false_alarms_in_the_calibration_data_do_not_hide_a_fault_of_the_opposite_sign(tmp_path):
    inputs = keras.Input((WINDOW, 1))
    model = keras.Model(inputs, ops.square(layers.GlobalAveragePooling1D()(inputs)))
    calibration = make_noise(2000) + 3 * (np.arange(2000) % 500 >= 460)[:, None]
    options = {"quantize": "int8", "calibration": calibration, "trigger": Trigger(4, release_threshold=2)}
    tflite_model, _ = export_model(tmp_path, model, streaming=True, **options)
    recording = make_noise(200, seed=1)
    recording[100:] -= 4
    assert_same_events(tflite_model, model, recording, [0])


def test_distant_threshold_relaxes_only_the_default_tolerance_of_an_explicit_mode(tmp_path):
    model = make_energy_alarm(limit=0, activation=lambda x: x)
    options = {"streaming": True, "calibration": make_noise(2000), "trigger": Trigger(30)}
    tflite_model, report = export_model(tmp_path, model, quantize="int8", **options)
    recording = make_noise(200, seed=1)
    recording[100:] += 8
    assert_same_events(tflite_model, model, recording, [0])
    assert report.accuracy[0].relative_rms > 0.15
    with pytest.raises(ExportError, match="the tolerance is 15%"):
        export_model(tmp_path, model, quantize="int8", tolerance=0.15, **options)
    assert export_model(tmp_path, model, quantize="auto", **options)[1].quantize != "int8"


def test_export_fails_if_the_ranges_do_not_cover_the_threshold(tmp_path, monkeypatch):
    monkeypatch.setattr(event_check, "_CALIBRATION_GAIN", 0.4)
    options = {"quantize": "int8", "calibration": make_noise(2000), "trigger": Trigger(0.9)}
    with pytest.raises(ExportError, match=r"events of class 0 differ.*missed"):
        export_model(tmp_path, make_energy_alarm(), streaming=True, **options)


def test_auto_uses_float_if_no_input_makes_the_trigger_fire(tmp_path):
    model = make_energy_alarm(activation=lambda x: ops.sigmoid(ops.tanh(x)))
    options = {"quantize": "auto", "calibration": make_noise(1000), "trigger": Trigger(0.9)}
    _, report = export_model(tmp_path, model, streaming=True, **options)
    assert report.quantize is None and "cannot be verified in int8" in report.attempts[0].refusal


def test_every_label_of_independent_sigmoids_fires(tmp_path):
    model = make_energy_alarm(3, limit=4, activation=layers.Activation("sigmoid"))
    labels = ["a", "b", "c"]
    options = {"quantize": "int8", "calibration": make_noise(2000, 3), "labels": labels}
    tflite_model, report = export_model(
        tmp_path, model, streaming=True, trigger=Trigger(0.8, pause=50), **options
    )
    recording = make_noise(400, 3, seed=1)
    for feature in range(3):
        recording[100 * feature + 50 :][:30, feature] -= 6
    assert_same_events(tflite_model, model, recording, [0, 1, 2])
    assert tflite_model.trigger.ignore == () and "no class" in str(report)


@pytest.mark.parametrize(
    ("activation", "expected_ignore"),
    [
        (ops.softmax, (0,)),
        (ops.log_softmax, (0,)),
        (ops.hard_sigmoid, ()),
        (layers.Lambda(lambda x: ops.sigmoid(x)), ()),
    ],
)
def test_default_ignore_follows_the_last_op(tmp_path, activation, expected_ignore):
    model = make_energy_alarm(2, activation=activation)
    tflite_model, report = export_model(
        tmp_path, model, streaming=True, trigger=Trigger(0.8), labels=["idle", "on"]
    )
    assert tflite_model.trigger.ignore == expected_ignore
    assert ("class 0 ('idle')" in str(report)) == bool(expected_ignore)


def test_autoencoder_trained_on_normal_rows_detects_the_same_faults(tmp_path):
    def make_recording(step_count, seed):
        load = np.sin(np.arange(step_count) / 9)[:, None]
        return np.float32([30, 230, 0.03] + [1, 8, 0.002] * (load + 0.3 * make_noise(step_count, 3, seed)))

    keras.utils.set_random_seed(0)
    normal = make_recording(1500, 0)
    normalization = layers.Normalization()
    normalization.adapt(normal[None])
    inputs = keras.Input((WINDOW, 3))
    normalized = normalization(inputs)
    code = layers.Dense(1)(TCN(4, dilations=[1], return_sequences=True)(normalized))
    error = layers.Subtract()([normalized, layers.Dense(3)(code)])
    score = ops.mean(layers.GlobalAveragePooling1D()(error * error), -1, keepdims=True)
    scorer = keras.Model(inputs, score)
    windows = make_sliding_windows(normal, WINDOW)
    scorer.compile(keras.optimizers.Adam(0.02), "mae")
    scorer.fit(windows, np.zeros((len(windows), 1)), epochs=3, verbose=0)
    limit = 2 * float(oracle.to_numpy(scorer(windows)).max())
    model = keras.Model(inputs, ops.sigmoid(score * (4 / limit) - 4))

    options = {"quantize": "auto", "calibration": normal, "trigger": Trigger(0.9, average=3, pause=80)}
    tflite_model, report = export_model(tmp_path, model, streaming=True, **options)
    recording = make_recording(700, 1)
    recording[100:150, 0] -= 4
    recording[300:350, 1] += 100
    recording[500:550, 2] += 0.02 * make_noise(50)[:, 0]
    assert report.quantize in ("int8", "int16")
    assert_same_events(tflite_model, model, recording, [0, 0, 0])


def test_report_counts_steps_as_outputs_with_span(tmp_path):
    model = keras.Sequential([keras.Input((WINDOW, 1)), layers.Conv1D(1, 2, padding="causal")])
    tflite_model, report = export_model(tmp_path, model, streaming=True, every=4, span=4)
    window_count = report.accuracy[0].samples
    assert f"{4 * window_count:,} outputs of {window_count:,} windows" in str(report)
    assert tflite_model(make_noise(4)[None]).shape[1] == 4


def test_progress_is_shown_only_on_a_terminal_or_in_a_notebook():
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda self: True})()
    notebook = type("OutStream", (io.StringIO,), {"__module__": "ipykernel.iostream"})()
    assert select_progress_stream(terminal, verbose=True) is terminal
    assert select_progress_stream(notebook, verbose=True) is notebook
    assert select_progress_stream(terminal, verbose=False) is None
    assert select_progress_stream(io.StringIO(), verbose=True) is None
