"""Loading of saved models from Keras 2, Keras 3 and keras-tcn.

`readers` extracts a config and the stored weights from a file. `configs`, `input_shape` and `keras_tcn`
validate and convert the config, `keras_2` or Keras builds the model, and `weights` assigns the weights.
`load` runs these steps. Their error messages continue the prefix "Cannot load 'path': " that it adds.
"""
