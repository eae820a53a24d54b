"""This module formats a plan as text: tables, and pictures of the procs and of the schedule."""

import collections
import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from monarch._native import Pipeline, in_units
from monarch.parallel._strategy import DIMENSIONS, Strategy

if TYPE_CHECKING:
    from monarch.parallel._plan import Plan

_RUNNERS_UP_MAX = 8
_LINES_MAX = 12  # of a picture or a list
_WIDTH = 72


def format_plan(plan: "Plan") -> str:
    times = sorted(plan.breakdown.items(), key=lambda item: -item[1])
    breakdown = ", ".join(f"{name} {_time(value)}" for name, value in times if value > 0)
    sections = [
        f"{plan.strategy}\n"
        f"for {plan.cluster}\n"
        f"A step takes {_time(plan.seconds)}: {breakdown}\n"
        f"All procs together send {in_units(plan.sent_bytes)}, and one needs up to "
        f"{in_units(plan.memory)}",
        "\n".join(plan.notes),
        _stages(plan),
        _procs(plan),
        _schedule(plan),
        _weights(plan),
        _runners_up(plan),
    ]
    return "\n\n".join(filter(None, sections))


def _time(seconds: float) -> str:
    return f"{seconds:,.2f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def _table(rows: Sequence[Sequence[object]]) -> str:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _shortened(lines: list[str]) -> list[str]:
    if len(lines) <= _LINES_MAX:
        return lines
    return [*lines[: _LINES_MAX - 2], f"... {len(lines) - _LINES_MAX + 1} more", lines[-1]]


def _stages(plan: "Plan") -> str:
    kinds = "weights", "optimizer", "gradients", "activations"
    rows: list[Sequence[object]] = [("Stage", "Blocks", "Recomputed", "Resharded", "Busy", *kinds)]
    for number, stage in enumerate(plan.stages):
        first, last = (stage.blocks[end].name or "the model" for end in (0, -1))
        blocks = first if len(stage.blocks) == 1 else f"{len(stage.blocks)}: {first} to {last}"
        if (chunks := plan.strategy.interleave) != 1:
            blocks += f", in {chunks} chunks"
        recomputed = str(sum(block.recompute is True for block in stage.blocks))
        if selective := sum(block.recompute == "selective" for block in stage.blocks):
            recomputed += f", {selective} selectively"
        resharded = sum(block.reshard for block in stage.blocks)
        memory = (in_units(stage.memory[kind]) for kind in kinds)
        rows.append((number, blocks, recomputed, resharded, _time(stage.seconds), *memory))
    return _table([[str(cell).capitalize() for cell in rows[0]], *rows[1:]])


def _procs(plan: "Plan") -> str:
    data, shard, tensor, _, expert, context = (getattr(plan.strategy, n) for n in DIMENSIONS)
    shard *= context * expert
    width = data * shard * tensor

    def abbreviated(items: range, describe: Callable[[int], str]) -> str:
        shown = [describe(items[0]), "...", describe(items[-1])]
        return " ".join(shown if len(items) > 3 else map(describe, items))

    def tp_group(first: int) -> str:
        return f"({first}-{first + tensor - 1})" if tensor > 1 else str(first)

    def model_copy(first: int) -> str:
        return f"[{abbreviated(range(first, first + shard * tensor, tensor), tp_group)}]"

    lines = [
        f"stage {stage:<3} {abbreviated(range(first, first + width, shard * tensor), model_copy)}"
        for stage, first in enumerate(range(0, len(plan.stages) * width, width))
    ]
    legend = "Procs: [one copy, sharded]" + (", (a tensor group)" if tensor > 1 else "")
    counts = collections.Counter(plan.rows)
    rows = " or ".join(map(str, sorted(counts))) if len(plan.rows) > 8 else str(plan.rows)
    return "\n".join([f"{legend}. Samples on each data rank: {rows}", *_shortened(lines)])


def _schedule(plan: "Plan") -> str:
    """Draws the schedule for equal chunks, whose backward passes take twice as long."""
    stages = len(plan.stages)
    if stages == 1:
        return ""
    # More micro-batches would be drawn only beyond the picture's edge.
    count = min(plan.strategy.micro_batches or 1, _WIDTH * stages)
    pipeline = Pipeline(stages, plan.strategy.interleave or 1, count)
    starts = pipeline.timeline()
    ticks = starts[0][-1] + 2

    def line(stage: int) -> str:
        marks = ["."] * ticks
        for start, action in zip(starts[stage], pipeline.schedule(stage), strict=True):
            drawn = "f" if action.is_forward else "BB"
            marks[start : start + len(drawn)] = drawn
        return f"stage {stage:<3} {''.join(marks[:_WIDTH])}" + (" ..." if ticks > _WIDTH else "")

    lines = _shortened([*map(line, range(stages))])
    return "\n".join(["Time: f forward, B backward, . waiting", *lines])


def _weights(plan: "Plan") -> str:
    owners = {
        name: "by row" if owner is None else "whole, on one shard rank"
        for name, owner in plan.tables.items()
    }
    groups = collections.Counter(
        (re.sub(r"\.\d+\.", ".*.", name), how) for name, how in (plan.splits | owners).items()
    )
    rows = [(name, count, how) for (name, how), count in groups.items()]
    return _table([("Weight", "Count", "Split"), *rows]) if rows else ""


def _runners_up(plan: "Plan") -> str:
    def is_simple(strategy: Strategy) -> bool:
        """Whether it uses only one kind of parallelism."""
        return sum(getattr(strategy, name) != 1 for name in DIMENSIONS) == 1

    rows = [
        (
            dataclasses.replace(each.strategy, precision=None, compile=False),
            _time(each.seconds),
            in_units(each.memory),
            each.reason,
        )
        for position, each in enumerate(plan.runners_up)
        if position < _RUNNERS_UP_MAX or is_simple(each.strategy)
    ]
    return _table([("Runner-up", "Step", "Memory", "Why not"), *rows]) if rows else ""
