"""The `TCN` layer: a stack of dilated residual blocks."""

import warnings
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_tcn_layers.errors import issue_warning
from keras_tcn_layers.layers.backend_ops import assert_condition
from keras_tcn_layers.layers.base import BaseResidualLayer, parse_extra_taps
from keras_tcn_layers.layers.initializers import UNSCALED, compute_initial_scales
from keras_tcn_layers.layers.residual_block import ResidualBlock, apply_projection, build_projection
from keras_tcn_layers.layers.sequence_context import BlockOps, SequenceContext, gather_around_anchor
from keras_tcn_layers.layers.state import ConvState, StateVariables, validate_state, validate_state_shapes
from keras_tcn_layers.layers.step_grid import ANCHOR, EVERY_STEP, StepGrid
from keras_tcn_layers.layers.tensor_ops import get_length, is_static
from keras_tcn_layers.schedules.exact_fit import compute_exact_fit
from keras_tcn_layers.schedules.receptive_field import (
    ExtraTaps,
    Schedule,
    expand_extra_taps,
    get_doubling_dilations,
)
from keras_tcn_layers.types import TIME_AXIS, BackendTensor, Size
from keras_tcn_layers.validation import MAX_BLOCKS, MAX_WIDTH, validate_bool, validate_int, validate_ints

_BLOCK_COUNT_FOR_UNKNOWN_LENGTH = 6
# The arguments that `get_config` adds to those of the base class.
_CONFIG_KEYS = (
    "filters",
    "dilations",
    "stacks",
    "skip_sum",
    "return_sequences",
    "return_state",
    "stateful",
    "go_backwards",
    "use_mask",
)


class UnseenStepsWarning(UserWarning):
    """The output of a `TCN` does not depend on more than 10 % of the steps in its window."""


