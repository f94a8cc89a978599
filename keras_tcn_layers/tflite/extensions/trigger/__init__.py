"""Export of a `Trigger`. Start at `extension.py`."""
