"""Export of audio models: from samples to events, in the TFLite model and in each host."""

import ctypes
import os
import re
import subprocess

import keras
import numpy as np
import pytest
from keras import layers

from keras_tcn_layers import ExportError, LogMel, Stream, TFLiteModel, Trigger, read_recordings
from keras_tcn_layers.runtime import LogMelSpec
from keras_tcn_layers.tflite.extensions.audio import compute_amplitude_error
from keras_tcn_layers.tflite.ir.op_traits import get_weighted_operands
from tests.support import oracle
from tests.support.audio import write_wav
from tests.support.export import EXPORT_KINDS, compute_relative_error, export_model, needs_micro, read_graph
from tests.support.firmware import BAD_INPUT, OK, WRONG_OUTPUT, Board, export_firmware
from tests.support.java import JSON_JAR, run_java_program
from tests.support.models import make_tcn
from tests.support.oracle import assert_close, build_sequential, make_random_array, make_test_audio, to_numpy
from tests.support.paths import HOSTS_DIRECTORY
from tests.support.toolchains import require_tools

pytestmark = pytest.mark.slow

WINDOW = 1210
AUDIO = make_test_audio(12_000)[0]
CALLBACK_TYPE = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_float), ctypes.c_void_p)


def build_keyword_model(front_end=None, window=WINDOW, preprocessing=(), activation="softmax"):
    front_end = front_end or LogMel(8000, bands=8)
    scaling = layers.Normalization()
    scaling.adapt(front_end(AUDIO[None]))
    return build_sequential(
        (window, 1), *preprocessing, front_end, scaling, make_tcn(), layers.Dense(3, activation)
    )


def predict_windows(model, audio, every=80):
    window = model.input_shape[1]
    ends = [end for end in range(every, len(audio) + 1, every) if end >= window]
    return to_numpy(model(np.stack([audio[end - window : end] for end in ends])))


@pytest.mark.parametrize(
    ("kind", "mode"),
    [
        ("window", None),
        ("window", "int8"),
        ("internal", "int8"),
        ("external", "int16"),
        ("internal", "dynamic"),
        ("external", "float16"),
    ],
)
def test_litert_model_accepts_samples_and_keeps_the_front_end_in_float(tmp_path, kind, mode):
    model = build_keyword_model(activation=None)
    audio = make_test_audio(4000, seed=1)[0]
    tflite_model, report = export_model(
        tmp_path, model, quantize=mode, calibration=AUDIO, **EXPORT_KINDS[kind]
    )
    if kind == "window":
        y = tflite_model(np.stack([audio[end - WINDOW : end] for end in range(1280, 4001, 80)]))
    else:
        y = tflite_model(audio[None])[0, tflite_model.warmup :]
        assert tflite_model.metadata["every"] == 80 and report.multiply_accumulates < 129 * 8 + 400
    assert compute_relative_error(y, predict_windows(model, audio)) < {None: 1e-4, "int8": 0.1}.get(
        mode, 0.02
    )
    assert (tflite_model.metadata["format"], tflite_model.metadata["sample_rate"], report.ops["RFFT2D"]) == (
        1,
        8000,
        1,
    )
    kernels = [op.inputs[1].dtype for op in read_graph(report).ops if get_weighted_operands(op)]
    assert kernels[0] == "float32" and (set(kernels[1:]) == {"int8"}) == (mode in ("int8", "int16"))


def test_fft_rounding_on_a_loud_tone_is_within_the_amplitude_bound(tmp_path):
    model = build_sequential((720, 1), LogMel(16000))
    tone = np.sin(np.arange(4000) * np.pi / 4, dtype="float32")[:, None]
    frames = to_numpy(model(tone[None, :720]))
    expected = model.layers[0].front_end(tone[None, :720, 0])
    assert np.abs(frames - expected).max() > 1e-3 and compute_amplitude_error(frames, expected) < 1e-6
    tflite_model, _ = export_model(tmp_path, model, calibration=tone)
    assert_close(tflite_model(tone[None, :720]), expected, 1e-6)


