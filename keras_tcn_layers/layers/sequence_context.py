"""The operations through which a residual block computes, and their implementation for tensors."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Protocol

from keras import ops

from keras_tcn_layers.layers.convolution import ConvWeights, convolve_rows
from keras_tcn_layers.layers.state import ConvState
from keras_tcn_layers.layers.step_grid import EVERY_STEP, StepGrid
from keras_tcn_layers.layers.tensor_ops import compute_minimum, get_length, slice_axis, slice_strided
from keras_tcn_layers.schedules.receptive_field import KernelExtent
from keras_tcn_layers.types import BackendTensor, Size


class BlockOps[T](Protocol):
    """The operations through which a residual block computes, on sequences of type `T`.

    `ResidualBlock.compute_steps` and `TCN.compute_steps` are written once, against this interface.
    `SequenceContext` implements it for backend tensors, and the `NodeBuilder` of `graph.lowering`
    for graph nodes.
    """

    def map_steps(self, function: Callable[..., BackendTensor], *inputs: T, width: int | None = None) -> T:
        """Apply `function` to each time step of `inputs` independently.

        Args:
            function: Accepts one backend tensor per input, and must not mix time steps.
            *inputs: Sequences on the same grid.
            width: The channel count of the result, if it differs from that of the first input.

        Returns:
            The result, on the same grid.
        """

    def apply_mask(self, x: T, grid: StepGrid) -> T:
        """Return `x`, a sequence on `grid`, with its masked steps set to zero."""

    def select_steps(self, x: T, input_grid: StepGrid, output_grid: StepGrid) -> T:
        """Return the steps of `x`, a sequence on `input_grid`, that are on `output_grid`."""

    def apply_convolution(self, x: T, weights: ConvWeights, extent: KernelExtent, output_grid: StepGrid) -> T:
        """Convolve `x` along the time axis.

        Args:
            x: The input sequence, on `output_grid.get_input_grid(extent)`.
            weights: The kernel, bias and activation.
            extent: The tap count, dilation and left context of the kernel.
            output_grid: The time steps to compute.

        Returns:
            The output sequence, on `output_grid`.
        """


@dataclass(frozen=True)
class SequenceContext(BlockOps[BackendTensor]):
    """The time range, mask and state of one layer call. Implements `BlockOps` for backend tensors.

    A tensor on a `StepGrid` has shape `(batch, 1, rows, channels)`, with one row for each step of
    the grid that is within the time range.

    Attributes:
        steps_before: The number of time steps before the anchor step.
        steps_after: The number of time steps after the anchor step.
        mask: A boolean tensor of shape `(batch, 1, rows, 1)` that is false at masked steps, or None.
        mask_grid: The grid that `mask` is on.
        conv_state: The convolution inputs that precede the time range. None means zero padding.
    """

    steps_before: Size
    steps_after: Size = 0
    mask: BackendTensor | None = None
    # A factory, because `torch.compile` cannot trace a default value that is a dataclass.
    mask_grid: StepGrid = field(default_factory=lambda: EVERY_STEP)
    conv_state: ConvState | None = None

    def replace_mask(self, mask: BackendTensor | None, grid: StepGrid) -> SequenceContext:
        """Return a copy with `mask`, a `(batch, rows)` tensor on `grid`, or `self` if `mask` is None."""
        if mask is None:
            return self
        mask = ops.reshape(ops.cast(mask, "bool"), (-1, 1, get_length(mask, 1), 1))
        return replace(self, mask=mask, mask_grid=grid)

    def get_anchor_row(self, grid: StepGrid) -> Size:
        """Return the row index of the anchor step in a tensor on `grid`."""
        if not grid.spacing:
            return 0
        if grid.left_context == math.inf:
            return self.steps_before // grid.spacing
        return compute_minimum(self.steps_before, grid.left_context) // grid.spacing

    def count_rows(self, grid: StepGrid) -> Size:
        """Return the row count of a tensor on `grid`.

        With 9 steps before the anchor, a grid of spacing 4 contains the lags 8, 4 and 0:

        >>> SequenceContext(9).count_rows(StepGrid(4, left_context=100))
        3
        """
        rows_after = 0
        if grid.right_context:
            rows_after = compute_minimum(self.steps_after, grid.right_context) // grid.spacing
        return self.get_anchor_row(grid) + 1 + rows_after

    def get_mask(self, grid: StepGrid) -> BackendTensor | None:
        """Return the rows of the mask that are on `grid`, or None if there is no mask."""
        return None if self.mask is None else self.select_steps(self.mask, self.mask_grid, grid)

    def map_steps(
        self, function: Callable[..., BackendTensor], *inputs: BackendTensor, width: int | None = None
    ) -> BackendTensor:
        """Return `function(*inputs)`. A tensor has its own shape, so `width` is unused."""
        return function(*inputs)

    def apply_mask(self, x: BackendTensor, grid: StepGrid) -> BackendTensor:
        """Return `x`, a tensor on `grid`, with its masked steps set to zero, even if they contain NaN."""
        return x if self.mask is None else ops.where(self.get_mask(grid), x, 0)

    def select_steps(self, x: BackendTensor, input_grid: StepGrid, output_grid: StepGrid) -> BackendTensor:
        """Return the rows of `x`, a tensor on `input_grid`, that are on `output_grid`."""
        if input_grid == output_grid:
            return x
        start, stride = self._compute_start_and_stride(input_grid, output_grid)
        return slice_strided(x, start, self.count_rows(output_grid), stride)

    def apply_convolution(
        self, x: BackendTensor, weights: ConvWeights, extent: KernelExtent, output_grid: StepGrid
    ) -> BackendTensor:
        """Convolve `x` with `weights`, computing only the rows on `output_grid`. See `BlockOps`."""
        input_grid = output_grid.get_input_grid(extent)
        start, stride = self._compute_start_and_stride(input_grid, output_grid)
        dilation: Size = 1
        if extent.taps > 1:
            dilation = extent.dilation // input_grid.spacing
            if extent.right_context:
                start -= extent.left_context // input_grid.spacing
            else:
                x, start, dilation = self._add_left_context(x, start, extent.taps, dilation)
        return convolve_rows(x, weights, start, self.count_rows(output_grid), stride, dilation)

    def _add_left_context(
        self, x: BackendTensor, start: Size, taps: int, dilation: int
    ) -> tuple[BackendTensor, Size, Size]:
        """Return the input, start row and dilation of a causal convolution with outputs from row `start`.

        If `x` is shorter than `dilation`, each earlier tap reads a segment of zero padding as long
        as `x`, and the padding between those segments is never read. Reducing the dilation to the
        length of `x` removes it, so the cost per step is independent of `dilation`. With 3 taps,
        dilation 100 and 4 rows, the convolution reads 8 rows of padding instead of 200:

        >>> SequenceContext(3)._add_left_context(ops.ones((1, 1, 4, 1)), start=0, taps=3, dilation=100)[1:]
        (-8, 4)
        """
        if self.conv_state is not None:
            return self.conv_state.prepend_state(x), start, dilation
        reduced_dilation = compute_minimum(dilation, get_length(x)) if dilation > 1 else 1
        return x, start - (taps - 1) * reduced_dilation, reduced_dilation

    def _compute_start_and_stride(self, input_grid: StepGrid, output_grid: StepGrid) -> tuple[Size, int]:
        """Return the start row and the stride of `output_grid` within a tensor on `input_grid`.

        In 10 consecutive steps, the lags 8, 4 and 0 are the rows 1, 5 and 9:

        >>> SequenceContext(9)._compute_start_and_stride(EVERY_STEP, StepGrid(4, left_context=8))
        (1, 4)
        """
        stride = output_grid.spacing // input_grid.spacing if output_grid.spacing else 1
        if output_grid.left_context == math.inf and stride == 1:
            return 0, 1
        return self.get_anchor_row(input_grid) - self.get_anchor_row(output_grid) * stride, stride


def gather_around_anchor(
    x: BackendTensor, mask: BackendTensor | None, grid: StepGrid, is_centered: bool
) -> tuple[BackendTensor, SequenceContext]:
    """Gather the rows of `x` that are on `grid`, relative to the anchor step of each sequence.

    Args:
        x: A tensor of shape `(batch, 1, steps, channels)`.
        mask: A tensor of shape `(batch, steps)` that is false at masked steps, or None.
        grid: The time steps to gather.
        is_centered: Whether the anchor is the middle unmasked step, rather than the last.

    Returns:
        The gathered rows, and the `SequenceContext` that describes them.
    """
    step_count = get_length(x)
    if mask is None:
        anchor = step_count // 2 if is_centered else step_count - 1
        context = SequenceContext(anchor, step_count - 1 - anchor if is_centered else 0)
        full_grid = StepGrid(1, math.inf, step_count if is_centered else 0)
        return context.select_steps(x, full_grid, grid), context

    # The anchor differs between sequences, so the gather aligns them. Out-of-range steps are masked.
    mask = ops.cast(mask, "bool")
    cumulative_counts = ops.cumsum(ops.cast(mask, "int32"), axis=1)
    unmasked_count = slice_axis(cumulative_counts, step_count - 1, 1, axis=1)
    anchor_ordinal = unmasked_count // 2 + 1 if is_centered else unmasked_count
    anchors = ops.sum(ops.cast(cumulative_counts < anchor_ordinal, "int32"), axis=1, keepdims=True)

    context = SequenceContext(step_count - 1, step_count - 1 if is_centered else 0)
    row_offsets = ops.arange(context.count_rows(grid), dtype="int32") - context.get_anchor_row(grid)
    indices = anchors + row_offsets * grid.spacing
    clipped_indices = ops.minimum(ops.maximum(indices, 0), step_count - 1)
    flat_indices = clipped_indices + ops.arange(ops.shape(x)[0], dtype="int32")[:, None] * step_count
    gathered_mask = ops.logical_and(
        ops.take(ops.reshape(mask, (-1,)), flat_indices, axis=0), ops.equal(indices, clipped_indices)
    )
    gathered_rows = ops.take(ops.reshape(x, (-1, x.shape[-1])), flat_indices, axis=0)
    return ops.expand_dims(gathered_rows, 1), context.replace_mask(gathered_mask, grid)
