"""Find the minimum arena size in which a TFLite model runs in the `tflite-micro` interpreter."""

import subprocess
import sys

# The search runs in a subprocess and forks per attempt, because TFLite Micro may crash in a small arena.
_BISECTION_SCRIPT = """
import os, sys
from tflite_micro.python.tflite_micro.runtime import Interpreter

content = sys.stdin.buffer.read()

def can_run(size):
    if not os.fork():
        try:
            Interpreter.from_bytes(content, arena_size=size).invoke()
            os._exit(0)
        finally:
            os._exit(1)
    return os.wait()[1] == 0

low, high = 0, 10**7
while high - low > max(high // 100, 64):
    size = (low + high) // 32 * 16  # The midpoint, aligned to 16 bytes.
    if can_run(size):
        high = size
    else:
        low = size
print(high)
"""


def find_min_arena_size(content: bytes) -> int:
    """Return the minimum arena bytes for the model `content`, within 1 %, with x86-64 reference kernels."""
    result = subprocess.run(
        [sys.executable, "-c", _BISECTION_SCRIPT], input=content, capture_output=True, check=True
    )
    return int(result.stdout.split()[-1])
