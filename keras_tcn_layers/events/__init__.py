"""Scoring a trigger's events against labels, and tuning the trigger's settings."""
