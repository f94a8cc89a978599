"""Target-independent graph passes. Each returns a new graph that computes the same outputs."""
