"""`kestrel predict`: a model's outputs for the rows in some files."""

import math
import os
import zipfile
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping
from types import SimpleNamespace

import numpy as np
from numpy.lib.format import write_array

from kestrel.atomic import open_atomically
from kestrel.cli.data import Data, Shape, row_shape
from kestrel.cli.failure import UsageError, about
from kestrel.cli.files import check_destination, load_model, suffix_of
from kestrel.cli.printing import as_csv, as_json, wrote
from kestrel.graph.node import Array
from kestrel.network import Network
from kestrel.text import printable

SUFFIXES = (".npy", ".npz", ".csv")
CHUNK_ELEMENTS = 2**19  # of inputs and outputs in one call: plenty for the threads, and Ctrl-C waits for no more


def _wanted(net: Network, options: Namespace, data: Data) -> dict[str, Shape]:
    """The outputs to give, and their shapes as the files' rows make them."""
    names = [name for name in net.outputs if name not in options.state]
    if unknown := [name for name in options.select if name not in names]:
        raise ValueError(f"--select names {unknown}, but the outputs are {names}")
    wanted = {}
    for name in options.select or names:
        shape = (None, *row_shape(net.outputs[name])) if data.row_by_row else net.outputs[name]
        if options.argmax and (shape[-1:] or [None])[0] in (None, 1):
            raise ValueError(
                f"--argmax needs several values on the last axis, which output {name!r} lacks"
                + "; choose another with --select" * (len(names) > 1)
            )
        wanted[name] = shape
    return wanted


def _pieces(net: Network, data: Data, wanted: Mapping[str, Shape]) -> Iterator[tuple[slice, dict[str, Array]]]:
    """Some rows, and their outputs with the rows first."""
    if data.row_by_row:
        for i, frame in enumerate(data.frames(data.count)):
            results = data.stream.step(frame) if data.stream else net.run(frame)
            by_name = results if isinstance(results, dict) else dict.fromkeys(wanted, results)
            yield slice(i, i + 1), {name: by_name[name][None] for name in wanted}
        return
    width = sum(math.prod(row_shape(shape)) for shape in (*net.inputs.values(), *net.outputs.values()))
    step = max(CHUNK_ELEMENTS // width, 1)
    for first in range(0, data.count, step):
        rows = slice(first, first + step)
        results = net.run(data.take(rows))
        yield (
            rows,
            {
                name: np.moveaxis(results[name], shape.index(None), 0) if None in shape else results[name][None]
                for name, shape in wanted.items()
            },
        )


def _largest(scores: Array) -> Array:
    """A row with a NaN has no largest value, and gets -1."""
    return np.where(np.isnan(scores).any(-1), -1, scores.argmax(-1))


def _results(net: Network, data: Data, wanted: Mapping[str, Shape], argmax: bool) -> dict[str, Array]:
    """With the rows first. An output that has no batch axis is repeated for each."""
    results: dict[str, Array] = {}
    for rows, pieces in _pieces(net, data, wanted):
        for name, piece in pieces.items():
            piece = _largest(piece) if argmax else piece
            if None not in wanted[name]:
                results[name] = np.broadcast_to(piece, (data.count, *piece.shape[1:]))
                continue
            if name not in results:
                results[name] = np.empty((data.count, *piece.shape[1:]), piece.dtype)
            results[name][rows] = piece
    return results


def _write(path: str, arrays: Mapping[str, Array], by_row: Mapping[str, Array]) -> None:
    with about(path), open_atomically(path) as file:
        if suffix_of(path) == ".csv":
            file.writelines(text.encode() for text in as_csv(by_row, str))
        elif suffix_of(path) == ".npy":
            # Given a real file, NumPy writes through a C stream of its own, and misses a full disk at the last flush.
            write_array(SimpleNamespace(write=file.write), next(iter(arrays.values())), allow_pickle=False)
        else:  # numpy.savez would take an output named "file" for its own argument
            with zipfile.ZipFile(file, "w") as archive:
                for name, array in arrays.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        write_array(member, array, allow_pickle=False)


def run(options: Namespace) -> Iterable[str]:
    path = options.output
    net = load_model(options)
    data = Data(net, options)
    wanted = _wanted(net, options, data)
    if path is not None:
        check_destination(path, [options.model, *data.paths.values()])
        if suffix_of(path) not in SUFFIXES:
            raise UsageError(f"{path}: end its name in {', '.join(SUFFIXES)}")
        if suffix_of(path) == ".npy" and len(wanted) > 1:
            raise UsageError(f"{path}: it holds one array; write a .npz, or --select one of the outputs {list(wanted)}")
    by_row = _results(net, data, wanted, options.argmax)
    arrays = {
        name: by_row[name][0, ...]
        if data.single or None not in shape
        else np.moveaxis(by_row[name], 0, shape.index(None))
        for name, shape in wanted.items()
    }
    if path is None:
        return as_json({"rows": data.count, "outputs": arrays}) if options.json else as_csv(by_row, printable)
    _write(path, arrays, by_row)
    shapes = {name: array.shape for name, array in arrays.items()}
    facts = {"rows": data.count, "output": path, "file_bytes": os.path.getsize(path), "shapes": shapes}
    return as_json(facts) if options.json else wrote(facts)
