"""Train on two worker processes with `tf.distribute`, compare with one process, and export.

The workers communicate over the loopback interface. On a cluster, start this script on each machine
with `--worker` and its own `TF_CONFIG`.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from keras_tcn_layers import TCN, export_tflite, make_windows

BATCH_SIZE = 32
WINDOW = 29


def train_model(strategy: tf.distribute.Strategy, steps: int) -> keras.Model:
    """Train a model under `strategy` for `steps` batches and return it.

    This is a custom training loop, because Keras 3's `fit` does not support multiple workers.
    """
    with strategy.scope():
        head = keras.layers.Dense(1, kernel_initializer=keras.initializers.GlorotUniform(0))
        model = keras.Sequential([keras.Input((WINDOW, 1)), TCN(8, seed=0), head])
        optimizer = keras.optimizers.SGD(0.02, momentum=0.9)
        optimizer.build(model.trainable_variables)

    def apply_gradients(x: tf.Tensor, y: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            # Gradients are summed over workers, so divide by the global batch size.
            loss = tf.reduce_sum((model(x, training=True) - y) ** 2) / BATCH_SIZE
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)

    series = np.sin(np.arange(steps * BATCH_SIZE + WINDOW) / 4).astype("float32")
    x, y = make_windows(series[:-1], WINDOW, labels=series[1:])  # Each step's label is the next value.
    dataset = tf.data.Dataset.from_tensor_slices((x, y[:, None]))

    def shard_dataset(context: tf.distribute.InputContext) -> tf.data.Dataset:
        shard = dataset.shard(context.num_input_pipelines, context.input_pipeline_id)
        return shard.batch(context.get_per_replica_batch_size(BATCH_SIZE))

    train_step = tf.function(lambda batch: strategy.run(apply_gradients, batch))
    batches = iter(strategy.distribute_datasets_from_function(shard_dataset))
    for _ in range(steps):
        train_step(next(batches))
    return model


def find_free_address() -> str:
    """Return a loopback `host:port` address that is not in use."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def main() -> None:
    """Run one worker, or launch two workers and compare their weights with single-process training."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out"), help="output directory (default: out)")
    parser.add_argument("--quick", action="store_true", help="smoke test: train for 5 steps")
    parser.add_argument("--worker", action="store_true", help="run as the worker specified by TF_CONFIG")
    arguments = parser.parse_args()
    steps = 5 if arguments.quick else 100
    model_path = arguments.out / "distributed.keras"
    arguments.out.mkdir(parents=True, exist_ok=True)
    if arguments.worker:
        strategy = tf.distribute.MultiWorkerMirroredStrategy()
        model = train_model(strategy, steps)
        if strategy.cluster_resolver.task_id == 0:
            model.save(model_path)
        # A barrier, so that no worker exits before the others finish.
        strategy.reduce("sum", strategy.run(lambda: tf.constant(0)), axis=None)
        return

    print(f"Training for {steps} steps on two workers, and in a single process")
    cluster = {"worker": [find_free_address(), find_free_address()]}
    workers = []
    try:
        for index in range(2):
            config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
            command = [sys.executable, *sys.argv, "--worker"]
            workers.append(subprocess.Popen(command, env={**os.environ, "TF_CONFIG": config}))
        single_model = train_model(tf.distribute.get_strategy(), steps)
        if any(worker.wait(timeout=300) for worker in workers):
            raise SystemExit("A worker failed; its output is above.")
    finally:
        for worker in workers:
            worker.kill()
    distributed_model = keras.saving.load_model(model_path)
    export_tflite(distributed_model, model_path.with_suffix(".tflite"))
    weight_pairs = zip(single_model.get_weights(), distributed_model.get_weights(), strict=True)
    print(f"Maximum weight difference: {max(np.abs(a - b).max() for a, b in weight_pairs):.1e}")


if __name__ == "__main__":
    main()