def test_frame_offset_error_in_the_host_front_end_is_rejected(tmp_path, monkeypatch):
    first_end = LogMelSpec.get_first_frame_end
    monkeypatch.setattr(LogMelSpec, "get_first_frame_end", lambda self, window: first_end(self, window) - 1)
    with pytest.raises(ExportError, match="differs from Keras"):
        export_firmware(tmp_path, build_keyword_model(), quantize=None, calibration=None, streaming=True)


def test_wav_files_calibrate_and_a_different_sample_rate_is_resampled(tmp_path):
    model = build_keyword_model()
    pcm = np.rint(AUDIO * 2**15) / 2**15
    write_wav(tmp_path / "mono.wav", pcm[:6000])
    write_wav(tmp_path / "stereo.wav", pcm[6000:] * [1.5, 0.5], width=3)
    options = {"streaming": True, "quantize": "int8"}
    metadata = [
        export_model(tmp_path, model, calibration=data, **options)[0].metadata
        for data in (tmp_path, [pcm[:6000], pcm[6000:]])
    ]
    assert metadata[0] == metadata[1]
    wav_16khz = write_wav(tmp_path / "fast.wav", pcm.repeat(2, 0), rate=16000)
    metadata = [
        export_model(tmp_path, model, calibration=data, **options)[0].metadata
        for data in (wav_16khz, read_recordings(wav_16khz, sample_rate=8000))
    ]
    assert metadata[0] == metadata[1]


@pytest.mark.parametrize(
    ("build_model", "options", "message"),
    [
        (build_keyword_model, {"target": "micro"}, "no FFT.*`c_dir`"),
        (build_keyword_model, {"c_dir": "c", "android_dir": "app"}, "Export twice"),
        (build_keyword_model, {"c_dir": "c", "every": 100}, "each 80 samples.*every=100"),
        (build_keyword_model, {"c_dir": "c", "batch_size": 2}, "one series"),
        (
            lambda: build_keyword_model(preprocessing=[layers.Rescaling(2)]),
            {"c_dir": "c"},
            "only one plain LogMel",
        ),
        (build_keyword_model, {"sample_rate": 16000}, "for 8000 Hz"),
        (build_keyword_model, {"calibration": AUDIO * 2**15}, "Divide 16-bit PCM"),
        (build_keyword_model, {"trigger": 0.8}, "must be a Trigger"),
        (build_keyword_model, {"trigger": Trigger(0.8), "streaming": False}, "streaming=True"),
        (build_keyword_model, {"trigger": Trigger(0.8), "batch_size": 2}, "one series"),
        (build_keyword_model, {"trigger": Trigger(80)}, "between 0 and 1"),
        (build_keyword_model, {"trigger": Trigger(0.8, ignore=(0, 1, 2))}, "proper subset"),
        (
            build_keyword_model,
            {"trigger": Trigger(0.999), "quantize": "int8", "calibration": AUDIO},
            "at most 0.9961",
        ),
        (build_keyword_model, {"trigger": Trigger([0.8, 0.9])}, "one for each of the 3 classes"),
        (
            lambda: build_sequential((13, 1), make_tcn(), layers.Dense(1, "sigmoid")),
            {"trigger": Trigger(0.8, ignore=(0,))},
            "ignore=..\\.",
        ),
        (
            lambda: build_sequential((13, 1), make_tcn(), layers.Reshape((2, 2)), layers.Softmax()),
            {"trigger": Trigger(0.8)},
            "one row",
        ),
    ],
)
def test_invalid_audio_or_trigger_options_are_rejected(tmp_path, monkeypatch, build_model, options, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ExportError, match=message):
        export_model(tmp_path, build_model(), **{"streaming": True} | options)
    assert not os.listdir()


def feed_audio(board, audio, block_sizes, width):
    """Feed `audio` in blocks that cycle through `block_sizes`. Return each call's outputs and the events."""
    outputs = []
    events = []
    library = board.library

    @CALLBACK_TYPE
    def record_call(y, context):
        while hasattr(library, "tcn_model_event") and (k := library.tcn_model_event()) >= 0:
            events.append((len(outputs), k))
        outputs.append(y[:width])

    feed = library.tcn_model_feed_pcm16 if audio.dtype == "int16" else library.tcn_model_feed
    for block in np.split(audio.ravel(), np.cumsum(np.resize(block_sizes, len(audio)))):
        assert not len(block) or feed(ctypes.c_void_p(block.ctypes.data), len(block), record_call, None) == OK
    return np.float32(outputs), events


