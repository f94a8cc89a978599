"""Selection of the plan to export: the fastest within the RAM limit."""

import bisect
from dataclasses import dataclass
from functools import cached_property

from keras_tcn_layers.errors import ExportError
from keras_tcn_layers.graph.nodes import SeriesNode
from keras_tcn_layers.streaming.plan import Plan, make_window_plan
from keras_tcn_layers.tflite.artifact.builder import Artifact, build_artifact
from keras_tcn_layers.tflite.conversion.limits import count_largest_tensor
from keras_tcn_layers.tflite.options import ExportOptions
from keras_tcn_layers.tflite.pipeline.context import ExportContext
from keras_tcn_layers.tflite.pipeline.quantize import build_integer_model
from keras_tcn_layers.tflite.quantization.calibration import make_placeholder_stats
from keras_tcn_layers.tflite.spec.quantization import ScaleSharing
from keras_tcn_layers.tflite.targets.micro.memory import MicroReport
from keras_tcn_layers.types import InputKind

_ELEMENT_BYTES = {"int8": 1, "int16": 2}
# An alternative plan is reported if its cost or RAM is below this fraction of the selected plan's.
_TRADE_OFF_RATIO = 0.85


@dataclass(frozen=True)
class TradeOff:
    """An alternative plan for a stream on TFLite Micro.

    Attributes:
        max_ram: The approximate `max_ram` that selects the plan, in bytes.
        instructions: The estimated number of instructions per call.
    """

    max_ram: int
    instructions: int


