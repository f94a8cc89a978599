"""Compare a TCN, an LSTM and a causal Transformer, with the same data and training budget.

The task is that of demo.py: forecast the next value of two noisy sinusoids from 64 steps, with a noise
floor of 0.0100 MSE. Requires the TensorFlow backend. It measures timings, so run it on an idle machine.
"""

import math
import statistics
import timeit
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from common import format_scores, generate_sinusoids, make_cosine_adam, make_forecast_pairs, parse_arguments

import keras
import numpy as np
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from families import FAMILIES, build_forecaster, make_cached_attention_step
from matplotlib.figure import Figure

from keras_tcn_layers import TFLiteModel, effective_receptive_field, export_tflite
from keras_tcn_layers.tflite.native_logs import suppress_native_logs

WINDOW = 64
BATCH_SIZE = 32
TRAIN_SIZE = 3000
SMALL_TRAIN_SIZE = 300
type Hyperparameters = tuple[float, float]  # Adam's peak learning rate and weight decay
SEARCH_GRID = [(rate, decay) for rate in (3e-3, 1e-2) for decay in (0.1, 1.0)]


def time_call(call: Callable[[], Any], number: int = 1) -> float:
    """Return the median duration of `call` in seconds, over 7 runs of `number` calls after a warm-up."""
    call()
    return statistics.median(timeit.repeat(call, number=number, repeat=7)) / number


def compute_gradients_by_depth(model: keras.Sequential, x: np.ndarray, y: np.ndarray) -> list[float]:
    """Return the RMS gradient of the loss for the weights of each block or layer, from input to output."""
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((model(x) - y) ** 2)
    blocks = getattr(model.layers[0], "blocks", model.layers[:-1])
    gradients = tape.gradient(
        loss, [[weight.value for weight in block.trainable_weights] for block in blocks]
    )
    flat_gradients = (tf.concat([tf.reshape(g, [-1]) for g in block], 0) for block in gradients)
    return [float(np.sqrt(np.mean(gradient**2))) for gradient in flat_gradients]


def estimate_activation_megabytes(model: keras.Model, x: np.ndarray) -> float:
    """Return the size of the float tensors of one forward pass, about what backpropagation stores."""
    graph = (
        tf.function(lambda x: model(x), autograph=False).get_concrete_function(tf.TensorSpec(x.shape)).graph
    )
    ignored_op_types = ("Reshape", "Identity", "ExpandDims", "Squeeze", "ReadVariableOp", "Const")

    def count_elements(graph: tf.Graph) -> int:
        tensors = [
            tensor
            for op in graph.get_operations()
            if op.type not in ignored_op_types
            for tensor in op.outputs
            if tensor.dtype.is_floating
        ]
        return sum(tensor.shape.num_elements() or 0 for tensor in tensors)

    cells = [layer.cell for layer in model.layers if isinstance(layer, keras.layers.LSTM)]
    state_spec = tf.TensorSpec((len(x), cells[0].units)) if cells else None
    loop_elements = 0
    for cell in cells:  # A loop's body runs once for each step.
        input_spec = tf.TensorSpec((len(x), cell.kernel.shape[0]))
        body = tf.function(lambda x, h, c, cell=cell: cell(x, [h, c]), autograph=False)
        body_graph = body.get_concrete_function(input_spec, state_spec, state_spec).graph
        loop_elements += x.shape[1] * count_elements(body_graph)
    return 4e-6 * (count_elements(graph) + loop_elements)


def measure_stream_step(
    family: str, model: keras.Sequential, window: int, output_directory: Path
) -> tuple[float, float]:
    """Return the LiteRT latency of one cached step in microseconds, and the state size in kilobytes."""
    if family != "Transformer":
        path = output_directory / "family.tflite"
        export_tflite(model, path, streaming=True, state="external", unbounded=True, verbose=False)
        state_entries = TFLiteModel(path).metadata["state"]
        content = path.read_bytes()
        state_bytes = sum(
            4 * entry["width"] * ring["offsets"][0] for entry in state_entries for ring in entry["rings"]
        )
    else:
        step, example_inputs = make_cached_attention_step(model, window)
        traced = tf.function(step, autograph=False).get_concrete_function(
            *[tf.TensorSpec(x.shape) for x in example_inputs]
        )
        with suppress_native_logs():
            content = tf.lite.TFLiteConverter.from_concrete_functions([traced]).convert()
        state_bytes = sum(x.nbytes for x in example_inputs[1:])
    interpreter = Interpreter(model_content=content, num_threads=1)
    interpreter.allocate_tensors()
    for detail in interpreter.get_input_details():
        interpreter.set_tensor(detail["index"], np.zeros(detail["shape"], "float32"))
    return 1e6 * time_call(interpreter.invoke, 2000), state_bytes / 1000


