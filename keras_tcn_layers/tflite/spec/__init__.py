"""Descriptions of a TFLite model: its inputs, outputs, state, quantization and metadata."""
