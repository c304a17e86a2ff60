"""Draws the README's chart: Kestrel beside each peer, at batch 1 and in training."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .report import duration
from .results import KESTREL, Row, Table

OURS, PEER, INK = "#c8501e", "#aab2bd", "#24292f"
COLUMNS = 3


def _panel(axes: Axes, title: str, row: Row) -> None:
    names = sorted(row.seconds, key=row.seconds.__getitem__)
    seconds = [row.seconds[name] for name in names]
    bars = axes.barh(names, seconds, height=0.72, color=[OURS if name == KESTREL else PEER for name in names])
    labels = axes.bar_label(bars, [duration(time) for time in seconds], padding=3, color=INK, fontsize=9)
    ours = labels[names.index(KESTREL)]
    ours.set(text=f"{ours.get_text()}  ({row.speedup():.1f}x)", color=OURS, fontweight="bold")
    axes.set(xlim=(0, 1.45 * seconds[-1]), xticks=[], frame_on=False)
    axes.set_title(title, loc="left", fontsize=10, color=INK)
    axes.tick_params(length=0, labelsize=9, labelcolor=INK)
    axes.invert_yaxis()


def draw(tables: Mapping[str, Table], facts: Mapping[str, str], path: Path) -> None:
    rows = {key: tables[key].rows if key in tables else [] for key in ("inference", "training")}
    groups = {
        "One prediction at batch 1": {row.name.split(",")[0]: row for row in rows["inference"] if row.size == 1},
        "One training epoch": {row.name: row for row in rows["training"]},
    }
    groups = {heading: panels for heading, panels in groups.items() if panels}
    if not groups:
        raise SystemExit("the chart needs rows from the training suite, or from the inference suite at batch 1")
    lines = [-(-len(panels) // COLUMNS) for panels in groups.values()]
    heights = [0.4 + count * (0.45 + 0.2 * bars) for count, bars in zip(lines, (6, 4), strict=False)]
    figure = Figure(figsize=(10, sum(heights) + 0.3), layout="constrained")
    parts = figure.subfigures(len(groups), squeeze=False, height_ratios=heights).flat
    for part, count, (heading, panels) in zip(parts, lines, groups.items(), strict=True):
        part.suptitle(heading, x=0.005, ha="left", fontweight="bold", color=INK)
        for index, (title, row) in enumerate(panels.items(), start=1):
            _panel(part.add_subplot(count, COLUMNS, index), title, row)
    caption = "Shorter is faster; in brackets, the fastest peer's time over Kestrel's. float32, one thread"
    figure.supxlabel(f"{caption}, {facts['CPU'].split(',')[0]}.", fontsize=9, color=INK)
    figure.savefig(path, dpi=150, bbox_inches="tight", pad_inches=0.15)
