"""Regularly spaced sets of time steps, which specify the steps that a layer computes."""

import math
from dataclasses import dataclass

from keras_tcn_layers.schedules.receptive_field import KernelExtent


@dataclass(frozen=True)
class StepGrid:
    """Regularly spaced time steps around an anchor step.

    The anchor is the step whose output is requested, usually the last. A grid is relative to it, and
    therefore independent of the sequence length.

    Attributes:
        spacing: The number of time steps between adjacent grid steps. 0 selects only the anchor.
        left_context: The maximum distance before the anchor, or `math.inf` if it is unbounded.
        right_context: The maximum distance after the anchor.
    """

    spacing: int
    left_context: float = 0
    right_context: int = 0

    def get_input_grid(self, extent: KernelExtent) -> StepGrid:
        """Return the input steps that a convolution with `extent` reads to compute this grid.

        Outputs at the lags 0, 4 and 8, with taps at the lags 0, 2 and 4, read every second step up to
        lag 12:

        >>> extent = KernelExtent.from_padding(taps=3, dilation=2, padding="causal")
        >>> StepGrid(4, left_context=8).get_input_grid(extent)
        StepGrid(spacing=2, left_context=12, right_context=0)
        """
        if extent.taps == 1:
            return self
        return StepGrid(
            math.gcd(self.spacing, extent.dilation, extent.left_context),
            self.left_context + extent.left_context,
            self.right_context + extent.right_context,
        )


ANCHOR = StepGrid(0)
EVERY_STEP = StepGrid(1, math.inf)
