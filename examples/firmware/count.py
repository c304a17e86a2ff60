"""Counts the instructions, flash and RAM that fully integer models take on an emulated Cortex-M4."""

import argparse
import tempfile
from pathlib import Path

import board

import kestrel as ks


def measure(model: Path, folder: Path) -> tuple[int, int, int, int]:
    """Instructions, and bytes of code, constants and arena. The sizes leave out the self-test."""
    ks.export_c(ks.load(model), folder / "model.h")
    (folder / "model.c").write_text('#define MODEL_IMPLEMENTATION\n#define MODEL_NO_FLOAT\n#include "model.h"\n')
    instructions, arena = map(int, board.run(folder, board.HERE / "count.c", folder / "model.c").split())
    board.tool(*board.COMPILE, "-DMODEL_NO_SELF_TEST", "-c", folder / "model.c", "-o", folder / "model.o")
    sections = [line.split() for line in board.tool("arm-none-eabi-size", "-A", folder / "model.o").splitlines()]
    code, constants = (sum(int(row[1]) for row in sections if row[:1] == [name]) for name in (".text", ".rodata"))
    return instructions, code, constants, arena


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+", metavar="model", help="with one input and one output")
    models = parser.parse_args().models
    print("| Model | Instructions | Code | Constants | Arena |\n|---|---|---|---|---|")
    for model in models:
        with tempfile.TemporaryDirectory() as folder:
            print(f"| {model.stem} |", *(f"{figure:,} |" for figure in measure(model, Path(folder))))


if __name__ == "__main__":
    main()
