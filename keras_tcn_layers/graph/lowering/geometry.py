"""The output length and padding of a convolution or pooling along one axis."""

from dataclasses import dataclass

from keras import layers


@dataclass(frozen=True)
class AxisGeometry:
    """A window that slides along one axis, with Keras's padding rules.

    On 10 elements, a "same" window of size 5 and stride 2 has 5 outputs. They read 13 elements, so 3 are
    padding: 1 on the left and 2 on the right.

    >>> axis = AxisGeometry(length=10, size=5, stride=2, dilation=1, padding="same")
    >>> axis.output_length, axis.padded_length, axis.left_padding
    (5, 13, 1)

    Attributes:
        length: Number of input elements.
        size: Number of taps.
        stride: Number of elements between consecutive outputs.
        dilation: Number of elements between consecutive taps.
        padding: "valid", "same" or "causal".
    """

    length: int
    size: int
    stride: int
    dilation: int
    padding: str

    @classmethod
    def from_layer(cls, layer: layers.Layer, axis: int, length: int) -> AxisGeometry:
        """Return the geometry of a convolution or pooling layer along one axis.

        Args:
            layer: The layer.
            axis: Index of the spatial axis: 0 for time, 1 for the second axis of a 2-D layer.
            length: Input size on that axis.
        """
        sizes = getattr(layer, "kernel_size", None) or layer.pool_size
        dilations = getattr(layer, "dilation_rate", (1, 1))
        return cls(length, sizes[axis], layer.strides[axis], dilations[axis], layer.padding)

    @property
    def span(self) -> int:
        """The distance from the first tap to the last."""
        return (self.size - 1) * self.dilation

    @property
    def output_length(self) -> int:
        """The number of outputs."""
        position_count = self.length - self.span if self.padding == "valid" else self.length
        return (position_count - 1) // self.stride + 1

    @property
    def padded_length(self) -> int:
        """The number of elements from the first that is read to the last, including padding."""
        return (self.output_length - 1) * self.stride + self.span + 1

    @property
    def left_padding(self) -> int:
        """The number of zeros before the first element."""
        same_padding = max(self.padded_length - self.length, 0) // 2
        return {"valid": 0, "causal": self.span, "same": same_padding}[self.padding]
