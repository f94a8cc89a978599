"""The CPU benchmark cases: the model of each row, and the implementations that are compared on it."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from specs import Case, ModelSpec, Variant

A = ModelSpec(256, 8, 64, 3, 6)
B = ModelSpec(1024, 3, 32, 3, 8)
C = ModelSpec(784, 1, 25, 7, 8)
SMALL = ModelSpec(16, 4, 16, 3, 3)
# The default depths of `TCN(64)` and `TCN(32)`, whose receptive fields exceed the window.
DEFAULT_A = replace(A, block_count=7)
DEFAULT_B = replace(B, block_count=9)
DEFAULT_SPECS = {"Default TCN(64)": DEFAULT_A, "Default TCN(32)": DEFAULT_B}
WAKE_WORD = ModelSpec(98, 40, 0, 0, 0, builtin_model="build_wake_word_model")
WAVENET = ModelSpec(4200, 1, 0, 0, 0, builtin_model="build_wavenet_model")
# The peer has the minimum number of doubling blocks that covers each window.
FITTED_A = replace(DEFAULT_A, fit_dilations=True)
FITTED_B = replace(DEFAULT_B, fit_dilations=True)
FITTED_SPECS = {"Fitted TCN(64)": FITTED_A, "Fitted TCN(32)": FITTED_B}
FITTED_WINDOW_SPECS = {"256 x 8": FITTED_A, "1,024 x 3": FITTED_B}
FORECASTER_SPECS = {
    "Forecaster, small": ModelSpec(48, 1, 32, 3, 4, horizon=12),
    "Forecaster, large": ModelSpec(336, 7, 32, 3, 7, horizon=96),
}
AUDIO_SPECS = {
    "Sound, 1 s at 8 kHz": ModelSpec(8000, 1, 32, 3, 5, fit_dilations=True, sample_rate=8000),
    "Sound, 4 s at 16 kHz": ModelSpec(64000, 1, 32, 3, 7, fit_dilations=True, sample_rate=16000),
}
INTERNAL_STATE = {"streaming": True}
EXTERNAL_STATE = {"streaming": True, "state": "external"}
# In this group, the peer is the same model without the feature that is measured.
OVERHEAD_GROUP = "Augmentation and audio input"
LIMIT_LABEL = "limit"

_KERAS_TASK = "keras_workloads.prepare_task"
_PYTORCH_TASK = "pytorch_workloads.prepare_tcn_task"
_EXPORTED_MODEL = "tflite_workloads.prepare_exported_model"
_PEER_TFLITE_MODEL = "tflite_workloads.prepare_peer_tflite_model"
# The peers have only doubling dilations. With this change, rows that differ only in ours share the peer.
_DOUBLING = {"fit_dilations": False}


def list_settings(task: str, spec: ModelSpec, is_peer: bool) -> list[str]:
    """Return the TensorFlow settings to try for `task`: combinations of "XLA" and "oneDNN".

    The omitted ones were never keras-tcn's fastest on any row of that task.
    """
    match task:
        case "first call":
            return [""]
        case "eager" | "stream":
            return ["", "oneDNN"]
        case "memory":
            return ["oneDNN"]
        case _ if is_peer and (task == "predict" or spec.batch_size == 1):
            return ["oneDNN", "XLA, oneDNN", "XLA"]
        case _:
            return ["oneDNN", "XLA, oneDNN"]


def make_tensorflow_variants(variant: Variant, settings: list[str]) -> list[Variant]:
    """Return `variant` at each of `settings`, from `list_settings`."""
    return [
        replace(
            variant,
            label=f"{variant.label}, {setting}" if setting else variant.label,
            options=variant.options | ({"jit_compile": True} if "XLA" in setting else {}),
            environment={"TF_ENABLE_ONEDNN_OPTS": str(int("oneDNN" in setting))},
        )
        for setting in settings
    ]


def make_backend_variants(variant: Variant, task: str, spec: ModelSpec, backend: str = "") -> list[Variant]:
    """Return `variant` on `backend`, or else at this package's TensorFlow settings for `task` on `spec`."""
    if backend:
        return [replace(variant, environment={"KERAS_BACKEND": backend})]
    return make_tensorflow_variants(variant, list_settings(task, spec, is_peer=False))


