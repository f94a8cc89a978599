"""Conversion of a Keras model to a float TFLite graph."""
