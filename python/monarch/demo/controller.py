"""The demo splits a small GPT over its procs, trains it with `fit`, and kills a proc on the way.

There is no second copy of the model and no checkpoint. The trainer recovers from memory by itself.
"""

import math
import time
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from monarch import testing
from monarch.actor import HostMesh
from monarch.demo.display import Display
from monarch.demo.model import BATCH, CONTEXT, GPT, learning_rate
from monarch.demo.placement import fewest_gpus, placement
from monarch.demo.text import Corpus
from monarch.parallel import StepRecord, Strategy, Trainer, parallelize

EVALUATIONS = 10
PASSES_MAX = 20  # over the text; with more, the model only learns it by heart
KILL_AT = 0.42  # of the run


@dataclass
class Limits:
    """A run ends when it reaches either of these limits."""

    steps: int
    seconds: float


def run(
    corpus: Corpus,
    hosts: HostMesh,
    trainers: int,
    steps: int | None,
    seconds: float,
    may_use_gpus: bool,
) -> None:
    """Trains until `steps` are done or `seconds` have passed, whichever comes first.

    `hosts` is this machine or a mesh of workers.
    """
    batch = BATCH * trainers
    steps = steps or math.ceil(PASSES_MAX * len(corpus.training) / batch / CONTEXT)
    alphabet_size = len(corpus.alphabet)
    gpus = fewest_gpus(hosts) if may_use_gpus else 0
    training = TensorDataset(*windows_of(corpus.encode(corpus.training), stride=1))
    held_out = TensorDataset(*windows_of(corpus.encode(corpus.held_out), stride=CONTEXT))

    with (
        Display(corpus, trainers, "GPU" if gpus else "CPU") as display,
        parallelize(
            lambda: GPT(alphabet_size).layers,
            hosts,
            # The planner chooses among the ways in which no proc has the whole model.
            strategy=Strategy.auto(data=1),
            data=DataLoader(training, batch, shuffle=True),
            loss=lambda logits, y: functional.cross_entropy(logits.flatten(0, 1), y.flatten()),
            optimizer=lambda weights: torch.optim.AdamW(
                weights, learning_rate(0), weight_decay=0.1, fused=True
            ),
            **placement(len(hosts), trainers, gpus),
        ) as trainer,
    ):
        display.show_plan(trainer.plan)
        script = Script(trainer, display, Limits(steps, seconds), DataLoader(held_out, batch))
        trainer.fit(steps, callbacks=[script.after_step], progress=False).get()
        weights = trainer.state_dict().get()
    display.show_summary(write(corpus, weights, 400))


class Script:
    """A script does what the demo does between steps. The run's length may be one in seconds."""

    def __init__(
        self, trainer: Trainer, display: Display, limits: Limits, held_out: DataLoader[Any]
    ) -> None:
        self._trainer = trainer
        self._display = display
        self._limits = limits
        self._held_out = held_out
        self._began = time.monotonic()
        self._progress = 0.0

    def after_step(self, record: StepRecord) -> None:
        seconds = time.monotonic() - self._began
        before = self._progress
        self._progress = now = max(record.step / self._limits.steps, seconds / self._limits.seconds)
        self._display.show_step(record.loss, now)
        if before < KILL_AT <= now:
            self._kill_a_proc(record.step)
        if int(now * EVALUATIONS) > int(before * EVALUATIONS):
            self._display.show_evaluation(record.step, self._trainer.evaluate(self._held_out).get())
        if now >= 1:
            self._trainer.stop()
        else:
            self._trainer.set_lr(learning_rate(now)).get()

    def _kill_a_proc(self, step: int) -> None:
        """Also compares the weights from before with those that the trainer has recovered."""
        before = self._trainer.state_dict().get()
        self._display.show_kill(step)
        killed_at = time.monotonic()
        testing.kill(self._trainer.procs()[-1].slice(trainers=0))
        after = self._trainer.state_dict().get()
        are_equal = all(torch.equal(before[name], after[name]) for name in before)
        self._display.show_recovery(time.monotonic() - killed_at, are_equal)


def windows_of(tokens: list[int], stride: int) -> tuple[Tensor, Tensor]:
    """Returns rows of characters, and for each character the one that follows it."""
    windows = torch.tensor(tokens).unfold(0, CONTEXT + 1, stride)
    return windows[:, :-1], windows[:, 1:]


def write(corpus: Corpus, weights: dict[str, Tensor], length: int) -> str:
    """Has an ordinary model in this process go on with the held-out text."""
    torch.manual_seed(0)
    model = GPT(len(corpus.alphabet))
    model.layers.load_state_dict(weights)
    return corpus.decode(model.generate(corpus.encode(corpus.held_out[:CONTEXT]), length))
