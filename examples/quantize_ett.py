"""Stream a one-hour forecaster of ETTh1 in float, int8 and int16, on LiteRT and on TFLite Micro.

The data is that of Zhou et al. (AAAI 2021), published at github.com/zhouhaoyi/ETDataset.
"""

from pathlib import Path

from common import make_cosine_adam, make_epoch_logger, make_forecast_pairs, parse_arguments, plot_lines

import ett
import keras
import numpy as np

from keras_tcn_layers import TCN, TFLiteModel, export_tflite
from keras_tcn_layers.tflite.targets.micro.interpreter import MicroModel

WINDOW = 125


def main() -> None:
    """Train the forecaster, export it in each quantization mode, and report the test MSE per runtime."""
    arguments = parse_arguments(__doc__, "the path of ETTh1.csv")
    rows = ett.load_dataset(arguments.path)
    epochs = 1 if arguments.quick else 6
    keras.utils.set_random_seed(0)
    x, y = (
        array[: 1600 if arguments.quick else None]
        for array in make_forecast_pairs(rows[: ett.TRAIN_END], WINDOW, 1)
    )
    model = keras.Sequential([keras.Input((WINDOW, 7)), TCN(32), keras.layers.Dense(7)])
    model.compile(make_cosine_adam(3e-3, epochs * len(x) // 32), "mse")
    model.fit(x, y[:, 0], epochs=epochs, verbose=0, callbacks=[make_epoch_logger("Training")])

    test_end = ett.VALIDATION_END + 200 if arguments.quick else ett.TEST_END
    recording = rows[None, ett.VALIDATION_END - WINDOW : test_end - 1]
    targets = rows[ett.VALIDATION_END : test_end]
    calibration = rows[: 400 if arguments.quick else ett.TRAIN_END]
    modes = (None, "int8") if arguments.quick else (None, "int8", "int16")
    lines = {"actual": targets[:120, -1]}
    float_mse = None
    for mode in modes:
        name = mode or "float32"
        export_options = {"quantize": mode, "calibration": calibration, "target": "micro", "verbose": False}
        report = export_tflite(model, arguments.out / f"ett_{name}.tflite", streaming=True, **export_options)
        runtimes = {"LiteRT": TFLiteModel(report.path)}
        if report.micro.checked:
            runtimes["TFLite Micro"] = MicroModel(
                Path(report.path).read_bytes(), report.micro.arena_size_desktop
            )
        for runtime, stream in runtimes.items():
            forecast = stream(recording)[0, stream.warmup :]
            mse = np.mean((forecast - targets) ** 2)
            float_mse = float_mse or mse  # The first run is the baseline.
            lines[name] = forecast[:120, -1]
            print(f"Test MSE, {name} on {runtime}: {mse:.4f} ({mse / float_mse - 1:+.2%})")
    plot_lines(
        arguments.out / "quantize_ett.png", lines, xlabel="test hour", ylabel="oil temperature, standardized"
    )


if __name__ == "__main__":
    main()