@needs_micro
@pytest.mark.parametrize(
    ("front_end", "window", "options"),
    [
        (LogMel(16000), 2400, {"streaming": True}),
        (LogMel(8000, 100, 130, 5), 1690, {"streaming": True, "every": 260, "chunk": 520}),
        (LogMel(8000, 8, 3, 2), None, {"streaming": True, "unbounded": True, "state": "internal"}),
        (LogMel(8000, bands=8), WINDOW, {}),
        (LogMel(8000, bands=8, min_frequency=300, max_frequency=3400), WINDOW, {"streaming": True}),
    ],
    ids=["default", "gaps between frames", "unbounded", "window", "frequency range"],
)
def test_firmware_accepts_float_or_pcm_in_blocks_of_any_size(tmp_path, front_end, window, options):
    model = build_keyword_model(front_end, window, [layers.GaussianNoise(0.1)], activation=None)
    report = export_firmware(tmp_path, model, quantize=None, calibration=None, **options)
    board = Board(tmp_path / "c")
    tflite_model = TFLiteModel(report.path)
    call_size = tflite_model.metadata["chunk"] or window
    every = tflite_model.metadata["every"] or window
    pcm = np.int16(AUDIO[: min(4000, 200 * call_size) // call_size * call_size] * 2**15)
    audio = np.float32(pcm / 2**15)
    expected = predict_windows(model, audio, every) if window else to_numpy(model(audio[None]))
    is_external = tflite_model.metadata["kind"] == "external"
    expected_format = 4 if front_end.min_frequency != 20 or is_external else 3
    assert tflite_model.metadata["format"] == expected_format and "RFFT2D" not in report.ops
    inputs = audio[None] if options else audio.reshape(-1, window, 1)
    assert_close(tflite_model(inputs).reshape(-1, 3)[-len(expected) :], expected)
    for samples, block_sizes in (pcm, [1, 0, 333, 7]), (audio, [len(audio)]):
        assert board.library.tcn_model_start() == OK
        y, _ = feed_audio(board, samples, block_sizes, 3 * call_size // every)
        assert len(y) == len(audio) // call_size
        assert_close(y.reshape(-1, 3)[-len(expected) :], expected, 1e-3)
    assert board.library.tcn_model_reset() == OK
    assert_close(board.step("tcn_model", audio[:call_size], y[0])[1], y[0], 1e-6)


@needs_micro
def test_int8_firmware_reports_the_events_of_its_scores_and_checks_its_tables(tmp_path):
    model = build_keyword_model()
    audio = make_test_audio(8000, seed=3)[0]
    threshold = np.quantile(predict_windows(model, audio)[:, 1:].max(1), 0.5)
    trigger = Trigger(threshold, 2, 3)
    labels = ["none", "a", "b"]
    report = export_firmware(
        tmp_path, model, calibration=AUDIO, streaming=True, trigger=trigger, labels=labels
    )
    board = Board(tmp_path / "c", ["-DTF_LITE_STATIC_MEMORY", "-DTCN_MODEL_EXAMPLE"])
    tflite_model = TFLiteModel(report.path)
    assert board.library.tcn_model_start() == OK
    bad = np.float32([0.1] * 200 + [np.nan])
    assert board.library.tcn_model_feed(ctypes.c_void_p(bad.ctypes.data), len(bad), None, None) == BAD_INPUT
    y, events = feed_audio(board, audio, [100], 3)
    scores = tflite_model(audio[None])[0]
    assert_close(y, scores, 0.04)
    for actual_events, host_scores in (events, y), (tflite_model.events, scores):
        expected = oracle.compute_events(host_scores[tflite_model.warmup :], trigger.threshold, 2, 3)
        assert len(actual_events) > 3 and actual_events == [(tflite_model.warmup + i, k) for i, k in expected]

    buffers = re.findall(
        r"\b(history|spectrum|frame|recent|events)\[(\d+)\]", (tmp_path / "c/tcn_model.c").read_text()
    )
    buffer_bytes = sum(int(size) * (8 if name == "spectrum" else 4) for name, size in buffers)
    assert 0 < report.micro.buffer_bytes - buffer_bytes < 64
    for name in ("window", "fft_twiddles", "split_twiddles", "bins"):
        corrupted_directory = tmp_path / name
        (tmp_path / "c").copy(corrupted_directory)
        source = corrupted_directory / "tcn_model.c"
        start, entry = f" {name}[] = {{", "{0, 0}," if name == "bins" else "0,"
        source.write_text(source.read_text().replace(start, start + 3 * entry))
        assert Board(corrupted_directory).library.tcn_model_start() == WRONG_OUTPUT


@needs_micro
def test_all_hosts_report_the_same_events_with_several_outputs_per_call(tmp_path):
    require_tools("javac", "java", JSON_JAR)
    model = build_sequential((16, 3), make_tcn(True), layers.Dense(4, "softmax"))
    model.layers[1].kernel.assign(3 * make_random_array(4, 4))
    options = {"streaming": True, "every": 2, "span": 2, "chunk": 4, "android_dir": tmp_path / "app"}
    report = export_firmware(
        tmp_path, model, quantize=None, trigger=Trigger(0.2, 2, 1, ignore=[1]), **options
    )
    board = Board(tmp_path / "c")
    tflite_model = TFLiteModel(report.path)
    c_events = []
    assert board.library.tcn_model_start() == OK
    python_events = []
    for step in range(40):  # As Driver.java does.
        if step == 30:
            tflite_model.reset()
            board.library.tcn_model_reset()
        x = ((step * 31 + np.arange(12) * 7) % 23 - 11) / 4 * (1 + 9 * (step == 35))
        board.step("tcn_model", x, tflite_model(x.reshape(1, 4, 3)))
        c_events.append(list(iter(board.library.tcn_model_event, -1)))
        python_events.append([k for _, k in tflite_model.events])
        tflite_model.events.clear()
    sources = [*tmp_path.rglob("*.java"), *HOSTS_DIRECTORY.rglob("*.java")]
    subprocess.run(["javac", "-Werror", "-cp", JSON_JAR, "-d", tmp_path, *sources], check=True)
    classpath = f"{tmp_path}{os.pathsep}{JSON_JAR}"
    java_lines, _ = run_java_program(classpath, report.path, "-Devents=true", "Driver", report.path)
    assert c_events == python_events == [list(map(int, line)) for line in java_lines[:-1]]
    assert sum(map(len, c_events)) > 10 and max(map(len, c_events)) > 1


@pytest.mark.parametrize("target", ["litert", "micro"])
def test_spectrogram_and_2d_layers_export_as_a_cached_stream(tmp_path, target):
    stack = [layers.Conv2D(4, 3, (1, 2), activation="relu"), layers.DepthwiseConv2D(3, padding="same")]
    stack += [layers.AveragePooling2D((2, 2), (1, 2)), layers.Conv2D(4, (3, 2)), layers.Flatten()]
    front_end = layers.STFTSpectrogram("magnitude", 16, 8, expand_dims=True)
    model = keras.Sequential([keras.Input((128, 1)), front_end, *stack, layers.Dense(2)])
    x = make_random_array(2000, 1)
    options = {"streaming": True, "every": 8, "quantize": "int8", "calibration": x, "target": target}
    tflite_model, report = export_model(tmp_path, model, **options)
    assert report.cached and report.multiply_accumulates < 2000
    assert (
        compute_relative_error(tflite_model(x[None])[0, tflite_model.warmup :], predict_windows(model, x, 8))
        < 0.1
    )


def test_unscaled_pcm_is_rejected(tmp_path):
    model = build_keyword_model()
    for runner in Stream(model), export_model(tmp_path, model)[0]:
        with pytest.raises(ValueError, match="Divide 16-bit PCM"):
            runner(np.int16(AUDIO[None, :WINDOW] * 2**15))
