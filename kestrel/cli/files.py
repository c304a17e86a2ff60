"""Checks on the paths that a command is given, and loading and saving its model."""

import os
import stat
from argparse import Namespace
from collections.abc import Iterable
from typing import Any

import kestrel
from kestrel.atomic import check_writable
from kestrel.cli.arguments import FORMATS
from kestrel.cli.failure import UsageError, about
from kestrel.network import Network


def check_source(path: str) -> None:
    """The readers seek, and opening a named pipe would wait for a writer."""
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise ValueError(f"it is a {'folder' if stat.S_ISDIR(status.st_mode) else 'pipe or a device'}, not a file")
    if not status.st_size:
        raise ValueError("it is empty")


def check_destination(path: str, sources: Iterable[str]) -> None:
    """Before the work, so that none is wasted."""
    with about(path):
        check_writable(path)
        for source in sources:
            if os.path.exists(path) and os.path.samefile(path, source):
                raise ValueError(f"writing it would replace the input {source}; name another output")


def suffix_of(path: str) -> str:
    return os.path.splitext(path)[1].lower()


def load_model(options: Namespace) -> Network:
    check_source(options.model)
    return kestrel.load(options.model, dims=options.dim)


def output_format(options: Namespace, header_options: Iterable[str]) -> str:
    """The format to write. `header_options` are those that mean nothing for the others."""
    kind: str | None = options.to or FORMATS.get(suffix_of(options.output))
    if kind is None:
        raise UsageError(f"{options.output}: end its name in {', '.join(FORMATS)}, or give the format with --to")
    for option in header_options:
        if getattr(options, option) and kind != "c":
            raise UsageError(f"{options.output}: --{option} is for a C header, which this is not")
    return kind


def save_model(net: Network, kind: str, options: Namespace, checkpoint: bool = True, **header: Any) -> dict[str, Any]:
    """Returns the facts to report."""
    with about(options.output):
        if kind == "kestrel":
            net.save(options.output, checkpoint=checkpoint)
        elif kind == "onnx":
            kestrel.export_onnx(net, options.output)
        else:
            name = "model" if options.name is None else options.name
            kestrel.export_c(net, options.output, name, state=options.state or None, **header)
    return {"output": options.output, "format": kind, "file_bytes": os.path.getsize(options.output)}
