"""Device placement for the Keras and TensorFlow computations of an export."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import keras
import tensorflow as tf


@contextmanager
def use_cpu() -> Iterator[None]:
    """Run TensorFlow's ops on the CPU, because recent GPUs round float32 operands to TF32."""
    with tf.device("/CPU:0"):
        yield


@contextmanager
def disable_cudnn(layers: Iterable[keras.Layer]) -> Iterator[None]:
    """Temporarily clear `use_cudnn` on `layers`, because cuDNN ops run on a GPU in any device scope."""
    with ExitStack() as stack:
        for layer in layers:
            if getattr(layer, "use_cudnn", False):
                stack.callback(setattr, layer, "use_cudnn", layer.use_cudnn)
                layer.use_cudnn = False
        yield
