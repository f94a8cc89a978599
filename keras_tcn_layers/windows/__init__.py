"""Labelled recordings, and the windows that are cut from them. pandas is imported only for DataFrames."""
