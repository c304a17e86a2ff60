"""Matches the arrays in the user's files to a model's inputs, and hands them out a few rows at a time."""

import math
import os
from argparse import Namespace
from collections.abc import Collection, Iterator, Mapping
from typing import Any, TypeAlias, TypeVar

import numpy as np

from kestrel.cli.arrays import keys_in, read_array
from kestrel.cli.failure import Failure, about
from kestrel.graph.node import Array
from kestrel.network import Network
from kestrel.text import shape_text

T = TypeVar("T")
Shape: TypeAlias = tuple[int | None, ...]  # with None for the rows
Source: TypeAlias = tuple[str, str | None]  # a path, and a key if it is a .npz


def row_shape(shape: Shape) -> tuple[int, ...]:
    return tuple(dim for dim in shape if dim is not None)


def is_batched(net: Network) -> bool:
    return any(None in shape for shape in net.inputs.values())


def _by_input(given: Mapping[str | None, T], option: str, names: Collection[str]) -> dict[str, T]:
    """An option of the form [INPUT=]VALUE, in which a model's only input need not be named."""
    found = {}
    for name, value in given.items():
        if name is None and len(names) > 1:
            raise ValueError(f"say which input {option} is for, as INPUT={value}; the inputs are {list(names)}")
        if name is not None and name not in names:
            raise ValueError(f"{option} names {name!r}, but the inputs that take data are {list(names)}")
        found[next(iter(names)) if name is None else name] = value
    return found


def _split(text: str, names: Collection[str]) -> tuple[str | None, str]:
    """[INPUT=]FILE, where either may hold an equals sign."""
    name = max((name for name in names if text.startswith(f"{name}=")), key=len, default=None)
    if name is None and "=" in text and not os.path.exists(text):
        raise Failure(f"{text}: it is neither a file nor INPUT=FILE for one of the inputs {list(names)}")
    return name, text if name is None else text[len(name) + 1 :]


def _offered(path: str, names: list[str], chosen: Mapping[str, str], hint: str) -> dict[str, Source]:
    """What a file holds for these inputs."""
    keys = keys_in(path)
    if keys is None:
        if len(names) > 1:
            raise ValueError(f"say which input it is for, as INPUT={path}; the inputs are {names}{hint}")
        return {names[0]: (path, None)}
    only = keys[0] if len(names) == len(keys) == 1 else None
    found: dict[str, Source] = {name: (path, key) for name in names if (key := chosen.get(name, only or name)) in keys}
    if not found:
        wanted = [chosen.get(name, name) for name in names]
        form = "KEY" if len(names) == 1 else "INPUT=KEY"
        raise ValueError(f"it has the keys {keys}, and none of {wanted}; choose with --key {form}")
    return found


def _sources(options: Namespace, names: list[str], may_be_state: bool) -> dict[str, Source]:
    chosen = _by_input(options.key, "--key", names)
    hint = "; recurrent state needs only --state OUTPUT=INPUT" * may_be_state
    sources: dict[str, Source] = {}
    for name, path in (_split(text, names) for text in options.data):
        with about(path):
            offered = _offered(path, names if name is None else [name], chosen, hint)
            for each in offered.keys() & sources.keys():
                raise ValueError(f"input {each!r} has its data already, from {sources[each][0]}")
            for each in offered.keys() & chosen.keys():
                if offered[each][1] is None:
                    raise ValueError("--key is for a .npz file, which this is not")
        sources |= offered
    if missing := [name for name in names if name not in sources]:
        raise ValueError(
            f"there is no data for the inputs {missing} in {', '.join(options.data)}; give INPUT=FILE, or --key "
            f"INPUT=KEY for a .npz{hint}"
        )
    return {name: sources[name] for name in names}


