"""Reading and resampling of audio files, and checks of their headers and sample rates."""

import re
from pathlib import Path
from typing import BinaryIO, Literal

import numpy as np
import pandas as pd
import soxr

# The key in `DataFrame.attrs` for the sample rate of audio or of a resampled log, in Hz.
SAMPLE_RATE_KEY = "sample_rate"
# The limit for the number of values in one upsampled recording.
MAX_RESAMPLED_VALUES = 2**28
_BYTE_ORDERS: dict[bytes, Literal["little", "big"]] = {
    b"RIFF": "little",
    b"RF64": "little",
    b"RIFX": "big",
    b"FORM": "big",
}
_CHUNK_ID = re.compile(rb"[\w ]{4}")
_METADATA_SIGNATURES = (b"LIST", b"id3 ", b"ID3", b"TAG", b"APETAGEX")


def read_audio(path: Path) -> pd.DataFrame:
    """Read an audio file.

    Args:
        path: A file in a format that libsndfile supports.

    Returns:
        A DataFrame with one float32 column per channel, and the sample rate in `attrs[SAMPLE_RATE_KEY]`.
        Integer samples are scaled to [-1, 1].

    Raises:
        ValueError: If the file is not valid audio, is empty, or contains a NaN or infinite sample.
    """
    import soundfile  # Reading a log must not require libsndfile.

    try:
        with path.open("rb") as file:
            samples, sample_rate = soundfile.read(file, dtype="float32", always_2d=True)
            _check_data_size(path, file, len(samples))
    except soundfile.LibsndfileError as error:
        raise ValueError(
            f"Cannot read '{path}' as audio: {error.error_string.rstrip('.')}. Save it again as a PCM or "
            "float WAV file."
        ) from None
    if not len(samples):
        raise ValueError(
            f"'{path}' contains no samples according to its header. Check the recorder's output."
        )
    if not np.isfinite(samples).all():
        row = int(np.argmin(np.isfinite(samples).all(1)))
        raise ValueError(f"In '{path}', sample {row} is NaN or infinite. Replace it with a finite value.")
    frame = pd.DataFrame(samples, columns=[f"channel_{i}" for i in range(samples.shape[1])], copy=False)
    frame.attrs[SAMPLE_RATE_KEY] = sample_rate
    return frame


def resample_audio(origin: str, frame: pd.DataFrame, sample_rate: float) -> pd.DataFrame:
    """Resample audio, with an anti-aliasing filter.

    Args:
        origin: The description of `frame` in error messages.
        frame: The audio, with its sample rate in `attrs[SAMPLE_RATE_KEY]`.
        sample_rate: The new sample rate in Hz.

    Returns:
        Float32 audio with the same columns, start and duration, or `frame` if it has that rate already.

    Raises:
        ValueError: If the result would be empty, or larger than both `frame` and `MAX_RESAMPLED_VALUES`.
    """
    source_rate = frame.attrs[SAMPLE_RATE_KEY]
    if source_rate == sample_rate:
        return frame
    sample_count = int(len(frame) * sample_rate / source_rate + 0.5)
    if not 0 < sample_count * frame.shape[1] <= max(MAX_RESAMPLED_VALUES, frame.size):
        raise ValueError(
            f"Resampling {origin} from {source_rate:g} Hz to {sample_rate:g} Hz would produce "
            f"{sample_count * frame.shape[1]:,} values. Expected 1 to {MAX_RESAMPLED_VALUES:,}. Check that "
            "`sample_rate` is in Hz, or split the file."
        )
    samples = soxr.resample(frame.to_numpy("float32"), source_rate, sample_rate)
    resampled = pd.DataFrame(samples, columns=frame.columns, copy=False)
    resampled.attrs = {**frame.attrs, SAMPLE_RATE_KEY: sample_rate}
    return resampled


def _check_data_size(path: Path, file: BinaryIO, sample_count: int) -> None:
    """Raise a `ValueError` if a WAV or AIFF header declares less audio than `file` contains."""
    file_size = path.stat().st_size
    file.seek(0)
    header = file.read(36)
    byte_order = _BYTE_ORDERS.get(header[:4])
    if byte_order is None:
        return
    file.seek(12)
    while len(chunk := file.read(8)) == 8 and chunk[:4] not in (b"data", b"SSND"):
        chunk_size = int.from_bytes(chunk[4:], byte_order)
        file.seek(chunk_size + chunk_size % 2, 1)
    data_size = int.from_bytes(header[28:36] if header[:4] == b"RF64" else chunk[4:], byte_order)
    trailer_size = file_size - file.tell() - data_size
    # libsndfile itself recovers some files with a data size of 0.
    if trailer_size < 8 or (sample_count and not data_size):
        return
    file.seek(data_size, 1)
    trailer = file.read()
    if sample_count and not trailer.strip(b"\0"):
        return
    for start in {0, data_size % 2}:  # Some writers omit the pad byte after an odd size.
        chunk_size = int.from_bytes(trailer[start + 4 : start + 8], byte_order)
        is_chunk = _CHUNK_ID.match(trailer, start) and chunk_size <= trailer_size - 8
        if is_chunk or trailer.startswith(_METADATA_SIGNATURES, start):
            return
    raise ValueError(
        f"The header of '{path}' declares {data_size:,} bytes of audio, but {trailer_size:,} more bytes "
        "follow. This happens when a recorder stops before it updates the header. Recover the samples into "
        "a new file, for example with `sox --ignore-length in.wav out.wav`."
    )


def check_audio_rate(
    origin: str, frame: pd.DataFrame, expected_rate: float | None, expected_origin: str
) -> None:
    """Check that audio has the expected sample rate.

    Args:
        origin: The description of `frame` in the error message.
        frame: The recording. One that was not read from an audio file has no sample rate, and passes.
        expected_rate: The expected sample rate in Hz, or None to accept any.
        expected_origin: The description of the source of `expected_rate` in the error message.

    Raises:
        ValueError: If the sample rates differ.
    """
    actual_rate = frame.attrs.get(SAMPLE_RATE_KEY)
    if actual_rate and expected_rate and actual_rate != expected_rate:
        raise ValueError(
            f"{origin} is sampled at {actual_rate:g} Hz, but {expected_origin} at {expected_rate:g} Hz. "
            f"Resample it with `read_recordings(..., sample_rate={expected_rate:g})`."
        )
