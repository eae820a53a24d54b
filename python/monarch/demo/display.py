"""The demo shows the plan, a progress bar, each event, a chart of the loss, and sample text."""

import bisect
import itertools
import math
import re
from collections.abc import Sequence
from statistics import fmean

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn

from monarch.demo.text import UNKNOWN, Corpus
from monarch.parallel import Plan

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Display:
    """A display writes to the terminal, and shows its progress bar within a `with` block."""

    def __init__(self, corpus: Corpus, trainer_count: int, device: str) -> None:
        self._console = Console(markup=False, emoji=False, highlight=False)
        columns = BarColumn(), TaskProgressColumn(), TimeElapsedColumn(), "{task.description}"
        self._bar = Progress(*columns, console=self._console, refresh_per_second=4)
        self._task = self._bar.add_task("planning", total=1)
        self._frequency_loss = corpus.frequency_loss()
        self._held_out_loss = math.nan
        self._losses: list[float] = []
        self._killed_at: int | None = None
        self._console.out(
            f"Training on {len(corpus.training):,} characters, with {len(corpus.held_out):,} "
            f"held out.\nTrainers: {trainer_count}. Device: {device}. "
            "Losses are in nats per character.\n"
        )

    def __enter__(self) -> "Display":
        self._bar.start()
        return self

    def __exit__(self, error_type: object, *error: object) -> None:
        if error_type is None:
            self._bar.update(self._task, completed=1)
        self._bar.stop()

    def show_plan(self, plan: Plan) -> None:
        self._console.out("The plan:\n", style="bold")
        self._console.out(self._printable(f"{plan}\n"))

    def show_step(self, loss: float, progress: float) -> None:
        self._losses.append(loss)
        description = f"step {len(self._losses)} loss {loss:.2f}"
        self._bar.update(self._task, completed=progress, description=description)

    def show_evaluation(self, step: int, held_out_loss: float) -> None:
        self._held_out_loss = held_out_loss
        training_loss = fmean(self._losses[-5:])
        self._console.out(
            f"step {step:5}  training loss {training_loss:.3f}  held-out loss {held_out_loss:.3f}"
        )

    def show_kill(self, step: int) -> None:
        self._killed_at = step
        self._console.out(
            f"step {step:5}  killing a trainer, with its part of the model", style="red"
        )

    def show_recovery(self, seconds: float, are_equal: bool) -> None:
        self._console.out(
            f"{'':10}  recovered from memory in {seconds:.2f} s, and the weights "
            + ("are identical" if are_equal else "DIFFER"),
            style="green" if are_equal else "red",
        )

    def show_summary(self, sample: str) -> None:
        self._console.out("\nTraining loss:\n", style="bold")
        self._console.out(draw(self._losses, self._killed_at))
        self._console.out("\nThe model writes:\n", style="bold")
        self._console.out(self._printable(sample))
        self._console.out(
            f"\nHeld-out loss {self._held_out_loss:.3f}, against {self._frequency_loss:.3f} "
            "from character frequencies alone.",
            style="bold",
        )

    def _printable(self, text: str) -> str:
        """The model repeats what it read, and that may include terminal escapes."""
        encoding = self._console.encoding
        text = _CONTROL_CHARACTERS.sub(UNKNOWN, text)
        return text.encode(encoding, errors="replace").decode(encoding)


def draw(losses: Sequence[float], marked: int | None, width: int = 64, height: int = 12) -> str:
    """Draws a chart in plain characters, with a line at the step that is `marked`."""
    if not losses:
        return ""
    width = min(width, len(losses))
    edges = [len(losses) * column // width for column in range(width + 1)]
    means = [fmean(losses[start:end]) for start, end in itertools.pairwise(edges)]
    top = max(means)
    spacing = (top - min(means)) / (height - 1) or 1
    mark = None if marked is None else min(bisect.bisect(edges, marked), width) - 1
    lines = []
    for row in range(height):
        cells = ["|" if column == mark else " " for column in range(width)]
        for column, mean in enumerate(means):
            if round((top - mean) / spacing) == row:
                cells[column] = "*"
        lines.append(f"{top - row * spacing:5.2f} {''.join(cells)}".rstrip())
    if mark is not None:
        lines.append(f"{'':{6 + mark}}^ killed at step {marked}")
    return "\n".join(lines)