def train_model(
    model: keras.Model, x: np.ndarray, y: np.ndarray, epochs: int, hyperparameters: Hyperparameters
) -> float:
    """Train `model` and return the loss of the last epoch."""
    rate, decay = hyperparameters
    optimizer = make_cosine_adam(rate, epochs * math.ceil(len(x) / BATCH_SIZE), weight_decay=decay)
    model.compile(optimizer, "mse", steps_per_execution=16)
    return model.fit(x, y, BATCH_SIZE, epochs, verbose=0).history["loss"][-1]


def tune_hyperparameters(family: str, epochs: int, search_grid: list[Hyperparameters]) -> Hyperparameters:
    """Return the entry of `search_grid` with the lowest validation MSE, on a series with different noise."""
    if len(search_grid) == 1:
        return search_grid[0]
    x, y = make_forecast_pairs(generate_sinusoids(4000 + WINDOW, seed=1), WINDOW, 1)
    errors = {}
    for hyperparameters in search_grid:
        keras.utils.set_random_seed(100)
        model = build_forecaster(family, WINDOW)
        train_model(model, x[:TRAIN_SIZE], y[:TRAIN_SIZE, 0], epochs, hyperparameters)
        errors[hyperparameters] = np.mean((model.predict_on_batch(x[TRAIN_SIZE:]) - y[TRAIN_SIZE:, 0]) ** 2)
        print(
            f"{family}, (learning rate, weight decay) = {hyperparameters}: "
            f"validation MSE {errors[hyperparameters]:.5f}",
            flush=True,
        )
    return min(errors, key=errors.__getitem__)


def train_and_measure(seeds: list[int], epochs: int, search_grid: list[Hyperparameters], panels: Any) -> None:
    """Train each family with each of `seeds`, print its metrics, and plot them on three `panels`."""
    series = generate_sinusoids(4000 + WINDOW)
    x, y = make_forecast_pairs(series, WINDOW, 1)
    y = y[:, 0]
    long_windows = make_forecast_pairs(series, 2 * WINDOW, 1)[0][TRAIN_SIZE - WINDOW :]

    def compute_test_mse(forecast: np.ndarray) -> float:
        return float(np.mean((forecast - y[TRAIN_SIZE:]) ** 2))

    design_matrix = np.hstack([x[..., 0], np.ones((len(x), 1))])
    for train_size in (TRAIN_SIZE, SMALL_TRAIN_SIZE):
        linear_forecast = (
            design_matrix[TRAIN_SIZE:] @ np.linalg.lstsq(design_matrix[:train_size], y[:train_size])[0]
        )
        print(f"Least squares on {train_size} windows: test MSE {compute_test_mse(linear_forecast):.4f}")
    for family in FAMILIES:
        metrics = defaultdict(list)
        lag_profiles = []
        depth_gradients = []
        hyperparameters = tune_hyperparameters(family, epochs, search_grid)
        for seed in seeds:
            keras.utils.set_random_seed(seed)
            model = build_forecaster(family, WINDOW)
            depth_gradients.append(compute_gradients_by_depth(model, x[:256], y[:256]))
            initial_weights = model.get_weights()
            train_loss = train_model(model, x[:TRAIN_SIZE], y[:TRAIN_SIZE], epochs, hyperparameters)
            metrics["final training MSE"].append(train_loss)
            lag_profile = effective_receptive_field(model, x[TRAIN_SIZE::16])
            lag_profiles.append(lag_profile)
            effective_lag = int(np.searchsorted(lag_profile.cumsum(), 0.95 * lag_profile.sum()))
            metrics["effective receptive field (95 %)"].append(effective_lag)
            test_mse = compute_test_mse(model.predict_on_batch(x[TRAIN_SIZE:]))
            metrics["test MSE"].append(test_mse)
            long_window_mse = compute_test_mse(model.predict_on_batch(long_windows))
            metrics["test MSE at twice the length"].append(long_window_mse)

            model.set_weights(initial_weights)
            train_model(model, x[:SMALL_TRAIN_SIZE], y[:SMALL_TRAIN_SIZE], 4 * epochs, hyperparameters)
            small_data_mse = compute_test_mse(model.predict_on_batch(x[TRAIN_SIZE:]))
            metrics[f"test MSE from {SMALL_TRAIN_SIZE} windows"].append(small_data_mse)
            print(f"{family}, seed {seed}: test MSE {test_mse:.4f}", flush=True)
        print(
            f"{family}, {model.count_params():,} weights, (learning rate, weight decay) = {hyperparameters}",
            *(f"  {name}: {format_scores(values)}" for name, values in metrics.items()),
            sep="\n",
        )
        print("  initial gradient by depth:", *(f"{g:.2g}" for g in np.mean(depth_gradients, 0)))
        color = f"C{FAMILIES.index(family)}"
        panels[0].plot(
            [model.count_params()] * len(seeds), metrics["test MSE"], "o", color=color, label=family
        )
        panels[1].plot(np.mean(lag_profiles, 0), color=color)
        panels[2].plot(
            np.linspace(0, 1, len(depth_gradients[0])), np.mean(depth_gradients, 0), "o-", color=color
        )
    panels[0].axhline(0.01, color="0.6", label="noise floor")
    panels[0].set(xlabel="weights", ylabel="test MSE", xlim=(0, None))
    panels[1].set(xlabel="lag", ylabel="gradient of the output, trained", yscale="log")
    panels[2].set(xlabel="depth (0 is the input)", ylabel="gradient of the loss, untrained", yscale="log")


