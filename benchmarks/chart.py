"""A run as a picture: one panel for each work, one bar for each system."""

import math
import textwrap
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from results import Result, Run
from table import SYSTEMS, Work

_COLUMNS_MAX = 3
_TITLE_CHARACTERS_MAX = 42
_INK = "#212529"
_MUTED = "#6c757d"


def draw(run: Run, section: tuple[Work, ...], path: Path) -> None:
    works = [work for work in section if work.name in run.results]
    columns = min(len(works), _COLUMNS_MAX)
    rows = math.ceil(len(works) / columns)
    figure = Figure(figsize=(max(3.9 * columns, 6.5), 1.75 * rows + 0.6), layout="constrained")
    figure.get_layout_engine().set(hspace=0.1, wspace=0.05, h_pad=0.1, w_pad=0.1)
    figure.suptitle(
        "Medians, with the 99th percentile in grey. Shorter is better; each panel has its own "
        f"linear scale.\n{run.setup['Machine']}",
        fontsize=9.5,
        color=_MUTED,
    )
    bars_max = max(sum(map(work.applies_to, SYSTEMS)) for work in works)
    for index, work in enumerate(works, start=1):
        _panel(figure.add_subplot(rows, columns, index), work, run.results[work.name], bars_max)
    with matplotlib.rc_context({"svg.hashsalt": "bench"}):  # the same run gives the same file
        figure.savefig(path, dpi=130, metadata={"Date": None})


def _panel(axes: Axes, work: Work, row: dict[str, Result], bars_max: int) -> None:
    systems = [system for system in SYSTEMS if system.name in row]
    for y, system in enumerate(systems):
        result = row[system.name]
        axes.barh(y, result.median, height=0.68, color=system.colour, zorder=3)
        label = axes.annotate(
            "failed" if result.error else work.unit(result.median),
            (result.median, y),
            xytext=(4, 0),
            textcoords="offset points",
            va="center",
            fontsize=9,
            color=system.colour if system.name == "ours" else _INK,
            weight="bold" if system.name == "ours" else "normal",
        )
        if result.count >= 100:
            axes.annotate(
                work.unit(result.p99),
                (1, 0),
                xycoords=label,
                xytext=(5, 0),
                textcoords="offset points",
                va="bottom",
                fontsize=8,
                color=_MUTED,
            )
    names = [work.floor if system.name == "floor" else system.title for system in systems]
    axes.set_yticks(range(len(systems)), names, fontsize=9, color=_INK)
    axes.set_ylim(bars_max - 0.5, -0.5)
    axes.set_xlim(0, 1.75 * (max(result.median for result in row.values()) or 1))
    axes.set_xticks([])
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.spines["left"].set(color="#ced4da", bounds=(-0.5, len(systems) - 0.5))
    title = textwrap.fill(work.title.replace("`", ""), _TITLE_CHARACTERS_MAX)
    axes.set_title(title, loc="left", x=-0.4, fontsize=10, weight="bold", color=_INK)