def _unfit(array: Array, name: str, shape: Shape, row: tuple[int, ...] | None) -> ValueError:
    """`row` is the shape of one of the array's rows, if that has the right number of elements."""
    message = f"it has shape {array.shape}, but input {name!r} takes {shape_text(shape)}"
    message += f", or {row_shape(shape)} for one row" * (None in shape)
    if row is None:
        return ValueError(message)
    if _reordered(row, row_shape(shape)):
        return ValueError(f"{message}; its axes are in another order, so save it transposed")
    pixels = ", and --divide 255 if the model expects pixels from 0 to 1" * (array.dtype == np.uint8)
    return ValueError(f"{message}; pass --reshape to use its values in order{pixels}")


def _reordered(given: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    """As channels last are to channels first, which reshaping would scramble."""
    a, b = ([dim for dim in shape if dim != 1] for shape in (given, wanted))
    return a != b and sorted(a) == sorted(b)


def _rows_first(array: Array, name: str, shape: Shape, reshape: bool) -> tuple[Array, bool]:
    """A view with an axis of rows first, and whether that was added. Rows keep their own shape until they are used."""
    row = row_shape(shape)
    if array.shape == row:
        return array[None], True
    if array.ndim == len(shape) and None in shape:
        moved = np.moveaxis(array, shape.index(None), 0)
        if moved.shape[1:] == row:
            return moved, False
    many = None in shape and array.ndim > 0 and math.prod(array.shape[1:]) == math.prod(row)
    given = array.shape[1:] if many else array.shape if array.size == math.prod(row) else None
    if given is None or not reshape or _reordered(given, row):
        raise _unfit(array, name, shape, given)
    return (array, False) if many else (array[None], True)


class Data:
    """The rows for each input that is not state.

    With state, or for a model that has no batch axis, each row is a call of its own, and rows lie along the first axis.
    """

    def __init__(self, net: Network, options: Namespace) -> None:
        state = getattr(options, "state", {})
        self.stream = net.stream(state) if state else None
        self.row_by_row = bool(state) or not is_batched(net)
        self.shapes: dict[str, Shape] = {
            name: (None, *row_shape(shape)) if self.row_by_row else shape
            for name, shape in net.inputs.items()
            if name not in state.values()
        }
        self._offsets = _by_input(options.subtract, "--subtract", self.shapes)
        self._divisors = _by_input(options.divide, "--divide", self.shapes)
        sources = _sources(options, list(self.shapes), "state" in options and len(net.outputs) > 1)
        self.paths = {name: path for name, (path, _) in sources.items()}
        self._arrays: dict[str, Array] = {}
        self.count = 0
        self.single = True  # the files hold one row each, with no axis for rows
        for name, (path, key) in sources.items():
            with about(path if key is None else f"{path}[{key!r}]"):
                self._add(name, read_array(path, key), options.reshape)

    def _add(self, name: str, array: Array, reshape: bool) -> None:
        rows, single = _rows_first(array, name, self.shapes[name], reshape)
        if None in self.shapes[name]:
            if not len(rows):
                raise ValueError(f"it has shape {array.shape}, and so no rows")
            if self.count not in (0, len(rows)):
                raise ValueError(
                    f"it has {len(rows):,} rows for input {name!r}, but earlier inputs have {self.count:,}"
                )
            self.count, self.single = len(rows), self.single and single
        self._arrays[name] = rows

    def take(self, rows: slice | Array) -> dict[str, Array]:
        """These rows, as float32 arrays of `shapes`."""
        taken = {}
        for name, shape in self.shapes.items():
            values = self._arrays[name][rows if None in shape else slice(None)].reshape(-1, *row_shape(shape))
            with np.errstate(all="ignore"):
                if name in self._offsets or name in self._divisors:
                    values = np.subtract(values, self._offsets.get(name, 0), dtype=np.float64)
                    values /= self._divisors.get(name, 1)
                values = values.astype(np.float32, copy=False)
            taken[name] = np.moveaxis(values, 0, shape.index(None)) if None in shape else values[0, ...]
        return taken

    def frames(self, count: int) -> Iterator[dict[str, Any]]:
        """The first rows, one at a time, where each is a call of its own."""
        for i in range(count):
            yield {name: rows[0, ...] for name, rows in self.take(slice(i, i + 1)).items()}
