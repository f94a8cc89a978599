"""The residual block. Training, inference, streaming and export all use its `compute_steps`."""

import functools
from typing import Any, cast

import keras
import numpy as np
from keras import ops

from keras_tcn_layers.layers.base import BaseResidualLayer
from keras_tcn_layers.layers.convolution import ConvWeights
from keras_tcn_layers.layers.initializers import UNSCALED, Scales, make_default_initializer
from keras_tcn_layers.layers.sequence_context import BlockOps, SequenceContext
from keras_tcn_layers.layers.step_grid import EVERY_STEP, StepGrid
from keras_tcn_layers.layers.tensor_ops import get_length, slice_axis
from keras_tcn_layers.layers.weight_norm_conv1d import WeightNormConv1D
from keras_tcn_layers.schedules.receptive_field import BlockExtents, KernelExtent, TapPair, get_block_extents
from keras_tcn_layers.types import BackendTensor
from keras_tcn_layers.validation import MAX_WIDTH, validate_bool, validate_int

POINTWISE = KernelExtent(taps=1, dilation=1, left_context=0)

# The seed of a sublayer is derived from its index. The two convolutions have the indices 0 and 1.
_PROJECTION_INDEX = 2
_FIRST_DEPTHWISE_INDEX = 3
_FIRST_DROPOUT_INDEX = 100


