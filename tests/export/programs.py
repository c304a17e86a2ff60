"""Compiles exported headers, and runs them with every array in a heap block of exactly its stated size."""

import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

import kestrel as ks

WARNINGS = ["-Wall", "-Wextra", "-pedantic", "-Werror"]
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
DTYPES = {"float": np.float32, "int32_t": np.int32, "int8_t": np.int8}

DRIVER = """
#define MODEL_IMPLEMENTATION
#include "model.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void *dirty(size_t size) { return memset(malloc(size), 0xFF, size); }

int main(int count, char **words)
{
    void *arena = dirty(MODEL_ARENA_BYTES);
    if (count != 2 || model_self_test(arena))
        return 2;
    %s
    free(arena);
    return 0;
}
"""


def run_tool(*command, **options):
    """What a command prints. It must succeed, and say nothing on standard error."""
    if sys.platform != "linux" or not shutil.which(command[0]):
        pytest.skip(f"needs Linux and {command[0]}")
    result = subprocess.run(command, capture_output=True, check=False, **options)
    assert (result.returncode, result.stderr) == (0, b""), f"{result.returncode}: {result.stderr.decode():.3000}"
    return result.stdout


class Program:
    """A header in a program that calls one of its functions on each row that it reads."""

    def __init__(self, net, folder, compiler="gcc", flags=("-O1",), sanitize=False, **options):
        ks.export_c(net, folder / "model.h", **options)
        self.net, self.path, self.text = net, folder / "model", (folder / "model.h").read_text()
        self.constants = {name: int(n) for name, n in re.findall(r"#define MODEL_(\w+) (\d+)$", self.text, re.M)}
        self.entries = {
            entry: re.findall(r"(float|int\d+_t) \*(\w+)", listed)
            for entry, listed in re.findall(r"^\w+ model_(predict\w*|train_step)\((.*)\);", self.text, re.M)
        }
        (folder / "main.c").write_text(DRIVER % "\n".join(map(self._loop, self.entries)))
        language = ["-xc++", "-std=c++11"] if "++" in compiler else ["-std=c99"]
        flags = [*language, *WARNINGS, *flags, *SANITIZERS * sanitize]
        run_tool(compiler, *flags, folder / "main.c", "-lm", "-o", self.path)

    def _size(self, name):
        return self.constants[f"{name.upper()}_SIZE"]

    def _loop(self, entry):
        arguments = self.entries[entry]
        moves = {name: f"({name}, sizeof *{name} * {self._size(name)}, 1, " for _, name in arguments}
        written = [name for name in moves if name.startswith("output")]
        lines = [f"{kind} *{name} = ({kind} *)dirty(sizeof({kind}) * {self._size(name)});" for kind, name in arguments]
        lines += ["while (" + " && ".join(f"fread{moves[name]}stdin)" for name in moves if name not in written) + ") {"]
        if entry == "train_step":
            lines += [f"float cost = model_train_step({', '.join(moves)}, 0.05f, arena);"]
            lines += ["fwrite(&cost, 4, 1, stdout); fwrite(arena, 4, MODEL_WEIGHT_COUNT, stdout);"]
        else:
            lines += [
                f"model_{entry}({', '.join(moves)}, arena);",
                *(f"fwrite{moves[name]}stdout);" for name in written),
            ]
        lines += ["}", *(f"free({name});" for name in moves)]
        return f'if (!strcmp(words[1], "{entry}")) {{\n' + "\n".join(lines) + "\n}"

    def _send(self, entry, arrays):
        kinds = [DTYPES[kind] for kind, _ in self.entries[entry]]
        rows = zip(*(np.asarray(array, kind) for array, kind in zip(arrays, kinds, strict=False)), strict=True)
        return run_tool(self.path, entry, input=b"".join(part.tobytes() for row in rows for part in row))

    def predict(self, *arrays, entry="predict"):
        """From the rows of each input, those of each output, flattened."""
        fields = [(name, DTYPES[kind], (self._size(name),)) for kind, name in self.entries[entry][len(arrays) :]]
        records = np.frombuffer(self._send(entry, arrays), fields)
        return [records[name] for name, *_ in fields]

    def train(self, *arrays):
        """The cost before each row's step at a rate of 0.05, and the weights after it."""
        records = np.frombuffer(self._send("train_step", arrays), np.float32).reshape(len(arrays[0]), -1)
        return records[:, 0], records[:, 1:]

    def rows(self, count=3, seed=0):
        generator = np.random.default_rng(seed)
        shapes = [[dim for dim in shape if dim is not None] for shape in self.net.inputs.values()]
        return [generator.standard_normal((count, *shape), np.float32) for shape in shapes]

    def _in_python(self, run, arrays):
        results = [run(dict(zip(self.net.inputs, row, strict=True))) for row in zip(*arrays, strict=True)]
        return [np.array([np.ravel(result[name]) for result in results]) for name in self.net.outputs]

    def check(self, *arrays):
        """Float is within 1e-5 of each output's scale. A fully integer model gives the same bits by both entries."""
        arrays, integer = arrays or self.rows(), "predict_int8" in self.entries
        for got, expected in zip(self.predict(*arrays), self._in_python(self.net.run, arrays), strict=True):
            tolerance = 0 if integer else 1e-5 * np.abs(expected[np.isfinite(expected)]).max(initial=0)
            np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance, strict=True)
        if integer:
            levels = [np.random.default_rng(1).integers(-128, 128, np.shape(array), np.int8) for array in arrays]
            expected = self._in_python(self.net.predict_int8, levels)
            for got, wanted in zip(self.predict(*levels, entry="predict_int8"), expected, strict=True):
                np.testing.assert_array_equal(got, wanted, strict=True)
