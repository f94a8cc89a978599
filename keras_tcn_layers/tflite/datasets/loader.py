"""Loading of a model's inputs, labels and sample weights from arrays, tables, datasets and files."""

import itertools
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TextIO

import numpy as np
import pandas as pd

from keras_tcn_layers.errors import ExportError, issue_warning
from keras_tcn_layers.io.audio import SAMPLE_RATE_KEY, check_audio_rate, resample_audio
from keras_tcn_layers.io.gaps import find_gap_rows
from keras_tcn_layers.io.pieces import FILE_ROW_COUNT_KEY
from keras_tcn_layers.io.recordings import ARRAY_SUFFIXES, find_files, is_path, read_tables
from keras_tcn_layers.io.table import RESAMPLED_LOG_KEY, Table
from keras_tcn_layers.runtime import Arrays
from keras_tcn_layers.tflite.datasets.columns import order_columns
from keras_tcn_layers.tflite.datasets.future_inputs import (
    add_future_inputs,
    contains_input,
    remove_future_inputs,
)
from keras_tcn_layers.tflite.datasets.gaps import split_at_gaps
from keras_tcn_layers.tflite.datasets.padding import pad_short_recordings
from keras_tcn_layers.tflite.datasets.segments import Recordings, RecordingSource, SourceMap
from keras_tcn_layers.tflite.spec.data_spec import DataSpec, InputSpec

# A dataset may be infinite, and more data than this does not improve the quantization ranges.
_MAX_ITEMS = 100_000
_MAX_VALUES = 2**26
# Prefixes of the keys that identify the arrays in a dict or an .npz file.
_INPUT_KEYS = ("x", "arr_0")
LABEL_KEYS = ("y", "label", "target", "arr_1")
_WEIGHT_KEYS = ("sample_weight", "weight", "w_", "arr_2")


@dataclass(frozen=True)
class LabelledData:
    """Recordings with optional labels and sample weights.

    Attributes:
        recordings: The model's inputs.
        labels: The labels of each item of the data, in the user's format. See `align_labels`.
        weights: The sample weights of each item, in the user's format.
    """

    recordings: Recordings
    labels: Sequence[object] = ()
    weights: Sequence[object] = ()


