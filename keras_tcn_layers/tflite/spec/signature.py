"""The calling convention and the output types of a TFLite model."""

from dataclasses import dataclass

from keras_tcn_layers.runtime import FrameBuffer, LogMelSpec
from keras_tcn_layers.tflite.spec.data_spec import DataSpec


@dataclass(frozen=True)
class OutputSpec:
    """An output of the model.

    Attributes:
        has_time_axis: Whether it is a sequence along the window's time axis.
        output_type: "sigmoid", "binary" or "categorical" if its last layer or the loss shows a classifier;
            "features" if it is the direct output of a TCN; otherwise None.
    """

    name: str
    has_time_axis: bool
    output_type: str | None


@dataclass(frozen=True, kw_only=True)
class Signature(DataSpec):
    """The inputs and outputs of a TFLite model.

    Attributes:
        output_structure: "single", "list" or "dict": how the model returns its outputs.
        delay: For a sequence output, the steps between the last returned step and the end of the window.
        span: For a sequence output, the number of steps that a stream returns per window.
        front_end: The log-mel parameters if the host computes the frames that the graph reads, or None.
    """

    outputs: tuple[OutputSpec, ...]
    output_structure: str
    delay: int
    span: int
    front_end: LogMelSpec | None

    def create_frame_buffer(self) -> FrameBuffer | None:
        """Return the host's sample-to-frame buffer, or None if `front_end` is None."""
        if self.front_end is None:
            return None
        return FrameBuffer(self.front_end, self.window, self.chunk is not None, self.batch_size)

    @property
    def outputs_per_window(self) -> int:
        """The number of output steps per window."""
        returns_every_step = not self.chunk and all(output.has_time_axis for output in self.outputs)
        return (self.window or 1) if returns_every_step else 1
