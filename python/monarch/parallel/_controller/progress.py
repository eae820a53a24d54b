"""This module has the record of a step of `fit`, and the ways in which records are shown."""

import collections
import datetime
import math
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from monarch._base.say import say

_STEPS_AVERAGED = 20
_LINE_INTERVAL_S = 10


@dataclass(frozen=True)
class StepRecord:
    """A `StepRecord` describes one step of `fit`, and the evaluation after it if there was one."""

    #: How many steps the trainer has made with this one.
    step: int
    loss: float
    metrics: dict[str, float]
    gradient_norm: float | None
    learning_rates: list[float]
    samples: int
    tokens: int
    seconds: float
    eval_loss: float | None = None
    eval_metrics: dict[str, float] = field(default_factory=dict)


class ProgressReporter(Protocol):
    """A `ProgressReporter` is given each record, and again once it has an evaluation."""

    def show_step(self, record: StepRecord) -> None: ...

    def show_evaluation(self, record: StepRecord) -> None: ...

    def close(self) -> None: ...


class ProgressBar:
    """A `ProgressBar` is drawn on stderr. Without a terminal, it writes a line now and then."""

    def __init__(self, steps: int, total: int) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress

        self._total = total
        self._recent: collections.deque[StepRecord] = collections.deque(maxlen=_STEPS_AVERAGED)
        self._line_due_at = 0.0
        self._bar = None
        console = Console(stderr=True)
        if console.is_terminal or console.is_jupyter:
            # Output that goes elsewhere than to this terminal must stay there.
            self._bar = Progress(
                BarColumn(20),
                "{task.description}",
                console=console,
                refresh_per_second=4,
                redirect_stdout=sys.stdout.isatty(),
            )
            self._task = self._bar.add_task(f"step {steps}/{total}", total=total, completed=steps)
            self._bar.start()

    def show_step(self, record: StepRecord) -> None:
        self._recent.append(record)
        if self._bar:
            self._bar.update(self._task, completed=record.step, description=self._summary())
        elif time.monotonic() >= self._line_due_at or record.step == self._total:
            self._line_due_at = time.monotonic() + _LINE_INTERVAL_S
            say(self._summary(), prefix="monarch.parallel")

    def show_evaluation(self, record: StepRecord) -> None:
        values = {"loss": record.eval_loss} | record.eval_metrics
        listing = ", ".join(f"{name} {value:.4g}" for name, value in values.items())
        say(f"evaluation after step {record.step}: {listing}", prefix="monarch.parallel")

    def close(self) -> None:
        if self._bar:
            self._bar.stop()

    def _summary(self) -> str:
        last = self._recent[-1]
        seconds = sum(each.seconds for each in self._recent)
        tokens = sum(each.tokens for each in self._recent)
        samples = sum(each.samples for each in self._recent)
        amount, unit = (tokens, "tokens") if tokens else (samples, "samples")
        left = math.ceil((self._total - last.step) * seconds / len(self._recent))
        return (
            f"step {last.step}/{self._total}, loss {last.loss:.4g}, "
            f"{amount / seconds:,.1f} {unit}/s, {datetime.timedelta(seconds=left)} left"
        )


class TensorBoardLog:
    """A `TensorBoardLog` writes the records as scalars."""

    def __init__(self, folder: Path, steps: int) -> None:
        from torch.utils.tensorboard.writer import SummaryWriter

        # TensorBoard then hides what an earlier run wrote after its last checkpoint.
        self._writer: Any = SummaryWriter(str(folder), purge_step=steps + 1)

    def show_step(self, record: StepRecord) -> None:
        values = record.metrics | {"loss": record.loss, "seconds": record.seconds}
        if record.gradient_norm is not None:
            values["gradient_norm"] = record.gradient_norm
        if record.tokens:
            values["tokens_per_second"] = record.tokens / record.seconds
        for group, rate in enumerate(record.learning_rates):
            values[f"learning_rate_{group}" if group else "learning_rate"] = rate
        for name, value in values.items():
            self._writer.add_scalar(f"train/{name}", value, record.step)

    def show_evaluation(self, record: StepRecord) -> None:
        for name, value in (record.eval_metrics | {"loss": record.eval_loss}).items():
            self._writer.add_scalar(f"eval/{name}", value, record.step)

    def close(self) -> None:
        self._writer.close()