@dataclass(frozen=True)
class DatasetLoader:
    """Loads the `calibration` or `validation` argument of an export.

    An *item* is an array, a dict or a tuple `(x, y, weights)` with values for every input of the model. It
    contains one row, one window, one recording, or a batch of them.

    Attributes:
        data_spec: The inputs and window of the model.
        argument_name: The name of the argument, for messages.
        columns: The feature names, in the order of the model's inputs.
        progress_stream: Where to draw progress bars, or None to draw none.
        sample_rate: The rate in Hz that the time column of a table must agree with, and that audio is
            resampled to.
        skip_missing_rows: Whether to split recordings at NaN, which is otherwise an error.
    """

    data_spec: DataSpec
    argument_name: str
    columns: Sequence[str] | None = None
    progress_stream: TextIO | None = None
    sample_rate: float | None = None
    skip_missing_rows: bool = False

    def load_data(self, data: object) -> LabelledData:
        """Load `data`, and pad any recordings that are shorter than the window.

        Args:
            data: An item, a DataFrame, a path or glob, a list or dataset of them, or a function that returns
                one of these.

        Returns:
            The recordings, with any labels and sample weights.

        Raises:
            ExportError: If `data` cannot be read, or does not match the model's inputs.
        """
        try:
            dataset = self._load_inputs(data() if callable(data) else data)
        except ValueError as error:  # The `io` package is also used in training, so it raises `ValueError`.
            raise ExportError(str(error)) from None
        padded = pad_short_recordings(dataset.recordings, self.argument_name, has_labels=bool(dataset.labels))
        return replace(dataset, recordings=padded)

    def _load_inputs(self, data: object) -> LabelledData:
        """Load `data`. If it omits the model's future covariates, derive them from its recordings."""
        future_spec = next((spec for spec in self.data_spec.inputs if spec.future_source), None)
        if future_spec is None:
            return self._load_source(data)
        first_items = data
        if (
            isinstance(data, Iterable)
            and not isinstance(data, Mapping | Sequence)
            and not hasattr(data, "shape")
        ):
            items = iter(data)
            first_items = list(itertools.islice(items, 1))
            data = itertools.chain(first_items, items)
        if contains_input(first_items, future_spec):
            return self._load_source(data)
        dataset = replace(self, data_spec=remove_future_inputs(self.data_spec))._load_source(data)
        return replace(
            dataset, recordings=add_future_inputs(dataset.recordings, self.data_spec, self.argument_name)
        )

    def _load_source(self, data: object) -> LabelledData:
        """Detect the format of `data`, and load it."""
        if isinstance(data, Mapping) and self._is_tables_by_path(data):
            return self._load_tables(Table(f"'{name}'", frame) for name, frame in data.items())
        if isinstance(data, pd.DataFrame):
            return self._load_tables([Table("the DataFrame", data)])
        if is_path(data) or (isinstance(data, list | tuple) and data and all(map(is_path, data))):
            return self._load_files(find_files(data, ARRAY_SUFFIXES))
        if isinstance(data, tuple) and len(data) in (2, 3) and self._is_recordings(data[0]):
            labels, weights = ([] if values is None else [values] for values in (*data, None)[1:3])
            return replace(self._load_source(data[0]), labels=labels, weights=weights)
        if self._is_single_item(data):
            return self._load_items([data], merge_items=False)
        if isinstance(data, list) and data and all(isinstance(x, pd.DataFrame) for x in data):
            return self._load_tables(Table(f"DataFrame {index}", frame) for index, frame in enumerate(data))
        if not isinstance(data, Iterable):
            raise ValueError(
                f"`{self.argument_name}` must be an array, a DataFrame, a dict of arrays, a list or dataset "
                f"of them, or a file, directory or glob. Received: {type(data).__name__}."
            )
        return self._load_items(data, merge_items=True, allow_row_batches=not isinstance(data, list | tuple))

    def _is_tables_by_path(self, data: Mapping[object, object]) -> bool:
        """Return whether `data` maps paths to tables, as from `read_recordings`, and not input names."""
        has_only_tables = bool(data) and all(isinstance(x, pd.DataFrame) for x in data.values())
        return has_only_tables and not {spec.name for spec in self.data_spec.inputs} <= set(data)

    def _is_recordings(self, x: object) -> bool:
        """Return whether `x` of a pair `(x, y)` is files, tables or a list of recordings, not one item."""
        if isinstance(x, Mapping):
            return any(isinstance(value, pd.DataFrame) for value in x.values())
        if isinstance(x, list) and x and not self._is_single_item(x):
            return is_path(x[0]) or hasattr(x[0], "shape")
        return is_path(x) or isinstance(x, pd.DataFrame)

    def _is_single_item(self, data: object) -> bool:
        """Return whether `data` is one item, and not a collection of items or tables."""
        inputs = self.data_spec.inputs
        if isinstance(data, list) and 1 < len(inputs) == len(data) and hasattr(data[0], "shape"):
            # The list has one array per input, unless each element is a table with the columns of all inputs.
            return not all(
                isinstance(x, pd.DataFrame) and x.shape[1] > spec.width
                for x, spec in zip(data, inputs, strict=True)
            )
        return (
            (isinstance(data, tuple) and len(data) <= 3)
            or isinstance(data, Mapping)
            or hasattr(data, "__array__")
        )

    def _load_files(self, paths: list[Path]) -> LabelledData:
        """Load `paths`, which must be either all NumPy files or all logs and audio files."""
        suffixes = {path.suffix.lower() for path in paths}
        if suffixes <= set(ARRAY_SUFFIXES):
            return self._load_items(map(_load_numpy_file, paths), merge_items=False)
        if not suffixes.isdisjoint(ARRAY_SUFFIXES):
            raise ValueError(
                f"`{self.argument_name}` matches both logs and NumPy files. Pass files of only one type."
            )
        feature_count = sum(spec.width for spec in self.data_spec.table_inputs)
        return self._load_tables(read_tables(paths, self.columns, self.progress_stream, feature_count))

    def _load_tables(self, tables: Iterable[Table]) -> LabelledData:
        """Load each of `tables` as one recording per run without a gap, dividing its columns among inputs."""
        data_spec = self.data_spec
        static_inputs = [spec for spec in data_spec.inputs if spec not in data_spec.table_inputs]
        if static_inputs:
            raise ValueError(
                f"Input '{static_inputs[0].name}' has no time axis, so it cannot be read from a table of "
                f"steps. Pass the arrays of `{self.argument_name}` by name, in a dict or .npz file."
            )
        column_ends = np.cumsum([spec.width for spec in data_spec.inputs])
        feature_count = int(column_ends[-1])
        columns = self.columns
        sample_rate = self.sample_rate or data_spec.sample_rate
        first_audio: Table | None = None
        batches = []
        sources = []
        source_lengths = []
        gap_rows = []
        is_piece = []
        for table in tables:
            if table.is_audio and feature_count == 1 and len(table.names) > 1 and not self.columns:
                table = table.to_mono()
            if table.is_audio and sample_rate is None:
                first_audio = first_audio or table
                expected_rate = first_audio.cells.attrs[SAMPLE_RATE_KEY]
                check_audio_rate(table.origin, table.cells, expected_rate, first_audio.origin)
            if table.lines is None:
                table.check_order()
            if columns is None:
                columns = self._infer_columns(table, feature_count)
            values, table_gap_rows = self._read_values(table, columns, sample_rate)
            source_lengths.append(len(table.cells))
            gap_rows.append(table_gap_rows)
            is_piece.append(len(table.cells) < table.cells.attrs.get(FILE_ROW_COUNT_KEY, 0))
            batch = []
            for x, spec in zip(np.split(values, column_ends[:-1], 1), data_spec.inputs, strict=True):
                rows = x.reshape(len(x), *spec.shape)
                batch.append(rows[None] if spec.has_time_axis else rows)
            batches.append(batch)
            sources.append(RecordingSource(table.origin, table.lines))
        recordings = replace(Recordings.from_batches(data_spec, batches), columns=columns)
        if not data_spec.inputs[0].has_time_axis:
            return LabelledData(recordings)
        recordings = replace(recordings, sources=sources)
        if (recordings.lengths != source_lengths).any():
            source_map = SourceMap.from_lengths(np.array(source_lengths), recordings.lengths)
            recordings = replace(recordings, source_map=source_map)
        all_gap_rows = np.concatenate([x + y for x, y in zip(recordings.offsets, gap_rows, strict=True)])
        return LabelledData(split_at_gaps(recordings, self.argument_name, all_gap_rows, np.array(is_piece)))

    def _read_values(
        self, table: Table, columns: Sequence[str] | None, sample_rate: float | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the `columns` of `table` at `sample_rate`, and the indices of the rows that follow a gap."""
        if not table.is_audio:
            table.check_sample_rate(sample_rate)
        features = table.select_columns(columns) if columns else table
        # A resampled log represents its long gaps as rows of NaN.
        values = features.to_array(self.skip_missing_rows or RESAMPLED_LOG_KEY in table.cells.attrs)
        gap_rows = find_gap_rows(table)
        if table.is_audio and sample_rate:
            values = resample_audio(table.origin, features.cells, sample_rate).to_numpy("float32")
            gap_rows = gap_rows * len(values) // len(table.cells)
        return values, gap_rows

    def _infer_columns(self, table: Table, feature_count: int) -> list[str] | None:
        """Return the feature names of `table`, which must have exactly `feature_count` columns.

        Later tables are read by these names. The result is None for audio, or a table without a header.
        """
        if len(table.names) != feature_count or "" in table.names:
            raise ValueError(
                f"The model has {feature_count} features, but {table.origin} has the columns {table.names}. "
                "Pass the feature names in the model's order as `columns` (--columns a,b,c)."
            )
        columns = order_columns(self.data_spec, table.names)
        return columns if table.has_names and not table.is_audio else None

    def _load_items(
        self, items: Iterable[object], merge_items: bool, allow_row_batches: bool = False
    ) -> LabelledData:
        """Load `items`, with any labels and sample weights.

        Args:
            items: The items to load.
            merge_items: Whether they are the elements of a list or dataset, so that each may be a single
                row or window.
            allow_row_batches: Whether they may be consecutive batches of one recording's rows.
        """
        item_arrays: list[Arrays] = []
        labels = []
        weights = []
        value_count = 0
        may_be_infinite = merge_items and not isinstance(items, list | tuple)
        for item in items:
            if may_be_infinite and (len(item_arrays) == _MAX_ITEMS or value_count > _MAX_VALUES):
                issue_warning(
                    f"Only the first {len(item_arrays):,} items of `{self.argument_name}` were read "
                    f"({value_count:,} values). Shuffle the dataset so that they cover every class, or pass "
                    "a list."
                )
                break
            arrays, item_labels, item_weights = self._unpack_item(item)
            item_arrays.append(arrays)
            labels.append(item_labels)
            weights.append(item_weights)
            value_count += sum(x.size for x in arrays)
        if not item_arrays:
            raise ValueError(f"`{self.argument_name}` is empty. Pass training windows or recordings.")
        if merge_items:
            item_arrays = self._merge_items(item_arrays, allow_row_batches)
        recordings = Recordings.from_batches(
            self.data_spec, [self._as_batch(arrays) for arrays in item_arrays]
        )
        if self.skip_missing_rows and labels[0] is None:
            recordings = split_at_gaps(recordings, self.argument_name)
        return LabelledData(
            replace(recordings, columns=self.columns),
            self._require_all_or_none(labels, "labels"),
            self._require_all_or_none(weights, "sample weights"),
        )

    def _require_all_or_none(self, values: list[object], description: str) -> list[object]:
        """Return the `values` of all items, or an empty list if all are None."""
        missing_indices = [index for index, value in enumerate(values) if value is None]
        if 0 < len(missing_indices) < len(values):
            raise ValueError(
                f"Item {missing_indices[0]} of `{self.argument_name}` has no {description}, but other items "
                "do. Pass them for every item or for none."
            )
        return [] if missing_indices else values

    def _merge_items(self, items: list[Arrays], allow_row_batches: bool) -> list[Arrays]:
        """Stack `items` if they are rows or windows of one shape. Recordings and batches stay separate.

        With `allow_row_batches`, equally long items followed by a shorter one, as from `Dataset.batch`, are
        concatenated into one recording.
        """
        inputs = self.data_spec.inputs
        arrays_by_input = list(zip(*items, strict=True))
        has_batch_axis = any(
            x.ndim == 1 + spec.has_time_axis + len(spec.shape)
            for x, spec in zip(items[0], inputs, strict=True)
        )
        if not has_batch_axis and all(len({x.shape for x in arrays}) == 1 for arrays in arrays_by_input):
            return [[np.stack(arrays) for arrays in arrays_by_input]]
        for spec, arrays in zip(inputs, arrays_by_input, strict=True):
            feature_shapes = {x.shape[x.ndim - len(spec.shape) :] for x in arrays if x.ndim > 1}
            if len(feature_shapes) > 1:
                raise ValueError(
                    f"The items of `{self.argument_name}` for input '{spec.name}' differ in shape. Pass "
                    "windows or recordings with the same features."
                )
        lengths = [len(item[0]) for item in items]
        is_row_batches = allow_row_batches and len(set(lengths[:-1])) == 1 and lengths[-1] < lengths[0]
        if is_row_batches and not has_batch_axis and all(spec.has_time_axis for spec in inputs):
            return [[np.concatenate(arrays) for arrays in arrays_by_input]]
        return items

    def _unpack_item(self, item: object) -> tuple[Arrays, object, object]:
        """Return the array of each input in `item`, its labels or None, and its sample weights or None."""
        if isinstance(item, Mapping):
            return self._unpack_mapping(item)
        input_names = [spec.name for spec in self.data_spec.inputs]
        has_multiple_inputs = len(input_names) > 1
        targets: Sequence[object] = ()
        # More than three elements cannot be `(x, y, weights)`, so for a single input they are its rows.
        if not isinstance(item, list | tuple) or not item or (len(input_names) == 1 and len(item) > 3):
            inputs = [item]
        elif isinstance(item[0], Mapping | tuple) or (has_multiple_inputs and isinstance(item[0], list)):
            inputs = list(self._unpack_item(item[0])[0])
            targets = item[1:]
        elif has_multiple_inputs:
            inputs = list(item)
        elif isinstance(item, tuple) or hasattr(item[0], "shape"):
            inputs = [item[0]]
            targets = item[1:]
        else:  # A nested list of numbers.
            inputs = [item]
        if len(inputs) != len(input_names):
            raise ValueError(
                f"The model has the inputs {input_names}. Pass the arrays of `{self.argument_name}` by name, "
                "in a dict or .npz file."
            )
        labels, weights, *_ = *targets, None, None
        return [np.asarray(x) for x in inputs], labels, weights

    def _unpack_mapping(self, item: Mapping[object, object]) -> tuple[Arrays, object, object]:
        """Return the inputs, labels and sample weights in the dict `item`, like `_unpack_item`."""
        input_keys: list[object] = [spec.name for spec in self.data_spec.inputs]
        if len(input_keys) == 1 and input_keys[0] not in item:
            candidates = [key for key in item if len(item) == 1 or str(key).lower().startswith(_INPUT_KEYS)]
            if len(candidates) == 1:
                input_keys = candidates
        if not set(input_keys) <= set(item):
            raise ValueError(
                f"`{self.argument_name}` must contain arrays named {input_keys}. Received: {list(item)}. "
                "Rename them."
            )
        targets = {key: value for key, value in item.items() if key not in input_keys}
        weight_keys = [key for key in targets if key == "w" or str(key).lower().startswith(_WEIGHT_KEYS)]
        # An array named "weight" is the label if there is no other target.
        weights = targets.pop(weight_keys[0]) if len(weight_keys) == 1 and len(targets) > 1 else None
        # `align_labels` matches any other keys with the model's outputs.
        has_generic_key = len(targets) == 1 and str(*targets).lower().removesuffix("s") in LABEL_KEYS
        labels = next(iter(targets.values())) if has_generic_key else targets or None
        return [np.asarray(item[key]) for key in input_keys], labels, weights

    def _as_batch(self, arrays: Arrays) -> Arrays:
        """Return `arrays` with a batch axis, after checking that their batch sizes and lengths agree."""
        inputs = self.data_spec.inputs
        arrays = [self._reshape_input(spec, x) for spec, x in zip(inputs, arrays, strict=True)]
        lengths = {x.shape[1] for x, spec in zip(arrays, inputs, strict=True) if spec.has_time_axis}
        if len(lengths) > 1 or len({len(x) for x in arrays}) > 1:
            raise ValueError(
                f"The inputs of `{self.argument_name}` must have the same numbers of windows and steps. "
                f"Received: shapes {[x.shape for x in arrays]}. Crop them to the same sizes."
            )
        return arrays

    def _reshape_input(self, spec: InputSpec, x: np.ndarray) -> np.ndarray:
        """Validate `x`, and return it with a batch axis and the feature shape of `spec`."""
        description = f"`{self.argument_name}` for input '{spec.name}'"
        if x.dtype.kind not in "biuf" and x.dtype.name != "bfloat16":
            raise ValueError(f"{description} must be numeric. Received: dtype {x.dtype}.")
        if not x.size:
            raise ValueError(f"{description} is empty. Pass training windows or recordings.")
        window = self.data_spec.window
        original_shape = x.shape
        rank = 1 + spec.has_time_axis + len(spec.shape)
        # Univariate data may have or lack a feature axis of size 1, independently of the model's input.
        if spec.has_time_axis and spec.shape == (1,) and (x.ndim == 1 or x.shape[1:] == (window,) != (1,)):
            x = x[..., None]
        elif spec.has_time_axis and not spec.shape and x.shape[1:] == (1,) != (window,):
            x = x[:, 0]
        if x.ndim == rank - 1:
            x = x[None]
        if x.ndim != rank or x.shape[1 + spec.has_time_axis :] != spec.shape:
            sizes = "".join(f", {size}" for size in spec.shape)
            if spec.has_time_axis:
                expected = f"(windows, {window or 'steps'}{sizes}), or (steps{sizes}) for one recording"
            else:
                expected = f"(windows{sizes})"
            raise ValueError(f"{description} must have shape {expected}. Received: {original_shape}.")
        return x


def _load_numpy_file(path: Path) -> np.ndarray | dict[str, np.ndarray]:
    """Return the memory-mapped array of the .npy file at `path`, or the arrays of an .npz file by name."""
    try:
        data = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(data, np.ndarray):
            return data
        with data:
            return dict(data)
    except ValueError, EOFError, zipfile.BadZipFile:
        raise ValueError(
            f"Cannot load '{path}': it is corrupt, or contains Python objects, which are never unpickled. "
            "Save a numeric array with `numpy.save`."
        ) from None
    except OSError as error:
        raise ValueError(f"Cannot read '{path}': {error.strerror}. Check the path.") from None
