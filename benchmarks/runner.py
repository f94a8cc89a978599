"""Prepare the variants of cases in parallel, and measure them one at a time in round-robin order."""

import itertools
import json
from collections import defaultdict
from collections.abc import Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from results import Result
from specs import Case, Variant
from worker import Worker, WorkerError

# After two rounds, a variant is no longer timed if it is this many times slower than the best on its side,
MAX_SLOWDOWN = 1.4
# unless a call is shorter than this, so that timing it costs little.
MIN_PRUNED_SECONDS = 0.02


@dataclass(frozen=True)
class _Job:
    """The variant `label` of `result`, which is the workload `key` in `worker`."""

    result: Result
    label: str
    worker: Worker
    key: str

    def call_worker(self, method_name: str) -> str | float | None:
        """Return the worker's reply to `method_name`. On failure, record the error and return None."""
        try:
            return self.worker.call(method_name, self.key)
        except WorkerError as error:
            self.result.errors[self.label] = str(error)
            self.result.samples.pop(self.label, None)
            return None


def measure_cases(
    cases: list[Case], round_count: int, log_path: Path, parallel_case_count: int = 1, timeout: float = 600
) -> Iterator[Result]:
    """Measure `cases`. A variant that fails is recorded in `Result.errors`, and does not stop the others.

    Workers are reused, and keep a workload for as long as a later case needs it.

    Args:
        cases: The cases to measure.
        round_count: The number of samples per variant.
        log_path: The file that receives the workers' stderr.
        parallel_case_count: The number of cases that are prepared at once. Nothing is prepared during timing.
        timeout: The seconds after which preparing or measuring one variant fails.

    Yields:
        The result of each case, in order.
    """
    shared_workers: dict[Hashable, Worker] = {}
    isolated_workers: list[Worker] = []

    def get_worker(variant: Variant, slot: int) -> Worker:
        if variant.is_isolated:
            isolated_workers.append(Worker(variant.environment, log_path, timeout))
            return isolated_workers[-1]
        worker_key = (slot, variant.worker_name, *variant.environment.items())
        if worker_key not in shared_workers or not shared_workers[worker_key].is_running:
            shared_workers[worker_key] = Worker(variant.environment, log_path, timeout)
        return shared_workers[worker_key]

    def create_jobs(case: Case, slot: int) -> list[_Job]:
        labels = ([variant.label for variant in side] for side in (case.variants, case.peers))
        result = Result(case.group, case.name, *labels)
        return [
            _Job(result, variant.label, get_worker(variant, slot), _make_workload_key(case, variant))
            for variant in case.all_variants
        ]

    try:
        for start in range(0, len(cases), parallel_case_count):
            end = start + parallel_case_count
            jobs_by_case = [create_jobs(case, slot) for slot, case in enumerate(cases[start:end])]
            _prepare_jobs(list(itertools.chain.from_iterable(jobs_by_case)))
            for case, jobs in zip(cases[start:end], jobs_by_case, strict=True):
                _measure_jobs(jobs, min(round_count, case.max_round_count or round_count))
                yield jobs[0].result

            while isolated_workers:
                isolated_workers.pop().close()
            later_keys = [
                _make_workload_key(case, variant) for case in cases[end:] for variant in case.all_variants
            ]
            for worker in shared_workers.values():
                if worker.is_running:
                    worker.call("retain_workloads", later_keys)
    finally:
        for worker in (*shared_workers.values(), *isolated_workers):
            worker.close()


def _make_workload_key(case: Case, variant: Variant) -> str:
    """Return the key under which a `WorkloadServer` prepares `variant` of `case`."""
    spec = vars(case.spec) | variant.spec_changes
    return json.dumps([variant.function, spec, variant.options], sort_keys=True)


def _prepare_jobs(jobs: list[_Job]) -> None:
    """Prepare the workloads of `jobs`, with all workers running at once."""
    jobs_by_worker = defaultdict(list)
    for job in jobs:
        jobs_by_worker[job.worker].append(job)

    def prepare_in_order(worker_jobs: list[_Job]) -> None:
        for job in worker_jobs:
            if note := job.call_worker("prepare_workload"):
                job.result.notes[job.label] = note

    with ThreadPoolExecutor(len(jobs_by_worker)) as executor:
        list(executor.map(prepare_in_order, jobs_by_worker.values()))


def _measure_jobs(jobs: list[_Job], round_count: int) -> None:
    """Add up to `round_count` samples of each of `jobs`, which belong to one case, to their result."""
    result = jobs[0].result
    slow_labels = set()
    for round_index in range(round_count):
        if round_index >= 2:
            for labels in (result.variant_labels, result.peer_labels):
                slow_labels |= _find_slow_labels(labels, result.samples)
        for job in jobs:
            if job.label in slow_labels or job.label in result.errors:
                continue
            if (sample := job.call_worker("take_sample")) is not None:
                result.samples.setdefault(job.label, []).append(sample)


def _find_slow_labels(labels: list[str], samples: dict[str, list[float]]) -> set[str]:
    """Return the `labels` whose best sample is too far above the best of all to be worth more rounds."""
    best_samples = {label: min(samples[label]) for label in labels if label in samples}
    threshold = max(MAX_SLOWDOWN * min(best_samples.values(), default=0), MIN_PRUNED_SECONDS)
    return {label for label, sample in best_samples.items() if sample > threshold}
