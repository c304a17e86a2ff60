"""Measurements as plain data."""

from dataclasses import dataclass, field

KESTREL = "Kestrel"


@dataclass
class Row:
    name: str
    seconds: dict[str, float]  # by column, usually one for each contender
    flops: int = 0  # of one call, counted as if no input were zero
    size: int = 0  # rows in a batch, or the longest side of a product
    remarks: dict[str, str] = field(default_factory=dict)  # further columns, printed as they are

    def fastest_peer(self) -> str:
        return min((name for name in self.seconds if not name.startswith(KESTREL)), key=self.seconds.__getitem__)

    def speedup(self, peer: str | None = None) -> float:
        """How many times faster Kestrel is than `peer`, by default the fastest."""
        return self.seconds[peer or self.fastest_peer()] / self.seconds[KESTREL]


@dataclass
class Table:
    title: str
    rows: list[Row]
    note: str = ""
    threads: int = 1
    ratios: bool = True  # whether the columns are Kestrel and its peers
    on_gpu: bool = False  # so that a core's limit says nothing of it
    dense: bool = False  # whether Kestrel has no zeros to skip, so that it does all of `Row.flops`