def sweep_window_lengths(lengths: list[int], output_directory: Path, panels: Any) -> None:
    """Measure each family's time and memory at each window length, and plot them on four `panels`."""
    metric_names = ("training step, ms", "activations, MB", "streamed step, µs", "stream state, kB")
    for family in FAMILIES:
        rows = []
        for window in lengths:
            x, y = make_forecast_pairs(generate_sinusoids(window + BATCH_SIZE), window, 1)
            model = build_forecaster(family, window)
            model.compile("adam", "mse")
            step_milliseconds = 1e3 * time_call(partial(model.train_on_batch, x, y[:, 0]))
            activation_megabytes = estimate_activation_megabytes(model, x)
            stream_microseconds, state_kilobytes = measure_stream_step(
                family, model, window, output_directory
            )
            rows.append((step_milliseconds, activation_megabytes, stream_microseconds, state_kilobytes))
            suffix = f" (receptive field {model.layers[0].receptive_field})" if family == "TCN" else ""
            print(
                f"{family}, window {window}{suffix}:",
                "; ".join(f"{name} {value:.3g}" for name, value in zip(metric_names, rows[-1], strict=True)),
            )
        for panel, name, values in zip(panels, metric_names, zip(*rows, strict=True), strict=True):
            panel.loglog(lengths, values, "o-")
            panel.set(xlabel="window", ylabel=name)
            panel.set_xticks(lengths, lengths)
            panel.set_xticks([], minor=True)


def main() -> None:
    """Run both comparisons and save their figure."""
    arguments = parse_arguments(__doc__, seed_count=3)
    tf.get_logger().setLevel("ERROR")  # Building many models triggers spurious retracing warnings.
    figure = Figure(figsize=(12, 6), layout="constrained")
    top, bottom = figure.subfigures(2, 1)
    panels = top.subplots(1, 3)
    epochs = 1 if arguments.quick else 15
    search_grid = SEARCH_GRID[:1] if arguments.quick else SEARCH_GRID
    train_and_measure(arguments.seeds, epochs, search_grid, panels)
    sweep_window_lengths(
        [16] if arguments.quick else [16, 64, 256, 1024], arguments.out, bottom.subplots(1, 4)
    )
    panels[0].legend(loc="lower left", bbox_to_anchor=(0, 0.08))
    figure.savefig(arguments.out / "compare_families.png", dpi=90)
    print(f"Wrote {arguments.out / 'compare_families.png'}")


if __name__ == "__main__":
    main()