@keras.saving.register_keras_serializable(package="keras_tcn_layers")
class ResidualBlock(BaseResidualLayer):
    """The residual block of a TCN: two dilated convolutions and a shortcut.

        branch = dropout(activation(norm(conv_0(inputs))))
        branch = dropout(activation(norm(conv_1(branch))))
        outputs = activation(branch + shortcut(inputs))

    The block does not know the depth of the model, so its default initial kernels are small:
    uniform within `±1 / sqrt(fan_in)`.

    Args:
        filters: The number of output channels.
        kernel_size: The number of taps of each convolution.
        dilation_rate: The number of time steps between adjacent taps.
        residual: If False, the block has no shortcut and returns `branch`, like the last block of
            a `TCN` with `skip_sum=True`.
        initial_scales: Multipliers of the default initial values of the two kernels and of the
            shortcut's kernel. `TCN` computes them from its depth.
        **kwargs: The block arguments of `TCN`, such as `padding`, `activation`, `normalization`
            and `dropout`, and the arguments of `keras.layers.Layer`.

    Input shape:
        `(batch, steps, features)`.

    Output shape:
        `(batch, steps, filters)`.

    Masking:
        A masked step is treated as zero, whatever its value, and its output is zero. The mask is
        propagated to the next layer.

    Attributes:
        convs: The two `Conv1D` layers, whose `kernel` is the effective kernel. With
            `separable=True` they are 1×1 convolutions that follow the two layers in `depthwise`.
        projection: The 1×1 `Conv1D` of the shortcut, or None if the input has `filters` channels.

    Example:
        >>> tuple(ResidualBlock(8, dilation_rate=2)(ops.ones((1, 10, 3))).shape)
        (1, 10, 8)
    """

    def __init__(
        self,
        filters: int,
        kernel_size: int = 3,
        dilation_rate: int = 1,
        *,
        residual: bool = True,
        initial_scales: Scales = UNSCALED,
        **kwargs: Any,
    ) -> None:
        super().__init__(kernel_size=kernel_size, **kwargs)
        self.filters = validate_int("filters", filters, MAX_WIDTH)
        self.dilation_rate = validate_int("dilation_rate", dilation_rate)
        self.residual = validate_bool("residual", residual)
        self.initial_scales = tuple(map(float, initial_scales))
        if np.ndim(self.extra_taps) != 1:
            raise ValueError(
                "`extra_taps` of a ResidualBlock must be a single pair of integers. Received: "
                f"extra_taps={self.extra_taps}. Pass a pair such as (1, 0)."
            )
        self._validate_architecture((self.filters,), (self.dilation_rate,))

    @property
    def receptive_field(self) -> int:
        """The number of time steps from the first to the last input that one output depends on."""
        return self._compute_receptive_field((self.dilation_rate,))

    @property
    def kernel_extents(self) -> BlockExtents:
        """The extents of the two convolutions."""
        return get_block_extents(
            self.kernel_size, self.dilation_rate, self.padding, cast(TapPair, self.extra_taps)
        )

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        """Create the sublayers for `input_shape`, which is `(batch, steps, features)`."""
        feature_count = self._set_input_spec(input_shape)
        conv_width = 2 * self.filters if self.gated else self.filters
        self.input_widths = (feature_count, self.filters)
        # Keras locates saved weights by these attribute names and by the order of these lists.
        self.convs: list[keras.layers.Conv1D] = []
        self.depthwise: list[keras.layers.DepthwiseConv1D] = []
        self.norms: list[keras.layers.Layer] = []
        self.dropouts: list[keras.layers.Dropout] = []
        for index, input_width in enumerate(self.input_widths):
            if self.separable:
                self.depthwise.append(self._build_depthwise_conv(index, input_width))
            self.convs.append(self._build_conv(index, input_width, conv_width))
            if self.normalization in ("batch", "layer"):
                self.norms.append(self._build_norm(index, conv_width))
            if self.dropout:
                self.dropouts.append(self._build_dropout(index))
        self.projection = None
        if self.residual and feature_count != self.filters:
            self.projection = build_projection(
                self, _PROJECTION_INDEX, feature_count, self.filters, "projection", self.initial_scales[2]
            )

    def call(
        self, inputs: BackendTensor, mask: BackendTensor | None = None, training: bool | None = None
    ) -> BackendTensor:
        """Apply the block to every time step.

        Args:
            inputs: A tensor of shape `(batch, steps, features)`.
            mask: A boolean tensor of shape `(batch, steps)` that is false at masked steps, or None.
            training: Whether to apply dropout and to use batch statistics.

        Returns:
            A tensor of shape `(batch, steps, filters)`.
        """
        self._validate_call(inputs)
        context = SequenceContext(get_length(inputs, 1) - 1).replace_mask(mask, EVERY_STEP)
        x = context.apply_mask(ops.expand_dims(inputs, 1), EVERY_STEP)
        outputs, _ = self.compute_steps(x, context, EVERY_STEP, training)
        return ops.squeeze(outputs, 1)

    def compute_steps[T](
        self, x: T, block_ops: BlockOps[T], output_grid: StepGrid, training: bool | None = None
    ) -> tuple[T, T]:
        """Compute the block at the time steps of `output_grid`.

        Args:
            x: The input, on `get_input_grid(output_grid)`. Its masked steps must be zero.
            block_ops: The implementation of the operations for `T`. In training it must be a
                `SequenceContext`.
            output_grid: The time steps to compute.
            training: Whether to apply dropout and to use batch statistics.

        Returns:
            The output of the block and the output of its residual branch, both on `output_grid`.
        """
        hidden_grid = output_grid.get_input_grid(self.kernel_extents[1])
        hidden = self._apply_conv_unit(0, x, block_ops, hidden_grid, training)
        hidden = block_ops.apply_mask(hidden, hidden_grid)
        branch = self._apply_conv_unit(1, hidden, block_ops, output_grid, training)
        if self.activate_branch:
            branch = block_ops.map_steps(self.activation, branch)
        if not self.residual:
            return block_ops.apply_mask(branch, output_grid), branch
        shortcut = block_ops.select_steps(x, self.get_input_grid(output_grid), output_grid)
        shortcut = apply_projection(self.projection, shortcut, block_ops, output_grid)
        outputs = block_ops.map_steps(lambda a, b: self.activation(a + b), branch, shortcut)
        return block_ops.apply_mask(outputs, output_grid), branch

    def get_input_grid(self, output_grid: StepGrid) -> StepGrid:
        """Return the input steps that the outputs on `output_grid` depend on."""
        first_extent, second_extent = self.kernel_extents
        return output_grid.get_input_grid(second_extent).get_input_grid(first_extent)

    def get_sublayers(self) -> dict[str, keras.layers.Layer]:
        """Return the convolution and normalization layers, by name."""
        sublayers = [*self.convs, *self.depthwise, *self.norms]
        if self.projection is not None:
            sublayers.append(self.projection)
        return {sublayer.name: sublayer for sublayer in sublayers}

    def uses_batch_statistics(self, training: bool | None) -> bool:
        """Return whether a call with `training` uses batch statistics, which depend on all time steps."""
        return bool(training) and self.normalization == "batch" and any(norm.trainable for norm in self.norms)

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        """Return `(batch, steps, filters)` for an `input_shape` of `(batch, steps, features)`."""
        return (*input_shape[:2], self.filters)

    def get_config(self) -> dict[str, Any]:
        """Return the constructor arguments."""
        config = {
            **super().get_config(),
            "filters": self.filters,
            "dilation_rate": self.dilation_rate,
            "residual": self.residual,
        }
        if self.initial_scales != UNSCALED:
            config["initial_scales"] = self.initial_scales
        return config

    def _apply_conv_unit[T](
        self, index: int, x: T, block_ops: BlockOps[T], output_grid: StepGrid, training: bool | None
    ) -> T:
        """Apply convolution `index` (0 or 1) to `x`, then its normalization, activation and dropout."""
        kernel = self.convs[index].kernel
        bias = self.convs[index].bias
        extent = self.kernel_extents[index]
        is_norm_folded = self.normalization == "batch" and not self.uses_batch_statistics(training)
        if is_norm_folded:
            kernel, bias = _fold_batch_norm(self.norms[index], kernel, bias)
        if self.separable:
            depthwise_weights = ConvWeights(self.depthwise[index].kernel, depthwise=True)
            x = block_ops.apply_convolution(x, depthwise_weights, extent, output_grid)
            extent = POINTWISE

        activation = keras.activations.relu if self.branch_activation else self.activation
        is_activation_fused = not self.gated and (is_norm_folded or not self.norms)
        weights = ConvWeights(kernel, bias, activation if is_activation_fused else None)
        x = block_ops.apply_convolution(x, weights, extent, output_grid)
        if self.normalization == "layer":
            x = block_ops.map_steps(self.norms[index], x)
        elif self.norms and not is_norm_folded:
            # Batch statistics mix time steps, which `BlockOps` cannot express. They occur only in
            # training, where `x` is a backend tensor.
            mask = cast(SequenceContext, block_ops).get_mask(output_grid)
            x = self.norms[index](x, training=True, mask=None if mask is None else ops.squeeze(mask, -1))
        if not is_activation_fused:
            x = block_ops.map_steps(_apply_gate if self.gated else activation, x, width=self.filters)
        if self.dropouts and training:
            x = self.dropouts[index](x, training=True)
        return x

    def _build_conv(self, index: int, input_width: int, output_width: int) -> keras.layers.Conv1D:
        """Build convolution `index`, which is 1×1 if it follows a depthwise convolution."""
        if self.normalization == "weight":
            # The scale is applied to the gain, so the direction keeps its default norm.
            create_conv = functools.partial(WeightNormConv1D, initial_gain=self.initial_scales[index])
            default_initializer = make_default_initializer()
        else:
            create_conv = keras.layers.Conv1D
            default_initializer = make_default_initializer(self.initial_scales[index])
        conv = create_conv(
            output_width,
            kernel_size=1 if self.separable else self.kernel_extents[index].taps,
            dilation_rate=1 if self.separable else self.dilation_rate,
            padding=self.padding,
            data_format="channels_last",
            use_bias=self.use_bias,
            name=f"conv_{index}",
            **self._make_weight_kwargs(index, default_initializer),
        )
        return _build_sublayer(conv, input_width)

    def _build_depthwise_conv(self, index: int, input_width: int) -> keras.layers.DepthwiseConv1D:
        """Build the depthwise part of separable convolution `index`."""
        weight_kwargs = self._make_weight_kwargs(_FIRST_DEPTHWISE_INDEX + index, make_default_initializer())
        initializer = weight_kwargs["kernel_initializer"]
        conv = keras.layers.DepthwiseConv1D(
            kernel_size=self.kernel_extents[index].taps,
            dilation_rate=self.dilation_rate,
            data_format="channels_last",
            use_bias=False,
            # The fan-in of a channel is `kernel_size`. From the shape `(taps, channels, 1)`, an
            # initializer would compute `taps * channels`.
            depthwise_initializer=lambda shape, dtype=None: ops.reshape(
                initializer((shape[0], 1, shape[1]), dtype=dtype), shape
            ),
            depthwise_regularizer=self.kernel_regularizer,
            name=f"depthwise_{index}",
            **self._get_inherited_kwargs(),
        )
        return _build_sublayer(conv, input_width)

    def _build_norm(self, index: int, width: int) -> keras.layers.Layer:
        """Build the batch or layer normalization that follows convolution `index`."""
        is_batch_norm = self.normalization == "batch"
        norm_class = keras.layers.BatchNormalization if is_batch_norm else keras.layers.LayerNormalization
        return _build_sublayer(norm_class(name=f"norm_{index}", **self._get_inherited_kwargs()), 1, width)

    def _build_dropout(self, index: int) -> keras.layers.Dropout:
        """Build the dropout layer that follows convolution `index`."""
        dropout = keras.layers.Dropout(
            self.dropout,
            noise_shape=(None, 1, 1, None) if self.spatial_dropout else None,
            seed=self._derive_seed(_FIRST_DROPOUT_INDEX + index),
            name=f"dropout_{index}",
            dtype=self.dtype_policy,
        )
        return _build_sublayer(dropout, 1, self.filters)


