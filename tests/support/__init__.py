"""Helpers, models and oracles that several test modules share."""
