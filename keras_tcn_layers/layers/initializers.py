"""The initial kernel scales of a TCN.

The reference implementation draws each kernel uniformly within ±1/√fan_in. A residual branch then has
one sixth of the RMS of its shortcut, and the oldest steps, which pass through many branches, barely
affect the output. He initialization preserves them, but amplifies the signal in every block. So the
branches get large initial kernels, and the first block attenuates its input by the gain of the stack.
"""

import math

from keras import initializers

# Multipliers of the initial kernels of a block: first convolution, second convolution, shortcut.
type Scales = tuple[float, float, float]
UNSCALED = (1.0, 1.0, 1.0)

# The scale of He initialization for ReLU, relative to the reference implementation.
_HE_SCALE = math.sqrt(6)
# The RMS of a residual branch, relative to the input of its block.
_MAX_BRANCH_RATIO = 1.1
# The gain of the stack. To offset more, the first block's weights would be as small as one optimizer step.
_MAX_GAIN = 40.0
# The gain of the stack if the first block cannot attenuate its input.
_MAX_UNCOMPENSATED_GAIN = 3.0
# A fitted stack attenuates its input as if it had at least this many blocks. With the larger first kernels of
# two or three blocks, it is less accurate on short windows than the deeper stack of doubling dilations.
_MIN_EXACT_FIT_DEPTH = 4


def make_default_initializer(scale: float = 1) -> initializers.Initializer:
    """Return an initializer that is uniform within `±scale / sqrt(fan_in)`."""
    return initializers.VarianceScaling(scale**2 / 3, "fan_in", "uniform")


def compute_initial_scales(
    block_count: int, dropout: float, has_projection: bool, is_exact_fit: bool = False
) -> list[Scales]:
    """Compute the initial kernel scales of each block, relative to the reference implementation.

    If a branch has `b` times the RMS of its shortcut, the block multiplies the mean square by about
    `1 + 0.8 b + b²`. The cross term arises because both are non-negative.

    Args:
        block_count: The number of blocks in all stacks.
        dropout: The dropout rate after each convolution.
        has_projection: Whether the shortcut of the first block has a kernel. An identity shortcut
            cannot attenuate the input.
        is_exact_fit: Whether the blocks follow the schedule of `dilations="fit"`.

    Returns:
        The `Scales` of each block.

    Example:
        >>> scales = compute_initial_scales(2, dropout=0, has_projection=True)
        >>> [tuple(round(scale, 2) for scale in block) for block in scales]
        [(0.83, 2.57, 0.79), (2.57, 2.57, 2.45)]
    """
    max_gain = _MAX_GAIN if has_projection else _MAX_UNCOMPENSATED_GAIN
    max_block_growth = max_gain ** (2 / block_count)
    # The positive root of 1 + 0.8 b + b² = max_block_growth.
    branch_ratio = min(_MAX_BRANCH_RATIO, math.sqrt(max_block_growth - 0.84) - 0.4)
    depth = max(block_count, _MIN_EXACT_FIT_DEPTH) if is_exact_fit else block_count
    attenuation = (1 + 0.8 * branch_ratio + branch_ratio**2) ** (-depth / 2) if has_projection else 1.0
    conv_scale = _HE_SCALE * math.sqrt(branch_ratio * (1 - dropout))
    first_scales = (conv_scale * attenuation, conv_scale, _HE_SCALE * attenuation)
    return [first_scales] + [(conv_scale, conv_scale, _HE_SCALE)] * (block_count - 1)
