"""Temporal convolutional networks for Keras 3, with streaming and verified TFLite export."""

import importlib
from typing import TYPE_CHECKING, Any

from keras_tcn_layers.backtesting.backtest import backtest_forecasts
from keras_tcn_layers.errors import ExportError
from keras_tcn_layers.events.evaluation import evaluate_events
from keras_tcn_layers.events.scoring import score_events
from keras_tcn_layers.events.tuning import tune_trigger
from keras_tcn_layers.importers.load import from_keras_tcn
from keras_tcn_layers.inspection.effective_receptive_field import effective_receptive_field
from keras_tcn_layers.inspection.plots import plot_effective_receptive_field, plot_receptive_field
from keras_tcn_layers.layers.background_noise import BackgroundNoise
from keras_tcn_layers.layers.forecaster import Forecaster
from keras_tcn_layers.layers.log_mel import LogMel
from keras_tcn_layers.layers.random_gain import RandomGain
from keras_tcn_layers.layers.random_rotation_3d import RandomRotation3D
from keras_tcn_layers.layers.residual_block import ResidualBlock
from keras_tcn_layers.layers.tcn import TCN
from keras_tcn_layers.layers.weight_norm_conv1d import WeightNormConv1D
from keras_tcn_layers.runtime import TFLiteModel, Trigger
from keras_tcn_layers.schedules.receptive_field import dilations_for
from keras_tcn_layers.streaming.stream import Stream
from keras_tcn_layers.windows.clips import concatenate_clips
from keras_tcn_layers.windows.sliding import make_windows

if TYPE_CHECKING:
    from keras_tcn_layers.io.recordings import read_recordings
    from keras_tcn_layers.tflite.export import export_tflite

__version__ = "0.5.0"
__all__ = [
    "TCN",
    "BackgroundNoise",
    "ExportError",
    "Forecaster",
    "LogMel",
    "RandomGain",
    "RandomRotation3D",
    "ResidualBlock",
    "Stream",
    "TFLiteModel",
    "Trigger",
    "WeightNormConv1D",
    "backtest_forecasts",
    "concatenate_clips",
    "dilations_for",
    "effective_receptive_field",
    "evaluate_events",
    "export_tflite",
    "from_keras_tcn",
    "make_windows",
    "plot_effective_receptive_field",
    "plot_receptive_field",
    "read_recordings",
    "score_events",
    "tune_trigger",
]
# Imported on first use: the exporter loads TensorFlow on any backend, and the reader loads pandas.
_LAZY_MODULES = {"export_tflite": "tflite.export", "read_recordings": "io.recordings"}


def __getattr__(name: str) -> Any:
    if name in _LAZY_MODULES:
        return getattr(importlib.import_module(f"{__name__}.{_LAZY_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
