"""The Keras layers. They run on every Keras backend and do not depend on TFLite."""
