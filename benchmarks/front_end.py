"""Count the instructions, RAM and flash of the firmware's front end on emulated Cortex-M cores.

Requires Debian's gcc-arm-none-eabi, libnewlib-arm-none-eabi and qemu-system-arm, but not TFLite Micro.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

import keras
import numpy as np

from keras_tcn_layers import LogMel, export_tflite

# The compiler flags and QEMU board of each core. The Cortex-M3 of mps2-an385 also runs Cortex-M0+ code.
CORTEX_M4F = "-mcpu=cortex-m4 -mfloat-abi=hard -mfpu=fpv4-sp-d16", "mps2-an386"
CORTEX_M0_PLUS = "-mcpu=cortex-m0plus", "mps2-an385"
COMPILER = "arm-none-eabi-gcc -mthumb -O2 -ffunction-sections -fdata-sections"
LINKER_FLAGS = (
    "--specs=rdimon.specs -Wl,--section-start=.vectors=0 -Wl,--gc-sections -Wl,--undefined=vectors -lm"
)
# With shift=6, each instruction takes 64 ns, which is 1.6 ticks of the board's timer.
EMULATOR = "qemu-system-arm -nographic -semihosting -icount shift=6"
# Runs only the front end: it fills the input tensor, and the model's functions are stubs.
PROGRAM = r"""
#include <stdio.h>
#include "tcn_model.h"

void _start(void);
static void handle_reset(void) {
#ifdef __ARM_FP
  *(volatile uint32_t*)0xE000ED88 |= 0xF << 20; /* Enable the FPU. */
#endif
  _start();
}
__attribute__((section(".vectors"))) void (*const vectors[])(void) = {
    (void (*)(void))0x20100000, handle_reset};
static int run_stub(void) { return 0; }

int main(void) {
  volatile uint32_t* timer = (volatile uint32_t*)0x40000000;
  int16_t pcm[TCN_MODEL_INPUT_SIZE];
  int8_t tensor[256];
  void* tensors[] = {tensor};
  uint32_t clipped = 0, seed = 1, ticks = 0;
  const tcn_rings rings = {0, 0, 0};
  const tcn_engine engine = {1, 0, 1, tcn_model_inputs, 0, &rings, tensors, 0, &clipped, run_stub, run_stub};
  timer[2] = timer[1] = UINT32_MAX;
  timer[0] = 1;
  for (int frame = 0; frame < 100; frame++) {
    for (int i = 0; i < TCN_MODEL_INPUT_SIZE; i++) pcm[i] = (int16_t)((seed = seed * 1664525 + 1) >> 16) / 16;
    const uint32_t start_ticks = timer[1];
#if WITH_FRONT_END
    tcn_sound_hear(&engine, &tcn_model_front_end, (tcn_block){0, pcm, TCN_MODEL_INPUT_SIZE}, 0, 0, 0);
#endif
    ticks += start_ticks - timer[1];
  }
  printf("%lu\n", (unsigned long)(ticks / 160));
}
"""


def measure_program(directory: Path, core: tuple[str, str], with_front_end: bool) -> np.ndarray:
    """Build and run the program in `directory`. Return instructions per frame, RAM bytes and flash bytes."""

    def run_command(command: str) -> str:
        return subprocess.run(
            command.split(), cwd=directory, check=True, capture_output=True, text=True
        ).stdout

    sources = " ".join(path.name for path in directory.glob("*.c"))
    core_flags, board = core
    flags = f"{core_flags} -DWITH_FRONT_END={int(with_front_end)}"
    run_command(f"{COMPILER} {flags} {sources} {LINKER_FLAGS} -o program")
    text_bytes, data_bytes, bss_bytes = map(
        int, run_command("arm-none-eabi-size program").splitlines()[1].split()[:3]
    )
    instruction_count = int(run_command(f"{EMULATOR} -M {board} -kernel program"))
    return np.array([instruction_count, data_bytes + bss_bytes, text_bytes + data_bytes])


def main() -> None:
    """Print the cost of the front end at each sample rate."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rates", type=int, nargs="+", default=[8000, 16000, 48000], help="in Hz")
    print("| Sample rate | Cortex-M4F | Cortex-M0+ | RAM (B) | Flash (B) |\n" + "|---" * 5 + "|")
    for sample_rate in parser.parse_args().rates:
        model = keras.Sequential(
            [keras.Input((sample_rate // 20, 1)), LogMel(sample_rate), keras.layers.Dense(2)]
        )
        audio = np.random.default_rng(0).normal(0, 0.04, (4 * sample_rate, 1))
        with tempfile.TemporaryDirectory() as directory:
            export_options = {"quantize": "int8", "calibration": audio, "tolerance": 9, "verbose": False}
            export_tflite(
                model, Path(directory, "model.tflite"), streaming=True, c_dir=directory, **export_options
            )
            Path(directory, "main.c").write_text(PROGRAM)
            (m4_instructions, ram_bytes, flash_bytes), (m0_instructions, _, _) = (
                measure_program(Path(directory), core, with_front_end=True)
                - measure_program(Path(directory), core, with_front_end=False)
                for core in (CORTEX_M4F, CORTEX_M0_PLUS)
            )
        measurements = m4_instructions, m0_instructions, ram_bytes, flash_bytes
        print(f"| {sample_rate:,} Hz |", " | ".join(f"{value:,}" for value in measurements), "|")


if __name__ == "__main__":
    main()
