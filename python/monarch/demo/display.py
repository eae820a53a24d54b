"""The demo shows a progress bar, a line for each event, a chart of the loss, and sample text."""

import bisect
import itertools
import math
import re
from collections.abc import Sequence
from statistics import fmean

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn

from monarch.demo.text import UNKNOWN, Corpus
from monarch.ft import Failure, Record

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Display:
    """A display writes to the terminal, and shows its progress bar within a `with` block."""

    def __init__(self, corpus: Corpus, trainer_count: int) -> None:
        self._console = Console(markup=False, emoji=False, highlight=False)
        columns = BarColumn(), TaskProgressColumn(), TimeElapsedColumn(), "{task.description}"
        self._bar = Progress(*columns, console=self._console, refresh_per_second=4)
        self._task = self._bar.add_task("starting", total=1)
        self._frequency_loss = corpus.frequency_loss()
        self._held_out_loss = math.nan
        self._losses: list[float] = []
        self._recovered: list[Failure] = []
        self.progress = 0.0
        self.evaluated_step = 0
        self.killed_at: int | None = None
        self._console.out(
            f"Training on {len(corpus.training):,} characters, with {len(corpus.held_out):,} "
            f"held out.\nTrainers: {trainer_count}. Losses are in nats per character.\n"
        )

    def __enter__(self) -> "Display":
        self._bar.start()
        return self

    def __exit__(self, error_type: object, *error: object) -> None:
        if error_type is None:
            self._bar.update(self._task, completed=1)
        self._bar.stop()

    def add_records(self, records: Sequence[Record]) -> None:
        """Adds up the losses of each step, of which a record has one micro-batch's share."""
        for record in records:
            while len(self._losses) <= record.step:
                self._losses.append(0.0)
            self._losses[record.step] += record["loss"]
            self.progress = record["progress"]
            description = f"step {len(self._losses)} loss {self._losses[-1]:.2f}"
            self._bar.update(self._task, completed=self.progress, description=description)

    def show_evaluation(self, step: int, held_out_loss: float) -> None:
        self.evaluated_step = step
        self._held_out_loss = held_out_loss
        training_loss = fmean(self._losses[:step][-5:] or [math.nan])
        self._console.out(
            f"step {step:5}  training loss {training_loss:.3f}  held-out loss {held_out_loss:.3f}"
        )

    def show_kill(self, trainer: int, step: int) -> None:
        self.killed_at = step
        self._console.out(f"step {step:5}  killing trainer {trainer}", style="red")

    def show_recoveries(self, failures: Sequence[Failure]) -> None:
        for failure in failures:
            if failure.recovery_seconds and failure not in self._recovered:
                self._recovered.append(failure)
                self._console.out(
                    f"{'':10}  trainer {failure.replica} healed from a peer in "
                    f"{failure.recovery_seconds:.2f} s, and no sample was lost",
                    style="green",
                )

    def show_summary(self, sample: str, are_equal: bool) -> None:
        self._console.out("\nTraining loss:\n", style="bold")
        self._console.out(draw(self._losses, self.killed_at))
        self._console.out(f"\nThe trainers' weights {'are identical' if are_equal else 'DIFFER'}.")
        # The model repeats what it read, and that may include terminal escapes.
        sample = _CONTROL_CHARACTERS.sub(UNKNOWN, sample)
        encoding = self._console.encoding
        self._console.out("\nThe model writes:\n", style="bold")
        self._console.out(sample.encode(encoding, errors="replace").decode(encoding))
        self._console.out(
            f"\nHeld-out loss {self._held_out_loss:.3f}, against {self._frequency_loss:.3f} "
            "from character frequencies alone.",
            style="bold",
        )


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
