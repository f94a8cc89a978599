"""The schedule of `TCN(dilations="fit")`, whose receptive field equals its window.

Dilations grow geometrically while the receptive field is within the window. The remaining steps become extra
taps of each block's second convolution, from the last block to the first. Every dilation divides the next, so
the last step needs few rows of each block, and the wide last kernel gives every lag a short path.
"""

import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from keras_tcn_layers.schedules.receptive_field import TapPair, compute_receptive_field

_DILATION_RATIO = 4
# A single block with one very wide kernel is less accurate than two blocks.
_MIN_BLOCK_COUNT = 2
# Limits the last kernel of a short list of `filters` to about this many times a block's receptive field.
_MAX_KERNEL_GROWTH = 5


@dataclass(frozen=True)
class ExactFit:
    """For each block, its dilation and the taps that its two convolutions have beyond `kernel_size`."""

    dilations: tuple[int, ...]
    extra_taps: tuple[TapPair, ...]


def compute_exact_fit(steps: int, kernel_size: int, block_count: int | None = None) -> ExactFit:
    """Compute the schedule whose receptive field is exactly `steps`.

    Args:
        steps: The window length.
        kernel_size: The number of taps of each convolution, before any extra taps.
        block_count: The number of blocks, if a list of `filters` determines it.

    Returns:
        The dilation and the extra taps of each block.

    Raises:
        ValueError: If `steps` is too small for the kernel, or `block_count` does not suit `steps`.

    >>> compute_exact_fit(600, kernel_size=3)
    ExactFit(dilations=(1, 4, 16, 64), extra_taps=((0, 3), (0, 0), (0, 0), (0, 4)))
    >>> compute_exact_fit(600, kernel_size=3, block_count=6).dilations
    (1, 3, 9, 18, 36, 72)
    >>> compute_exact_fit(20, kernel_size=3).dilations
    (1, 3)
    """
    block_field = compute_receptive_field(kernel_size, [1])
    if steps < block_field:
        raise ValueError(
            f'With dilations="fit", one block of kernel_size={kernel_size} has a receptive field of '
            f"{block_field} steps, and the window has {steps}. Use a longer window or a smaller kernel."
        )
    # A ratio above `block_field` would leave gaps between taps.
    ratio = min(_DILATION_RATIO, block_field)
    default_count = 1
    while compute_receptive_field(kernel_size, _accumulate_ratios([ratio] * default_count)) <= steps:
        default_count += 1
    if compute_receptive_field(kernel_size, [1] * _MIN_BLOCK_COUNT) <= steps:
        default_count = max(default_count, _MIN_BLOCK_COUNT)
    block_count = block_count or default_count
    min_steps = compute_receptive_field(kernel_size, [1] * block_count)
    if not min_steps <= steps <= _MAX_KERNEL_GROWTH * block_field**block_count:
        raise ValueError(
            f'With dilations="fit", {block_count} blocks of kernel_size={kernel_size} are too '
            f"{'many' if steps < min_steps else 'few'} for a window of {steps} steps. Pass one width as "
            f"`filters`, or a list of length {default_count}."
        )
    max_ratio = block_field if block_count < default_count else ratio
    dilations = _select_dilations(steps, kernel_size, block_count, max_ratio)

    remaining_steps, extra_taps = steps - compute_receptive_field(kernel_size, dilations), []
    for dilation in reversed(dilations):
        tap_count, remaining_steps = divmod(remaining_steps, dilation)
        extra_taps.append((0, tap_count))
    return ExactFit(dilations, tuple(reversed(extra_taps)))


def _select_dilations(steps: int, kernel_size: int, block_count: int, max_ratio: int) -> tuple[int, ...]:
    """Increment the ratios of consecutive dilations in turn, while the receptive field is within `steps`."""
    ratios = [1] * (block_count - 1)
    for ratio, index in itertools.product(range(2, max_ratio + 1), range(block_count - 1)):
        candidate = [*ratios[:index], ratio, *ratios[index + 1 :]]
        if compute_receptive_field(kernel_size, _accumulate_ratios(candidate)) > steps:
            break
        ratios = candidate
    return _accumulate_ratios(ratios)


def _accumulate_ratios(ratios: Sequence[int]) -> tuple[int, ...]:
    return tuple(itertools.accumulate(ratios, operator.mul, initial=1))
