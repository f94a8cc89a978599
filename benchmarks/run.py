"""Benchmark this package against its peers. Run it on an idle machine.

The samples of each case are saved as soon as it is measured, and merged with those of earlier runs in the
output directory. The tables and the chart are then generated from all saved samples.
"""

import argparse
import re
import sys
import time
from pathlib import Path

from cases import list_cases
from chart import plot_chart
from gpu_cases import list_gpu_cases
from machine import describe_cpu, describe_gpu, describe_versions
from report import format_losses, format_row, format_summary, format_tables
from results import Result, load_results, save_results
from runner import measure_cases
from specs import Case

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
SUITES = {"cpu": list_cases, "gpu": list_gpu_cases, "gpu-smoke": lambda: list_gpu_cases(is_smoke_test=True)}


def parse_arguments() -> argparse.Namespace:
    """Return the validated command-line arguments."""
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--suite", choices=SUITES, default="cpu", help="gpu-smoke runs the GPU cases on a CPU at a tiny size")
    add(
        "--only", type=re.compile, default="", help="measure the cases whose 'group: name' matches this regex"
    )
    add("--resume", action="store_true", help="skip the cases that are already saved without an error")
    add("--report-only", action="store_true", help="measure nothing")
    add("--update-docs", action="store_true", help="also write the CPU tables and the chart to docs/")
    add("--rounds", type=int, default=7, help="samples per setting (default: 7)")
    add("--jobs", type=int, default=1, help="cases to compile at once; timing is serial (default: 1)")
    add("--timeout", type=float, default=600, help="seconds after which a setting fails (default: 600)")
    add("--out", type=Path, default=Path("out"), help="output directory (default: out)")
    arguments = parser.parse_args()
    for name in ("rounds", "jobs", "timeout"):
        if getattr(arguments, name) <= 0:
            parser.error(f"--{name} must be positive. Received: {getattr(arguments, name)}")
    if not any(arguments.only.search(case.title) for case in SUITES[arguments.suite]()):
        parser.error(f"--only {arguments.only.pattern!r} matches no case of the {arguments.suite} suite.")
    if arguments.update_docs and arguments.suite != "cpu":
        parser.error(f"--update-docs requires --suite cpu. Received: --suite {arguments.suite}")
    if arguments.suite == "gpu" and not arguments.report_only and describe_gpu() is None:
        parser.error("nvidia-smi finds no GPU. `--suite gpu-smoke` runs the same code on a CPU.")
    return arguments


def measure_and_save(cases: list[Case], results_path: Path, arguments: argparse.Namespace) -> None:
    """Measure `cases` with the options in `arguments`, and merge each result into `results_path`."""
    hardware = f"{describe_gpu()}, and {describe_cpu()}" if arguments.suite == "gpu" else describe_cpu()
    conditions = f"Measured on {hardware}, in up to {arguments.rounds} rounds, with {describe_versions()}."
    results = load_results(results_path)
    log_path = results_path.with_suffix(".log")
    start = time.monotonic()
    new_results = measure_cases(cases, arguments.rounds, log_path, arguments.jobs, arguments.timeout)
    for case_number, result in enumerate(new_results, 1):
        result.conditions = conditions
        results[result.title] = result
        save_results(results.values(), results_path)
        progress = f"{case_number}/{len(cases)}, {time.monotonic() - start:.0f} s"
        print(progress, result.group, format_row(result), file=sys.stderr)


def update_docs(results: list[Result], docs_directory: Path) -> None:
    """Write the tables, the chart and the generated parts of `benchmarks.md` to `docs_directory`."""
    (docs_directory / "benchmark-results.md").write_text(format_tables(results), "utf-8")
    plot_chart(results, docs_directory / "speed.png")
    page = docs_directory / "benchmarks.md"
    text = page.read_text("utf-8")
    for name, table in {"summary": format_summary(results), "losses": format_losses(results)}.items():
        start_marker, end_marker = f"<!-- generated: {name} -->", f"<!-- end: {name} -->"
        start, end = text.index(start_marker) + len(start_marker), text.index(end_marker)
        text = f"{text[:start]}\n\n{table}\n\n{text[end:]}"
    page.write_text(text, "utf-8")


def main() -> None:
    """Measure the selected cases, and write the samples, the tables, the chart and the log."""
    arguments = parse_arguments()
    arguments.out.mkdir(parents=True, exist_ok=True)
    results_path = arguments.out / f"{arguments.suite}.json"
    cases = SUITES[arguments.suite]()
    if not arguments.report_only:
        saved_results = load_results(results_path) if arguments.resume else {}
        skipped_titles = {title for title, result in saved_results.items() if not result.errors}
        selected_cases = [
            case for case in cases if arguments.only.search(case.title) and case.title not in skipped_titles
        ]
        measure_and_save(selected_cases, results_path, arguments)

    saved_results = load_results(results_path)
    results = [saved_results[case.title] for case in cases if case.title in saved_results]
    if not results:
        raise SystemExit(f"{results_path} has no results. Run without --report-only first.")
    tables = format_tables(results)
    print(tables)
    results_path.with_suffix(".md").write_text(tables, "utf-8")
    plot_chart(results, arguments.out / "speed.png")

    problems = [
        f"{result.title} ({label}): {message}"
        for result in results
        for label, message in result.errors.items()
    ]
    if problems:
        problems.append(f"See {results_path.with_suffix('.log')}. `--resume` measures these cases again.")
    if arguments.update_docs:
        if missing_titles := [case.title for case in cases if case.title not in saved_results]:
            problems.append(f"--update-docs needs every case; add --resume to measure: {missing_titles}")
        else:
            update_docs(results, DOCS_DIRECTORY)
    if problems:
        raise SystemExit("\n".join(problems))


if __name__ == "__main__":
    main()
