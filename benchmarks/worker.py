"""A subprocess that prepares and measures workloads. Run as a script, this module is that subprocess.

Requests and replies are lines of JSON. Each framework and each environment gets its own process.
"""

import json
import os
import pkgutil
import select
import subprocess
import sys
import traceback
from pathlib import Path
from typing import Any

from measurement import CustomMeasurement, Workload, measure_workload
from specs import ModelSpec


class WorkerError(Exception):
    """A request raised an exception, timed out or terminated the subprocess."""


class Worker:
    """The parent's handle on a subprocess that runs a `WorkloadServer`.

    Args:
        environment: Environment variables to add for the subprocess.
        log_path: The file to which its stderr is appended.
        timeout: The seconds after which a request fails and the subprocess is killed.
    """

    def __init__(self, environment: dict[str, str], log_path: Path, timeout: float) -> None:
        self._timeout = timeout
        with log_path.open("a") as log_file:
            self._process = subprocess.Popen(
                [sys.executable, "-W", "ignore", __file__],
                env=os.environ | environment,
                text=True,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log_file,
            )

    @property
    def is_running(self) -> bool:
        """Whether the subprocess accepts requests."""
        return self._process.poll() is None

    def call(self, method_name: str, *arguments: Any) -> Any:
        """Call a method of the `WorkloadServer` with `arguments`, and return its result.

        Raises:
            WorkerError: If the call fails.
        """
        if not self.is_running:
            raise WorkerError("An earlier request terminated the process.")
        print(json.dumps([method_name, *arguments]), file=self._process.stdin, flush=True)
        if not select.select([self._process.stdout], [], [], self._timeout)[0]:
            self.close()
            raise WorkerError(f"No reply within the timeout of {self._timeout:g} s.")
        if not (line := self._process.stdout.readline()):
            self.close()
            raise WorkerError(f"The process exited with code {self._process.returncode}.")
        reply = json.loads(line)
        if "error" in reply:
            raise WorkerError(reply["error"])
        return reply["value"]

    def close(self) -> None:
        """Terminate the subprocess."""
        self._process.kill()
        self._process.wait()
        self._process.stdin.close()
        self._process.stdout.close()


class WorkloadServer:
    """The workloads of one process. A workload's key is the JSON of its function, spec and options."""

    def __init__(self) -> None:
        self._workloads: dict[str, Workload] = {}

    def prepare_workload(self, key: str) -> str:
        """Prepare and warm up the workload `key`, unless it exists. Return its note for the results."""
        if key not in self._workloads:
            function, spec, options = json.loads(key)
            workload = pkgutil.resolve_name(function)(ModelSpec(**spec), **options)
            if not isinstance(workload, CustomMeasurement):
                # The first call compiles. CUDA graphs are recorded on the second.
                workload()
                workload()
            self._workloads[key] = workload
        return getattr(self._workloads[key], "note", "")

    def take_sample(self, key: str) -> float:
        """Return one sample of the workload `key`."""
        return measure_workload(self._workloads[key])

    def retain_workloads(self, keys: list[str]) -> None:
        """Delete the workloads that are not in `keys`."""
        self._workloads = {key: self._workloads[key] for key in self._workloads.keys() & keys}


def serve_requests() -> None:
    """Execute the requests on stdin until it closes."""
    # Reserve the original stdout for replies, and send library output to stderr.
    reply_stream = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    server = WorkloadServer()
    for method_name, *arguments in map(json.loads, sys.stdin):
        try:
            reply = {"value": getattr(server, method_name)(*arguments)}
        except Exception as error:
            traceback.print_exc()
            reply = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps(reply), file=reply_stream, flush=True)


if __name__ == "__main__":
    serve_requests()
