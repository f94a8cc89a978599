"""The `tcn-export` command, installed as `keras_tcn_export`."""
