"""Measure the duration or the peak memory of a workload."""

import resource
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

MIN_TIMING_SECONDS = 0.04

# A call that runs on a GPU must return only after the GPU has finished.
type Call = Callable[[], Any]
type Workload = Call | CustomMeasurement


@dataclass
class CustomMeasurement:
    """A workload that is not timed by the worker: `measure` returns its seconds or megabytes."""

    measure: Callable[[], float]


def time_call(call: Call) -> float:
    """Return the mean duration of `call` in seconds."""
    # Warm up: after another process has run, the caches are cold and the threads are asleep.
    call()
    call_count = 0
    start = time.perf_counter()
    while (elapsed := time.perf_counter() - start) < MIN_TIMING_SECONDS:
        call()
        call_count += 1
    return elapsed / call_count


def measure_workload(workload: Workload) -> float:
    """Return the custom measurement of `workload`, or else its duration in seconds."""
    return workload.measure() if isinstance(workload, CustomMeasurement) else time_call(workload)


def measure_peak_memory(prepare_step: Callable[[], Call]) -> CustomMeasurement:
    """Measure the increase in peak resident memory, in MB, from `prepare_step` and three of its steps."""

    def get_peak_megabytes() -> float:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    baseline = get_peak_megabytes()
    step = prepare_step()
    for _ in range(3):
        step()
    return CustomMeasurement(lambda: get_peak_megabytes() - baseline)
