"""Write WAV files for tests."""

import wave

import numpy as np

SAMPLES = np.stack([np.sin(np.arange(500) / 3) * 0.9, np.linspace(-1, 0.99, 500)], 1)


def write_wav(path, samples=SAMPLES, width=2, rate=8000):
    """Write PCM with `width` bytes per sample, using `wave`, which is independent of the reader."""
    pcm_values = np.rint(samples * 2 ** (8 * width - 1)).astype("<i8")
    if width == 1:  # 8-bit WAV is unsigned.
        pcm_values += 128
    with wave.open(str(path), "wb") as file:
        file.setparams((samples.shape[1], width, rate, 0, "NONE", ""))
        file.writeframes(np.ascontiguousarray(pcm_values)[..., None].view("u1")[..., :width].tobytes())
    return path
