"""Slicing and padding along the time axis, for static and dynamic sequence lengths.

Inside the layers, a sequence has shape `(batch, 1, rows, channels)`. TensorFlow and TFLite implement
only 2D convolutions, so this layout saves two reshapes per convolution and lets the bias and activation
fuse into it. Time is the width axis, because oneDNN vectorizes along that axis.

These functions avoid `x[...]` indexing: TensorFlow's strided slice and its gradient are ten times slower
than `ops.slice`, and XNNPACK does not support strides.
"""

from keras import ops

from keras_tcn_layers.types import TIME_AXIS, BackendTensor, Size


def is_static(*sizes: Size) -> bool:
    """Return whether all `sizes` are Python ints, rather than tensors or None."""
    return all(isinstance(size, int) for size in sizes)


def get_length(x: BackendTensor, axis: int = TIME_AXIS) -> Size:
    """Return the size of `x` along `axis`: an int if it is static, and otherwise a scalar tensor."""
    return x.shape[axis] if is_static(x.shape[axis]) else ops.shape(x)[axis]


def compute_minimum(a: Size, b: Size) -> Size:
    """Return the minimum of `a` and `b`, which is static if both are."""
    return min(a, b) if is_static(a, b) else ops.minimum(a, b)


def compute_maximum(a: Size, b: Size) -> Size:
    """Return the maximum of `a` and `b`, which is static if both are."""
    return max(a, b) if is_static(a, b) else ops.maximum(a, b)


def slice_axis(x: BackendTensor, start: Size, count: Size, axis: int = TIME_AXIS) -> BackendTensor:
    """Return the indices `start` to `start + count - 1` of `x` along `axis`. They must be in range."""
    if is_static(x.shape[axis], count) and x.shape[axis] == count:
        return x
    start_indices = [0] * len(x.shape)
    start_indices[axis] = start
    shape = [-1 if size is None else size for size in x.shape]
    shape[axis] = count
    return ops.slice(x, start_indices, shape)


def slice_padded(x: BackendTensor, start: Size, count: Size, axis: int = TIME_AXIS) -> BackendTensor:
    """Return the indices `start` to `start + count - 1` of `x` along `axis`, with zeros if out of range.

    >>> ops.convert_to_numpy(slice_padded(ops.arange(1, 4), start=-2, count=6, axis=0)).tolist()
    [0, 0, 1, 2, 3, 0]
    """
    left_padding = compute_maximum(-start, 0)
    right_padding = compute_maximum(start + count - get_length(x, axis), 0)
    if not is_static(left_padding, right_padding) or left_padding or right_padding:
        x = ops.pad(x, [(left_padding, right_padding) if i == axis else (0, 0) for i in range(len(x.shape))])
    return slice_axis(x, start + left_padding, count, axis)


def extract_frames(x: BackendTensor, count: Size, size: int, stride: int) -> BackendTensor:
    """Extract frames of consecutive rows along axis 1.

    The rows are reshaped into groups of `stride`. A frame then consists of several consecutive groups,
    of which the last may be partial, so one slice per group offset yields all frames.

    Args:
        x: A tensor of shape `(batch, rows, *row_shape)`.
        count: The number of frames.
        size: The number of rows per frame.
        stride: The number of rows between the starts of adjacent frames.

    Returns:
        A tensor of shape `(batch, count, size, *row_shape)`.

    Example:
        >>> ops.convert_to_numpy(extract_frames(ops.arange(7)[None], count=3, size=3, stride=2)).tolist()
        [[[0, 1, 2], [2, 3, 4], [4, 5, 6]]]
    """
    if is_static(count) and count == 1:
        return ops.expand_dims(slice_axis(x, 0, size, axis=1), 1)
    row_offsets = range(0, size, stride)
    group_count = count + len(row_offsets) - 1
    padded = slice_padded(x, 0, group_count * stride, axis=1)
    groups = ops.reshape(padded, (-1, group_count, stride, *x.shape[2:]))
    segments = [
        slice_axis(slice_axis(groups, group_offset, count, axis=1), 0, min(stride, size - row_offset))
        for group_offset, row_offset in enumerate(row_offsets)
    ]
    return ops.concatenate(segments, 2) if len(segments) > 1 else segments[0]


def slice_strided(
    x: BackendTensor, start: Size, count: Size, stride: int, axis: int = TIME_AXIS
) -> BackendTensor:
    """Return `count` indices of `x` along `axis`: `start`, `start + stride`, and so on.

    >>> x = ops.arange(10)[None]
    >>> ops.convert_to_numpy(slice_strided(x, start=1, count=3, stride=4, axis=1)).tolist()
    [[1, 5, 9]]
    """
    if stride == 1 or (is_static(count) and count == 1):
        return slice_axis(x, start, count, axis)
    # Reshape into groups of `stride`, and select one index per group. The offset avoids padding if possible.
    offset = min(start, stride - 1) if is_static(start) else stride - 1
    trailing_dims = x.shape[axis + 1 :]
    padded = slice_padded(x, start - offset, count * stride, axis)
    groups = ops.reshape(padded, (-1, count, stride, *trailing_dims))
    return ops.reshape(slice_axis(groups, offset, 1), (-1, *x.shape[1:axis], count, *trailing_dims))