class PlanSearch:
    """A search over a model's plans, which converts each plan at most once.

    Args:
        context: The export's shared, cached stages.
        options: The export options, with one specific quantization mode.
    """

    def __init__(self, context: ExportContext, options: ExportOptions) -> None:
        self._context = context
        self._prepared = context.prepared
        self._options = options
        self._element_bytes = _ELEMENT_BYTES.get(options.quantize or "", 4)
        self._memory_cache: dict[tuple[Plan, ScaleSharing], MicroReport] = {}

    def is_ram_allowed(self, ram: int) -> bool:
        """Return whether `ram` bytes are within `max_ram`, or else within the default limit."""
        planner, target = self._prepared.planner, self._options.target
        if self._options.max_ram:
            return ram <= self._options.max_ram
        # If no step depends on padding, full caching is the natural plan, so the default limit is waived.
        if planner is None or ram <= target.default_ram or not planner.fully_cached_plan.touches_padding:
            return True
        return ram <= self._compute_ram(planner.make_uncached_plan(), target.baseline_sharing)

    def find_fastest_plan(self, sharing: ScaleSharing) -> Plan:
        """Return the fastest plan within the RAM limit, or the smallest plan if there is none.

        Args:
            sharing: The scale sharing with which to measure each plan.

        Raises:
            ExportError: If the target has no memory model, and every plan's state exceeds `max_ram`.
        """
        planner = self._prepared.planner
        if planner is None:
            return make_window_plan(self._prepared.temporal_graph)

        def is_within_limit(plan: Plan) -> bool:
            # Test the state size first, because it rejects some plans without a conversion.
            if not self.is_ram_allowed(self._count_state_bytes(plan)):
                return False
            return self.is_ram_allowed(self._compute_ram(plan, sharing))

        if is_within_limit(self._fastest_plan):
            return self._fastest_plan
        first_index = bisect.bisect_left(self._pareto_plans, True, key=is_within_limit)
        if first_index < len(self._pareto_plans):
            return self._pareto_plans[first_index]
        if self._options.target.memory_model is None:
            raise self.make_ram_error(self._count_state_bytes(self._pareto_plans[-1]))
        # The exact minimum is known only after calibration, so the caller raises the error.
        return min(
            self._pareto_plans[-1],
            planner.make_uncached_plan(),
            key=lambda plan: self._compute_ram(plan, sharing),
        )

    def find_trade_offs(self, artifact: Artifact, plan: Plan) -> list[TradeOff]:
        """Return the alternatives to the selected plan.

        Args:
            artifact: The TFLite model that was built from `plan`.
            plan: The selected plan.

        Returns:
            The nearest significantly faster plan (or else the fastest) and the nearest significantly smaller
            plan, where they exist. Empty for a window model, or a target without a memory model.
        """
        planner = self._prepared.planner
        selected_memory = artifact.memory
        if planner is None or selected_memory is None:
            return []
        sharing = artifact.model.sharing or self._options.target.baseline_sharing
        cost = planner.estimate_cost(plan)
        faster_plans = [
            other for other in self._pareto_plans if planner.estimate_cost(other) < _TRADE_OFF_RATIO * cost
        ]
        if not faster_plans and planner.estimate_cost(self._fastest_plan) < cost:
            faster_plans = [self._fastest_plan]
        ram_limit = _TRADE_OFF_RATIO * self._estimate_ram(plan)
        smaller_plans = [other for other in self._pareto_plans if self._estimate_ram(other) < ram_limit]
        trade_offs = []
        for other in faster_plans[-1:] + smaller_plans[:1]:
            memory = self._measure_memory(other, sharing)
            # The ranking is approximate, so a plan may be both larger and slower.
            if (
                memory.total_ram < selected_memory.total_ram
                or memory.instructions < selected_memory.instructions
            ):
                trade_offs.append(TradeOff(memory.total_ram, memory.instructions))
        return trade_offs

    def _compute_ram(self, plan: Plan, sharing: ScaleSharing) -> int:
        """Return the bytes that `max_ram` limits: total RAM with a memory model, else the state size."""
        if self._options.target.memory_model is None:
            return self._count_state_bytes(plan)
        return self._measure_memory(plan, sharing).total_ram

    def _measure_memory(self, plan: Plan, sharing: ScaleSharing) -> MicroReport:
        """Build `plan` with `sharing`, and return its memory report. The result is cached."""
        options = self._options
        if (plan, sharing) not in self._memory_cache:
            model = self._context.get_float_model(plan, options)
            if options.is_integer:  # Tensor sizes do not depend on the calibrated ranges.
                model = build_integer_model(model, make_placeholder_stats(model.graph), options, sharing)
            options.target.validate_graph(model.graph)
            memory = build_artifact(model, self._context.inputs.get_host_options()).memory
            assert memory
            self._memory_cache[plan, sharing] = memory
        return self._memory_cache[plan, sharing]

    def make_ram_error(self, min_bytes: int) -> ExportError:
        """Return the error for a `max_ram` below the required `min_bytes`."""
        options = self._options
        resource = "RAM" if options.target.memory_model else "state"
        hint = "use a smaller model" if options.is_integer else "quantize the model or use a smaller model"
        return ExportError(
            f"The TFLite model needs at least {min_bytes:,} bytes of {resource}. Received: "
            f"max_ram={options.max_ram}. Pass max_ram={min_bytes}, or {hint}."
        )

    @cached_property
    def _fastest_plan(self) -> Plan:
        assert self._prepared.planner
        return self._prepared.planner.find_fastest_plan()

    @cached_property
    def _pareto_plans(self) -> list[Plan]:
        """The stream's Pareto-optimal plans, from the fastest to the smallest."""
        assert self._prepared.planner
        estimate_size = self._estimate_ram if self._options.target.memory_model else self._count_state_bytes
        return self._prepared.planner.find_pareto_plans(estimate_size)

    def _count_state_bytes(self, plan: Plan) -> int:
        """Return the size of the state of `plan` in bytes."""
        # Cached rows of a raw input may remain float32, or be int32 token ids.
        unquantized_size = sum(
            plan.get_ring_size(node)
            for node in plan.cache_lookups
            if isinstance(node, SeriesNode) and self._is_unquantized_input(node.index)
        )
        return self._options.batch_size * (
            self._element_bytes * (plan.state_size - unquantized_size) + 4 * unquantized_size
        )

    def _is_unquantized_input(self, input_index: int) -> bool:
        """Return whether input `input_index` is cached with 4 bytes per element in every mode."""
        signature = self._prepared.signature
        spec = signature.inputs[input_index]
        is_raw_audio = spec.kind is InputKind.AUDIO and signature.front_end is None
        return spec.dtype.kind != "f" or spec.padding is not None or is_raw_audio

    def _estimate_ram(self, plan: Plan) -> float:
        """Estimate the bytes of the state and largest live tensors of `plan`, for ranking only."""
        return self._count_state_bytes(plan) + 2.5 * self._element_bytes * count_largest_tensor(
            plan, self._options
        )
