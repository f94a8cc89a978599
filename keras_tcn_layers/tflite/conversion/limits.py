"""Limits on the size of a plan, which are checked before it is converted."""

import math

from keras_tcn_layers.errors import ExportError
from keras_tcn_layers.streaming.plan import Plan
from keras_tcn_layers.streaming.planner import check_repeats
from keras_tcn_layers.tflite.conversion.prepare import MAX_TENSOR_SIZE
from keras_tcn_layers.tflite.options import ExportOptions

# The limit on the multiply-accumulates of one warm-up. Verifying a stream costs a few times as much.
_MAX_WARMUP_MACS = 2**40


def count_largest_tensor(plan: Plan, options: ExportOptions) -> int:
    """Return the element count of the largest tensor in one call of `plan`, batched as in `options`."""
    return options.batch_size * options.windows_per_call * max(map(plan.count_values, plan.computed_rows))


def validate_plan_size(plan: Plan, options: ExportOptions, warmup: int) -> None:
    """Validate that `plan` is small enough to convert and to verify.

    Args:
        plan: The execution plan.
        options: The export options, which set the batch size and the windows per call.
        warmup: The number of windows in the stream's warm-up.

    Raises:
        ExportError: If the size of a tensor or the warm-up cost exceeds its limit.
        ValueError: If one call would unroll too many recurrent steps or windows.
    """
    check_repeats(plan, options.windows_per_call)
    if (value_count := count_largest_tensor(plan, options)) > MAX_TENSOR_SIZE:
        raise ExportError(
            f"The largest tensor of a call would contain {value_count:,} values, which exceeds the limit of "
            f"{MAX_TENSOR_SIZE:,}. Use a smaller `chunk` or batch size."
        )
    macs_per_call = options.batch_size * (
        plan.op_count + 16 * sum(map(plan.count_values, plan.computed_rows))
    )
    warmup_macs = macs_per_call * warmup
    if warmup_macs > _MAX_WARMUP_MACS:
        min_every = options.every * 2 ** math.ceil(math.log2(warmup_macs / _MAX_WARMUP_MACS))
        raise ExportError(
            "Each call of this stream processes much of its window, so the warm-up needed to verify the "
            f"TFLite model would cost {warmup_macs:.1e} multiply-accumulates, which exceeds the limit of "
            f"{_MAX_WARMUP_MACS:.1e}. Pass every={min_every} or more, or export a window model "
            "(streaming=False)."
        )
