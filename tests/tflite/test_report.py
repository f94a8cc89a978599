"""The report leads with the figures that a user decides on, and its text and HTML have the same rows."""

import re
from dataclasses import fields, replace
from xml.etree import ElementTree

import numpy as np
import pytest
from keras import layers

from keras_tcn_layers import Trigger
from keras_tcn_layers.tflite.pipeline.plan_search import TradeOff
from keras_tcn_layers.tflite.pipeline.result import Attempt
from keras_tcn_layers.tflite.verification.accuracy import ClassAgreement
from keras_tcn_layers.tflite.verification.task import TaskScore
from tests.support.export import export_model
from tests.support.models import make_tcn
from tests.support.oracle import build_sequential, make_random_array

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
MARKUP = "<script>alert('a & b')</script>"
TASK_SCORE = TaskScore("scores", "accuracy", 0.95, 0.94, 200, 0.01)


@pytest.fixture(scope="module")
def firmware_report(tmp_path_factory):
    directory = tmp_path_factory.mktemp("report")
    model = build_sequential((16, 3), make_tcn(), layers.Dense(2, "softmax"))
    recording = make_random_array(600, 3)
    # Center the logits, so that both classes occur.
    windows = np.lib.stride_tricks.sliding_window_view(recording, 16, axis=0).transpose(0, 2, 1)
    head = model.layers[-1]
    head.bias.assign(head.bias - np.median(np.log(model.predict(windows, verbose=0)), axis=0))
    _, report = export_model(
        directory,
        model,
        streaming=True,
        quantize="int8",
        calibration=recording,
        tolerance=1,
        c_dir=directory / "c",
        labels=["idle", "fault"],
        trigger=Trigger(0.55),
    )
    return report


def get_labels(report):
    """Return the left column of each non-empty line of the text, after the title."""
    return [line[:24].strip() for line in str(report).splitlines()[1:] if line]


def parse_table(report):
    return ElementTree.fromstring(report._repr_html_())


def test_firmware_report_leads_with_size_memory_error_task_score_and_instructions(firmware_report):
    report = replace(firmware_report, tasks=[TASK_SCORE])
    expected = ["TFLite model", "total RAM", "total flash", "error against Keras", "task score"]
    assert get_labels(report)[:9] == [*expected, "instructions", "TFLite Micro", "input", "output"]
    title, model_line, ram_line, *_ = str(report).splitlines()
    assert title == f"Wrote {report.path}"
    assert model_line.endswith(f"stream with external state, int8, {report.size_bytes:,} bytes")
    assert f"{report.micro.total_ram:,} bytes" in ram_line


def test_memory_rows_list_parts_that_sum_to_the_totals_in_the_dict(firmware_report):
    micro = firmware_report.as_dict()["micro"]
    ram_sizes, flash_sizes = (
        [int(digits.replace(",", "")) for digits in re.findall(r"\d[\d,]*", line)]
        for line in str(firmware_report).splitlines()[2:4]
    )
    assert micro["total_ram"] == ram_sizes[0] == sum(ram_sizes[1:])
    assert micro["total_flash"] == flash_sizes[0] == sum(flash_sizes[1:])
    assert flash_sizes[1] == firmware_report.size_bytes


def test_litert_stream_report_leads_with_state_size_and_latency(firmware_report):
    report = replace(firmware_report, micro=None)
    assert get_labels(report)[:5] == ["TFLite model", "stream", "error against Keras", "latency", "input"]
    assert "the state contains" in str(report).splitlines()[2]


def test_window_report_has_no_stream_rows_or_empty_sections(firmware_report):
    report = replace(firmware_report, kind="window", cached=None, reason=None, micro=None, c_files=[])
    assert get_labels(report)[:4] == ["TFLite model", "error against Keras", "latency", "input"]
    assert not {"stream", "warm-up"} & set(get_labels(report))
    assert not str(report).endswith("\n")
    assert all(len(body) for body in parse_table(report).iter("tbody"))


def test_attempts_and_trade_offs_state_their_outcome_and_cost(firmware_report):
    attempts = [Attempt("int8", "too inaccurate", 0.5, None, 900, 1234), Attempt("int16", "no kernel")]
    text = str(replace(firmware_report, attempts=attempts, trade_offs=[TradeOff(1, 5000)]))
    assert "rejected; RMS error 50" in text
    assert "900 bytes of RAM and about 1,234 instructions per call" in text
    assert "rejected; no kernel" in text
    assert "max_ram=1 would cost about 5,000 instructions per call" in text


def test_only_the_20_classes_with_lowest_agreement_are_listed(firmware_report):
    classes = [ClassAgreement(index, samples=30, agreed=30 - index) for index in range(25)]
    report = replace(firmware_report, accuracy=[replace(firmware_report.accuracy[0], classes=classes)])
    actual = [label for label in get_labels(report) if label.startswith("class ")]
    assert actual == [f"class {index}" for index in range(5, 25)]


def test_html_table_has_the_same_rows_as_the_text(firmware_report):
    table = parse_table(firmware_report)
    title, *lines = str(firmware_report).splitlines()
    assert table.find("caption").text == title
    actual = [f"{label.text} {value.text}".split() for label, value in table.iter("tr")]
    assert actual == [line.split() for line in lines if line]


def test_html_escapes_labels_names_and_paths(firmware_report):
    report = replace(
        firmware_report,
        path=MARKUP,
        labels=["idle", MARKUP],
        inputs=[firmware_report.inputs[0] | {"name": MARKUP}],
        accuracy=[replace(firmware_report.accuracy[0], output=MARKUP)],
        c_files=[MARKUP],
    )
    table = parse_table(report)
    assert {element.tag for element in table.iter()} == {"table", "caption", "tbody", "tr", "th", "td"}
    assert f"class {MARKUP}" in [cell.text for cell in table.iter("th")]
    assert "".join(table.itertext()).count(MARKUP) == str(report).count(MARKUP) >= 5


def test_dict_has_every_field_and_the_derived_values(firmware_report):
    field_names = {field.name for field in fields(firmware_report)}
    assert set(firmware_report.as_dict()) == field_names | {"max_error", "task"}
