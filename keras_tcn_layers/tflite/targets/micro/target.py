"""The TFLite Micro targets: microcontrollers."""

import math
from dataclasses import replace

from keras_tcn_layers.tflite.passes.matmul import select_matmul_ops
from keras_tcn_layers.tflite.spec.quantization import ScaleSharing
from keras_tcn_layers.tflite.targets.micro import interpreter, memory, ops
from keras_tcn_layers.tflite.targets.micro.conv_passes import (
    convert_reductions_to_pools,
    crop_unread_rows,
    remove_dilations,
    rescale_means,
)
from keras_tcn_layers.tflite.targets.micro.fusion_passes import fold_biases, split_halves
from keras_tcn_layers.tflite.targets.micro.gate_passes import widen_gates
from keras_tcn_layers.tflite.targets.micro.rank_passes import remove_reshapes
from keras_tcn_layers.tflite.targets.micro.substitution_passes import (
    convert_strided_slices,
    fold_dequantization,
)
from keras_tcn_layers.tflite.targets.target import Target

MICRO = Target(
    name="TFLite Micro",
    modes=(None, "int8", "int16"),
    find_unsupported_op=ops.find_unsupported_op,
    passes=(
        remove_dilations,
        crop_unread_rows,
        convert_reductions_to_pools,
        convert_strided_slices,
        fold_biases,
    ),
    # FULLY_CONNECTED loses no accuracy in float. Only int8 has too few quantization steps for a pooled mean.
    passes_by_mode={None: (select_matmul_ops,), "int8": (rescale_means,)},
    final_passes=(split_halves, widen_gates, fold_dequantization),
    rank_pass=remove_reshapes,
    has_fft=False,
    supports_loops=False,
    has_fast_dilation=False,  # The optimized kernels do not support dilation.
    max_slices=3,  # Every op allocates RAM in the arena.
    max_slices_by_mode={"int16": math.inf},  # GATHER has no int16 kernel.
    baseline_sharing=ScaleSharing(max_filter_ratio=1),
    candidate_sharings=(ScaleSharing(max_filter_ratio=math.inf), ScaleSharing(max_filter_ratio=2)),
    copy_cost=1,
    max_variable_bytes=4096,
    should_group_rings=False,
    memory_model=memory.estimate_resources,
    default_ram=64_000,
    open_interpreter=interpreter.open_if_installed,
)

# Without Arm's DSP instructions, CMSIS-NN's int16 FULLY_CONNECTED multiplies in 64 bits, and its CONV_2D in
# 32 bits. The baseline sharing keeps the convolutions.
MICRO_NO_DSP = replace(
    MICRO, candidate_sharings=tuple(replace(sharing, modes=("int8",)) for sharing in MICRO.candidate_sharings)
)
