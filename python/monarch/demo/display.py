"""What the demo shows: a progress bar, a line for each evaluation, and a sample of text."""

import math
import re

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn

from monarch.demo.text import UNKNOWN, Corpus

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Display:
    """Shows its progress bar for the length of a `with` block."""

    def __init__(self, corpus: Corpus, trainer_count: int) -> None:
        self._console = Console(markup=False, emoji=False, highlight=False)
        columns = BarColumn(), TaskProgressColumn(), TimeElapsedColumn(), "{task.description}"
        self._bar = Progress(*columns, console=self._console, refresh_per_second=4)
        self._task = self._bar.add_task("starting", total=1)
        self._frequency_loss = corpus.frequency_loss()
        self._held_out_loss = math.nan
        self._console.out(
            f"Training on {len(corpus.training):,} characters, with {len(corpus.held_out):,} "
            f"held out.\nTrainers: {trainer_count}. Losses are in nats per character.\n"
        )

    def __enter__(self) -> "Display":
        self._bar.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._bar.stop()

    def trained(self, step: int, progress: float, loss: float) -> None:
        self._bar.update(self._task, completed=progress, description=f"step {step} loss {loss:.2f}")

    def evaluated(self, step: int, training_loss: float, held_out_loss: float) -> None:
        self._held_out_loss = held_out_loss
        self._console.out(
            f"step {step:5}  training loss {training_loss:.3f}  held-out loss {held_out_loss:.3f}"
        )

    def finished(self, sample: str) -> None:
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
