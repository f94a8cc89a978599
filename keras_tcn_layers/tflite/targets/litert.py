"""The LiteRT target: phones, desktops and servers."""

import math

from keras_tcn_layers.tflite.spec.quantization import ScaleSharing
from keras_tcn_layers.tflite.targets.target import Target

LITERT = Target(
    name="LiteRT",
    modes=(None, "dynamic", "float16", "int8", "int16"),
    has_fft=True,
    supports_loops=True,
    has_fast_dilation=True,
    max_slices=48,  # A GATHER op splits XNNPACK's delegated graph into two partitions.
    baseline_sharing=ScaleSharing(),
    candidate_sharings=(ScaleSharing(max_ring_ratio=2), ScaleSharing(max_ring_ratio=1.4)),
    copy_cost=16,  # Internal state is copied four times per invocation.
    max_variable_bytes=math.inf,
    should_group_rings=True,
)
