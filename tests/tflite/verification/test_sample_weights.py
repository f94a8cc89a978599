"""Sample weights, masks and unlabelled samples in the task score, against `model.evaluate`."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from keras_tcn_layers import ExportError, TFLiteModel, export_tflite
from keras_tcn_layers.errors import DataWarning
from keras_tcn_layers.tflite.datasets.labels import align_labels
from keras_tcn_layers.tflite.datasets.loader import DatasetLoader
from keras_tcn_layers.tflite.pipeline import reference_outputs
from keras_tcn_layers.tflite.verification import task
from keras_tcn_layers.tflite.verification.metrics import LossMetric
from keras_tcn_layers.tflite.verification.reference import Reference

WINDOW = 8
WINDOW_COUNT = 60
RNG = np.random.default_rng(0)
X = RNG.normal(size=(WINDOW_COUNT, WINDOW, 2)).astype("float32")
CLASSES = RNG.integers(0, 3, (WINDOW_COUNT, WINDOW))
WEIGHTS = RNG.uniform(size=CLASSES.shape) * (RNG.uniform(size=CLASSES.shape) > 0.4)
IS_PADDING = np.arange(WINDOW) >= RNG.integers(1, WINDOW + 1, (WINDOW_COUNT, 1))


def build_model(*stack, loss="sparse_categorical_crossentropy", length=WINDOW):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((length, 2)), *stack])
    model.compile(loss=loss, weighted_metrics=["accuracy"])
    return model


def evaluate_model(model, x, y, weights=None):
    return model.evaluate(x, y, sample_weight=weights, batch_size=len(x), verbose=0)


def make_scorer(directory, model, **options):
    """Export `model` once, and return a function from validation data to the score of its first output."""
    references = []

    def record_reference(*args):
        references.append(Reference(*args))
        return references[-1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reference_outputs, "Reference", record_reference)
        report = export_tflite(model, directory / "model.tflite", verbose=False, **options)
    reference = references[0]
    runner = TFLiteModel(report.path)

    def score_data(data):
        dataset = DatasetLoader(reference.signature, "validation").load_data(data)
        outputs = reference.signature.outputs
        labels = align_labels(dataset.labels, dataset.recordings, outputs, None, dataset.weights)
        return task.Task(model, reference, labels, mac_count=1).compute_scores(runner)[0]

    return score_data


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    model = build_model(layers.Masking(), layers.Dense(3, "softmax"))
    return model, make_scorer(tmp_path_factory.mktemp("tagger"), model)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    model = build_model(layers.Flatten(), layers.Dense(3, "softmax"))
    return model, make_scorer(tmp_path_factory.mktemp("classifier"), model)


def test_export_applies_sample_weights_and_reports_counts(tmp_path):
    model = build_model(layers.Flatten(), layers.Dense(3, "softmax"))
    data = X, CLASSES[:, 0], WEIGHTS[:, 0]
    report = export_tflite(model, tmp_path / "model.tflite", validation=data, verbose=False)
    assert [report.task.keras, report.task.file] == pytest.approx([evaluate_model(model, *data)[1]] * 2)
    assert f"{np.count_nonzero(WEIGHTS[:, 0])} of {WINDOW_COUNT} samples" in str(report)


@pytest.mark.parametrize("form", ["tuple", "dataset", "unbatched dataset", "dict", "list of recordings"])
def test_step_weights_match_evaluate(tagger, form):
    model, score_data = tagger
    dataset = tf.data.Dataset.from_tensor_slices((X, CLASSES, WEIGHTS))
    data = {
        "tuple": (X, CLASSES, WEIGHTS),
        "dataset": dataset.batch(16),
        "unbatched dataset": dataset,
        "dict": {"x": X, "y": CLASSES, "sample_weight": WEIGHTS},
        "list of recordings": (list(X), list(CLASSES), list(WEIGHTS)),
    }[form]
    score = score_data(data)
    assert [score.keras, score.file] == pytest.approx([evaluate_model(model, X, CLASSES, WEIGHTS)[1]] * 2)


def test_masked_steps_are_not_scored(tagger):
    model, score_data = tagger
    padded = X * ~IS_PADDING[..., None]
    is_correct = np.argmax(model(padded), -1) == CLASSES
    assert score_data((padded, CLASSES)).file == pytest.approx(is_correct[~IS_PADDING].mean())


@pytest.mark.parametrize("options", [{}, {"streaming": True}, {"streaming": True, "unbounded": True}])
def test_masked_and_weighted_loss_matches_evaluate(tmp_path, options):
    length = None if options.get("unbounded") else WINDOW
    model = build_model(layers.Masking(), layers.Dense(1), loss="mae", length=length)
    padded = X * ~IS_PADDING[..., None]
    targets = np.float32(CLASSES[..., None] - 1)
    # A bounded stream returns only the last step of each window.
    steps = slice(-1, None) if options == {"streaming": True} else slice(None)
    errors = (WEIGHTS * np.abs(model(padded).numpy() - targets)[..., 0])[:, steps]
    expected = errors[~IS_PADDING[:, steps]].mean()
    if not options:
        assert expected == pytest.approx(evaluate_model(model, padded, targets, WEIGHTS)[0], rel=1e-5)
    score = make_scorer(tmp_path, model, **options)((padded, targets, WEIGHTS))
    assert [score.keras, score.file] == pytest.approx([expected] * 2, rel=1e-5)


@pytest.mark.parametrize("reduction", ["sum_over_batch_size", "mean_with_sample_weight"])
def test_loss_reduction_matches_keras(reduction):
    loss = keras.losses.Huber(reduction=reduction)
    targets = X[::-1].copy()
    assert LossMetric(loss)(targets, X, WEIGHTS) == pytest.approx(float(loss(targets, X, WEIGHTS)), rel=1e-5)


@pytest.mark.parametrize("is_one_hot", [False, True])
def test_negative_label_is_unlabelled(classifier, is_one_hot):
    model, score_data = classifier
    labels = np.where(WEIGHTS[:, 0] > 0, CLASSES[:, 0], -1)
    score = score_data((X, labels[:, None] == np.arange(3) if is_one_hot else labels))
    assert score.file == pytest.approx((np.argmax(model(X), -1) == labels)[labels >= 0].mean())
    assert (score.samples, score.excluded_samples) == ((labels >= 0).sum(), (labels < 0).sum())


def test_ignore_class_of_the_loss_is_unlabelled(tmp_path):
    loss = keras.losses.SparseCategoricalCrossentropy(ignore_class=255)
    model = build_model(layers.Dense(3, "softmax"), loss=loss)
    score = make_scorer(tmp_path, model)((X, np.where(IS_PADDING, 255, CLASSES)))
    assert score.file == pytest.approx((np.argmax(model(X), -1) == CLASSES)[~IS_PADDING].mean())


@pytest.mark.parametrize("streaming", [False, True])
def test_sparse_labels_in_a_long_recording_are_all_scored(tmp_path, streaming):
    model = build_model(layers.Conv1D(3, 3), layers.GlobalMaxPooling1D(), layers.Softmax())
    recording = np.random.default_rng(1).normal(size=(100_000, 2))
    labels = np.full(100_000, -1)
    steps = (np.arange(100, 100_000, 1001)[:, None] + [0, 1]).ravel()
    labels[steps] = np.argmax(model(recording[steps[:, None] + np.arange(1 - WINDOW, 1)]), -1)
    score = make_scorer(tmp_path, model, streaming=streaming)((recording, labels))
    assert (score.samples, score.total_samples, score.file) == (200, 100_000 - WINDOW + 1, 1)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((X, CLASSES[:, 0] + 1), r"from 0 to 2.*\[3\]"),
        ((X, np.full(WINDOW_COUNT, -1)), "No sample .* can be scored"),
        ((X, CLASSES[:, 0], np.ones(7)), "sample weights .* one entry per window"),
        ((X, CLASSES[:, 0], WEIGHTS), "sample weights do not fit"),
        ((X, CLASSES[:, 0], -WEIGHTS[:, 0]), "non-negative"),
        ([(X, CLASSES[:, 0]), (X,)], "Item 1 .* has no labels"),
        (([X[:2].reshape(-1, 2), X[0]], [CLASSES[0], CLASSES[:2].ravel()]), "do not match the recordings"),
    ],
)
def test_invalid_labels_or_weights_raise(classifier, data, message):
    with pytest.raises(ExportError, match=message):
        classifier[1](data)


def test_unused_arrays_are_named_in_a_warning(classifier):
    with pytest.warns(DataWarning, match="'importance'"):
        classifier[1]({"x": X, "y": CLASSES[:, 0], "importance": WEIGHTS[:, 0]})


def test_calibration_labels_that_do_not_fit_are_reported_in_a_warning(tmp_path, classifier):
    recordings = X[:30].reshape(-1, 2), X[30:50].reshape(-1, 2)
    with pytest.warns(DataWarning, match="labels were not scored"):
        export_tflite(classifier[0], tmp_path / "model.tflite", calibration=recordings, verbose=False)


@pytest.mark.parametrize("is_recurrent", [False, True])
def test_unbounded_stream_scores_every_output(tmp_path, monkeypatch, is_recurrent):
    body = layers.GRU(4, return_sequences=True) if is_recurrent else layers.Conv1D(4, 5, padding="causal")
    model = build_model(body, layers.Dense(3, "softmax"), length=None)
    recording = np.random.default_rng(1).normal(size=(9752, 2)).astype("float32")
    labels = model.predict_on_batch(recording[None])[0].argmax(-1)
    labels[6500:] = (labels[6500:] + 1) % 3
    score_data = make_scorer(tmp_path, model, streaming=True, unbounded=True)
    score = score_data((recording, labels))
    assert score.samples == score.total_samples == 9752
    assert [score.keras, score.file] == pytest.approx([6500 / 9752] * 2, abs=3e-4)
    if not is_recurrent:
        monkeypatch.setattr(task, "_MAX_OUTPUT_COUNT", 1000)
        monkeypatch.setattr(task, "_MAX_CALL_COUNT", 6000)
        score = score_data((recording, labels))
        assert score.samples == pytest.approx(1000, abs=10)
        assert score.file == pytest.approx(6500 / 9752, abs=0.1)
