"""Assembly of a graph into the bytes and metadata of a TFLite model."""
