"""Incremental inference: planning which rows to compute and which to cache, and executing the plan."""
