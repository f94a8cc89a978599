"""Receptive fields and step dependencies of dilation schedules, in integer arithmetic."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

from keras_tcn_layers.validation import validate_int

# The number of taps in addition to `kernel_size` in the two convolutions of a block.
type TapPair = tuple[int, int]
# One pair for the first block only, or one pair for each entry of `dilations`.
type ExtraTaps = TapPair | tuple[TapPair, ...]

# A window length that exceeds any receptive field.
_UNBOUNDED_LENGTH = 2**62


def compute_receptive_field(kernel_size: int, dilations: Sequence[int], stacks: int = 1) -> int:
    """Return the receptive field, in steps, of `stacks` repetitions of `dilations` with `kernel_size`."""
    return 1 + 2 * (kernel_size - 1) * stacks * sum(dilations)


def get_doubling_dilations(block_count: int) -> tuple[int, ...]:
    """Return the dilations 1, 2, 4, ... of `block_count` blocks."""
    return tuple(2**index for index in range(block_count))


def dilations_for(steps: int, kernel_size: int = 3, fit: bool = False) -> tuple[int, ...]:
    """Return the shortest schedule 1, 2, 4, ... whose receptive field is at least `steps`.

    Args:
        steps: The window length.
        kernel_size: The number of taps of each convolution.
        fit: If True, the last dilation is reduced, or removed, so that the receptive field is at most
            `steps`. For a new model prefer `TCN(dilations="fit")`, which is cheaper to train and
            covers every step.

    Returns:
        The dilation of each block.

    Raises:
        ValueError: If `steps` or `kernel_size` is out of range, or if `fit=True` and the receptive field
            of one block exceeds `steps`.

    Example:
        >>> dilations_for(98), dilations_for(98, fit=True)
        ((1, 2, 4, 8, 16), (1, 2, 4, 8, 9))
    """
    steps = validate_int("steps", steps)
    kernel_size = validate_int("kernel_size", kernel_size, min_value=2)
    dilations = get_doubling_dilations(1)
    while compute_receptive_field(kernel_size, dilations) < steps:
        dilations = get_doubling_dilations(len(dilations) + 1)
    if not fit or compute_receptive_field(kernel_size, dilations) == steps:
        return dilations
    if len(dilations) == 1:
        raise ValueError(
            f"With fit=True, `steps` must be at least {2 * kernel_size - 1}, the receptive field of one "
            f"block with kernel_size={kernel_size}. Received: steps={steps}. Use a longer window or a "
            "smaller `kernel_size`."
        )
    leading_dilations = dilations[:-1]
    last_dilation = (steps - 1) // (2 * (kernel_size - 1)) - sum(leading_dilations)
    return (*leading_dilations, last_dilation) if last_dilation else leading_dilations


@dataclass(frozen=True)
class KernelExtent:
    """The input steps that a convolution reads, relative to an output step.

    Attributes:
        taps: The kernel size.
        dilation: The number of steps between adjacent taps.
        left_context: The number of steps from the first tap to the output step.
    """

    taps: int
    dilation: int
    left_context: int

    @classmethod
    def from_padding(cls, taps: int, dilation: int, padding: str) -> KernelExtent:
        """Return the extent of a kernel with `taps` and `dilation` under "causal" or "same" `padding`."""
        span = (taps - 1) * dilation
        return cls(taps, dilation, span // 2 if padding == "same" else span)

    @property
    def right_context(self) -> int:
        """The number of steps from the output step to the last tap."""
        return (self.taps - 1) * self.dilation - self.left_context


# The extents of the two convolutions of a block.
type BlockExtents = tuple[KernelExtent, KernelExtent]


def get_block_extents(
    kernel_size: int, dilation: int, padding: str, extra_taps: Sequence[int] = (0, 0)
) -> BlockExtents:
    """Return the extents of the two convolutions of a block.

    Args:
        kernel_size: The base number of taps of each convolution.
        dilation: The dilation of both convolutions.
        padding: "causal" or "same".
        extra_taps: The additional taps of the first and of the second convolution.

    Returns:
        The extents, in execution order.
    """
    first, second = (KernelExtent.from_padding(kernel_size + taps, dilation, padding) for taps in extra_taps)
    return first, second


def expand_extra_taps(extra_taps: ExtraTaps, dilation_count: int, stacks: int = 1) -> tuple[TapPair, ...]:
    """Expand `extra_taps` to one pair for each block of every stack.

    Args:
        extra_taps: A single pair for the first block, or one pair for each dilation.
        dilation_count: The number of blocks per stack.
        stacks: The number of stacks.

    Returns:
        `dilation_count * stacks` pairs.

    Example:
        >>> expand_extra_taps((1, 2), 1, stacks=2), expand_extra_taps(((1, 2),), 1, stacks=2)
        (((1, 2), (0, 0)), ((1, 2), (1, 2)))
    """
    if not isinstance(extra_taps[0], int):
        return cast(tuple[TapPair, ...], extra_taps) * stacks
    block_count = dilation_count * stacks
    return tuple(cast(TapPair, extra_taps) if index == 0 else (0, 0) for index in range(block_count))


def compute_dependencies(
    blocks: Sequence[BlockExtents], skip_sum: bool, steps: int, anchor: int
) -> list[int]:
    """Compute the exact sets of time steps that one output depends on.

    Args:
        blocks: The kernel extents of each block.
        skip_sum: Whether the output is the sum of all residual branches.
        steps: The sequence length.
        anchor: The index of the output step.

    Returns:
        Bitsets in which bit `t` represents step `t`: one for the input, then one for the output of each
        convolution.

    Example:
        With taps at the lags 0 and 2, step 7 of the second convolution reads the steps 7 and 5 of the
        first, which read the input steps 7, 5 and 3. The last step is the leftmost bit.

        >>> blocks = [get_block_extents(kernel_size=2, dilation=2, padding="causal")]
        >>> [f"{bits:08b}" for bits in compute_dependencies(blocks, False, steps=8, anchor=7)]
        ['10101000', '10100000', '10000000']
    """

    def compute_input_bits(output_bits: int, extent: KernelExtent) -> int:
        bits = output_bits
        # Each shift doubles the number of taps that `bits` includes.
        included_taps = 1
        while included_taps < extent.taps:
            added_taps = min(included_taps, extent.taps - included_taps)
            bits |= bits << (added_taps * extent.dilation)
            included_taps += added_taps
        return (bits >> extent.left_context) & ((1 << steps) - 1)

    skip_bits = 1 << anchor if skip_sum else 0
    # The required steps of the current block's output, and after the loop those of the input.
    block_bits = 0 if skip_sum else 1 << anchor
    conv_bitsets = []
    for first_extent, second_extent in reversed(blocks):
        second_bits = block_bits | skip_bits
        first_bits = compute_input_bits(second_bits, second_extent)
        conv_bitsets += [second_bits, first_bits]
        # The existing bits remain, because the shortcut reads the steps of the block's output.
        block_bits |= compute_input_bits(first_bits, first_extent)
    return [block_bits, *reversed(conv_bitsets)]


@dataclass(frozen=True)
class Schedule:
    """The arguments of a `TCN` that determine which input steps an output depends on. See `TCN`."""

    kernel_size: int
    dilations: tuple[int, ...]
    stacks: int
    padding: str
    skip_sum: bool
    extra_taps: ExtraTaps = (0, 0)

    @property
    def block_extra_taps(self) -> tuple[TapPair, ...]:
        """The extra taps of each block of every stack."""
        return expand_extra_taps(self.extra_taps, len(self.dilations), self.stacks)

    @property
    def blocks(self) -> list[BlockExtents]:
        """The kernel extents of each block of every stack."""
        return [
            get_block_extents(self.kernel_size, dilation, self.padding, extra_taps)
            for dilation, extra_taps in zip(self.dilations * self.stacks, self.block_extra_taps, strict=True)
        ]

    @property
    def kernel_extents(self) -> list[KernelExtent]:
        """The extent of each convolution, in execution order."""
        return [extent for block in self.blocks for extent in block]

    def count_covered_steps(self, steps: int) -> tuple[int, int]:
        """Count the steps of a window that are within the receptive field of the single output.

        Args:
            steps: The window length.

        Returns:
            The number of covered steps before the output step, and the number after it.
        """
        anchor = steps // 2 if self.padding == "same" else steps - 1
        extents = self.kernel_extents
        left_context = sum(extent.left_context for extent in extents)
        right_context = sum(extent.right_context for extent in extents)
        return min(anchor, left_context), min(steps - 1 - anchor, right_context)

    def count_unseen_steps(self, steps: int) -> int:
        """Return how many steps of a window of length `steps` the single output does not depend on.

        They are either outside the receptive field or skipped by the dilations.
        """
        steps_before, steps_after = self.count_covered_steps(steps)
        covered_count = steps_before + 1 + steps_after
        input_bits = compute_dependencies(self.blocks, self.skip_sum, covered_count, steps_before)[0]
        return steps - input_bits.bit_count()

    def get_covering_dilations(self, steps: int) -> tuple[int, ...]:
        """Return dilations 1, 2, 4, ... whose receptive field covers a window of length `steps`."""
        dilations = dilations_for(steps, self.kernel_size)
        # Per-block pairs do not apply to a different number of blocks.
        extra_taps = self.extra_taps if isinstance(self.extra_taps[0], int) else (0, 0)
        candidate = replace(self, dilations=dilations, extra_taps=extra_taps)
        if 1 + sum(candidate.count_covered_steps(steps)) == steps:
            return dilations
        # With "same" padding, an even kernel has less left context than right context.
        return get_doubling_dilations(len(dilations) + 1)

    def get_max_window_length(self) -> int:
        """Return the length of the longest window that is entirely within the receptive field."""
        left_context, right_context = self.count_covered_steps(_UNBOUNDED_LENGTH)
        if self.padding == "same":
            return min(2 * left_context + 1, 2 * right_context + 2)
        return left_context + 1

    def describe_unseen_steps(self, steps: int) -> str:
        """Return a message, to follow a layer name, on the ignored steps of a window of length `steps`."""
        receptive_field = 1 + sum(self.count_covered_steps(_UNBOUNDED_LENGTH))
        if self.kernel_size > 1:
            hint = f"dilations={self.get_covering_dilations(steps)}"
        else:
            hint = "dilations=... and a larger kernel_size"
        if not isinstance(self.extra_taps[0], int):
            hint += " and omit `extra_taps`"
        return (
            f"has a receptive field of {receptive_field} steps, and its output ignores "
            f"{self.count_unseen_steps(steps)} of the {steps} steps in the window. To cover the entire "
            f"window, pass {hint}."
        )
