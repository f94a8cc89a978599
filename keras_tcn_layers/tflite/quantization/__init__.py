"""Post-training quantization of a converted float graph, following TFLite's quantization specification.

TensorFlow's quantizer has no public API to keep selected input and output ops in float, to share a scale
between a ring buffer's input and output, or to exclude a stream's warm-up from calibration.
`integer.to_integers` lists the steps in order.
"""
