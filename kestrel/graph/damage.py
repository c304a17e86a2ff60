"""What a file that makes no sense causes the code that reads it to raise, and how to say that."""

import re
import struct
from collections.abc import Iterable

from kestrel.errors import FormatError

DAMAGE = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError, struct.error)
LONGEST_CAUSE = 400  # characters; a cause may quote the file


def cause(error: BaseException) -> str:
    """Rules raise ValueError in the file's own terms. Python's errors need to be put in those."""
    text = f"{error!s:.{LONGEST_CAUSE}}"
    if isinstance(error, KeyError):
        return f"{text} is missing"
    if isinstance(error, TypeError) and (call := re.fullmatch(r"[\w.<>]+(?:\(\))? (.*\barguments?\b.*)", text)):
        return f"its inputs or attributes are not those of its op ({call[1]})"
    if isinstance(error, AttributeError | IndexError | TypeError):
        return f"a field is missing or has the wrong form ({text})"
    return text


def refusal(problems: Iterable[str]) -> FormatError:
    return FormatError("it cannot be imported:" + "".join(f"\n  {problem}" for problem in problems))
