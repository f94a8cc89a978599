"""Compiles a stream's step function for the active Keras backend.

The state is passed and returned as backend tensors, so it stays on the device between calls.
"""

import warnings
from collections.abc import Callable

import keras
from keras import ops

from keras_tcn_layers.runtime import Arrays
from keras_tcn_layers.types import BackendTensor

type Tensors = list[BackendTensor]
# (inputs, ring buffers) -> (outputs, updated ring buffers)
type StepFunction = Callable[[Tensors, Tensors], tuple[Tensors, Tensors]]
# The same with NumPy inputs and outputs, and the state in the format of `pack_ring_buffers`.
type CompiledStep = Callable[[Arrays, Tensors], tuple[Arrays, Tensors]]


def pack_ring_buffers(rings: Tensors) -> Tensors:
    """Return the ring buffers `rings` as the state argument of a compiled step.

    On TensorFlow they are flattened into one tensor per dtype, because passing an argument costs more than
    the arithmetic of a small step.
    """
    if keras.backend.backend() != "tensorflow":
        return rings
    dtypes = dict.fromkeys(ring.dtype for ring in rings)
    return [ops.concatenate([ops.ravel(ring) for ring in rings if ring.dtype == dtype]) for dtype in dtypes]


def compile_step(
    step: StepFunction, example_inputs: Arrays, rings: Tensors, should_fuse: bool
) -> CompiledStep:
    """Compile a step function for fixed shapes and dtypes.

    Args:
        step: The function to compile.
        example_inputs: Arrays with the shapes and dtypes of the inputs.
        rings: Tensors with the shapes and dtypes of the ring buffers.
        should_fuse: Whether `step` consists of many small, known ops, which benefit from fusion.

    Returns:
        A function from NumPy inputs and the packed state to NumPy outputs and the new packed state.
    """
    match keras.backend.backend():
        case "tensorflow":
            return _compile_for_tensorflow(step, example_inputs, rings, should_fuse)
        case "jax":
            return _compile_for_jax(step)
        case _:
            return _compile_for_torch(step, example_inputs, rings, should_fuse)


def _compile_for_tensorflow(
    step: StepFunction, example_inputs: Arrays, rings: Tensors, should_fuse: bool
) -> CompiledStep:
    """Trace `step` to a concrete function, compiled with XLA if `should_fuse`."""
    import tensorflow as tf

    input_count = len(example_inputs)

    def run_flat_step(*tensors: BackendTensor) -> tuple[Tensors, Tensors]:
        parts_by_dtype = {}
        for packed in tensors[input_count:]:
            sizes = [ring.shape.num_elements() for ring in rings if ring.dtype == packed.dtype]
            parts_by_dtype[packed.dtype] = iter(tf.split(packed, sizes))
        state = [tf.reshape(next(parts_by_dtype[ring.dtype]), ring.shape) for ring in rings]
        outputs, state = step(list(tensors[:input_count]), state)
        return outputs, pack_ring_buffers(state)

    specs = [tf.TensorSpec(x.shape, x.dtype) for x in (*example_inputs, *pack_ring_buffers(rings))]
    function = tf.function(run_flat_step, autograph=False, jit_compile=should_fuse)
    concrete_function = function.get_concrete_function(*specs)

    def run_step(inputs: Arrays, state: Tensors) -> tuple[Arrays, Tensors]:
        outputs, state = concrete_function(*map(tf.constant, inputs), *state)
        return [y.numpy() for y in outputs], state

    return run_step


def _compile_for_jax(step: StepFunction) -> CompiledStep:
    """Compile `step` with `jax.jit`."""
    import jax

    jitted_step = jax.jit(step)

    def run_step(inputs: Arrays, state: Tensors) -> tuple[Arrays, Tensors]:
        outputs, state = jitted_step(inputs, state)
        return [ops.convert_to_numpy(y) for y in outputs], state

    return run_step


def _compile_for_torch(
    step: StepFunction, example_inputs: Arrays, rings: Tensors, should_fuse: bool
) -> CompiledStep:
    """Run `step` eagerly or, if `should_fuse`, as an FX graph, which avoids Keras's overhead per op."""
    import torch
    from torch.fx.experimental.const_fold import split_const_subgraphs
    from torch.fx.experimental.proxy_tensor import make_fx

    input_count = len(example_inputs)

    def run_flat_step(*tensors: BackendTensor) -> Tensors:
        outputs, state = step(list(tensors[:input_count]), list(tensors[input_count:]))
        return [*outputs, *state]

    function = run_flat_step
    if should_fuse:
        with torch.no_grad(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Attempted to insert a get_attr")
            traced = make_fx(run_flat_step)(*map(ops.convert_to_tensor, example_inputs), *rings)
            # An in-place op would modify a folded constant at every call.
            has_mutating_op = any(
                node.op == "call_function" and node.is_impure() for node in traced.graph.nodes
            )
            function = traced if has_mutating_op else split_const_subgraphs(traced)

    def run_step(inputs: Arrays, state: Tensors) -> tuple[Arrays, Tensors]:
        with torch.no_grad():
            # Without the copy, a ring buffer could be a view of the caller's array.
            results = function(*(ops.convert_to_tensor(x.copy()) for x in inputs), *state)
        output_count = len(results) - len(state)
        return [ops.convert_to_numpy(y) for y in results[:output_count]], results[output_count:]

    return run_step
