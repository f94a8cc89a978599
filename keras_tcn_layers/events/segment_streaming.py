"""Streams continuous segments of recordings through a `Stream` or a streaming `TFLiteModel`."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from keras_tcn_layers.runtime import TFLiteModel
from keras_tcn_layers.streaming.stream import Stream

_MIN_WINDOWS_PER_CALL = 64
# The limit also applies to the chunks of a TFLite model. It bounds the size of each call's inputs.
_MAX_WINDOWS_PER_CALL = 1024


class SegmentStreamer:
    """Splits segments into the calls that are fastest for `runner`.

    A `Stream` compiles each input length, which costs as much as streaming 100,000 steps. So all of its calls
    have one length, which is about that of the mean segment.

    Args:
        runner: The stream, which this object resets.
        lengths: The number of steps in each segment.
    """

    def __init__(self, runner: Stream | TFLiteModel, lengths: Sequence[int] | np.ndarray) -> None:
        self._runner = runner
        if isinstance(runner, Stream):
            window_counts = np.asarray(lengths, int) // runner.every
            window_count = math.ceil(window_counts.sum() / max(len(lengths), 1))
            window_count = max(window_count, min(window_counts.max(initial=1), _MIN_WINDOWS_PER_CALL))
            self._length_multiple = runner.every * min(int(window_count), _MAX_WINDOWS_PER_CALL)
            self._max_call_length = self._length_multiple
        else:
            self._length_multiple = runner.metadata["chunk"]
            self._max_call_length = self._length_multiple * _MAX_WINDOWS_PER_CALL

    def stream_segment(self, run_steps: Callable[[np.ndarray], np.ndarray], length: int) -> np.ndarray:
        """Reset the runner, and stream one segment. Its last step is repeated to fill the last call.

        Args:
            run_steps: Calls the runner on the segment's steps at the given indices, and returns one output.
            length: The number of steps in the segment, which must be positive.

        Returns:
            That output for the first series, including the warm-up and any outputs of the repeated steps.
        """
        self._runner.reset()
        padded_length = length + -length % self._length_multiple
        blocks = []
        for start in range(0, padded_length, self._max_call_length):
            steps = np.arange(start, min(start + self._max_call_length, padded_length))
            blocks.append(run_steps(np.minimum(steps, length - 1))[0])
        return np.concatenate(blocks)
