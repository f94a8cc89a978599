"""Analysis of a Keras model as a dataflow graph over time.

1. `keras_graph` flattens a model into a list of layer calls (`KerasGraph`).
2. `shape_inference` determines the window length, and which tensors have a time axis.
3. `lowering` converts each call to `nodes`, which declare the input rows that each output row reads.
4. `temporal_graph` runs steps 2 and 3. Its `TemporalGraph` is the input of streams and of the exporter.

`layer_traits`, `affine`, `audio`, `forecast_calls` and `forecast_outputs` answer queries about calls.

A *sample* is one time step of the model's input. A *row* is one time step of any tensor; after a strided
layer, consecutive rows are several samples apart. A *window* is the sequence that one model call receives.
"""
