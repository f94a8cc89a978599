"""Evaluation of a forecasting model at every origin of held-out recordings."""
