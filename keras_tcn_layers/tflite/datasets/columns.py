"""Assignment of a table's columns to a model's inputs."""

import re
from collections.abc import Sequence

from keras_tcn_layers.errors import ExportError
from keras_tcn_layers.tflite.spec.data_spec import DataSpec, InputSpec


def order_columns(data_spec: DataSpec, names: Sequence[str]) -> list[str]:
    """Return the column `names` grouped by input, in the order of the model's inputs.

    A column belongs to an input if its name equals or starts with the input's name, or has the form
    "input=column". Columns that match no input are assigned by position, unless the model has dict inputs,
    which Keras sorts by key.

    Args:
        data_spec: The model's inputs.
        names: One name for each feature.

    Returns:
        The reordered names, without any "input=" prefix.

    Raises:
        ExportError: If `names` has the wrong length, or the assignment is ambiguous.
    """
    inputs = data_spec.table_inputs
    feature_count = sum(spec.width for spec in inputs)
    if len(names) != feature_count:
        raise ExportError(
            f"`columns` must name the model's {feature_count} features in order. Received: {list(names)}. "
            "Omit timestamp and label columns."
        )
    if len(inputs) == 1:
        return list(names)

    matches = [_match_input(name, inputs) for name in names]
    inputs_by_position = [spec for spec in inputs for _ in range(spec.width)]
    is_in_order = all(
        matched_input in (None, spec)
        for (_, matched_input), spec in zip(matches, inputs_by_position, strict=True)
    )
    if is_in_order and not data_spec.has_dict_inputs:
        return [column for column, _ in matches]

    # If exactly one input has no matching column, it receives all the unmatched columns.
    matched_inputs = {matched_input for _, matched_input in matches}
    unmatched_inputs = [spec for spec in inputs if spec not in matched_inputs]
    default_input = unmatched_inputs[0] if len(unmatched_inputs) == 1 else None
    columns_by_input = [
        [column for column, matched_input in matches if (matched_input or default_input) is spec]
        for spec in inputs
    ]
    if [len(columns) for columns in columns_by_input] != [spec.width for spec in inputs]:
        input_widths = ", ".join(f"'{spec.name}' ({spec.width})" for spec in inputs)
        raise ExportError(
            f"The assignment of the columns {list(names)} to the inputs {input_widths} is ambiguous. Name "
            f"each column after its input, or write it in `columns` as '{inputs[0].name}=column'."
        )
    return [column for columns in columns_by_input for column in columns]


def _match_input(name: str, inputs: Sequence[InputSpec]) -> tuple[str, InputSpec | None]:
    """Return `name` without any "input=" prefix, and the one of `inputs` that it refers to, or None."""
    for spec in sorted(inputs, key=lambda spec: -len(spec.name)):
        if name.startswith(f"{spec.name}="):
            return name.removeprefix(f"{spec.name}="), spec
        # No letter may follow the input's name: "acc" matches "acc_x" and "acc1", but not "accent".
        if re.match(rf"{re.escape(spec.name)}(?![^\W\d_])", name, re.IGNORECASE):
            return name, spec
    return name, None
