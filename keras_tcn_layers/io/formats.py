"""File formats, identified by suffix and signature."""

import re
from collections.abc import Sequence
from pathlib import Path

# The formats of libsndfile that have a header and a distinctive suffix.
AUDIO_SUFFIXES = (
    *(".wav", ".wave", ".w64", ".rf64", ".bwf", ".flac", ".mp3", ".mp2", ".ogg", ".oga", ".opus"),
    *(".aif", ".aiff", ".aifc", ".au", ".snd", ".caf", ".sph", ".nist", ".voc", ".avr", ".htk"),
    *(".ircam", ".paf", ".pvf", ".sds", ".svx", ".8svx", ".wve", ".xi"),
)
_AUDIO_SIGNATURE = re.compile(rb"(RIF[FX]|RF64)....WAVE|FORM....AIF[FC]|fLaC|OggS\0|ID3[\2-\4]", re.DOTALL)
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x1a]")
_UNSUPPORTED_SIGNATURES = {
    rb"PK\x03\x04": "an Excel workbook (.xlsx) or another ZIP archive",
    rb"\xd0\xcf\x11\xe0": "an Excel workbook (.xls)",
    rb"PAR1[\x00-\x1f]": "a Parquet file",
    rb"ARROW1\0": "an Arrow or Feather file",
    rb"\x1f\x8b\x08": "a gzip archive",
    rb"BZh\d1AY": "a bzip2 archive",
    rb"\xfd7zXZ": "an xz archive",
    rb"\x28\xb5\x2f\xfd": "a Zstandard archive",
    rb"\x89HDF": "an HDF5 file",
    rb"\x93NUMPY": "a NumPy file",
    rb"MATLAB \d\.\d MAT": "a MATLAB file",
    rb"SQLite format 3": "an SQLite database",
    rb"%PDF-": "a PDF file",
    rb"\0...ftyp": "an MP4 or M4A file",
}


def is_audio(path: Path) -> bool:
    """Return whether the suffix or the signature of the file at `path` is that of an audio format."""
    if has_audio_suffix(path):
        return True
    with path.open("rb") as file:
        return bool(_AUDIO_SIGNATURE.match(file.read(12)))


def has_audio_suffix(path: Path) -> bool:
    """Return whether `path` ends in one of `AUDIO_SUFFIXES`, ignoring case."""
    return path.suffix.lower() in AUDIO_SUFFIXES


def check_text_format(path: Path, content: bytes) -> None:
    """Raise a `ValueError` that names the format if `content` is known not to be delimited text."""
    for signature, description in _UNSUPPORTED_SIGNATURES.items():
        if re.match(signature, content, re.DOTALL):
            raise make_format_error(path, description)
    head = content[:1024].removeprefix(b"\xef\xbb\xbf").lstrip()  # The prefix is the UTF-8 byte order mark.
    tail = content[-1024:].rstrip()
    is_json = re.match(rb'\{\s*"|\[\s*[-\[{"\d]', head) and tail.endswith((b"}", b"]"))
    if is_json or path.suffix.lower() in (".json", ".jsonl", ".ndjson"):
        raise make_format_error(path, "a JSON file")
    if re.match(rb"<[?!a-zA-Z]", head) and tail.endswith(b">"):
        raise make_format_error(path, "an XML or HTML file")


def is_binary(lines: Sequence[str]) -> bool:
    """Return whether most of the text in `lines` is on lines that contain control characters."""
    control_length = sum(len(line) for line in lines if _CONTROL_CHARACTER.search(line))
    return 2 * control_length > sum(map(len, lines))


def make_format_error(path: Path, description: str) -> ValueError:
    """Return the error for a file at `path` whose unsupported format is `description`, as "a PDF file"."""
    return ValueError(
        f"Cannot read '{path}': it is {description}. Expected delimited text or audio. Convert it to a UTF-8 "
        "CSV file or a WAV file, or load it with pandas and use the DataFrame."
    )
