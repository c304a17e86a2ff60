"""Turns whatever goes wrong into one line that names a file and the cause."""

import contextlib
import errno
import os
import re
from collections.abc import Iterator

from kestrel.text import printable

LONGEST_LINE = 1000  # characters; an importer lists every op that it refuses, and there may be thousands

# The API's errors name its own arguments.
OPTION_NAMES = {
    r"give load sizes for them: dims=\{(.*)\}": lambda found: (
        "give their sizes: " + " ".join(f"--dim {name}=SIZE" for name in re.findall(r"'(.*?)': \.\.\.", found[1]))
    ),
    r"^dims(?= names| is for)": "--dim",
    r"^keep_float(?= names)": "--keep-float",
    r"^name(?= starts every)": "--name",
    r"^loss(?= must be)": "--loss",
    r"^each key of state": "OUTPUT in --state",
    r"^each value of state": "INPUT in --state",
    r"^state(?= must feed)": "--state",
    r"pass trainable=True": "pass --trainable",
    r"pass it as loss=": "name one with --loss",
}


class Failure(Exception):
    """Its text is ready to show."""

    status = 1


class UsageError(Failure):
    status = 2


def one_line(message: str) -> str:
    line = printable(re.sub(r"\n *", "; ", re.sub(r":\n *", ": ", message)))
    half = LONGEST_LINE // 2
    return line if len(line) <= LONGEST_LINE else f"{line[:half]} [...] {line[-half:]}"


def _cause(error: Exception, path: str) -> str:
    if isinstance(error, FileNotFoundError) and getattr(error, "winerror", None):
        return os.strerror(errno.ENOENT)  # Windows has a sentence of its own for some calls and not for others
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    if isinstance(error, MemoryError):
        return f"there is not enough memory. {error}".strip()
    if not isinstance(error, ValueError | OSError | ImportError):
        return f"{type(error).__name__}: {error}"
    cause = re.sub(f"^(cannot load |cannot save to )?{re.escape(path)}: ", "", str(error))
    for pattern, option in OPTION_NAMES.items():
        cause = re.sub(pattern, option, cause)  # type: ignore[call-overload]
    return cause


@contextlib.contextmanager
def about(path: str) -> Iterator[None]:
    """An error within the block is this file's, unless a block within it has named another."""
    try:
        yield
    except Failure:
        raise
    except Exception as error:
        raise Failure(f"{path}: {_cause(error, path)}") from error