def make_keras_tcn_variants(function: str, settings: list[str], **options: Any) -> list[Variant]:
    """Return variants of `function` on keras-tcn, with `options`, at each of `settings`."""
    options["is_peer"] = True
    variant = Variant("keras-tcn", function, options, spec_changes=_DOUBLING, worker_name="peer")
    return make_tensorflow_variants(variant, settings)


def make_pytorch_variant(task: str) -> Variant:
    """Return the variant of pytorch-tcn for `task`."""
    return Variant("pytorch-tcn", _PYTORCH_TASK, {"task": task}, worker_name="pytorch")


def make_keras_case(group: str, name: str, spec: ModelSpec, task: str, backend: str = "") -> Case:
    """Return a case that compares `task` with keras-tcn and, where it applies, pytorch-tcn."""
    variants = make_backend_variants(Variant("ours", _KERAS_TASK, {"task": task}), task, spec, backend)
    peers = make_keras_tcn_variants(_KERAS_TASK, list_settings(task, spec, is_peer=True), task=task)
    if task not in ("first call", "eager") and not spec.sample_rate:
        peers.append(make_pytorch_variant(task))
    references = []
    # The matmul baseline counts the multiply-accumulates of the doubling schedule.
    if spec.return_sequences and not spec.fit_dilations and task in ("train", "predict"):
        references = [Variant(LIMIT_LABEL, "keras_workloads.prepare_matmul_baseline", {"task": task})]
    elif task == "eager":
        references = [Variant(LIMIT_LABEL, "keras_workloads.prepare_eager_baseline")]
    if task == "memory":  # The peak memory of a process never decreases.
        variants, peers = ([replace(item, is_isolated=True) for item in side] for side in (variants, peers))
    max_round_count = {"memory": 1, "first call": 3}.get(task)
    return Case(group, f"{name}: {task}", spec, variants, peers, references, max_round_count)


def make_train_and_predict_cases(group: str, name: str, spec: ModelSpec, backend: str = "") -> list[Case]:
    """Return a training case and a prediction case for `spec`."""
    return [make_keras_case(group, name, spec, task, backend) for task in ("train", "predict")]


def make_backtest_case(group: str, name: str, spec: ModelSpec) -> Case:
    """Return a case that compares a `Stream` over a recording with keras-tcn on every window."""
    function = "keras_workloads.prepare_backtest"
    variants = make_backend_variants(Variant("ours", function), "stream", spec)
    peers = make_keras_tcn_variants(function, list_settings("predict", spec, is_peer=True))
    return Case(group, f"{name}: Stream for 2,048 outputs", replace(spec, batch_size=1), variants, peers)


def make_tflite_case(
    name: str, spec: ModelSpec, peer: Variant | None = None, group: str = "TFLite", **options: Any
) -> Case:
    """Return a case that compares an export with `options` against `peer`, by default keras-tcn's window."""
    peer_options = {key: options[key] for key in ("quantize", "micro") if key in options}
    peer = peer or Variant("keras-tcn window", _PEER_TFLITE_MODEL, peer_options, spec_changes=_DOUBLING)
    variant = Variant("ours", _EXPORTED_MODEL, options)
    return Case(group, name, replace(spec, batch_size=1), [variant], [replace(peer, worker_name="peer")])


def make_overhead_case(
    name: str, spec: ModelSpec, peer_label: str, backend: str = "", **spec_changes: Any
) -> Case:
    """Return a case that compares training `spec` with training it with `spec_changes`, as `peer_label`."""
    variant = Variant("ours", _KERAS_TASK, {"task": "train"})
    peer = replace(variant, label=peer_label, spec_changes=spec_changes)
    variants, peers = (make_backend_variants(item, "train", spec, backend) for item in (variant, peer))
    return Case(OVERHEAD_GROUP, name, spec, variants, peers)


