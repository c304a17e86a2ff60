"""The definitions in a header's implementation, each written once, and the spelling of values in C."""

import itertools
import re
from collections.abc import Hashable, Sequence
from typing import Any
from urllib.parse import quote

import numpy as np

from kestrel.export.fusion import TILE_COLUMNS, TILE_DEPTH
from kestrel.export.kernels import KERNELS
from kestrel.graph.node import Array

INDENT = "    "
LONGEST_NAME = 80  # characters of a name that a comment shows


def c_type(dtype: str) -> str:
    return "float" if dtype == "float32" else f"{dtype}_t"


def _spelled(array: Array) -> list[str]:
    """A float gets the fewest digits that give back its bits."""
    if array.dtype != np.float32:
        special = {str(-(2**31)): "INT32_MIN"}
        return [special.get(text, text) for text in map(str, array.ravel().tolist())]
    special = {"inf": "INFINITY", "-inf": "-INFINITY", "nan": "NAN"}
    with np.printoptions(legacy=False):
        return [special.get(text, text + "f") for text in array.ravel().astype(str).tolist()]


def literal(value: Any, dtype: str = "float32") -> str:
    (text,) = _spelled(np.array(value, dtype))
    return f"({text})" if text.startswith("-") else text


def quoted(name: object) -> str:
    """For a comment. Whatever could end it, splice a line or start a trigraph is percent-encoded."""
    return '"' + quote(str(name)[:LONGEST_NAME], safe=" /:,;()[]+=", errors="backslashreplace") + '"'


def function(signature: str, lines: Sequence[str]) -> str:
    body = [line if line.startswith("#") else INDENT + line for line in lines]
    return "\n".join([signature, "{", *body, "}", ""])


class Source:
    """Each definition comes after those that it uses."""

    def __init__(self) -> None:
        self.flash_bytes = 0  # of the arrays so far
        self._names: dict[Hashable, str] = {}
        self._serials = {"data": itertools.count(), "step": itertools.count()}
        self._definitions: list[str] = []

    def take(self) -> str:
        """The definitions since the last call. Later ones may use them."""
        text, self._definitions = "\n".join(self._definitions), []
        return text

    def add(self, text: str) -> None:
        """A definition, after any kernels that it calls."""
        for name in re.findall(r"\$(\w+)\(", text):
            if name in KERNELS:
                self._kernel(name)
        self._definitions.append(text)

    def _kernel(self, name: str) -> None:
        if name not in self._names:
            self._names[name] = name
            self.add(KERNELS[name])

    def array(self, values: Array, tiled: bool = False) -> str:
        """The name of a constant array with these values."""
        key = (values.dtype.name, values.tobytes(), tiled)
        if key not in self._names:
            name = self._names[key] = f"$data{next(self._serials['data'])}"
            texts, width = _spelled(values), TILE_COLUMNS * TILE_DEPTH if tiled else 16 if values.itemsize == 1 else 8
            rows = [texts[i : i + width] for i in range(0, len(texts), width)]
            lines = [f"@TILE({','.join(row)})" if tiled else ", ".join(row) for row in rows]
            if tiled:
                self._kernel("dot")
            declared = f"static const {c_type(values.dtype.name)} {name}[{values.size}]{' @ALIGNED' * tiled}"
            self._definitions.append(f"{declared} = {{\n{INDENT}" + f",\n{INDENT}".join(lines) + "\n};\n")
            self.flash_bytes += values.nbytes
        return self._names[key]

    def step(self, comment: str, parameters: Sequence[str], lines: Sequence[str]) -> str:
        """The name of a function with this body. Steps that differ only in their pointers share one."""
        key = (tuple(parameters), tuple(lines))
        if key not in self._names:
            name = self._names[key] = f"$step{next(self._serials['step'])}"
            listed = f",\n{INDENT * 2}".join(", ".join(parameters[i : i + 3]) for i in range(0, len(parameters), 3))
            self.add(f"/* {comment} */\n" + function(f"@STEP void {name}({listed})", lines))
        return self._names[key]
