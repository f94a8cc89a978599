"""The base class of `TCN` and `ResidualBlock`, which validates and serializes their common arguments."""

from collections.abc import Sequence
from numbers import Real
from types import ModuleType
from typing import Any, cast

import keras
import numpy as np
from keras import initializers, regularizers

from keras_tcn_layers.schedules.receptive_field import (
    ExtraTaps,
    TapPair,
    compute_receptive_field,
    expand_extra_taps,
)
from keras_tcn_layers.types import BackendTensor
from keras_tcn_layers.validation import MAX_STEPS, MAX_WIDTH, validate_bool, validate_choice, validate_int

# Arguments of the keras-tcn package, and their equivalents in this one.
_KERAS_TCN_EQUIVALENTS = {
    "nb_filters": "`filters`",
    "nb_stacks": "`stacks`",
    "dropout_rate": "`dropout`",
    "use_skip_connections": "`skip_sum`",
    "use_batch_norm": '`normalization="batch"`',
    "use_layer_norm": '`normalization="layer"`',
    "use_weight_norm": '`normalization="weight"`',
}
_ACTIVATION_LAYERS = (keras.layers.LeakyReLU, keras.layers.ReLU, keras.layers.ELU, keras.layers.Activation)
_INITIALIZER_ARGUMENTS = ("kernel_initializer", "bias_initializer")
_REGULARIZER_ARGUMENTS = ("kernel_regularizer", "bias_regularizer")
_BLOCK_ARGUMENTS = (
    "kernel_size",
    "padding",
    "normalization",
    "dropout",
    "seed",
    "branch_activation",
    "gated",
    "separable",
    "activate_branch",
    "spatial_dropout",
    "use_bias",
    "activation",
)
_MAX_SEED = 2**32 - 1


