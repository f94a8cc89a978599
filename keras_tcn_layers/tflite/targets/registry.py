"""The export targets, keyed by the value of the `target` argument."""

from keras_tcn_layers.tflite.targets.litert import LITERT
from keras_tcn_layers.tflite.targets.micro.target import MICRO, MICRO_NO_DSP

TARGETS = {"litert": LITERT, "micro": MICRO, "micro-no-dsp": MICRO_NO_DSP}
