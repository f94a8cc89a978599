"""The types that describe a benchmark case."""

import math
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class ModelSpec:
    """A TCN with doubling dilations and a one-unit head, and the shape of its input batch.

    Attributes:
        steps: The window length.
        features: The number of input channels.
        filters: The number of filters per convolution.
        kernel_size: The kernel size.
        block_count: The number of residual blocks per stack.
        batch_size: The batch size.
        stacks: The number of repetitions of the dilation schedule.
        return_sequences: Whether the model returns every step, or only the last.
        normalization: "batch", "layer", or None for each package's default.
        masked: Whether the sequences are padded with zeros.
        has_static_length: Whether the model's input shape declares `steps`.
        builtin_model: The name of a builder in `stock.py` to use instead of a TCN.
        fit_dilations: Whether this package uses `dilations="fit"`. The peer covers the same window.
        horizon: If nonzero, this package uses a `Forecaster`, and the peer a head of the same size.
        sample_rate: If nonzero, the input is audio, and the model starts with a log-mel front end.
        augmented: Whether the model starts with augmentation layers, for audio or for 3-axis sensors.
        dtype: The compute dtype, "float32" or "bfloat16". The weights are always float32.
    """

    steps: int
    features: int
    filters: int
    kernel_size: int
    block_count: int
    batch_size: int = 32
    stacks: int = 1
    return_sequences: bool = False
    normalization: str | None = None
    masked: bool = False
    has_static_length: bool = True
    builtin_model: str | None = None
    fit_dilations: bool = False
    horizon: int = 0
    sample_rate: int = 0
    augmented: bool = False
    dtype: str = "float32"

    @property
    def dilations(self) -> list[int]:
        """The doubling dilations of one stack."""
        return [2**i for i in range(self.block_count)]

    @property
    def frame_step(self) -> int:
        """The input steps per output: 10 ms of samples for audio, otherwise 1."""
        return self.sample_rate // 100 or 1

    @property
    def kernel_element_count(self) -> int:
        """The number of elements in all kernels of the TCN."""
        # The first convolution and the 1x1 projection read the input. The others read `filters` channels.
        input_macs = (self.kernel_size + 1) * self.features
        hidden_convolution_count = 2 * self.block_count * self.stacks - 1
        hidden_macs = hidden_convolution_count * self.kernel_size * self.filters
        return self.filters * (input_macs + hidden_macs)

    @property
    def full_sequence_macs(self) -> int:
        """The multiply-accumulates of one batch when every step is computed."""
        return self.batch_size * self.steps * self.kernel_element_count

    @property
    def lstm_units(self) -> int:
        """The units of an LSTM with about as many weights as the TCN: a multiple of 8, for fast kernels."""
        # Solve kernel_element_count = 4 * units * (units + features) for units.
        units = (math.sqrt(self.features**2 + self.kernel_element_count) - self.features) / 2
        return 8 * max(1, round(units / 8))


@dataclass(frozen=True)
class Variant:
    """One implementation at one setting.

    Attributes:
        label: Its name in the results: the implementation, then its settings, separated by ", ".
        function: The function that prepares its workload from a `ModelSpec`, as "module.name".
        options: Keyword arguments for `function`.
        environment: Environment variables for its worker process.
        spec_changes: The fields in which its `ModelSpec` differs from that of the case.
        worker_name: Variants with the same `worker_name` and `environment` share a process.
        is_isolated: Whether it needs a new process of its own.
    """

    label: str
    function: str
    options: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)
    spec_changes: dict[str, Any] = field(default_factory=dict)
    worker_name: str = ""
    is_isolated: bool = False


@dataclass(frozen=True)
class Case:
    """A row of the results table, which compares the fastest of `variants` with the fastest of `peers`.

    Attributes:
        group: The heading of its table.
        name: Its name within `group`.
        spec: The model and its input shape.
        variants: This package at each setting.
        peers: The alternatives at each setting.
        references: Variants that are measured and reported, but are not part of the ratio.
        max_round_count: An upper bound on the number of samples per variant, or None.
    """

    group: str
    name: str
    spec: ModelSpec
    variants: list[Variant]
    peers: list[Variant]
    references: list[Variant] = field(default_factory=list)
    max_round_count: int | None = None

    @property
    def title(self) -> str:
        """The group and the name, which identify the case."""
        return f"{self.group}: {self.name}"

    @property
    def all_variants(self) -> list[Variant]:
        """Every variant that is measured."""
        return [*self.variants, *self.peers, *self.references]