def build_projection(
    parent: BaseResidualLayer, index: int, input_width: int, output_width: int, name: str, scale: float = 1
) -> keras.layers.Conv1D:
    """Build a 1×1 convolution that changes the channel count.

    Args:
        parent: The layer that provides the initializers, regularizers and dtype policy.
        index: The sublayer index within `parent`, from which the seed is derived.
        input_width: The number of input channels.
        output_width: The number of output channels.
        name: The name of the new layer.
        scale: A multiplier of the default initial kernel.

    Returns:
        The built layer.
    """
    weight_kwargs = parent._make_weight_kwargs(index, make_default_initializer(scale))
    conv = keras.layers.Conv1D(
        output_width, 1, data_format="channels_last", use_bias=parent.use_bias, name=name, **weight_kwargs
    )
    return _build_sublayer(conv, input_width)


def apply_projection[T](conv: keras.layers.Conv1D | None, x: T, block_ops: BlockOps[T], grid: StepGrid) -> T:
    """Apply the 1×1 convolution `conv` to `x`, a sequence on `grid`. Return `x` if `conv` is None."""
    if conv is None:
        return x
    return block_ops.apply_convolution(x, ConvWeights(conv.kernel, conv.bias), POINTWISE, grid)


def _build_sublayer(layer: keras.layers.Layer, *trailing_dims: int) -> keras.layers.Layer:
    """Build `layer` for inputs of shape `(None, None, *trailing_dims)`, and return it."""
    layer.build((None, None, *trailing_dims))
    return layer


def _apply_gate(x: BackendTensor) -> BackendTensor:
    """Return `tanh(a) * sigmoid(b)`, where `a` and `b` are the two halves of the channels of `x`."""
    width = x.shape[-1] // 2
    return ops.tanh(slice_axis(x, 0, width, axis=3)) * ops.sigmoid(slice_axis(x, width, width, axis=3))


def _fold_batch_norm(
    norm: keras.layers.BatchNormalization, kernel: BackendTensor, bias: BackendTensor | None
) -> tuple[BackendTensor, BackendTensor]:
    """Return `kernel` and `bias` with the inference-mode affine transform of `norm` folded in."""
    scale = ops.multiply(norm.gamma, ops.rsqrt(ops.add(norm.moving_variance, norm.epsilon)))
    centered_bias = ops.subtract(0.0 if bias is None else bias, norm.moving_mean)
    return ops.multiply(kernel, scale), ops.add(centered_bias * scale, norm.beta)
