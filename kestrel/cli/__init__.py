"""The `kestrel` command. Each subcommand is the module of its name, which is imported only to run it."""

import contextlib
import importlib
import io
import os
import sys
from collections.abc import Sequence

from kestrel.cli.arguments import make_parser
from kestrel.cli.failure import Failure, about, one_line

INTERRUPTED, PIPE_CLOSED = 130, 141  # what a shell reports for SIGINT and SIGPIPE


def _run(argv: Sequence[str] | None) -> int:
    try:
        options = make_parser().parse_args(argv)
    except SystemExit as stop:  # after --help or --version
        return int(stop.code or 0)
    with about(options.model):
        command = importlib.import_module(f"kestrel.cli.{options.command}")
        text = command.run(options)
    for piece in text:
        print(piece, end="")
    return 0


def _drop_unwritten_output() -> None:
    """Python would try to flush it again at exit, and print that failure."""
    with contextlib.suppress(OSError), open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), sys.stdout.fileno())


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command with these arguments, or with the process's own, and return its exit status.

    >>> main(["--version"])
    kestrel ...
    0
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for names that the terminal's encoding lacks
    try:
        status = _run(argv)
        print(end="", flush=True)
        return status
    except Failure as failure:
        message, status = str(failure), failure.status
    except KeyboardInterrupt:
        message, status = "interrupted", INTERRUPTED
    except OSError as error:
        _drop_unwritten_output()
        if isinstance(error, BrokenPipeError):
            return PIPE_CLOSED
        message, status = f"standard output: {error.strerror}", Failure.status
    print(f"kestrel: {one_line(message)}", file=sys.stderr)
    return status