@keras.saving.register_keras_serializable(package="keras_tcn_layers")
class TCN(BaseResidualLayer):
    """The temporal convolutional network of Bai, Kolter and Koltun (2018).

    A stack of `ResidualBlock` layers with increasing dilations. With `return_sequences=False`, it
    computes only the time steps that its single output depends on.

    Args:
        filters: The number of channels of every block, or a list with one for each entry of
            `dilations`.
        kernel_size: The number of taps of each convolution.
        dilations: A list with the dilation rate of each block, None, or "fit". None selects
            1, 2, 4, ..., with one block for each entry of `filters` if that is a list, and otherwise
            enough blocks for the receptive field to cover the window (six if its length is
            unknown). "fit" makes the receptive field equal to the window length, which is cheaper
            to train and several times cheaper to stream.
        extra_taps: The number of taps in addition to `kernel_size` in the two convolutions of a
            block: one pair for each entry of `dilations`, or a single pair for the first block
            only. `dilations="fit"` sets it.
        stacks: The number of repetitions of the blocks.
        padding: "causal", or "same" to include future steps. With "same", the single output is
            that of step `steps // 2`.
        activation: A Keras activation.
        normalization: "weight", "batch", "layer" or None.
        dropout: The dropout rate after each convolution.
        spatial_dropout: Whether to drop entire channels, as in the paper, or individual values.
        skip_sum: Whether to return the sum of all blocks' residual branches, as WaveNet does.
        gated: Whether to apply WaveNet's `tanh(a) * sigmoid(b)` after each convolution, instead of
            `activation`.
        separable: Whether to use depthwise-separable convolutions.
        activate_branch: Whether to apply `activation` to the residual branch again before the
            addition, as keras-tcn does.
        branch_activation: None, or "relu" to use ReLU within the residual branch regardless of
            `activation`, as keras-tcn 3.1 does.
        return_sequences: Whether to return the output of every step, or only that of the last.
        return_state: Whether to return `(output, *state)`.
        stateful: Whether the final state of each call is the initial state of the next.
        go_backwards: Whether to reverse the input, and return the reversed sequence.
        use_mask: If False, the layer ignores masks and does not propagate them, as keras-tcn does.
        use_bias: Whether the convolutions have a bias.
        kernel_initializer: A Keras initializer. If None, the initial kernels are scaled by depth,
            so that the oldest steps affect the output and the output's magnitude is close to the
            input's.
        bias_initializer: A Keras initializer.
        kernel_regularizer: A Keras regularizer. With weight normalization, it is applied to the
            effective kernels.
        bias_regularizer: A Keras regularizer.
        seed: An integer that makes the initial weights and dropout reproducible.
        **kwargs: The arguments of `keras.layers.Layer`, such as `name` and `dtype`.

    Input shape:
        `(batch, steps, features)`.

    Output shape:
        `(batch, filters)`, or `(batch, steps, filters)` with `return_sequences=True`. If `filters`
        is a list, its last entry applies. With `return_state=True`, the output is followed by
        tensors with the shapes of `get_initial_state`.

    Masking:
        A masked step is treated as zero, whatever its value, and its output is zero. It is not
        removed, so the distances between the other steps are unchanged. The single output is that
        of the last unmasked step, or zero if all steps are masked.

    Example:
        >>> model = keras.Sequential([keras.Input((64, 3)), TCN(32), keras.layers.Dense(1)])
        >>> model.layers[0].dilations, model.layers[0].receptive_field
        ((1, 2, 4, 8, 16), 125)
    """

    def __init__(
        self,
        filters: int | Sequence[int] = 64,
        kernel_size: int = 3,
        dilations: Sequence[int] | str | None = None,
        *,
        extra_taps: Sequence[int] | Sequence[Sequence[int]] = (0, 0),
        stacks: int = 1,
        padding: str = "causal",
        activation: Any = "relu",
        normalization: str | None = "weight",
        dropout: float = 0.0,
        spatial_dropout: bool = True,
        skip_sum: bool = False,
        gated: bool = False,
        separable: bool = False,
        activate_branch: bool = False,
        branch_activation: str | None = None,
        return_sequences: bool = False,
        return_state: bool = False,
        stateful: bool = False,
        go_backwards: bool = False,
        use_mask: bool = True,
        use_bias: bool = True,
        kernel_initializer: Any = None,
        bias_initializer: Any = "zeros",
        kernel_regularizer: Any = None,
        bias_regularizer: Any = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            kernel_size=kernel_size,
            padding=padding,
            activation=activation,
            normalization=normalization,
            dropout=dropout,
            spatial_dropout=spatial_dropout,
            gated=gated,
            separable=separable,
            activate_branch=activate_branch,
            branch_activation=branch_activation,
            use_bias=use_bias,
            kernel_initializer=kernel_initializer,
            bias_initializer=bias_initializer,
            kernel_regularizer=kernel_regularizer,
            bias_regularizer=bias_regularizer,
            seed=seed,
            extra_taps=extra_taps,
            **kwargs,
        )
        self.stacks = validate_int("stacks", stacks, MAX_BLOCKS)
        self.skip_sum = validate_bool("skip_sum", skip_sum)
        self.return_sequences = validate_bool("return_sequences", return_sequences)
        self.return_state = validate_bool("return_state", return_state)
        self.stateful = validate_bool("stateful", stateful)
        self.go_backwards = validate_bool("go_backwards", go_backwards)
        self.use_mask = validate_bool("use_mask", use_mask)
        self._is_exact_fit = isinstance(dilations, str) and dilations == "fit"
        if isinstance(dilations, str) and not self._is_exact_fit:
            raise ValueError(
                f'`dilations` must be "fit", None or a list of integers. Received: dilations={dilations!r}.'
            )
        is_automatic = dilations is None or self._is_exact_fit
        self.dilations = None if is_automatic else validate_ints("dilations", dilations)
        self.filters: int | tuple[int, ...]
        if isinstance(filters, list | tuple | range | np.ndarray):
            self.filters = validate_ints("filters", filters, MAX_WIDTH)
            if dilations is None:
                self.dilations = get_doubling_dilations(len(filters))
            if self.dilations and len(filters) != len(self.dilations):
                raise ValueError(
                    f"`filters` must have one width for each dilation. Received: filters={self.filters}, "
                    f"dilations={self.dilations}. Pass lists of equal length, or an integer for `filters`."
                )
        else:
            self.filters = validate_int("filters", filters, MAX_WIDTH)
        if self.kernel_size == 1 and is_automatic:
            raise ValueError(
                "With kernel_size=1 the receptive field is one step at any depth, so `dilations` cannot be "
                f"selected automatically. Received: dilations={dilations!r}. Use kernel_size=2 or more, or "
                "pass a list of dilations."
            )
        if self._is_exact_fit:
            self._validate_exact_fit_arguments()
        if np.ndim(self.extra_taps) == 2 and len(self.extra_taps) != len(self.dilations or ()):
            raise ValueError(
                f"`extra_taps` must have one pair for each dilation. Received: extra_taps={self.extra_taps}, "
                f"dilations={self.dilations}. Pass lists of equal length, or one pair for the first block."
            )
        self._validate_dilations(self.dilations or (1,))
        # Whether `build` selected the dilations for a known window length.
        self._is_depth_inferred = False
        self._has_warned = False
        if self.stateful or self.return_state:
            self._validate_state_support("stateful=True" if self.stateful else "return_state=True")

    @property
    def receptive_field(self) -> int:
        """The number of time steps from the first to the last input that one output depends on."""
        if self.dilations is None:
            raise ValueError(
                f"Layer '{self.name}' has no receptive field yet, because `build` selects its dilations "
                "from the input length. Build the layer first, or pass `dilations`."
            )
        return self._compute_receptive_field(self.dilations, self.stacks)

    @property
    def schedule(self) -> Schedule:
        """The arguments that determine which input steps each output depends on."""
        return Schedule(
            self.kernel_size, self.dilations or (), self.stacks, self.padding, self.skip_sum, self.extra_taps
        )

    @property
    def states(self) -> list[keras.Variable] | None:
        """The state variables of a built stateful layer, or None."""
        return list(self.carried.values) if self.stateful and self.built else None

    @property
    def _is_window_reducer(self) -> bool:
        """Whether the layer maps each window to a single output, with no state."""
        return not (self.return_sequences or self.return_state or self.stateful)

    @property
    def _uses_initial_scales(self) -> bool:
        """Whether `compute_initial_scales` applies. It assumes ReLU blocks that scale with their input."""
        is_plain_block = self.normalization in ("weight", None) and not (self.gated or self.separable)
        has_default_initializers = self.kernel_initializer is None and isinstance(
            self.bias_initializer, keras.initializers.Zeros
        )
        return is_plain_block and has_default_initializers and self.activation is keras.activations.relu

    def build(self, sequences_shape: tuple[int | None, ...]) -> None:
        """Select the dilations, unless they were specified, and create the blocks.

        Args:
            sequences_shape: `(batch, steps, features)`.

        Raises:
            ValueError: If the shape is invalid, if `stateful=True` and `batch` is None, or if
                `dilations="fit"` has no solution for `steps`.
        """
        feature_count = self._set_input_spec(sequences_shape)
        batch_size, steps, _ = sequences_shape
        if self.stateful and batch_size is None:
            raise ValueError(
                f"A stateful layer requires a fixed batch size. Received: shape {sequences_shape}. "
                "Start the model with `keras.Input(shape, batch_size=...)`."
            )
        if self.dilations is None:
            self.dilations, self.extra_taps = self._select_schedule(steps)
            self._validate_dilations(self.dilations)
            self._is_depth_inferred = bool(steps)
        if steps:
            self.check_window(steps)

        widths = self._get_block_widths(self.dilations) * self.stacks
        dilations = self.dilations * self.stacks
        block_count = len(dilations)
        has_projection = feature_count != widths[0]
        scales = compute_initial_scales(block_count, self.dropout, has_projection, self._is_exact_fit)
        extra_taps = self.schedule.block_extra_taps
        # Keras locates saved weights by these attribute names and by the order of these lists.
        self.blocks: list[ResidualBlock] = []
        self.skip_projections: list[keras.layers.Conv1D] = []
        input_width = feature_count
        for index, (width, dilation) in enumerate(zip(widths, dilations, strict=True)):
            block_kwargs = self._get_block_kwargs() | self._make_weight_kwargs(index)
            block_kwargs["seed"] = self._derive_seed(index)
            block = ResidualBlock(
                width,
                dilation_rate=dilation,
                extra_taps=extra_taps[index],
                residual=not self.skip_sum or index < block_count - 1,
                initial_scales=scales[index] if self._uses_initial_scales else UNSCALED,
                name=f"block_{index}",
                **block_kwargs,
            )
            block.build((None, None, input_width))
            self.blocks.append(block)
            input_width = width
            if self.skip_sum and width != widths[-1]:
                self.skip_projections.append(
                    build_projection(self, block_count + index, width, widths[-1], f"skip_{index}")
                )
        if self.stateful:
            state_shapes = self._get_state_shapes(batch_size)
            self.carried = StateVariables(state_shapes, name="carried", dtype=self.dtype_policy)

    def call(
        self,
        sequences: BackendTensor,
        initial_state: Sequence[BackendTensor] | None = None,
        mask: BackendTensor | None = None,
        training: bool | None = None,
        sequences_mask: BackendTensor | None = None,
    ) -> BackendTensor | tuple[BackendTensor, ...]:
        """Apply the blocks to `sequences`.

        Args:
            sequences: A tensor of shape `(batch, steps, features)`.
            initial_state: The state from `get_initial_state` or from a call with
                `return_state=True`. If None, it is zero, or the stored state of a stateful layer.
            mask: A boolean tensor of shape `(batch, steps)` that is false at masked steps, or None.
            training: Whether to apply dropout and to use batch statistics.
            sequences_mask: The name under which Keras passes `mask` if the call has several tensor
                arguments.

        Returns:
            The output, or `(output, *state)` with `return_state=True`.

        Raises:
            ValueError: If the state does not match the layer or the batch size, or if the dilations
                were selected for a shorter window.
        """
        if not self.use_mask:
            mask = None
        elif mask is None:
            mask = sequences_mask
        self._validate_call(sequences)
        if initial_state is None:
            sequences = self._validate_window_length(sequences)
        state = self._resolve_initial_state(sequences, initial_state)
        conv_state = None
        if state is not None:
            sequences = validate_state(
                sequences, state, self._get_state_shapes(sequences.shape[0]), self.name
            )
            conv_state = ConvState(state)

        x = ops.expand_dims(ops.cast(sequences, self.compute_dtype), 1)
        if self.go_backwards:
            x = ops.flip(x, TIME_AXIS)
            mask = None if mask is None else ops.flip(mask, 1)
        outputs = self._compute_outputs(x, mask, conv_state, training)

        if conv_state is not None and self.stateful:
            self.carried.assign_state(conv_state.next_state)
        if conv_state is not None and self.return_state:
            return (outputs, *conv_state.next_state)
        return outputs

    def compute_steps[T](
        self, x: T, block_ops: BlockOps[T], output_grid: StepGrid, training: bool | None = None
    ) -> T:
        """Compute the layer at the time steps of `output_grid`.

        Args:
            x: The input, on `plan_grids(output_grid)[0]`.
            block_ops: The implementation of the operations for `T`. In training it must be a
                `SequenceContext`.
            output_grid: The time steps to compute.
            training: Whether to apply dropout and to use batch statistics.

        Returns:
            The output, on `output_grid`.
        """
        input_grid, *block_grids = self.plan_grids(output_grid)
        x = block_ops.apply_mask(x, input_grid)
        skips = []
        projections = iter(self.skip_projections)
        for block, block_grid in zip(self.blocks, block_grids, strict=True):
            x, branch = block.compute_steps(x, block_ops, block_grid, training)
            if self.skip_sum:
                projection = None if block.filters == self.blocks[-1].filters else next(projections)
                skip = block_ops.select_steps(branch, block_grid, output_grid)
                skips.append(apply_projection(projection, skip, block_ops, output_grid))
        if not self.skip_sum:
            return x
        total = block_ops.map_steps(lambda *terms: sum(terms[1:], terms[0]), *skips)
        return block_ops.apply_mask(total, output_grid)

    def plan_grids(self, output_grid: StepGrid) -> list[StepGrid]:
        """Return the steps that `output_grid` depends on: those of the input, then of each block's output."""
        grids = [output_grid]
        for block in reversed(self.blocks):
            grids.append(block.get_input_grid(grids[-1]))
        return grids[::-1]

    def check_window(self, steps: int) -> None:
        """Check that the single output depends on the entire window.

        Issues an `UnseenStepsWarning`, once per layer, if the output ignores more than 10 % of the
        steps. Does nothing if the layer returns sequences or has state.

        Args:
            steps: The window length.

        Raises:
            ValueError: If `build` selected the dilations for a shorter window, and they do not cover
                `steps`.
        """
        if not self._is_window_reducer:
            return
        if self._is_depth_inferred and steps > self.schedule.get_max_window_length():
            raise ValueError(
                f"Layer '{self.name}' selected its dilations for a shorter input. It "
                f"{self.schedule.describe_unseen_steps(steps)}"
            )
        if not self._has_warned and self.schedule.count_unseen_steps(steps) > steps / 10:
            self._has_warned = True
            issue_warning(
                f"Layer '{self.name}' {self.schedule.describe_unseen_steps(steps)}", UnseenStepsWarning
            )

    def summary(self, length: int | None = None, print_fn: Callable[[str], object] = print) -> None:
        """Print a table of the blocks, the receptive field and window length, and the cost of streaming.

        Args:
            length: The window length. Defaults to the length that the layer was built for.
            print_fn: The function that receives the text.
        """
        # Imported here to avoid a cycle: the summary uses the stream planner, which imports this module.
        from keras_tcn_layers.inspection.summary import format_summary

        print_fn(format_summary(self, length))

    def get_sublayers(self) -> dict[str, keras.layers.Layer]:
        """Return the blocks, the skip projections and the blocks' sublayers, by relative path."""
        sublayers = {layer.name: layer for layer in (*self.blocks, *self.skip_projections)}
        for block in self.blocks:
            for name, sublayer in block.get_sublayers().items():
                sublayers[f"{block.name}/{name}"] = sublayer
        return sublayers

    def get_initial_state(self, batch_size: int) -> list[BackendTensor]:
        """Return the zero state.

        Args:
            batch_size: The size of the first axis of each tensor.

        Returns:
            For each convolution with more than one tap, zeros of shape
            `(batch_size, (taps - 1) * dilation, input_channels)`.

        Raises:
            ValueError: If the layer is not built, or is not causal.
        """
        self._validate_state_support("get_initial_state()")
        if not self.built:
            raise ValueError(
                f"The state shapes of layer '{self.name}' depend on the feature count of its input. "
                "Call `build((batch, steps, features))` first."
            )
        return [ops.zeros(shape, self.compute_dtype) for shape in self._get_state_shapes(batch_size)]

    def reset_state(self) -> None:
        """Set the state of a stateful layer to zero."""
        for variable in self.states or []:
            variable.assign(ops.zeros(variable.shape, variable.dtype))

    reset_states = reset_state

    def compute_mask(self, sequences: BackendTensor, mask: BackendTensor | None = None) -> Any:
        """Return the output mask for the input `mask`, followed by None for each returned state tensor."""
        mask = keras.tree.flatten(mask)[0] if self.return_sequences and self.use_mask else None
        if mask is not None and self.go_backwards:
            mask = ops.flip(mask, 1)
        if self.return_state:
            return [mask] + [None] * len(self._get_state_shapes(None))
        return mask

    def compute_output_spec(
        self, sequences: BackendTensor, initial_state: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        """Return the symbolic outputs, and reject an invalid `initial_state` while the model is built."""
        if initial_state is not None:
            validate_state_shapes(keras.tree.flatten(initial_state), self._get_state_shapes(None), self.name)
        return super().compute_output_spec(sequences, initial_state, *args, **kwargs)

    def compute_output_shape(self, sequences_shape: tuple[int | None, ...]) -> Any:
        """Return the output shape for `sequences_shape`, followed by those of any returned state."""
        width = self.filters if isinstance(self.filters, int) else self.filters[-1]
        leading_dims = sequences_shape[:2] if self.return_sequences else sequences_shape[:1]
        output_shape = (*leading_dims, width)
        if not self.return_state:
            return output_shape
        if not self.built:
            self.build(sequences_shape)
        return (output_shape, *self._get_state_shapes(sequences_shape[0]))

    def get_config(self) -> dict[str, Any]:
        """Return the constructor arguments. A built layer reports the dilations that it selected."""
        config = super().get_config() | {name: getattr(self, name) for name in _CONFIG_KEYS}
        if self._is_exact_fit and self.dilations is None:
            config["dilations"] = "fit"
        return config

    def get_build_config(self) -> dict[str, Any] | None:
        """Return the build config, which records whether `build` selected the dilations."""
        config = super().get_build_config()
        return config and {**config, "chose_depth": self._is_depth_inferred}

    def build_from_config(self, config: dict[str, Any]) -> None:
        """Build the layer from `config`, without repeating the warning of its first build."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UnseenStepsWarning)
            super().build_from_config(config)
        self._is_depth_inferred = config.get("chose_depth", False)

    def save_own_variables(self, store: MutableMapping[str, Any]) -> None:
        """Write `dilations`, `stacks` and any `extra_taps` to `store`, for `load_own_variables` to check."""
        if not self.built:
            return
        store["dilations"] = np.array(self.dilations)
        store["stacks"] = np.array([self.stacks])
        if np.any(self.extra_taps):
            store["extra_taps"] = np.array(self.extra_taps)

    def load_own_variables(self, store: MutableMapping[str, Any]) -> None:
        """Check that the weights were saved with this layer's dilation schedule.

        Different schedules can have the same weight shapes, so Keras cannot detect a mismatch.

        Args:
            store: The entries that `save_own_variables` wrote.

        Raises:
            ValueError: If the saved `dilations`, `stacks` or `extra_taps` differ from the layer's.
        """
        if "dilations" not in store:
            return
        dilations = tuple(np.asarray(store["dilations"]).tolist())
        stacks = int(store["stacks"][0])
        extra_taps = parse_extra_taps(np.asarray(store["extra_taps"])) if "extra_taps" in store else (0, 0)
        saved_schedule = dilations, stacks, expand_extra_taps(extra_taps, len(dilations), stacks)
        if saved_schedule == (self.schedule.dilations, self.stacks, self.schedule.block_extra_taps):
            return
        arguments = f"dilations={dilations}"
        if (stacks, self.stacks) != (1, 1):  # `Forecaster` has no `stacks` argument.
            arguments += f", stacks={stacks}"
        if np.any(extra_taps) or np.any(self.extra_taps):
            arguments += f", extra_taps={extra_taps}"
        raise ValueError(
            f"Layer '{self.name}' has dilations={self.dilations}, but the weights were saved with a "
            f"different dilation schedule. Pass {arguments}."
        )

    def _compute_outputs(
        self,
        x: BackendTensor,
        mask: BackendTensor | None,
        conv_state: ConvState | None,
        training: bool | None,
    ) -> BackendTensor:
        """Return the output for `x` of shape `(batch, 1, steps, features)`, in the layer's output shape."""
        is_centered = self.padding == "same"
        uses_batch_statistics = any(block.uses_batch_statistics(training) for block in self.blocks)
        if self.return_sequences or conv_state is not None or uses_batch_statistics:
            context = SequenceContext(get_length(x) - 1, conv_state=conv_state).replace_mask(mask, EVERY_STEP)
            outputs = self.compute_steps(x, context, EVERY_STEP, training)
            if self.return_sequences:
                return ops.squeeze(outputs, 1)
            outputs, _ = gather_around_anchor(outputs, mask, ANCHOR, is_centered)
        else:
            # Compute only the steps that the single output depends on.
            x, context = gather_around_anchor(x, mask, self.plan_grids(ANCHOR)[0], is_centered)
            outputs = self.compute_steps(x, context, ANCHOR, training)
        return ops.reshape(outputs, (-1, outputs.shape[-1]))

    def _select_schedule(self, steps: int | None) -> tuple[tuple[int, ...], ExtraTaps]:
        """Return the dilations and extra taps for a window of length `steps`, which may be unknown."""
        if not self._is_exact_fit:
            if steps:
                return self.schedule.get_covering_dilations(steps), self.extra_taps
            return get_doubling_dilations(_BLOCK_COUNT_FOR_UNKNOWN_LENGTH), self.extra_taps
        if steps is None:
            raise ValueError(
                f"Layer '{self.name}' has dilations=\"fit\", but its input has no fixed length. Specify the "
                "window length in `keras.Input`, or pass dilations=dilations_for(n) for a receptive field "
                "of at least n steps."
            )
        block_count = None if isinstance(self.filters, int) else len(self.filters)
        fit = compute_exact_fit(steps, self.kernel_size, block_count)
        return fit.dilations, fit.extra_taps

    def _get_block_widths(self, dilations: tuple[int, ...]) -> tuple[int, ...]:
        """Return the channel count of the block for each entry of `dilations`."""
        return (self.filters,) * len(dilations) if isinstance(self.filters, int) else self.filters

    def _get_state_shapes(self, batch_size: Size) -> list[tuple[Size, int, int]]:
        """Return `(batch_size, left_context, input_width)` for each convolution that reads earlier steps."""
        return [
            (batch_size, extent.left_context, input_width)
            for block in self.blocks
            for extent, input_width in zip(block.kernel_extents, block.input_widths, strict=True)
            if extent.left_context
        ]

    def _resolve_initial_state(
        self, sequences: BackendTensor, initial_state: Sequence[BackendTensor] | None
    ) -> list[BackendTensor] | None:
        """Return `initial_state`, the stored state or zeros, or None if the call uses no state."""
        if initial_state is not None:
            self._validate_state_support("initial_state")
            return keras.tree.flatten(initial_state)
        if self.return_state and not self.stateful:
            return self.get_initial_state(ops.shape(sequences)[0])
        return self.states

    def _validate_exact_fit_arguments(self) -> None:
        """Raise a `ValueError` if another argument is incompatible with `dilations="fit"`."""
        required_values = {"stacks": 1, "padding": "causal", "extra_taps": (0, 0)}
        for name, required_value in required_values.items():
            if getattr(self, name) != required_value:
                raise ValueError(
                    f'dilations="fit" requires {name}={required_value!r}. Received: '
                    f"{name}={getattr(self, name)!r}. Omit `{name}`, or pass a list of dilations."
                )

    def _validate_dilations(self, dilations: tuple[int, ...]) -> None:
        """Raise a `ValueError` if `dilations` yields too many blocks or an invalid architecture."""
        validate_int("stacks * len(dilations)", self.stacks * len(dilations), MAX_BLOCKS)
        self._validate_architecture(self._get_block_widths(dilations), dilations, self.stacks)

    def _validate_window_length(self, sequences: BackendTensor) -> BackendTensor:
        """Return `sequences` after checking its length, at run time if the length is dynamic."""
        if is_static(sequences.shape[1]):
            self.check_window(sequences.shape[1])
        elif self._is_depth_inferred and self._is_window_reducer:
            max_length = self.schedule.get_max_window_length()
            message = (
                f"Layer '{self.name}' selected its dilations for a shorter input, and covers at most "
                f"{max_length} steps. Pass dilations=dilations_for(n), where n is the maximum input length."
            )
            return assert_condition(get_length(sequences, 1) <= max_length, message, sequences)
        return sequences

    def _validate_state_support(self, usage: str) -> None:
        """Raise a `ValueError` that names `usage`, the argument or call, if the layer is not causal."""
        if self.padding == "same" or self.go_backwards:
            argument = "go_backwards=True" if self.go_backwards else 'padding="same"'
            raise ValueError(f"`{usage}` requires a causal layer. Received: {argument}. Omit one of the two.")
