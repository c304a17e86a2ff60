"""Prints results as Markdown."""

from collections.abc import Iterable, Mapping, Sequence

from .results import KESTREL, Row, Table
from .targets import Verdict

LARGE_FLOPS = 1e8  # a call this long is all arithmetic


def duration(seconds: float) -> str:
    """Three significant digits and a unit."""
    seconds = float(f"{seconds:.3g}")
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:#.3g}".rstrip(".") + f" {unit}"


def estimate_limit(tables: Iterable[Table]) -> float | None:
    """The best GFLOP/s of any contender on large work and one thread, where it cannot have skipped zeros."""
    rates = (
        row.flops / seconds / 1e9
        for table in tables
        for row in table.rows
        for name, seconds in row.seconds.items()
        if table.threads == 1 and not table.on_gpu and row.flops >= LARGE_FLOPS and (table.dense or name != KESTREL)
    )
    return max(rates, default=None)


def _section(title: str, note: str, rows: Sequence[Mapping[str, str]]) -> str:
    widths = {column: max(len(column), *(len(row[column]) for row in rows)) for column in rows[0]}
    lines = [{column: column for column in widths}, {column: "-" * width for column, width in widths.items()}, *rows]
    grid = ("| " + " | ".join(line[column].ljust(width) for column, width in widths.items()) + " |" for line in lines)
    return "\n\n".join(filter(None, (f"## {title}", note, "\n".join(grid)))) + "\n"


def _cells(row: Row, table: Table, limit: float | None) -> dict[str, str]:
    cells = {"Work": row.name} | {name: duration(seconds) for name, seconds in row.seconds.items()}
    if table.ratios:
        cells["Ratio"] = f"{row.speedup():.2f}x" + (f" ({row.fastest_peer()})" if len(row.seconds) > 2 else "")
        if limit and not table.on_gpu:
            cells["FMA share"] = f"{row.flops / row.seconds[KESTREL] / (limit * 1e9 * table.threads):.0%}"
    return cells | row.remarks


def setting(facts: Mapping[str, str]) -> str:
    note = (
        "Times are medians. A ratio is the fastest peer's time over Kestrel's. The FMA share is Kestrel's rate, "
        "counting every multiply-add of the dense products, over the limit of the cores in use; "
        "skipping zeros can take it past 100%."
    )
    return _section("Setting", note, [{"Item": item, "Value": value} for item, value in facts.items()])


def measurements(table: Table, limit: float | None) -> str:
    return _section(table.title, table.note, [_cells(row, table, limit) for row in table.rows])


def targets(verdicts: Sequence[Verdict], partial: bool) -> str:
    note = "This run was shortened or filtered, so these verdicts are only a guide." if partial else ""
    rows = [
        {"Work": work, "Target": target, "Measured": measured, "Verdict": "met" if met else "MISSED"}
        for work, target, measured, met in verdicts
    ]
    return _section("Targets", note, rows)