class BaseResidualLayer(keras.layers.Layer):
    """Validates, stores and serializes the arguments of a residual block. `TCN` documents them."""

    def __init__(
        self,
        *,
        kernel_size: int,
        padding: str = "causal",
        activation: Any = "relu",
        normalization: str | None = "weight",
        dropout: float = 0.0,
        spatial_dropout: bool = True,
        gated: bool = False,
        separable: bool = False,
        activate_branch: bool = False,
        branch_activation: str | None = None,
        use_bias: bool = True,
        kernel_initializer: Any = None,
        bias_initializer: Any = "zeros",
        kernel_regularizer: Any = None,
        bias_regularizer: Any = None,
        seed: int | None = None,
        extra_taps: Sequence[int] | Sequence[Sequence[int]] = (0, 0),
        **kwargs: Any,
    ) -> None:
        for name, value in kwargs.items():
            if name in _KERAS_TCN_EQUIVALENTS:
                raise ValueError(
                    f"`{name}` is an argument of keras-tcn, not of this layer. Received: {name}={value!r}. "
                    f"Use {_KERAS_TCN_EQUIVALENTS[name]} instead."
                )
        super().__init__(**kwargs)
        if isinstance(dropout, bool) or not isinstance(dropout, Real) or not 0 <= float(dropout) < 1:
            raise ValueError(
                "`dropout` must be a number in the range [0, 1). "
                f"Received: dropout={dropout!r}. Pass a rate such as 0.1."
            )
        self.kernel_size: int = validate_int("kernel_size", kernel_size, MAX_WIDTH)
        self.extra_taps: ExtraTaps = parse_extra_taps(extra_taps)
        self.padding: str = validate_choice("padding", padding, ("causal", "same"))
        self.activation: Any = _resolve_activation(activation)
        self.branch_activation: str | None = validate_choice(
            "branch_activation", branch_activation, (None, "relu")
        )
        self.normalization: str | None = validate_choice(
            "normalization", normalization, ("weight", "batch", "layer", None)
        )
        self.dropout: float = float(dropout)
        self.seed: int | None = None if seed is None else validate_int("seed", seed, _MAX_SEED, min_value=0)
        self.spatial_dropout: bool = validate_bool("spatial_dropout", spatial_dropout)
        self.gated: bool = validate_bool("gated", gated)
        self.separable: bool = validate_bool("separable", separable)
        self.activate_branch: bool = validate_bool("activate_branch", activate_branch)
        self.use_bias: bool = validate_bool("use_bias", use_bias)
        self.kernel_initializer: Any = _resolve_identifier(
            "kernel_initializer", kernel_initializer, initializers, example="he_normal"
        )
        self.bias_initializer: Any = _resolve_identifier(
            "bias_initializer", bias_initializer or "zeros", initializers, example="ones"
        )
        self.kernel_regularizer: Any = _resolve_identifier(
            "kernel_regularizer", kernel_regularizer, regularizers, example="l2"
        )
        self.bias_regularizer: Any = _resolve_identifier(
            "bias_regularizer", bias_regularizer, regularizers, example="l2"
        )
        if self.bias_regularizer is not None and not self.use_bias:
            raise ValueError(
                "`bias_regularizer` requires a bias. Received: use_bias=False. "
                "Pass use_bias=True, or omit `bias_regularizer`."
            )
        self.supports_masking = True

    def get_sublayers(self) -> dict[str, keras.layers.Layer]:
        """Return the sublayers of a built layer by relative path, with parents before their children."""
        raise NotImplementedError

    def get_config(self) -> dict[str, Any]:
        """Return the constructor arguments that `TCN` and `ResidualBlock` have in common."""
        config = {**super().get_config(), **self._get_block_kwargs()}
        if np.any(self.extra_taps):
            config["extra_taps"] = self.extra_taps
        if isinstance(self.activation, keras.layers.Layer):
            config["activation"] = keras.saving.serialize_keras_object(self.activation)
        else:
            config["activation"] = keras.activations.serialize(self.activation)
        for name in _INITIALIZER_ARGUMENTS:
            config[name] = keras.saving.serialize_keras_object(getattr(self, name))
        for name in _REGULARIZER_ARGUMENTS:
            config[name] = regularizers.serialize(getattr(self, name))
        return config

    def get_build_config(self) -> dict[str, Any] | None:
        """Return the build config, with each sublayer's `trainable` flag if any differs from this layer's."""
        config = super().get_build_config()
        if config is None:
            return None
        # Keras does not save the flags of sublayers that are created in `build`.
        trainable_flags = {path: sublayer.trainable for path, sublayer in self.get_sublayers().items()}
        if set(trainable_flags.values()) <= {self.trainable}:
            return config
        return {**config, "trainable": trainable_flags}

    def build_from_config(self, config: dict[str, Any]) -> None:
        """Build the layer from `config`, and restore the `trainable` flags of its sublayers."""
        super().build_from_config(config)
        if "trainable" in config:
            for path, sublayer in self.get_sublayers().items():
                sublayer.trainable = config["trainable"][path]

    def _validate_call(self, inputs: BackendTensor) -> None:
        """Raise a `ValueError` if `inputs` is ragged or a sublayer has an activity regularizer."""
        if hasattr(inputs, "row_splits"):
            raise ValueError(
                f"Layer '{self.name}' does not support ragged tensors. Pad the input with `x.to_tensor()`, "
                "and add `keras.layers.Masking()` as the first layer of the model."
            )
        for path, sublayer in self.get_sublayers().items():
            if sublayer.activity_regularizer:
                raise ValueError(
                    f"Sublayer '{path}' of layer '{self.name}' has an activity regularizer, but its full "
                    f"output is never computed. Set `activity_regularizer` on '{self.name}' itself, or "
                    "stack `ResidualBlock` layers to regularize each block."
                )

    def _validate_architecture(
        self, widths: tuple[int, ...], dilations: tuple[int, ...], stacks: int = 1
    ) -> None:
        """Raise a `ValueError` if `widths` cannot be normalized or the receptive field is too large."""
        if self.normalization == "layer" and 1 in widths:
            raise ValueError(
                "Layer normalization of a single channel outputs a constant. Received: a width of 1 in "
                '`filters`. Use at least 2 filters, or normalization="weight".'
            )
        receptive_field = self._compute_receptive_field(dilations, stacks)
        if receptive_field > MAX_STEPS:
            raise ValueError(
                f"The receptive field must be at most {MAX_STEPS:,} steps. Received: dilations up to "
                f"{max(dilations):,}, with a receptive field of {receptive_field:,}. Use fewer or smaller "
                "dilations."
            )

    def _compute_receptive_field(self, dilations: tuple[int, ...], stacks: int = 1) -> int:
        """Return the receptive field of `stacks` repetitions of `dilations`, including `extra_taps`."""
        tap_pairs = expand_extra_taps(self.extra_taps, len(dilations), stacks)
        extra_steps = sum(
            sum(tap_pair) * dilation for tap_pair, dilation in zip(tap_pairs, dilations * stacks, strict=True)
        )
        return compute_receptive_field(self.kernel_size, dilations, stacks) + extra_steps

    def _set_input_spec(self, input_shape: tuple[int | None, ...]) -> int:
        """Validate `input_shape`, require its feature count in later calls, and return that count."""
        feature_count = input_shape[2] if len(input_shape) == 3 else None
        if feature_count is None or input_shape[1] == 0:
            raise ValueError(
                f"Layer '{self.name}' expects inputs of shape (batch, steps, features), with at least one "
                f"step and a static feature count. Received: shape {tuple(input_shape)}. If the previous "
                "layer is a TCN or an RNN, pass return_sequences=True to it. For a univariate series, add "
                "the feature axis with `x[..., None]`."
            )
        self.input_spec = keras.InputSpec(ndim=3, axes={-1: feature_count})
        return int(feature_count)

    def _derive_seed(self, index: int, initializer_seed: int | None = None) -> int | None:
        """Return a distinct seed for sublayer `index`, or None if neither seed is set.

        With a shared seed, weights of equal shape would have equal initial values.
        """
        seeds = [seed for seed in (initializer_seed, self.seed) if seed is not None]
        if not seeds:
            return None
        return int(np.random.SeedSequence([index, *seeds]).generate_state(1)[0] >> 2)

    def _get_inherited_kwargs(self) -> dict[str, Any]:
        """Return the `dtype` and `trainable` arguments for a new sublayer."""
        # Keras propagates these only to the sublayers that exist when they are set.
        return {"dtype": self.dtype_policy, "trainable": self.trainable}

    def _make_weight_kwargs(
        self, index: int, default_initializer: initializers.Initializer | None = None
    ) -> dict[str, Any]:
        """Return the reseeded initializers, the regularizers and the inherited arguments of sublayer `index`.

        `default_initializer` is used if `kernel_initializer` is None.
        """
        kwargs = {name: getattr(self, name) for name in _INITIALIZER_ARGUMENTS + _REGULARIZER_ARGUMENTS}
        kwargs["kernel_initializer"] = self.kernel_initializer or default_initializer
        for offset, name in enumerate(_INITIALIZER_ARGUMENTS):
            initializer = kwargs[name]
            config = initializer.get_config() if hasattr(initializer, "seed") else {}
            if "seed" in config and isinstance(config["seed"], int | None):
                config["seed"] = self._derive_seed(2 * index + offset, config["seed"])
                kwargs[name] = type(initializer).from_config(config)
        return {**kwargs, **self._get_inherited_kwargs()}

    def _get_block_kwargs(self) -> dict[str, Any]:
        """Return the arguments that define the computation of a block."""
        return {name: getattr(self, name) for name in _BLOCK_ARGUMENTS}


