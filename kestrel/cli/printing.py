"""Results as lines, JSON or CSV. Each gives pieces of text, so that a large array's is never held whole."""

import csv
import io
import json
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from kestrel.graph.node import Array
from kestrel.text import printable

BLOCK_ELEMENTS = 2**14  # of an array that become text at once


def lines(*texts: str) -> list[str]:
    return [f"{printable(text)}\n" for text in texts]


def wrote(facts: Mapping[str, Any]) -> list[str]:
    return lines(f"Wrote {facts['output']} ({facts['file_bytes']:,} bytes)")


def _plain(array: Array) -> Any:
    """By way of text, a float32 takes the fewest digits that read back as it."""
    if array.dtype.kind != "f":
        return array.tolist()
    numbers = array.astype(str).astype(np.float64).astype(object)
    numbers[~np.isfinite(array)] = None
    return numbers.tolist()


def _json(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping):
        yield "{"
        for i, (key, entry) in enumerate(value.items()):
            yield f"{', ' * (i > 0)}{json.dumps(key)}: "
            yield from _json(entry)
        yield "}"
    elif isinstance(value, np.ndarray) and value.size <= BLOCK_ELEMENTS:
        yield json.dumps(_plain(value))
    elif isinstance(value, np.ndarray) and (step := BLOCK_ELEMENTS // (value.size // len(value))):
        for first in range(0, len(value), step):
            yield (", " if first else "[") + json.dumps(_plain(value[first : first + step]))[1:-1]
        yield "]"
    elif isinstance(value, list | tuple | np.ndarray):
        yield "["
        for i, entry in enumerate(value):
            yield ", " * (i > 0)
            yield from _json(entry)
        yield "]"
    else:
        yield json.dumps(None if isinstance(value, float) and not math.isfinite(value) else value)


def as_json(value: Mapping[str, Any]) -> Iterator[str]:
    """JSON has no NaN or infinity, so they are null."""
    yield from _json(value)
    yield "\n"


def _csv_text(rows: list[list[str]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue()


def _cells(block: Array, shown: Callable[[str], str]) -> Array:
    cells = block.reshape(len(block), -1).astype(str)
    return np.vectorize(shown, otypes=[str])(cells) if block.dtype.kind == "U" else cells


def as_csv(arrays: Mapping[str, Array], shown: Callable[[str], str]) -> Iterator[str]:
    """A heading, and then a line for each row. Every array has its rows first. Names and labels go through `shown`."""
    headings = [
        shown(name) + "".join(f"[{i}]" for i in index)
        for name, array in arrays.items()
        for index in np.ndindex(array.shape[1:])
    ]
    yield _csv_text([headings])
    step = max(BLOCK_ELEMENTS // len(headings), 1)
    for first in range(0, len(next(iter(arrays.values()))), step):
        blocks = [_cells(array[first : first + step], shown) for array in arrays.values()]
        yield _csv_text(np.hstack(blocks).tolist())
