"""The benchmark's runner and reports, on workloads that return given measurements."""

import os
import sys
from dataclasses import replace

import pytest
import run
from cases import SMALL, list_cases
from chart import PANELS
from report import SUMMARY_PATTERNS, format_row, format_summary
from results import Result, load_results
from runner import measure_cases
from specs import Case, Variant

FAKE_WORKLOADS = """
import os, time
from measurement import CustomMeasurement

def prepare(spec, value):
    print("prepared", value, flush=True)
    if value == "raise":
        raise ValueError("invalid shape")
    if value == "exit":
        os._exit(3)
    if value == "hang":
        time.sleep(60)
    return CustomMeasurement(lambda: value)
"""


@pytest.fixture(autouse=True)
def _install_fake_workloads(tmp_path, monkeypatch):
    (tmp_path / "fake_workloads.py").write_text(FAKE_WORKLOADS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)


def make_case(name, value, *peer_values):
    variant = Variant("ours", "fake_workloads.prepare", {"value": value})
    peers = [replace(variant, label=f"peer, {value}", options={"value": value}) for value in peer_values]
    return Case("Group", name, SMALL, [variant], peers)


@pytest.fixture
def run_benchmark(tmp_path, monkeypatch):
    """A function that runs the command on its cases, and returns the saved ratios by name."""

    def run_command(cases, *arguments):
        monkeypatch.setitem(run.SUITES, "cpu", lambda: cases)
        monkeypatch.setattr(run, "DOCS_DIRECTORY", tmp_path)
        monkeypatch.setattr(sys, "argv", ["run.py", "--out", str(tmp_path), *arguments])
        run.main()
        return {result.name: result.ratio for result in load_results(tmp_path / "cpu.json").values()}

    return run_command


@pytest.mark.parametrize("parallel_case_count", [1, 2])
def test_ratio_uses_the_fastest_peer_and_slow_peers_stop_after_two_rounds(tmp_path, parallel_case_count):
    cases = [make_case("a", 2, 9, 3), make_case("b", 4, 3)]
    first, second = measure_cases(cases, 5, tmp_path / "log", parallel_case_count)
    assert first.samples == {"ours": [2] * 5, "peer, 9": [9] * 2, "peer, 3": [3] * 5}
    assert format_row(first) == "| a | 2 s | 3 s (peer, 3) | 1.5× (1.5–1.5) |"
    assert second.ratio == 0.75
    # Consecutive cases share a workload. Cases that are prepared at once have separate workers.
    assert (tmp_path / "log").read_text().count("prepared 3") == parallel_case_count


def test_failed_variants_are_reported_and_do_not_affect_other_cases(tmp_path):
    cases = [make_case("a", 1, "raise", 2), make_case("b", "exit", 2), make_case("c", 1, 4)]
    raised, exited, unaffected = measure_cases(cases, 1, tmp_path / "log")
    assert raised.errors == {"peer, raise": "ValueError: invalid shape"}
    assert format_row(raised).endswith("| 2×; failed: peer, raise |")
    assert exited.ratio is None
    assert "code 3" in exited.errors["ours"]
    assert (unaffected.ratio, unaffected.errors) == (4, {})


def test_variant_fails_after_the_timeout(tmp_path):
    (result,) = measure_cases([make_case("a", "hang", 1)], 1, tmp_path / "log", timeout=0.1)
    assert "timeout of 0.1 s" in result.errors["ours"]


def test_runs_are_merged_and_resume_measures_only_failed_cases(run_benchmark, tmp_path):
    with pytest.raises(SystemExit, match=r"Group: b \(ours\): ValueError"):
        run_benchmark([make_case("a", 1, 2), make_case("b", "raise", 3)])
    cases = [make_case("a", 1, 5), make_case("b", 1, 6)]
    assert run_benchmark(cases, "--resume") == {"a": 2, "b": 6}
    assert run_benchmark(cases, "--report-only") == {"a": 2, "b": 6}
    assert run_benchmark(cases, "--only", ": a", "--rounds", "3") == {"a": 5, "b": 6}
    tables = (tmp_path / "cpu.md").read_text("utf-8")
    assert "up to 3 rounds" in tables
    assert "up to 7 rounds" in tables


def test_update_docs_needs_every_case_and_lists_only_losses(run_benchmark, tmp_path):
    page = tmp_path / "benchmarks.md"
    markers = [f"<!-- generated: {name} -->outdated<!-- end: {name} -->" for name in ("summary", "losses")]
    page.write_text("\nProse.\n".join(markers))
    cases = [make_case("faster", 1, 2), make_case("slower", 4, 2)]
    with pytest.raises(SystemExit, match=r"needs every case.*slower"):
        run_benchmark(cases, "--only", "faster", "--update-docs")
    run_benchmark(cases, "--resume", "--update-docs")
    text = page.read_text("utf-8")
    assert "| Group: slower | 4 s | 2 s (peer, 2) | 0.5× (0.5–0.5) |" in text
    assert "Prose." in text
    assert "faster" not in text
    assert "outdated" not in text
    assert "| faster | 1 s |" in (tmp_path / "benchmark-results.md").read_text("utf-8")


def test_every_chart_bar_and_summary_row_has_a_case():
    cases = list_cases()
    titles = {case.title for case in cases}
    assert len(titles) == len(cases)
    assert {title for bars in PANELS.values() for title in bars.values()} <= titles
    results = [Result(case.group, case.name, ["a"], ["b"], {"a": [1], "b": [2]}) for case in cases]
    assert format_summary(results).count("2.0× to 2.0×") == len(SUMMARY_PATTERNS)
