"""Builds firmware for a Cortex-M4 and runs it under QEMU.

On Debian: apt-get install gcc-arm-none-eabi libnewlib-arm-none-eabi qemu-system-arm
"""

import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
PROCESSOR = ["-mcpu=cortex-m4", "-mthumb", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16"]
COMPILE = ["arm-none-eabi-gcc", *PROCESSOR, "-O2", "-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror"]
LINK = ["--specs=rdimon.specs", "-Wl,--section-start=.vectors=0", "-lm"]  # printf and exit go to the emulator
EMULATE = ["qemu-system-arm", "-M", "mps2-an386", "-nographic", "-semihosting", "-icount", "shift=0", "-kernel"]


def tool(*command: str | Path) -> str:
    """What the command prints. If it fails, so does this program."""
    if not shutil.which(command[0]):
        sys.exit(f"error: {command[0]} is not installed. {__doc__.splitlines()[-1]}")
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=120, check=False)
    if result.returncode:
        sys.exit(f"error: {command[0]} failed\n{result.stdout}{result.stderr}")
    return result.stdout


def run(folder: Path, *sources: str | Path) -> str:
    """Builds firmware.elf in the folder, whose headers the sources may include, and returns what it prints."""
    tool(*COMPILE, "-I", folder, HERE / "board.c", *sources, *LINK, "-o", folder / "firmware.elf")
    return tool(*EMULATE, folder / "firmware.elf")
