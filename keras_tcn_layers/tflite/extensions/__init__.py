"""The exporter's features that apply to some models only: audio, forecasts and triggers."""
