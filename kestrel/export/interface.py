"""What a header's users see: its opening comment, its constants and its functions' arguments."""

import re
import textwrap
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kestrel.export.source import c_type, literal, quoted
from kestrel.graph import shapes
from kestrel.graph.integer_fusion import Scale
from kestrel.graph.node import Node

LONGEST_IDENTIFIER = 24  # characters taken from a name
MOST_CLASSES = 100  # that the comment lists


class Argument(NamedTuple):
    name: str  # in the network
    identifier: str
    shape: tuple[int, ...]
    dtype: str

    @property
    def size(self) -> int:
        return shapes.size(self.shape)

    def declared(self, dtype: str = "") -> str:
        const = "" if self.identifier.startswith("output") else "const "
        return f"{const}{c_type(dtype or self.dtype)} *{self.identifier}"


def arguments(role: str, nodes: Mapping[str, Node]) -> list[Argument]:
    """One is called by its role. Several add their names, or their positions if the names do not tell them apart."""
    words = ["_".join(re.findall("[A-Za-z0-9]+", name[:LONGEST_IDENTIFIER])).lower() for name in nodes]
    if not all(words) or len(set(words)) < len(words):
        words = list(map(str, range(len(nodes))))
    return [
        Argument(
            name,
            f"{role}_{word}" if len(nodes) > 1 else role,
            shapes.at(tuple(dim for dim in node.shape if dim != shapes.BATCH)),
            node.dtype,
        )
        for word, (name, node) in zip(words, nodes.items(), strict=True)
    ]


def constants(role: str, listed: Sequence[Argument], scales: Mapping[str, Scale]) -> list[str]:
    """The role alone stands for the first of several."""
    lines = []
    for identifier, each in ({role: listed[0]} | {each.identifier: each for each in listed}).items():
        lines.append(f"#define @{identifier.upper()}_SIZE {each.size}")
        if scale := scales.get(each.name):
            lines.append(f"#define @{identifier.upper()}_SCALE {literal(scale.scale)}")
            lines.append(f"#define @{identifier.upper()}_ZERO_POINT {literal(scale.zero_point, 'int32')}")
    return lines


def opening_comment(listed: Sequence[Argument], classes: Sequence[object], flash_bytes: int, arena_bytes: int) -> str:
    width = max(len(each.identifier) for each in listed)
    lines = [
        "A neural network, exported by Kestrel. It compiles as C99 and as C++, and never allocates.",
        "",
        "In exactly one file, define @IMPLEMENTATION before including this header.",
        "",
        "A call takes one row. Arrays are row-major, and must not overlap each other or the arena.",
        *(
            f"  {each.identifier:{width}}  {c_type(each.dtype)}{''.join(f'[{n}]' for n in each.shape or (1,))}"
            f"  {quoted(each.name)}"
            for each in listed
        ),
        "",
        f"Flash: {flash_bytes:,} bytes of constants, plus the code and the self-test's vectors.",
        f"RAM:   {arena_bytes:,} bytes of arena, aligned to @ARENA_ALIGNMENT, plus a few hundred bytes of stack.",
        "       Calls that have different arenas may run at the same time.",
    ]
    if classes:
        labels = ", ".join(map(quoted, classes[:MOST_CLASSES])) + ", ..." * (len(classes) > MOST_CLASSES)
        lines += ["", *textwrap.wrap(f"Classes, by index: {labels}", 110)]
    return "/* " + "\n".join(f" * {line}".rstrip() for line in lines)[3:] + "\n */\n"
