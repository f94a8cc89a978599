"""A typed intermediate representation of TFLite graphs. Only `flatbuffer.py` depends on the schema."""
