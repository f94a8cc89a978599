"""Readers for audio files and CSV logs. Importing these modules imports pandas."""
