"""The validated arguments of an export."""

import math
from dataclasses import dataclass
from numbers import Real
from pathlib import Path

from keras_tcn_layers.errors import ExportError
from keras_tcn_layers.runtime import Trigger
from keras_tcn_layers.streaming.planner import StreamOptions
from keras_tcn_layers.tflite.spec.quantization import ScaleSharing
from keras_tcn_layers.tflite.targets.registry import TARGETS
from keras_tcn_layers.tflite.targets.target import Target
from keras_tcn_layers.types import StateMode
from keras_tcn_layers.validation import (
    INTEGER_MODES,
    MAX_LENGTH,
    MAX_WIDTH,
    validate_bool,
    validate_choice,
    validate_int,
)

_STREAM_ARGUMENT_DEFAULTS = {
    "every": 1,
    "chunk": None,
    "delay": None,
    "span": 1,
    "unbounded": False,
    "state": StateMode.INTERNAL,
    "trigger": None,
}


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    """The arguments of `export_tflite`, which documents them. Construction validates them.

    Attributes:
        is_auto: Whether the user passed quantize="auto". It remains True while `quantize` is set to each
            mode that the search tries.

    Raises:
        ValueError: If an argument is invalid, or incompatible with another.
    """

    path: Path
    length: int | None
    batch_size: int
    streaming: bool
    every: int
    chunk: int | None
    delay: int | None
    span: int
    unbounded: bool
    max_ram: int | None
    state: StateMode
    quantize: str | None
    is_auto: bool = False
    calibration: object
    validation: object
    check_data: bool
    sample_rate: float | None
    task_tolerance: float | None
    columns: tuple[str, ...] | None
    tolerance: float | None
    target: Target
    c_dir: Path | None
    android_dir: Path | None
    labels: tuple[str, ...] | None
    trigger: Trigger | None

    def __post_init__(self) -> None:
        self._validate_integers()
        self._validate_floats()
        validate_bool("check_data", self.check_data)
        validate_choice("quantize", self.quantize, (None, "auto", "dynamic", "float16", *INTEGER_MODES))
        if not validate_bool("streaming", self.streaming):
            self._reject_stream_arguments()
        self._validate_trigger()
        if self.max_ram is not None:
            validate_int("max_ram", self.max_ram, 2**48)
            if not (self.streaming or self.target.memory_model):
                raise ExportError(
                    "`max_ram` limits the state of a stream, or the total RAM on TFLite Micro. Received: "
                    f"max_ram={self.max_ram}. Also pass streaming=True or target='micro', or omit `max_ram`."
                )
        if (self.is_integer or self.quantize == "auto") and self.calibration is None:
            raise ExportError(
                f"quantize={self.quantize!r} computes activation ranges from real data. Pass `calibration`: "
                "training windows or recordings."
            )
        if self.quantize not in ("auto", *self.target.modes):
            raise ExportError(
                f"{self.target.name} cannot run {self.quantize} weights. Received: "
                f"quantize={self.quantize!r}. Pass one of {self.target.modes}."
            )

    def _reject_stream_arguments(self) -> None:
        """Raise if a streaming argument differs from its default."""
        for name, default in _STREAM_ARGUMENT_DEFAULTS.items():
            value = getattr(self, name)
            if value != default:
                value = value.value if isinstance(value, StateMode) else value
                raise ExportError(
                    f"`{name}` applies to streaming models only. Received: {name}={value!r}. "
                    f"Also pass streaming=True, or omit `{name}`."
                )

    def _validate_trigger(self) -> None:
        """Raise unless `trigger` is None, or a `Trigger` with a batch size of 1."""
        if not isinstance(self.trigger, Trigger | None):
            raise ExportError(
                f"`trigger` must be a Trigger. Received: {self.trigger!r:.80}. Pass one such as "
                "Trigger(0.8, average=5), or the result of `tune_trigger`."
            )
        if self.trigger and self.batch_size > 1:
            raise ExportError(
                f"`trigger` supports one series, so it requires batch_size=1. Received: "
                f"batch_size={self.batch_size}."
            )

    def _validate_integers(self) -> None:
        """Validate the size arguments, and convert them to `int`."""
        for name in ("batch_size", "every", "chunk", "length"):
            if getattr(self, name) is not None or name in ("batch_size", "every"):
                max_value = MAX_LENGTH if name == "length" else MAX_WIDTH
                # Convert NumPy integers to `int`, which is JSON-serializable.
                object.__setattr__(self, name, validate_int(name, getattr(self, name), max_value))
        if self.chunk and self.chunk % self.every:
            raise ExportError(
                f"`chunk` must be a multiple of `every`. Received: chunk={self.chunk}, every={self.every}. "
                f"Pass, for example, chunk={self.every * math.ceil(self.chunk / self.every)}."
            )

    def _validate_floats(self) -> None:
        """Validate the tolerances and the sample rate, and convert them to `float`."""
        descriptions = {
            "tolerance": "the maximum RMS error, as a fraction of each output channel's standard deviation",
            "task_tolerance": "the maximum relative increase in the loss, or absolute drop in accuracy",
            "sample_rate": "the number of samples per second",
        }
        for name, description in descriptions.items():
            value = getattr(self, name)
            if value is None:
                continue
            is_rate = name == "sample_rate"
            is_number = isinstance(value, Real) and not isinstance(value, bool)
            if not is_number or not (0 < float(value) < 1e12 if is_rate else float(value) >= 0):
                raise ExportError(
                    f"`{name}` is {description}. Received: {name}={value!r}. Pass a number such as "
                    f"{100 if is_rate else 0.15}."
                )
            object.__setattr__(self, name, float(value))

    @property
    def stream_options(self) -> StreamOptions:
        """The options that the stream planner uses."""
        return StreamOptions(self.every, self.delay, self.span, self.length, self.unbounded)

    @property
    def has_generated_host(self) -> bool:
        """Whether the generated C firmware will run the TFLite model."""
        return self.c_dir is not None

    @property
    def candidate_sharings(self) -> list[ScaleSharing]:
        """The target's scale sharings that could lower this model's cost, cheapest first."""
        has_ring_buffers = self.streaming and self.state == StateMode.EXTERNAL
        return [
            sharing
            for sharing in self.target.candidate_sharings
            if self.quantize in sharing.modes and (has_ring_buffers or sharing.max_filter_ratio)
        ]

    @property
    def cheapest_sharing(self) -> ScaleSharing:
        """The first candidate scale sharing, or the target's baseline if there is none."""
        return next(iter(self.candidate_sharings), self.target.baseline_sharing)

    @property
    def fallback_modes(self) -> list[str | None]:
        """The modes to suggest if `quantize` is too inaccurate, in order of increasing precision."""
        if self.quantize is None:
            return []
        precise_modes: list[str | None] = (
            ["int16", "float16", None] if self.quantize == "int8" else ["float16", None]
        )
        return [mode for mode in precise_modes if mode in self.target.modes and mode != self.quantize]

    @property
    def max_slices(self) -> float:
        """The maximum number of slices that is cheaper than one gather, for this target and mode."""
        return self.target.max_slices_by_mode.get(self.quantize, self.target.max_slices)

    @property
    def windows_per_call(self) -> int:
        """The number of windows that one call evaluates."""
        return (self.chunk or self.every) // self.every

    @property
    def is_integer(self) -> bool:
        """Whether `quantize` is a mode with integer activations."""
        return self.quantize in INTEGER_MODES


def resolve_target(name: str, c_dir: object) -> Target:
    """Return the target called `name`. With a `c_dir`, the default "litert" becomes "micro".

    Raises:
        ValueError: If `name` is not a registered target.
    """
    validate_choice("target", name, tuple(TARGETS))
    return TARGETS["micro" if name == "litert" and c_dir is not None else name]


def resolve_state(state: str | None, streaming: bool, c_dir: object) -> StateMode:
    """Return the location of a stream's state.

    Args:
        state: "internal", "external", or None for the default.
        streaming: Whether the export is a stream.
        c_dir: The output directory for C sources, or None. With one, a stream's state is external by
            default: ring buffers in the generated host are faster and smaller.

    Raises:
        ValueError: If `state` is invalid.
    """
    if state is not None:
        return StateMode(validate_choice("state", state, tuple(mode.value for mode in StateMode)))
    return StateMode.EXTERNAL if streaming and c_dir is not None else StateMode.INTERNAL
