"""The self-test that a device runs at start-up, to verify that its runtime reproduces the export's outputs.

The inputs are a few synthetic rows in a pseudorandom order, so they fill the state, use little flash and
disclose none of the user's data. The C and Java hosts compute the same order as `_generate_inputs`.
"""

import contextlib
import math

import numpy as np

from keras_tcn_layers.errors import ExportError
from keras_tcn_layers.runtime import Arrays, LogMelSpec, TFLiteModel
from keras_tcn_layers.tflite.artifact.builder import Artifact
from keras_tcn_layers.tflite.codegen.front_end import estimate_noise
from keras_tcn_layers.tflite.codegen.kernel_sets import ALTERNATIVE_KERNEL_SETS, KernelSetModel
from keras_tcn_layers.tflite.datasets.segments import Recordings
from keras_tcn_layers.tflite.datasets.synthetic import generate_rows
from keras_tcn_layers.tflite.ir.op_traits import count_graph_macs
from keras_tcn_layers.tflite.spec.data_spec import DataSpec
from keras_tcn_layers.tflite.spec.metadata import PortEntry, SelfTest, count_self_test_rows

_CHECKED_CALL_COUNT = 8
_CHECKS_PER_CALL = 4
_MIN_CALLS = 4
_MAX_CALLS = 2048
_MAX_MACS = 4 * 10**7
# A classifier may not respond to white noise, so each row is also repeated for these numbers of samples.
_DWELLS = (1, 5, 23)
# With dynamic quantization, one activation that rounds differently changes the rounding in all later layers.
# Input noise of this size, relative to each channel's standard deviation, causes that in every run.
_RELATIVE_JITTER = 1e-3
_JITTER_RUN_COUNT = 4
# The minimum tolerance as a fraction of an output channel's range, by quantization mode.
_RANGE_FRACTIONS = {None: 2e-3, "float16": 2e-3, "dynamic": 0.02, "int8": 0.06, "int16": 0.06}


def make_self_test(artifact: Artifact, recordings: Recordings, target_runner: TFLiteModel | None) -> SelfTest:
    """Build the self-test of `artifact`.

    Tolerances are derived from the differences between LiteRT's kernel sets, and from perturbed inputs.

    Args:
        artifact: The TFLite model.
        recordings: The data whose range the synthetic rows follow.
        target_runner: The model in the target's interpreter, which computes the expected outputs. If None,
            LiteRT computes them.

    Returns:
        The stored rows, the number of calls, and the expected values with their tolerances.

    Raises:
        ExportError: If an output is NaN or infinite on the synthetic inputs.
    """
    data_spec = artifact.model.signature
    primary_runner, *other_runners = filter(None, [target_runner, artifact.create_runner()])
    rows = [
        generate_rows(recordings, index, count_self_test_rows(port.width))
        for index, port in enumerate(data_spec.inputs)
    ]
    call_count = _count_calls(artifact)
    outputs_by_dwell = {
        dwell: _compute_outputs(primary_runner, data_spec, rows, call_count, dwell) for dwell in _DWELLS
    }
    if not all(np.isfinite(y).all() for outputs in outputs_by_dwell.values() for y in outputs):
        raise ExportError(
            "The model returns NaN or infinity on the self-test's synthetic inputs, although each channel is "
            "within the data's range. Guard its divisions, roots and logarithms with a small epsilon."
        )
    dwell = max(outputs_by_dwell, key=lambda dwell: sum(map(_compute_relative_std, outputs_by_dwell[dwell])))
    other_runs = [_compute_outputs(runner, data_spec, rows, call_count, dwell) for runner in other_runners]
    for kernel_set in ALTERNATIVE_KERNEL_SETS:
        with contextlib.suppress(RuntimeError, ValueError):  # A kernel set may lack one of the model's ops.
            runner = KernelSetModel(artifact.content, kernel_set)
            other_runs.append(_compute_outputs(runner, data_spec, rows, call_count, dwell))
    mode = artifact.model.mode
    other_runs += [
        _compute_outputs(primary_runner, data_spec, x, call_count, dwell)
        for x in _perturb_rows(data_spec, rows, mode)
    ]
    if "front_end" in artifact.metadata:
        # The firmware computes the frames in fixed point.
        noise = estimate_noise(LogMelSpec(**artifact.metadata["front_end"]), np.abs(rows[0]).max())
        other_runs.append(_compute_outputs(primary_runner, data_spec, rows, call_count, dwell, noise))
    checks = []
    for index, y in enumerate(outputs_by_dwell[dwell]):
        port = artifact.metadata["outputs"][index]
        tolerances = _compute_tolerances(y, [run[index] for run in other_runs], port, mode)
        for call_index in np.unique(np.linspace(0, call_count - 1, _CHECKED_CALL_COUNT, dtype=int)):
            # Check the values that deviate most from their mean, relative to the tolerance.
            indices = np.argsort(-np.abs(y[call_index] - y.mean(0)) / tolerances)[:_CHECKS_PER_CALL]
            checks += [
                (int(call_index), index, int(i), float(y[call_index, i]), float(tolerances[i]))
                for i in indices
            ]
    self_test = SelfTest(
        calls=call_count, dwell=dwell, rows=[x.tolist() for x in rows], checks=sorted(checks)
    )
    if frame_buffer := data_spec.create_frame_buffer():
        frames = [
            frame_buffer(*_generate_inputs(data_spec, rows, call_index, dwell))
            for call_index in range(call_count)
        ]
        self_test["last_frame"] = frames[-1][0, -1].tolist()
    return self_test


