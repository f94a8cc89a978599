"""Summaries and plots of a TCN's blocks, receptive field and effective receptive field."""
