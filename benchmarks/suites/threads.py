"""Kestrel on two threads against itself on one."""

from ..contenders import lineup
from ..options import Options
from ..results import KESTREL, Table
from . import inference, training


def scaling(options: Options) -> Table:
    entrants = lineup(threads=2) | {"One thread": lineup()[KESTREL]}
    rows = inference.measure(inference.CASES, entrants, options) + training.measure(entrants, options)
    for row in rows:
        row.remarks.clear()
    note = "The last rows, named by their sizes and optimizer, are training epochs."
    return Table("Kestrel on two threads against one", rows, note, threads=2)