def _count_calls(artifact: Artifact) -> int:
    """Return enough calls to fill the longest ring buffer of `artifact`, within the cost limits."""
    calls_to_fill = max((math.ceil(ring.length / ring.rows) for ring in artifact.model.rings), default=0)
    calls_within_budget = _MAX_MACS // max(count_graph_macs(artifact.module.main), 1)
    return max(_MIN_CALLS, min(calls_to_fill + _CHECKED_CALL_COUNT, _MAX_CALLS, calls_within_budget))


def _compute_relative_std(y: np.ndarray) -> float:
    """Return the mean standard deviation of `y` across calls, relative to its largest magnitude."""
    return float(np.std(y, 0).mean() / (np.abs(y).max() or 1))


def _perturb_rows(data_spec: DataSpec, rows: Arrays, mode: str | None) -> list[Arrays]:
    """Return copies of `rows` that are one ULP lower, one ULP higher and, for "dynamic", jittered."""
    rng = np.random.default_rng(0)
    variants_by_input = []
    for spec, x in zip(data_spec.inputs, rows, strict=True):
        variants = [np.nextafter(x, np.float32(limit)) for limit in (-np.inf, np.inf)]
        if mode == "dynamic":
            variants += list(x + _RELATIVE_JITTER * x.std(0) * rng.normal(size=(_JITTER_RUN_COUNT, *x.shape)))
        # Token ids, integers, zeros and the mask value are exact on every device.
        is_exact = (x == 0) | (x == spec.padding) | bool(spec.is_integer or spec.vocabulary_size)
        variants_by_input.append([np.where(is_exact, x, variant) for variant in variants])
    return [list(variant) for variant in zip(*variants_by_input, strict=True)]


def _compute_tolerances(
    y: np.ndarray, other_outputs: Arrays, port: PortEntry, mode: str | None
) -> np.ndarray:
    """Return a tolerance per value. `y` and each of `other_outputs` have shape `(calls, values)`."""
    channel_count = port["shape"][-1] if len(port["shape"]) > 1 + port["streamed"] else 1
    channels = y.reshape(-1, channel_count)
    channel_ranges = np.maximum(np.ptp(channels, axis=0), 1e-3 * np.abs(channels).max() + 1e-30)
    bounds = [_RANGE_FRACTIONS[mode] * channel_ranges]
    if mode in ("int8", "int16"):
        bounds.append(3 * np.resize(np.abs(port.get("scale", [0])), channel_count))
    # Kernel sets round differently, and the differences add up over the layers.
    bounds += [
        2 * np.abs(other - y).reshape(-1, channel_count).max(0)
        for other in other_outputs
        if np.isfinite(other).all()
    ]
    # The device computes and stores outputs in float32.
    return np.resize(np.max(bounds, 0) + 1e-5 * np.abs(channels).max(0), y.shape[1])


def _compute_outputs(
    runner: TFLiteModel, data_spec: DataSpec, rows: Arrays, call_count: int, dwell: int, noise: float = 0
) -> Arrays:
    """Run the test on `runner`, and return an array of shape `(call_count, values)` per output.

    `noise` is the standard deviation of white noise to add to the inputs.
    """
    runner.reset()
    rng = np.random.default_rng(0)
    results = []
    for call_index in range(call_count):
        inputs = _generate_inputs(data_spec, rows, call_index, dwell)
        if noise:
            inputs = [x + rng.normal(0, noise, x.shape).astype(x.dtype) for x in inputs]
        results.append(runner.run(inputs))
    return [
        np.stack(call_outputs).reshape(call_count, -1).astype("float64")
        for call_outputs in zip(*results, strict=True)
    ]


def _generate_inputs(data_spec: DataSpec, rows: Arrays, call_index: int, dwell: int) -> Arrays:
    """Return the inputs of call `call_index`: pseudorandom `rows`, each repeated `dwell` times.

    For example, with 4 rows per call and a `dwell` of 5, call 1 covers samples 4 to 7. Their counters are
    0, 1, 1, 1, and the hash of a counter selects the stored row.
    """
    arrays = []
    for zeros, stored_rows in zip(data_spec.make_zero_inputs(), rows, strict=True):
        rows_per_call = zeros.size // stored_rows.shape[1]
        counters = ((call_index * rows_per_call + np.arange(rows_per_call)) // dwell).astype("uint32")
        # Knuth's multiplicative hash, in uint32 arithmetic.
        hashes = counters * (counters + 1) * np.uint32(2654435761) >> 16
        arrays.append(stored_rows[hashes % len(stored_rows)].reshape(zeros.shape).astype(zeros.dtype))
    return arrays
