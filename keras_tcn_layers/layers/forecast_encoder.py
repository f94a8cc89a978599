"""The encoder of `Forecaster`."""

from collections.abc import MutableMapping
from typing import Any, override

from keras_tcn_layers.layers.tcn import TCN


class ForecastEncoder(TCN):
    """A `TCN` that also reports weights that were saved with another layout version of its `Forecaster`.

    Keras shows only the first error of a load, and each layer can read only its own entries. The parent
    knows the saved layout version and this layer the saved dilations, so this layer names both.
    """

    _rejected_version: int | None = None

    def reject_next_load(self, saved_version: int) -> None:
        """Make the next `load_own_variables` raise an error that asks for `layout_version=saved_version`."""
        self._rejected_version = saved_version

    @override
    def load_own_variables(self, store: MutableMapping[str, Any]) -> None:
        saved_version = self._rejected_version
        self._rejected_version = None
        if saved_version is None:
            super().load_own_variables(store)
            return
        cause = "The weights were saved by a `Forecaster` with a different layout version."
        argument = f"layout_version={saved_version}"
        try:
            super().load_own_variables(store)
        except ValueError as error:
            # That message ends with the arguments to pass.
            raise ValueError(f"{cause} {str(error).removesuffix('.')}, {argument}.") from None
        raise ValueError(f"{cause} Pass {argument}.")
