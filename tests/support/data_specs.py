"""Hand-built input specifications, for testing the exporter's data stages without a model."""

import numpy as np

from keras_tcn_layers.graph.affine import Affine
from keras_tcn_layers.tflite.spec.data_spec import DataSpec, InputSpec


def make_data_spec(window, feature_count, padding=None):
    """Return the specification of a window model with one float input."""
    input_spec = InputSpec(
        name="x",
        shape=(feature_count,),
        has_time_axis=True,
        dtype=np.dtype("float32"),
        is_integer=False,
        vocabulary_size=None,
        embedding_size=None,
        padding=padding,
        scaling=Affine.from_parameters(),
    )
    return DataSpec(
        inputs=(input_spec,),
        has_dict_inputs=False,
        batch_size=1,
        window=window,
        chunk=None,
        every=1,
        warmup=0,
        receptive_field=1,
        frame_step=1,
        sample_rate=None,
    )
