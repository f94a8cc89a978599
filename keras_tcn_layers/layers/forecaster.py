"""The `Forecaster` layer: a linear forecast in the data's units, plus a TCN that learns its residuals."""

from collections.abc import MutableMapping, Sequence
from typing import Any, override

import keras
import numpy as np
from keras import ops

from keras_tcn_layers.layers.adaptation_guard import AdaptationGuard
from keras_tcn_layers.layers.backend_ops import assert_variable_set
from keras_tcn_layers.layers.forecast_encoder import ForecastEncoder
from keras_tcn_layers.layers.forecast_losses import (
    QuantileLoss,
    RelativeMeanSquaredError,
    scale_gradient,
)
from keras_tcn_layers.layers.forecast_validation import validate_calibration_data, validate_input_shape
from keras_tcn_layers.layers.initializers import make_default_initializer
from keras_tcn_layers.layers.linear_forecaster import (
    LAYOUT_VERSION,
    LinearForecaster,
    Shape,
    compute_reciprocal,
    select_features,
)
from keras_tcn_layers.layers.quantiles import compute_gaps, fit_gap_factors, get_gap_signs, validate_quantiles
from keras_tcn_layers.layers.tcn import TCN
from keras_tcn_layers.layers.tensor_ops import slice_axis
from keras_tcn_layers.types import BackendTensor
from keras_tcn_layers.validation import validate_bool

# The constructor arguments that are forwarded to the encoder.
_TCN_ARGUMENTS = ("filters", "kernel_size", "dilations", "extra_taps", "dropout", "seed")
_LAYOUT_VERSION_KEY = "layout_version"
_DECODER_DILATIONS = (1, 2)
# The gain of a constant window, relative to the mean gain of the smallest recording.
_MIN_GAIN = 0.2
# The decoder's inputs are clipped to this many standard deviations, which bounds their range in int8.
_MAX_DECODER_INPUT = 6.0
_CALIBRATION_BATCH_SIZE = 1024


