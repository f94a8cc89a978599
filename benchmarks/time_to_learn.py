"""Measure the time for this package and keras-tcn to reach an MSE of 1e-3 on the adding problem (T = 600).

Both use the same architecture, batches and optimizer. The time includes tracing, and ends when the mean
loss of the last 100 batches, all previously unseen, is below the target. Run it on an idle machine.
"""

import argparse
import collections
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "examples"))

TARGET_MSE = 1e-3
MAX_STEPS = 8000


def train_to_target(is_peer: bool, seed: int) -> None:
    """Train until `TARGET_MSE` or `MAX_STEPS`, printing the elapsed time. `is_peer` selects keras-tcn."""
    from common import iter_batches

    import keras
    import tcn
    from adding_problem import BATCH_SIZE, DILATIONS, FILTERS, KERNEL_SIZE, SEQUENCE_LENGTH, generate_batch

    from keras_tcn_layers import TCN

    keras.utils.set_random_seed(seed)
    layer = (
        tcn.TCN(FILTERS, KERNEL_SIZE, dilations=DILATIONS, use_skip_connections=False)
        if is_peer
        else TCN(FILTERS, KERNEL_SIZE, DILATIONS)
    )
    model = keras.Sequential([keras.Input((SEQUENCE_LENGTH, 2)), layer, keras.layers.Dense(1)])
    model.compile(keras.optimizers.Adam(2e-3, global_clipnorm=1.0), "mse")
    losses = collections.deque([1.0], maxlen=100)
    start = time.perf_counter()
    for step, batch in enumerate(iter_batches(generate_batch, BATCH_SIZE, seed), 1):
        losses.append(float(model.train_on_batch(*batch)))
        is_done = statistics.mean(losses) < TARGET_MSE or step == MAX_STEPS
        if is_done or step % 250 == 0:
            print(
                f"  step {step}, {time.perf_counter() - start:.0f} s: MSE {statistics.mean(losses):.2e}",
                flush=True,
            )
        if is_done:
            return


def main() -> None:
    """Time each implementation in a separate process."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="the random seed (default: 0)")
    parser.add_argument("--side", choices=["ours", "keras-tcn"], help="time only this one, in this process")
    arguments = parser.parse_args()
    if arguments.side:
        return train_to_target(arguments.side != "ours", arguments.seed)
    environment = {"TF_ENABLE_ONEDNN_OPTS": "1"}  # The fastest training setting for both.
    for side in ("ours", "keras-tcn"):
        print(side, flush=True)
        subprocess.run([sys.executable, *sys.argv, "--side", side], env=os.environ | environment, check=True)


if __name__ == "__main__":
    main()
