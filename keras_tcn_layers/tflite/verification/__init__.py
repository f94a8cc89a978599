"""Comparison of a TFLite model with the user's Keras model. Start at `verifier.py`."""
