"""Type aliases, constants and enums that several packages share."""

from enum import Enum, StrEnum, auto
from typing import Any

# A tensor of the active Keras backend. The backends have no common static type.
type BackendTensor = Any
# An int, or a scalar tensor while the sequence length is unknown.
type Size = Any

# Inside the layers and in TFLite graphs, a sequence has shape `(batch, 1, rows, channels)`.
TIME_AXIS = 2

# The class index of a step, window or output that has no label.
UNLABELLED = -1
SECONDS_PER_HOUR = 3600


class InputKind(Enum):
    """What the values of a model input are."""

    FEATURES = auto()
    # Samples within ±1, which a `LogMel` layer converts to frames.
    AUDIO = auto()


class StateMode(StrEnum):
    """Where a streaming TFLite model keeps its state. The values are those of the `state` argument."""

    # In variables of the model.
    INTERNAL = "internal"
    # In ring buffers of the host, which passes them at each call.
    EXTERNAL = "external"
