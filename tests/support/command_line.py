"""Run the export command in the test process, which avoids importing TensorFlow again."""

import os
import runpy
import signal
import subprocess
import sys
from unittest import mock

from tests.support.paths import ROOT

SCRIPT = ROOT / "export/to_tflite.py"


def run_main(capfd, *arguments):
    """Call the command's `main`, then restore the process state that it changes."""
    main = runpy.run_path(str(SCRIPT))["main"]
    arguments = list(map(str, arguments))
    interrupt_handler = signal.getsignal(signal.SIGINT)
    capfd.readouterr()
    try:
        with mock.patch.dict(os.environ), mock.patch.object(sys, "path", sys.path.copy()):
            exit_code = main(arguments)
    finally:
        signal.signal(signal.SIGINT, interrupt_handler)
    return subprocess.CompletedProcess(arguments, exit_code, *capfd.readouterr())
