"""A sublayer that makes an unadapted layer fail early on JAX, while the model is still intact."""

import functools

import keras

from keras_tcn_layers.layers.backend_ops import is_known_zero_on_jax


class AdaptationGuard(keras.layers.Layer):
    """A layer with no weights that is never called, and is unbuilt while the variable `is_adapted` is zero.

    On JAX, `predict` removes the values from a model's variables before its compiled call, and does not
    restore them after an exception. If any sublayer is unbuilt, it first calls the model eagerly. The parent
    layer raises its error in that call, so the variables keep their values.

    Args:
        is_adapted: The scalar variable of the parent layer that is nonzero after `adapt`.
    """

    def __init__(self, is_adapted: keras.Variable) -> None:
        # A variable that is stored as an attribute would become a weight of this layer.
        is_unadapted = functools.partial(is_known_zero_on_jax, is_adapted)
        super().__init__(name="adaptation_guard")
        self._is_unadapted = is_unadapted

    @property
    def built(self) -> bool:
        """Whether the parent layer is adapted, or may be: the value of a traced variable is unknown."""
        return not self._is_unadapted()

    @built.setter
    def built(self, value: bool) -> None:
        """Ignore Keras's assignments: the state is derived from the variable."""
