"""Splitting of the data into calibration, selection and test sets."""

import numpy as np
import pytest
from keras import layers

from keras_tcn_layers.tflite.datasets.split import split_data
from keras_tcn_layers.tflite.pipeline import reference_outputs
from tests.support.export import EXPORT_KINDS, export_model, make_sliding_windows
from tests.support.models import WINDOW, build_window_model, make_tcn
from tests.support.oracle import make_random_array


def export_and_capture_split(tmp_path, monkeypatch, data, **options):
    """Export an int8 model that is calibrated on `data`, and return its `DataSplit` and report."""
    splits = []

    def record_split(*args, **kwargs):
        splits.append(split_data(*args, **kwargs))
        return splits[-1]

    monkeypatch.setattr(reference_outputs, "split_data", record_split)
    model = build_window_model(make_tcn(), layers.Dense(2))
    _, report = export_model(tmp_path, model, quantize="int8", calibration=data, target="micro", **options)
    return splits[0], report


def collect_steps(segments):
    """Return the set of `(recording_index, step)` pairs that `segments` cover."""
    spans = zip(segments.recording_indices, segments.starts, segments.lengths, strict=True)
    return {(index, step) for index, start, length in spans for step in range(start, start + length)}


@pytest.mark.parametrize("kind", ["window", "external"])
@pytest.mark.parametrize(
    "data", [make_random_array(2000, 3), make_random_array(60, WINDOW, 3)], ids=["recording", "windows"]
)
def test_sufficient_data_is_partitioned_into_disjoint_sets(tmp_path, monkeypatch, kind, data):
    split, report = export_and_capture_split(tmp_path, monkeypatch, data, **EXPORT_KINDS[kind])
    step_sets = [collect_steps(segments) for segments in (split.calibration, split.selection, split.test)]
    assert all(step_sets)
    assert sum(map(len, step_sets)) == len(set.union(*step_sets)) == data.size // 3
    assert not report.data_overlaps
    assert "held-out data" in str(report)


@pytest.mark.parametrize("kind", ["window", "external"])
@pytest.mark.parametrize(
    "data",
    [make_random_array(47, 3), make_sliding_windows(make_random_array(300, 3), WINDOW)],
    ids=["short", "sliding"],
)
def test_report_states_when_test_and_calibration_sets_overlap(tmp_path, monkeypatch, kind, data):
    _, report = export_and_capture_split(tmp_path, monkeypatch, np.array(data), **EXPORT_KINDS[kind])
    assert report.data_overlaps
    assert "overlaps the calibration set" in str(report)