def parse_extra_taps(value: object) -> ExtraTaps:
    """Validate the `extra_taps` argument.

    Args:
        value: A pair of integers or a sequence of pairs, as lists, tuples or an array.

    Returns:
        `value` as a tuple of two ints, or as a tuple of such tuples.

    Raises:
        ValueError: If `value` has another shape, or an element is not a non-negative integer.
    """
    array = np.array(value, dtype=object)
    if array.ndim not in (1, 2) or array.shape[-1] != 2 or not array.size:
        raise ValueError(
            "`extra_taps` must contain one integer for each of a block's two convolutions. Received: "
            f"extra_taps={value!r}. Pass a pair such as (1, 0), or, to a TCN, one pair for each dilation."
        )
    if array.ndim == 2:
        return tuple(cast(TapPair, parse_extra_taps(pair)) for pair in array)
    first, second = (validate_int("extra_taps", taps, 8 * MAX_WIDTH, min_value=0) for taps in array)
    return first, second


def _resolve_activation(identifier: object) -> Any:
    """Return the activation for `identifier`. It must preserve the shape and have no weights."""
    activation = _resolve_identifier("activation", identifier, keras.activations, example="relu")
    is_unsupported_layer = (
        isinstance(activation, keras.layers.Layer) and type(activation) not in _ACTIVATION_LAYERS
    )
    if is_unsupported_layer or isinstance(activation, type) or activation is keras.activations.glu:
        raise ValueError(
            "`activation` is shared by all blocks, so it must preserve the channel count and have no "
            f"weights. Received: activation={identifier!r}. Pass a name such as 'relu', a function, or "
            "`LeakyReLU(...)`. For a gated activation, pass gated=True."
        )
    return activation


def _resolve_identifier(argument_name: str, identifier: object, module: ModuleType, example: str) -> Any:
    """Return `module.get(identifier)`, or raise a `ValueError` that names `argument_name`."""
    try:
        return module.get(identifier)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"`{argument_name}` must be a Keras identifier or a callable. "
            f"Received: {argument_name}={identifier!r}. Pass, for example, {argument_name}={example!r}."
        ) from error
