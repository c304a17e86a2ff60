"""Text for a terminal. Names come from model files, so they may hold anything."""

from collections.abc import Sequence


def printable(text: str) -> str:
    """With escapes in place of the characters that would break the line or command the terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def table(rows: Sequence[Sequence[str]], left: int) -> list[str]:
    """The lines of a table. The first `left` columns are aligned on the left, and the rest on the right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join([*map(str.ljust, row[:left], widths), *map(str.rjust, row[left:], widths[left:])]).rstrip()
        for row in cells
    ]


def shape_text(shape: tuple[int | None, ...]) -> str:
    """With n for the batch."""
    return str(shape).replace("None", "n")
