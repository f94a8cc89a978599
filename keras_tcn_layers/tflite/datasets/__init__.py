"""Loading, validation and splitting of calibration and validation data."""
