"""Dilation schedules and their receptive fields."""