@keras.saving.register_keras_serializable(package="keras_tcn_layers")
class Forecaster(LinearForecaster):
    """Forecasts the `horizon` steps that follow a window, in the data's units.

        forecast = last value + linear path + head(decoder(encoder(window), future covariates))

    The encoder is a TCN that reads the differences of all features and the standardized levels of the
    covariates, which are the features that are not targets. Both are the same in overlapping windows, so
    a stream can cache them. `adapt` sets the linear path to a ridge regression solution and the head to
    zero, so before training the layer outputs the linear forecast. Call `adapt`, or load weights, before
    calling the layer.

    Args:
        horizon: The number of steps to forecast.
        filters: The number of channels of the encoder, as in `TCN`. The decoder has its output width.
        targets: The features to forecast, as indices or as the column names that `adapt` will receive.
            Defaults to all features but `future_covariates`.
        future_covariates: The features that are also known for the forecast steps, such as the hour or a
            weather forecast, as indices or names.
        quantiles: Increasing probabilities, such as `[0.1, 0.5, 0.9]`. The outputs never cross.
        decoder: Whether to run a second TCN over the forecast steps. Without it, the head maps the
            encoder's output to all steps, which is cheaper. Defaults to whether there are
            `future_covariates`, which require it.
        kernel_size: As in `TCN`.
        dilations: As in `TCN`, for the encoder.
        extra_taps: As in `TCN`, for the encoder.
        dropout: The dropout rate of the encoder. It prevents overfitting to noise if the series has no
            nonlinear structure.
        seed: As in `TCN`.
        layout_version: 1 selects the network of release 0.4.0, in order to load its weights. It ignores
            the levels of all features, and has no future covariates, quantiles or decoder.
        **kwargs: The arguments of `keras.layers.Layer`, such as `name` and `dtype`.

    Input shape:
        `past`, of shape `(batch, steps, features)`, where `steps` is static and from `2 * kernel_size` to
        2,048. With `future_covariates`, the list `[past, future]`, where `future` has shape
        `(batch, horizon, len(future_covariates))`.

    Output shape:
        `(batch, horizon, targets)`, or `(batch, horizon, targets, quantiles)`.

    Masking:
        Not supported.

    Attributes:
        feature_names: The column names of the tables passed to `adapt`, or None. They are saved with the
            weights, and the exporter matches the columns of its data to them.
        gap_factors: With `quantiles`, the non-trainable weight that `calibrate_intervals` sets.

    Example:
        >>> series = np.sin(np.arange(200) / 3)[:, None] + 100
        >>> forecaster = Forecaster(horizon=4)
        >>> forecaster.adapt(series[:180])
        >>> x, y = forecaster.make_windows(series[180:], 16)
        >>> np.allclose(ops.convert_to_numpy(forecaster(x)), y, atol=1e-3)
        True
    """

    def __init__(
        self,
        horizon: int,
        filters: int | Sequence[int] = 32,
        targets: Sequence[int] | Sequence[str] | None = None,
        *,
        future_covariates: Sequence[int] | Sequence[str] | None = None,
        quantiles: Sequence[float] | None = None,
        decoder: bool | None = None,
        kernel_size: int = 3,
        dilations: Sequence[int] | str = "fit",
        extra_taps: Sequence[int] | Sequence[Sequence[int]] = (0, 0),
        dropout: float = 0.2,
        seed: int | None = None,
        layout_version: int = LAYOUT_VERSION,
        **kwargs: Any,
    ) -> None:
        super().__init__(horizon, targets, future_covariates, layout_version, **kwargs)
        self.quantiles: tuple[float, ...] | None = (
            None if quantiles is None else validate_quantiles(quantiles)
        )
        self.decoder: bool = (
            bool(self.future_covariates) if decoder is None else validate_bool("decoder", decoder)
        )
        if self.future_covariates and not self.decoder:
            raise ValueError("`future_covariates` require a decoder. Received: decoder=False. Omit it.")
        if self.layout_version == 1 and (self.decoder or self.quantiles):
            raise ValueError(
                "layout_version=1 supports neither `future_covariates`, `quantiles` nor `decoder`. Omit "
                "`layout_version`, and train the model again."
            )
        # With small initial weights the oldest steps have little effect, which suits the linear residuals.
        self.tcn: ForecastEncoder = ForecastEncoder(
            filters,
            kernel_size,
            dilations,
            extra_taps=extra_taps,
            dropout=dropout,
            kernel_initializer=make_default_initializer(),
            seed=seed,
            name="tcn",
            dtype=self.dtype_policy,
            trainable=self.trainable,
        )

    @property
    def covariate_columns(self) -> list[int]:
        """The indices of the features whose levels the encoder reads."""
        return sorted(set(range(self.features)) - set(self.columns)) if self.layout_version > 1 else []

    @property
    def uses_gain(self) -> bool:
        """Whether the network's correction is multiplied by `compute_gain`."""
        return self.decoder or self.scale_ratio < 1

    @property
    def normalizes_windows(self) -> bool:
        """Whether the encoder's inputs are divided by `compute_gain`. A stream cannot cache them then."""
        return self.layout_version > 1 and self.scale_ratio < 1

    def build(self, input_shape: Any) -> None:
        """Create the weights, and fit the linear path if `adapt` has been called.

        Args:
            input_shape: The shape of `past`, or a list with those of `past` and `future`.

        Raises:
            ValueError: If a shape is invalid, or is incompatible with the arguments or the adapted data.
        """
        self.steps, self.features = validate_input_shape(self, input_shape, 2 * self.tcn.kernel_size)
        # This can reject the shape, so it precedes `input_spec`, which would reject the corrected one.
        self._build_statistics()
        self.input_spec = keras.InputSpec(shape=(None, self.steps, self.features))
        future_count = len(self.future_covariates or ())
        if future_count:
            self.input_spec = [self.input_spec, keras.InputSpec(shape=(None, self.horizon, future_count))]
        target_count = self._count_targets(self.features)
        if self.quantiles:
            self.gap_factors = self._add_statistic(
                "gap_factors", np.ones((target_count, len(self.quantiles)))
            )

        # Keras locates saved weights by the attribute names of the sublayers.
        encoder_shape = (None, self.steps - 1, self.features + self._count_covariates())
        self.tcn.build(encoder_shape)
        width = self.tcn.compute_output_shape(encoder_shape)[-1]
        self.decoder_projection: keras.layers.Dense | None = None
        self.decoder_tcn: TCN | None = None
        if self.decoder:
            self._build_decoder(4 * target_count + 2 * future_count + 1, width)
        # Each target has a correction, and a logit for the gap of each quantile.
        step_width = target_count * (1 + len(self.quantiles or ()))
        self.head: keras.layers.Dense = keras.layers.Dense(
            step_width if self.decoder else step_width * self.horizon,
            kernel_initializer="zeros",
            name="head",
            dtype=self.variable_dtype,
            trainable=self.trainable,
        )
        self.head.build((None, self.horizon, width) if self.decoder else (None, width))
        if keras.backend.backend() == "jax":
            self._adaptation_guard = AdaptationGuard(self.adapted)

    def call(self, inputs: Any, training: bool | None = None) -> BackendTensor:
        """Forecast the steps that follow each window.

        Args:
            inputs: `past`, or `[past, future]` if the layer has `future_covariates`.
            training: Whether to apply dropout, and to balance the gradients of series of different scales.

        Returns:
            A tensor of shape `(batch, horizon, targets)`, or `(batch, horizon, targets, quantiles)`.

        Raises:
            ValueError: If the layer has not been adapted.
        """
        last_step, change, hidden, gain = self._compute_paths(inputs, training)
        return self.combine_paths(last_step, change, hidden, gain, training)

    def get_loss(self) -> keras.losses.Loss:
        """Return the loss to compile with. It validates the shape of the labels.

        Returns:
            `relative_mse()`, or with `quantiles` a pinball loss that weights the targets in the same way.

        Raises:
            ValueError: If the layer is not built or has not been adapted.
        """
        if self.quantiles:
            return QuantileLoss(self.quantiles, self._compute_error_sizes())
        return self.relative_mse()

    def relative_mse(self) -> RelativeMeanSquaredError:
        """Return a loss for targets of different scales.

        Returns:
            A loss that divides the squared error of each target by the linear forecast's mean squared
            error for that target.

        Raises:
            ValueError: If the layer is not built or has not been adapted.
        """
        return RelativeMeanSquaredError(self._compute_error_sizes())

    def calibrate_intervals(self, x: Any, y: Any) -> None:
        """Scale the distances between the quantiles, so that each has its probability on held-out windows.

        This is split conformal prediction, for each target, with a margin of one standard error for the
        correlation between consecutive windows. It does not change the median, and it replaces any earlier
        calibration. The result is saved and exported with the weights.

        Args:
            x: Windows that the model was not trained on, in time order, as `make_windows` returns them.
            y: Their labels, of shape `(windows, horizon, targets)`.

        Raises:
            ValueError: If the layer has no `quantiles` or is not adapted, if the arrays do not match it or
                are not finite, or if there are too few windows for the outermost quantile.
        """
        if not self.quantiles:
            raise ValueError(
                f"`calibrate_intervals` requires `quantiles`, which layer '{self.name}' does not have. "
                "Create it with quantiles=[0.1, 0.5, 0.9], for example."
            )
        self._check_adapted()
        arrays, labels = validate_calibration_data(self, x, y)
        residuals = []
        gaps = []
        for start in range(0, len(labels), _CALIBRATION_BATCH_SIZE):
            rows = slice(start, start + _CALIBRATION_BATCH_SIZE)
            batch = [ops.convert_to_tensor(array[rows]) for array in arrays]
            paths = self._compute_paths(batch if self.future_covariates else batch[0], training=False)
            median, batch_gaps = self._apply_head(*paths)
            residuals.append(labels[rows] - ops.convert_to_numpy(median))
            gaps.append(ops.convert_to_numpy(batch_gaps))
        self.gap_factors.assign(
            fit_gap_factors(np.concatenate(residuals), np.concatenate(gaps), self.quantiles)
        )

    # The next five methods are stages of `call`. Graph lowering applies them separately.

    def compute_gain(self, target_differences: BackendTensor) -> BackendTensor:
        """Compute the scale of each window, relative to that of the largest adapted recording.

        Args:
            target_differences: Normalized differences of shape `(batch, steps - 1, targets)`.

        Returns:
            A tensor of shape `(batch, 1, targets)`.
        """
        mean_change = ops.mean(ops.abs(target_differences), axis=1, keepdims=True)
        if self.layout_version == 1:
            return ops.minimum(mean_change, 1)
        factors = (1 - _MIN_GAIN) * compute_reciprocal(self.mean_change)
        return mean_change * factors + _MIN_GAIN * ops.convert_to_tensor(self.adapted)

    def compute_encoder_inputs(
        self, differences: BackendTensor, newer: BackendTensor, gain: BackendTensor | None = None
    ) -> BackendTensor:
        """Return `differences`, followed on the last axis by the standardized levels of the covariates.

        Args:
            differences: The result of `compute_differences`.
            newer: The steps at which those differences end.
            gain: If `normalizes_windows`, the result of `compute_gain`. It divides the targets' differences.
        """
        if gain is not None:
            positions = {column: position for position, column in enumerate(self.columns)}
            # A covariate selects the appended 1.
            divisors = ops.concatenate([gain, slice_axis(gain, 0, 1, axis=2) * 0 + 1], -1)
            indices = [positions.get(index, gain.shape[2]) for index in range(self.features)]
            differences = differences / select_features(divisors, indices)
        if not (columns := self.covariate_columns):
            return differences
        return ops.concatenate(
            [differences, self._standardize_levels(select_features(newer, columns), columns)], -1
        )

    def compute_decoder_inputs(
        self,
        target_window: BackendTensor,
        last_step: BackendTensor,
        change: BackendTensor,
        gain: BackendTensor,
        future: BackendTensor | None = None,
    ) -> BackendTensor:
        """Compute what the decoder reads at each forecast step, other than the encoder's output.

        For each target, these are the linear forecast and the first and last `horizon` steps of the window,
        all standardized by the window, and the gain. The step's position follows, and then the levels and
        the differences of its covariates. The differences remain informative if a level has drifted.

        Args:
            target_window: The targets of the window, of shape `(batch, steps, targets)`.
            last_step: The last step of the window, of shape `(batch, 1, features)`.
            change: The result of `compute_linear_change`.
            gain: The result of `compute_gain`.
            future: The future covariates, if the layer has any.

        Returns:
            A tensor of shape `(batch, horizon, channels)`.
        """
        units = self.select_targets(ops.convert_to_tensor(self.spread))
        window = (target_window - self.select_targets(last_step)) * compute_reciprocal(units)
        mean = ops.mean(window, axis=1, keepdims=True)
        factors = compute_reciprocal(self.window_std) / gain
        # A window that is shorter than the horizon is repeated.
        if self.horizon > self.steps:
            window = ops.concatenate([window] * -(-self.horizon // self.steps), 1)
        first_steps = slice_axis(window, 0, self.horizon, axis=1)
        last_steps = slice_axis(window, window.shape[1] - self.horizon, self.horizon, axis=1)
        channels = [(values - mean) * factors for values in (change, first_steps, last_steps)]
        zeros = change * 0  # Broadcasts to the batch and the horizon.
        positions = ops.convert_to_tensor(np.linspace(-1, 1, self.horizon)[:, None], self.variable_dtype)
        channels += [zeros + (gain - 1), slice_axis(zeros, 0, 1, axis=2) + positions]
        if future is not None:
            series = ops.concatenate([select_features(last_step, self.future_columns), future], 1)
            differences = future - slice_axis(series, 0, self.horizon, axis=1)
            factors = select_features(compute_reciprocal(self.spread), self.future_columns)
            channels += [self._standardize_levels(future, self.future_columns), differences * factors]
        inputs = ops.concatenate(channels, -1)
        return ops.maximum(ops.minimum(inputs, _MAX_DECODER_INPUT), -_MAX_DECODER_INPUT)

    def run_decoder(
        self, decoder_inputs: BackendTensor, tcn_output: BackendTensor, training: bool | None = None
    ) -> BackendTensor:
        """Return the decoder's `(batch, horizon, filters)` output, given the encoder's `(batch, filters)`."""
        if self.decoder_projection is None or self.decoder_tcn is None:
            raise ValueError(f"Layer '{self.name}' has no decoder. Create it with decoder=True.")
        x = self.decoder_projection(decoder_inputs) + ops.expand_dims(tcn_output, 1)
        return self.decoder_tcn(x, training=training)

    def combine_paths(
        self,
        last_step: BackendTensor,
        change: BackendTensor,
        hidden: BackendTensor,
        gain: BackendTensor | None = None,
        training: bool | None = None,
    ) -> BackendTensor:
        """Combine the linear path and the network's correction into the layer's output.

        Args:
            last_step: The last step of the window, of shape `(batch, 1, features)`.
            change: The result of `compute_linear_change`.
            hidden: The result of `run_decoder`, or the encoder's output if there is no decoder.
            gain: The result of `compute_gain`, or None unless `uses_gain`.
            training: As in `call`.

        Returns:
            The forecast in the data's units.
        """
        median, gaps = self._apply_head(last_step, change, hidden, gain, training)
        if not self.quantiles:
            return median
        signs = ops.convert_to_tensor(get_gap_signs(self.quantiles), self.variable_dtype)
        return ops.expand_dims(median, -1) + ops.matmul(gaps * self.gap_factors, signs)

    def compute_output_shape(self, input_shape: Any) -> Shape:
        """Return `(batch, horizon, targets)`, followed by the number of quantiles if there are any."""
        batch_size, _, feature_count = input_shape[0] if self.future_covariates else input_shape
        shape = (batch_size, self.horizon, self._count_targets(feature_count))
        return (*shape, len(self.quantiles)) if self.quantiles else shape

    def compute_output_spec(self, inputs: Any, training: bool | None = None) -> keras.KerasTensor:
        """Return the symbolic output for `inputs`. It has the variable dtype, also under mixed precision."""
        input_shape = [tensor.shape for tensor in inputs] if self.future_covariates else inputs.shape
        return keras.KerasTensor(self.compute_output_shape(input_shape), self.variable_dtype)

    def get_config(self) -> dict[str, Any]:
        """Return the constructor arguments."""
        tcn_config = self.tcn.get_config()
        return {
            **super().get_config(),
            "quantiles": self.quantiles,
            "decoder": self.decoder,
            **{name: tcn_config[name] for name in _TCN_ARGUMENTS if name in tcn_config},
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Forecaster:
        """Create a layer from `config`, which has no `layout_version` if release 0.4.0 wrote it."""
        return super().from_config({_LAYOUT_VERSION_KEY: 1, **config})

    def save_own_variables(self, store: MutableMapping[str, Any]) -> None:
        """Write the weights to `store`, with `layout_version` unless it is 1."""
        super().save_own_variables(store)
        if self.layout_version > 1:
            store[_LAYOUT_VERSION_KEY] = np.array([self.layout_version])

    def load_own_variables(self, store: MutableMapping[str, Any]) -> None:
        """Read the weights from `store`. If its layout version differs, the encoder raises the error."""
        entries = {key: store[key] for key in list(store.keys())}
        saved_version = int(entries.pop(_LAYOUT_VERSION_KEY, [1])[0])
        if saved_version == self.layout_version:
            super().load_own_variables(entries)
        else:
            self.tcn.reject_next_load(saved_version)

    @override
    def _reset_head(self) -> None:
        for weight in self.head.weights:
            weight.assign(ops.zeros(weight.shape))
        if self.quantiles:
            self.gap_factors.assign(ops.ones(self.gap_factors.shape))

    def _build_decoder(self, input_width: int, width: int) -> None:
        """Create the sublayers of `run_decoder`, for `input_width` channels per step."""
        seed = None if self.tcn.seed is None else self.tcn.seed + 1
        layer_kwargs = {"dtype": self.dtype_policy, "trainable": self.trainable}
        self.decoder_projection = keras.layers.Dense(
            width,
            kernel_initializer=keras.initializers.GlorotUniform(seed),
            name="decoder_projection",
            **layer_kwargs,
        )
        self.decoder_projection.build((None, self.horizon, input_width))
        self.decoder_tcn = TCN(
            width,
            dilations=_DECODER_DILATIONS,
            return_sequences=True,
            seed=seed,
            name="decoder_tcn",
            **layer_kwargs,
        )
        self.decoder_tcn.build((None, self.horizon, width))

    def _count_covariates(self) -> int:
        """Return `len(covariate_columns)`, which is known before the names of the targets are resolved."""
        if self.layout_version == 1:
            return 0
        if not self.targets:
            return len(self.future_covariates or ())
        distinct_targets = {key % self.features if isinstance(key, int) else key for key in self.targets}
        return self.features - len(distinct_targets)

    def _compute_paths(self, inputs: Any, training: bool | None) -> tuple[BackendTensor, ...]:
        """Return the arguments of `combine_paths` for the layer's `inputs`."""
        past, future = self._split_inputs(inputs)
        past = assert_variable_set(self.adapted, self._is_initially_adapted, self.unadapted_message, past)
        last_step, differences, change = self._compute_linear_path(past, future)
        # `adapt` can change this condition after the call has been traced.
        window_gain = self.compute_gain(self.select_targets(differences))
        mixed_scale_gain = ops.where(self.adapted < 1, window_gain, 1)
        newer = slice_axis(past, 1, self.steps - 1, axis=1)
        encoder_gain = mixed_scale_gain if self.layout_version > 1 else None
        hidden = self.tcn(self.compute_encoder_inputs(differences, newer, encoder_gain), training=training)
        if not self.decoder:
            return last_step, change, hidden, mixed_scale_gain
        target_window = self.select_targets(past)
        decoder_inputs = self.compute_decoder_inputs(target_window, last_step, change, window_gain, future)
        return last_step, change, self.run_decoder(decoder_inputs, hidden, training), window_gain

    def _apply_head(
        self,
        last_step: BackendTensor,
        change: BackendTensor,
        hidden: BackendTensor,
        gain: BackendTensor | None,
        training: bool | None = None,
    ) -> tuple[BackendTensor, BackendTensor | None]:
        """Return the point forecast, and any quantiles' uncalibrated gaps, in the data's units."""
        target_count = len(self.columns)
        quantile_count = len(self.quantiles or ())
        outputs = self.head(ops.cast(hidden, self.variable_dtype))
        if not self.decoder:
            outputs = ops.transpose(
                ops.reshape(outputs, (-1, target_count * (1 + quantile_count), self.horizon)), (0, 2, 1)
            )
        if training and self.layout_version > 1:
            outputs = self._balance_gradient(outputs, gain)
        scale = ops.transpose(self.error) if gain is None else ops.transpose(self.error) * gain
        median = self._restore_units(last_step, change + slice_axis(outputs, 0, target_count, axis=2) * scale)
        if not self.quantiles:
            return median, None
        logits = slice_axis(outputs, target_count, target_count * quantile_count, axis=2)
        logits = ops.reshape(logits, (-1, self.horizon, target_count, quantile_count))
        scale = scale * self.select_targets(ops.convert_to_tensor(self.spread))
        return median, compute_gaps(logits, self.quantiles) * ops.expand_dims(scale, -1)

    def _balance_gradient(self, head_outputs: BackendTensor, gain: BackendTensor) -> BackendTensor:
        """Return `head_outputs`, whose gradient no longer depends on `gain` if the scales are mixed."""
        # The squared error grows with the square of the gain, and the pinball loss in proportion to it.
        weights = 1 / ops.square(gain)
        if self.quantiles:
            weights = 1 / ops.concatenate([gain, ops.repeat(gain, len(self.quantiles), -1)], -1)
        return scale_gradient(head_outputs, weights, ops.cast(self.adapted < 1, self.variable_dtype))

    def _standardize_levels(self, levels: BackendTensor, columns: Sequence[int]) -> BackendTensor:
        """Return the standard scores of the features `columns`, whose values are `levels`.

        The network cannot extrapolate, so a level is clipped to the adapted range.
        """
        low, high, mean, scale = (
            select_features(ops.convert_to_tensor(statistic), columns)
            for statistic in (self.level_range[0], self.level_range[1], self.level_mean, self.level_scale)
        )
        return (ops.maximum(ops.minimum(levels, high), low) - mean) * scale

    def _check_adapted(self) -> None:
        if not self.built or not self.scale_ratio:
            raise ValueError(f"{self.unadapted_message} It must also be in a model that has a `keras.Input`.")

    def _compute_error_sizes(self) -> list[float]:
        """Return the linear path's RMSE for each target in the data's units, or 1 if it is zero."""
        self._check_adapted()
        difference_rms = ops.convert_to_numpy(self.spread).astype("float64")
        normalized_rmse = ops.convert_to_numpy(self.error).astype("float64")
        target_rmse = difference_rms[self.columns] * np.sqrt(np.mean(normalized_rmse**2, 1))
        return np.where(target_rmse > 0, target_rmse, 1).tolist()
