"""Generation of the C and Java sources that run a TFLite model on a device."""