def _iter_last_step_cases() -> Iterator[Case]:
    group = "Last step"
    specs = {
        "A": A,
        "B": B,
        "C": C,
        "A, masked": replace(A, masked=True),
        "A, batch norm": replace(A, normalization="batch"),
        "A, batch 1": replace(A, batch_size=1),
        "333 steps, two stacks": ModelSpec(333, 6, 40, 3, 5, stacks=2),
        "16 steps": SMALL,
    }
    for name, spec in specs.items():
        yield from make_train_and_predict_cases(group, name, spec)
    yield make_keras_case(group, "16,000 steps", ModelSpec(16000, 2, 16, 3, 12, batch_size=4), "train")


def _iter_sequence_cases() -> Iterator[Case]:
    group = "Whole sequence"
    masked_spec = ModelSpec(333, 6, 40, 3, 6, masked=True, has_static_length=False)
    for name, spec in {"A": A, "C": C, "333 steps, masked, unknown length": masked_spec}.items():
        yield from make_train_and_predict_cases(group, name, replace(spec, return_sequences=True))
    long_spec = ModelSpec(16000, 2, 16, 3, 8, batch_size=4, return_sequences=True)
    yield make_keras_case(group, "16,000 steps", long_spec, "train")


def _iter_backend_cases() -> Iterator[Case]:
    group = "Other backends"
    sequence_spec = replace(A, return_sequences=True)
    for backend in ("jax", "torch"):
        yield from make_train_and_predict_cases(group, f"A on {backend}", A, backend)
        yield make_keras_case(group, f"A, whole sequence, on {backend}", sequence_spec, "train", backend)


def _iter_other_call_cases() -> Iterator[Case]:
    group = "Other calls"
    yield make_keras_case(group, "A", A, "eager")
    yield make_keras_case(group, "A", A, "first call")
    yield make_keras_case(group, "16 steps", SMALL, "eager")
    peers = [make_pytorch_variant("stream")]
    variant = Variant("ours", "keras_workloads.prepare_stream_step")
    for name, backend in (("A", ""), ("A on jax", "jax"), ("A on torch", "torch")):
        variants = make_backend_variants(variant, "stream", A, backend)
        yield Case(group, f"{name}: Stream, one sample", replace(A, batch_size=1), variants, peers)
    for name, spec in DEFAULT_SPECS.items():
        yield make_backtest_case(group, name, spec)


def _iter_memory_cases() -> Iterator[Case]:
    specs = {
        "B": B,
        "B, batch 256": replace(B, batch_size=256),
        "whole sequence, 16,000 steps": ModelSpec(16000, 2, 16, 3, 8, batch_size=16, return_sequences=True),
    }
    for name, spec in specs.items():
        yield make_keras_case("Peak training memory", name, spec, "memory")


def _iter_tflite_cases() -> Iterator[Case]:
    lstm = Variant("LSTM step", "tflite_workloads.prepare_lstm_step")
    for name, spec in {"A": A, "B": B}.items():
        yield make_tflite_case(f"{name}: window", spec)
        yield make_tflite_case(f"{name}: stream, internal state", spec, **INTERNAL_STATE)
        yield make_tflite_case(f"{name}: stream, external state", spec, **EXTERNAL_STATE)
        yield make_tflite_case(
            f"{name}: external graph alone, beside an LSTM", spec, lstm, invoke_only=True, **EXTERNAL_STATE
        )
    for name, spec in DEFAULT_SPECS.items():
        yield make_tflite_case(f"{name}: stream, external state", spec, **EXTERNAL_STATE)
    converter_window = Variant("stock converter's window", _PEER_TFLITE_MODEL)
    yield make_tflite_case(
        "Wake word: stream, external state, every 3", WAKE_WORD, converter_window, every=3, **EXTERNAL_STATE
    )
    exported_window = Variant("ours, as a window", _EXPORTED_MODEL)
    yield make_tflite_case(
        "WaveNet: stream, internal state, 64 samples", WAVENET, exported_window, chunk=64, **INTERNAL_STATE
    )
    yield make_tflite_case("C: window", C)
    yield make_tflite_case("16 steps: window", SMALL)
    yield make_tflite_case("A: whole-sequence window", replace(A, return_sequences=True))
    yield make_tflite_case("A: window, int8", A, quantize="int8")
    yield make_tflite_case("A: window, int16", A, quantize="int16")
    yield make_tflite_case("A: stream, internal state, int8", A, quantize="int8", **INTERNAL_STATE)
    yield make_tflite_case("A: stream, external state, int8", A, quantize="int8", **EXTERNAL_STATE)


