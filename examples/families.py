"""A TCN, an LSTM and a causal Transformer of equal width, for `compare_families.py`.

Each model is a stack of sequence-to-sequence layers, the last of which returns only its last step.
"""

from typing import Any

import keras
import numpy as np
from keras import layers, ops

from keras_tcn_layers import TCN, dilations_for

WIDTH = 32
HEAD_COUNT = 2
# Attention logits must change by about 1, but the learning rate suits weights ten times smaller.
LAG_SCALE = 10.0
FAMILIES = ("TCN", "LSTM", "Transformer")


class AttentionBlock(layers.Layer):
    """A pre-norm Transformer block that attends over `window` steps, with a learned bias per lag."""

    def __init__(self, window: int, last_step_only: bool) -> None:
        super().__init__()
        self.window = window
        self.last_step_only = last_step_only
        self.lag_bias = self.add_weight(shape=(HEAD_COUNT, window), initializer="random_normal")
        self.norms = [layers.LayerNormalization() for _ in range(2)]
        self.query = layers.Dense(WIDTH)
        self.key = layers.Dense(WIDTH)
        self.value = layers.Dense(WIDTH)
        self.output_projection = layers.Dense(WIDTH)
        self.feedforward_output = layers.Dense(WIDTH)
        self.feedforward_hidden = layers.Dense(4 * WIDTH, activation="relu")

    def build(self, shape: tuple[int | None, ...]) -> None:
        """Do nothing: the first call builds the sublayers."""

    def call(self, x: Any) -> Any:
        """Return the output sequence for `x`, or its last step if `last_step_only` is set."""
        h = self.norms[0](x)
        query_steps = slice(-1 if self.last_step_only else 0, None)
        y = self.apply_attention(x[:, query_steps], self.query(h[:, query_steps]), self.key(h), self.value(h))
        return y[:, 0] if self.last_step_only else y

    def apply_attention(self, x: Any, queries: Any, keys: Any, values: Any) -> Any:
        """Return the block's output for the last steps `x`, given the `keys` and `values` of all steps."""
        query_heads, key_heads, value_heads = [
            ops.transpose(
                ops.reshape(t, (-1, ops.shape(t)[1], HEAD_COUNT, WIDTH // HEAD_COUNT)), (0, 2, 1, 3)
            )
            for t in (queries, keys, values)
        ]
        time = ops.arange(ops.shape(keys)[1])
        lag = time[-ops.shape(queries)[1] :, None] - time
        clipped_lag = ops.clip(lag, 0, self.window - 1)
        bias = ops.where(
            ops.equal(lag, clipped_lag), LAG_SCALE * ops.take(self.lag_bias, clipped_lag, axis=1), -1e9
        )
        weights = ops.softmax(
            query_heads @ ops.swapaxes(key_heads, 2, 3) * (WIDTH // HEAD_COUNT) ** -0.5 + bias
        )
        x = x + self.output_projection(
            ops.reshape(ops.transpose(weights @ value_heads, (0, 2, 1, 3)), ops.shape(x))
        )
        return x + self.feedforward_output(self.feedforward_hidden(self.norms[1](x)))


def build_forecaster(family: str, window: int) -> keras.Sequential:
    """Build a variable-length model of `family`. The TCN's receptive field covers `window`."""
    if family == "TCN":
        hidden_layers = [TCN(WIDTH, dilations=dilations_for(window))]
    elif family == "LSTM":
        hidden_layers = [layers.LSTM(WIDTH, return_sequences=True), layers.LSTM(WIDTH)]
    else:
        hidden_layers = [layers.Dense(WIDTH), AttentionBlock(window, False), AttentionBlock(window, True)]
    return keras.Sequential([keras.Input((None, 1)), *hidden_layers, layers.Dense(1)])


def make_cached_attention_step(model: keras.Sequential, window: int) -> tuple[Any, list[np.ndarray]]:
    """Return a function that runs one Transformer step on a key-value cache, and example arguments."""
    embedding, *blocks, head = model.layers

    def run_step(x: Any, *cache: Any) -> list[Any]:
        x = embedding(x)
        cache_updates = []
        for block, cached_keys, cached_values in zip(blocks, cache[::2], cache[1::2], strict=True):
            h = block.norms[0](x)
            key = block.key(h)
            value = block.value(h)
            cache_updates += [key, value]
            keys = ops.concatenate([cached_keys, key], 1)
            values = ops.concatenate([cached_values, value], 1)
            x = block.apply_attention(x, block.query(h), keys, values)
        return [head(x), *cache_updates]

    return run_step, [
        np.zeros((1, 1, 1), "float32"),
        *np.zeros((2 * len(blocks), 1, window - 1, WIDTH), "float32"),
    ]
