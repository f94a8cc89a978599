"""TFLite Micro: its ops, graph passes, memory and instruction estimates, and interpreter."""