def _iter_fitted_window_cases() -> Iterator[Case]:
    group = "Fitted against doubling"
    for name, spec in FITTED_WINDOW_SPECS.items():
        yield from make_train_and_predict_cases(group, f"{name}, last step", spec)
        sequence_spec = replace(spec, return_sequences=True)
        yield from make_train_and_predict_cases(group, f"{name}, whole sequence", sequence_spec)
        yield make_tflite_case(f"{name}: window", spec, group=group)


def _iter_application_cases() -> Iterator[Case]:
    group = "Fitted schedules, forecasts and sound"
    for name, spec in (FITTED_SPECS | FORECASTER_SPECS | AUDIO_SPECS).items():
        if name not in FITTED_SPECS:  # `_iter_fitted_window_cases` covers those.
            yield from make_train_and_predict_cases(group, name, spec)
        yield make_backtest_case(group, name, spec)
        yield make_tflite_case(f"{name}: stream, external state", spec, group=group, **EXTERNAL_STATE)
    doubling = Variant("the default's stream", _EXPORTED_MODEL, EXTERNAL_STATE, spec_changes=_DOUBLING)
    for name, spec in FITTED_SPECS.items():
        yield make_tflite_case(
            f"{name}: the same, beside the default", spec, doubling, group, **EXTERNAL_STATE
        )


def _iter_overhead_cases() -> Iterator[Case]:
    augmented_specs = {
        "1 s at 16 kHz, BackgroundNoise and RandomGain": ModelSpec(16000, 1, 32, 3, 5, sample_rate=16000),
        "128 x 6, RandomRotation3D and RandomGain": ModelSpec(128, 6, 32, 3, 6),
    }
    for name, spec in augmented_specs.items():
        spec = replace(spec, fit_dilations=True, augmented=True)
        for backend in ("", "jax", "torch"):
            case_name = f"{name}, on {backend or 'tensorflow'}: train"
            yield make_overhead_case(case_name, spec, "no augmentation", backend, augmented=False)
    for name, spec in AUDIO_SPECS.items():
        frames = {"steps": spec.steps // spec.frame_step - 2, "features": 40, "sample_rate": 0}
        yield make_overhead_case(f"{name}: train", spec, "precomputed frames", **frames)


def _iter_micro_cases() -> Iterator[Case]:
    options = {"group": "TFLite Micro", "quantize": "int8", "micro": True}
    yield make_tflite_case("A: window, int8", A, **options)
    yield make_tflite_case("A: internal state, int8", A, **options, **INTERNAL_STATE)
    yield make_tflite_case("A: external state, int8", A, **options, **EXTERNAL_STATE)
    yield make_tflite_case("Default TCN(64): external state, int8", DEFAULT_A, **options, **EXTERNAL_STATE)


def list_cases() -> list[Case]:
    """Return all cases, in the order of the results table."""
    return [
        *_iter_last_step_cases(),
        *_iter_sequence_cases(),
        *_iter_backend_cases(),
        *_iter_other_call_cases(),
        *_iter_memory_cases(),
        *_iter_tflite_cases(),
        *_iter_fitted_window_cases(),
        *_iter_application_cases(),
        *_iter_overhead_cases(),
        *_iter_micro_cases(),
    ]
