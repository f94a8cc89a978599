"""The description that a file carries for its hosts. `docs/file-format.md` explains each key."""

import math
from typing import NotRequired, TypedDict

# The self-test's stored rows of each input are limited in total size and in number.
_MAX_SELF_TEST_VALUES = 256
_MAX_SELF_TEST_ROWS = 16


class PortEntry(TypedDict):
    """Metadata of one input or output tensor."""

    name: str
    index: int
    shape: list[int]
    dtype: str
    streamed: bool
    rank: NotRequired[int]
    scale: NotRequired[list[float]]
    offset: NotRequired[list[float]]
    vocabulary: NotRequired[int]
    low: NotRequired[list[float]]
    high: NotRequired[list[float]]
    padding: NotRequired[float]


class MonitorEntry(TypedDict):
    """Metadata of one monitor output."""

    output: int
    size: int
    warmup_calls: int
    low: float
    high: float


class RingEntry(TypedDict):
    """The row count and read offsets of one ring buffer."""

    rows: int
    offsets: list[int]


class StateEntry(TypedDict):
    """Metadata of one external state input/output pair."""

    input: int
    output: int
    dtype: str
    width: int
    fill: int
    rings: list[RingEntry]
    rank: NotRequired[int]


class SelfTest(TypedDict):
    """Each check is a call, an output, an index in it, the value there and its tolerance."""

    calls: int
    dwell: int
    rows: list[list[list[float]]]
    checks: list[tuple[int, int, int, float, float]]
    last_frame: NotRequired[list[float]]


class FrontEndEntry(TypedDict):
    """Parameters of the log-mel front end."""

    sample_rate: float
    frame_length: int
    frame_step: int
    bands: int
    min_frequency: NotRequired[float]
    max_frequency: NotRequired[float]


class TriggerEntry(TypedDict):
    """Parameters of the event detector."""

    threshold: float | list[float]
    average: int
    pause: int
    ignore: list[int]
    release_threshold: NotRequired[float | list[float]]
    direction: NotRequired[str]


class ForecastEntry(TypedDict):
    """The features that a `Forecaster` predicts and reads, as indices of the series input."""

    output: int
    targets: list[int]
    future_covariates: list[int]
    quantiles: list[float]


class UserMetadata(TypedDict, total=False):
    """The entries that do not come from the graph."""

    columns: list[str]
    forecast: ForecastEntry
    labels: list[str]
    sample_rate: float
    self_test: SelfTest
    sound: bool
    trigger: TriggerEntry


class Metadata(UserMetadata):
    """The complete metadata of a TFLite model."""

    format: int
    kind: str
    integer: bool
    batch_size: int
    window: int | None
    chunk: int | None
    every: int | None
    cached: bool | None
    delay: int | None
    span: int | None
    warmup: int
    returns: str
    inputs: list[PortEntry]
    outputs: list[PortEntry]
    state: list[StateEntry]
    front_end: NotRequired[FrontEndEntry]
    monitors: NotRequired[list[MonitorEntry]]


def get_class_count(output: PortEntry) -> int:
    """Return the number of scores per row of a stream's `output`, which may have no class axis."""
    return math.prod(output["shape"][2:])


def count_self_test_rows(width: int) -> int:
    """Return the number of rows that the self-test stores for an input with `width` values per row."""
    return min(max(_MAX_SELF_TEST_VALUES // width, 2), _MAX_SELF_TEST_ROWS)


def get_format_version(metadata: Metadata) -> int:
    """Return the lowest format version whose hosts run a model with `metadata` correctly."""
    if any("rank" in entry for entry in (*metadata["outputs"], *metadata.get("state", []))):
        return 4
    if metadata.get("front_end", {}).keys() & {"min_frequency", "max_frequency"}:
        return 4
    if (trigger := metadata.get("trigger")) and (
        trigger.keys() & {"release_threshold", "direction"}
        or isinstance(trigger["threshold"], list)
        or len(metadata["outputs"][0]["shape"]) == 2
    ):
        return 4
    if "front_end" in metadata:  # An older host would interpret samples as frames.
        return 3
    # A format 1 host would interpret each row of a span as a separate window.
    return 2 if (metadata["span"] or 1) > 1 else 1
