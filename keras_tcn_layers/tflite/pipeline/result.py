"""The results that the stages of an export return."""

from collections.abc import Sequence
from dataclasses import dataclass

from keras_tcn_layers.streaming.plan import Plan
from keras_tcn_layers.tflite.artifact.builder import Artifact
from keras_tcn_layers.tflite.conversion.prepare import PreparedModel
from keras_tcn_layers.tflite.extensions.trigger.event_score import EventTaskScore
from keras_tcn_layers.tflite.options import ExportOptions
from keras_tcn_layers.tflite.pipeline.plan_search import TradeOff
from keras_tcn_layers.tflite.pipeline.quantize import QuantizedModel
from keras_tcn_layers.tflite.spec.metadata import SelfTest
from keras_tcn_layers.tflite.verification.accuracy import EventAgreement
from keras_tcn_layers.tflite.verification.comparison import Comparison
from keras_tcn_layers.tflite.verification.task import TaskScore
from keras_tcn_layers.tflite.verification.verifier import VerificationResult
from keras_tcn_layers.types import TIME_AXIS


@dataclass(frozen=True)
class Attempt:
    """The summary of one quantization mode that was tried. The field names are keys of the JSON report.

    The figures are None if no model was produced that runs.

    Attributes:
        quantize: The quantization mode, or None for float32.
        refusal: The reason why the model was rejected, or None if it passed.
        error: The largest RMS error of an output channel, divided by its standard deviation.
        task: The task score of the first output that has labels.
        ram: In bytes: the total RAM on TFLite Micro, and otherwise the model size plus the state size.
        instructions: For TFLite Micro, the estimated instructions per call on a Cortex-M4.
        latency_us: The time per call on this machine, in microseconds.
        event_score: The trigger's errors on `validation`, if they were measured.
    """

    quantize: str | None
    refusal: str | None
    error: float | None = None
    task: TaskScore | None = None
    ram: int | None = None
    instructions: int | None = None
    latency_us: float | None = None
    event_score: EventTaskScore | None = None


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """A TFLite model for one quantization mode and plan, and the result of its verification.

    Attributes:
        options: The options with this candidate's quantization mode.
        plan: The plan that was converted.
        artifact: The TFLite model.
        comparison: The data and the Keras outputs that it was verified on.
        verification: Its accuracy on that data.
        tasks: The score of each output that has labels.
        events: For a quantized model with a trigger, its agreement with the float model.
        event_score: The trigger's errors on `validation`, if they were measured.
        quantized: The quantized graph and its float source, or None for float32.
        error_message: Why the candidate is rejected, or None if it passed.
        limit_name: For a rejected candidate, the argument whose limit it exceeds.
    """

    options: ExportOptions
    plan: Plan
    artifact: Artifact
    comparison: Comparison
    verification: VerificationResult
    tasks: Sequence[TaskScore]
    events: Sequence[EventAgreement] = ()
    event_score: EventTaskScore | None = None
    quantized: QuantizedModel | None = None
    error_message: str | None = None
    limit_name: str | None = None

    @property
    def device_ram(self) -> int:
        """The total RAM on the device in bytes, or 0 if the target has no memory model."""
        return self.artifact.memory.total_ram if self.artifact.memory else 0

    def to_attempt(self) -> Attempt:
        """Return this candidate's row of the report."""
        artifact, memory = self.artifact, self.artifact.memory
        state_bytes = sum(
            state.state_input.with_size(state.ring.length, TIME_AXIS).nbytes
            for state in artifact.model.state_tensors
        )
        return Attempt(
            quantize=self.options.quantize,
            refusal=self.error_message,
            error=max(accuracy.relative_rms for accuracy in self.verification.accuracy),
            task=self.tasks[0] if self.tasks else None,
            ram=memory.total_ram if memory else len(artifact.content) + state_bytes,
            instructions=memory.instructions if memory else None,
            latency_us=artifact.latency_us,
            event_score=self.event_score,
        )


@dataclass(frozen=True)
class Failure:
    """A quantization mode that was rejected without accuracy figures, such as for an unsupported op.

    Attributes:
        options: The options with that mode.
        error_message: The cause.
    """

    options: ExportOptions
    error_message: str

    def to_attempt(self) -> Attempt:
        """Return this failure's row of the report."""
        return Attempt(self.options.quantize, self.error_message)


@dataclass(frozen=True, kw_only=True)
class ExportResult:
    """The result of an export, before anything is written.

    Attributes:
        candidate: The selected model, which has passed verification.
        prepared: The prepared model that it was converted from.
        self_test: The check that a device runs at start-up, if device sources were requested.
        attempts: With `quantize="auto"`, each mode that was tried.
        trade_offs: For a stream on TFLite Micro, the nearest faster plan and the nearest smaller one.
    """

    candidate: Candidate
    prepared: PreparedModel
    self_test: SelfTest | None
    attempts: Sequence[Attempt]
    trade_offs: Sequence[TradeOff]
