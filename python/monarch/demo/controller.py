"""The demo trains a small GPT on replicas, and kills one, while an actor evaluates the model."""

import functools
import math
import time
from dataclasses import dataclass

import torch

from monarch import ft, testing
from monarch.actor import Actor, Channel, HostMesh, Port, endpoint, this_host
from monarch.demo.display import Display
from monarch.demo.model import BATCH, CONTEXT, GPT, learning_rate
from monarch.demo.text import Corpus

EVALUATIONS = 10
PASSES_MAX = 20  # over the text; with more, the model only learns it by heart
KILL_AT = 0.42  # of the run

#: The evaluator sends each step and its held-out loss here.
Scores = Port[tuple[int, float]]


@dataclass
class Limits:
    """A run ends when it reaches either of these limits."""

    steps: int
    seconds: float


class Evaluator(Actor):
    """This actor scores the trainers' weights on the held-out text, and writes samples."""

    def __init__(self, corpus: Corpus, scores: Scores) -> None:
        torch.set_num_threads(1)
        torch.manual_seed(0)
        self.corpus = corpus
        self.scores = scores
        self.windows = torch.tensor(corpus.encode(corpus.held_out)).unfold(0, CONTEXT + 1, CONTEXT)
        self.model = GPT(len(corpus.alphabet)).requires_grad_(False)

    @endpoint
    def evaluate(self, step: int, weights: dict[str, torch.Tensor]) -> None:
        self.model.load_state_dict(weights)
        self.scores.send((step, self.model(self.windows).item()))

    @endpoint
    def write(self, length: int) -> str:
        prompt = self.corpus.encode(self.corpus.held_out[:CONTEXT])
        return self.corpus.decode(self.model.generate(prompt, length))


def train(
    corpus: Corpus, batch: int, limits: Limits, evaluator: Evaluator, replica: ft.Replica
) -> dict[str, torch.Tensor]:
    """Runs on each replica, and returns its final weights."""
    torch.manual_seed(0)
    windows = torch.tensor(corpus.encode(corpus.training)).unfold(0, CONTEXT + 1, 1)
    model = GPT(len(corpus.alphabet))
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1, fused=True)
    # The learning rate follows the clock. It is a buffer, so all replicas get the leader's reading.
    seconds = torch.zeros(())
    clock = torch.nn.Module()
    clock.register_buffer("seconds", seconds)
    last_tick = time.monotonic()

    def progress_at(step: int) -> float:
        return max(step / limits.steps, seconds.item() / limits.seconds)

    for step in replica.steps(
        limits.steps,
        global_batch=batch,
        micro_batch=BATCH,
        dataset_size=len(windows),
        shuffle=True,
        model=model,
        optimizer=optimizer,
        clock=clock,
    ):
        before = progress_at(step.index)
        for part in step.parts:
            loss = model(windows[list(part.samples)]) * part.weight
            loss.backward()
            step.record(loss=loss, progress=before)
        if step.is_leader and step.index:  # the trainers' start-up does not count
            seconds += time.monotonic() - last_tick
        last_tick = time.monotonic()
        if step.commit():
            optimizer.param_groups[0]["lr"] = learning_rate(before)
            optimizer.step()
            after = progress_at(step.index + 1)
            if step.is_leader and int(after * EVALUATIONS) > int(before * EVALUATIONS):
                # The weights go straight from actor to actor, and training goes on.
                evaluation = evaluator.evaluate.call_one(step.index + 1, model.state_dict())
                if after >= 1:
                    evaluation.get()
            if after >= 1:
                break
    return model.state_dict()


def run(corpus: Corpus, hosts: HostMesh, trainers: int, steps: int | None, seconds: float) -> None:
    """Trains until `steps` are done or `seconds` have passed, whichever comes first.

    `hosts` is this machine or a mesh of workers. The evaluator runs on this machine.
    """
    batch = BATCH * trainers
    limits = Limits(
        steps or math.ceil(PASSES_MAX * len(corpus.training) / batch / CONTEXT), seconds
    )
    port, scores = Channel[tuple[int, float]].open()
    evaluator_procs = this_host().spawn_procs(name="evaluator", preload=["torch"])
    evaluator = evaluator_procs.spawn("evaluator", Evaluator, corpus, port)
    function = functools.partial(train, corpus, batch, limits, evaluator)

    with (
        Display(corpus, trainers) as display,
        ft.start(function, trainers, hosts=hosts, device="cpu") as training,
    ):
        score = scores.recv()
        records_shown = 0
        victim = trainers - 1
        while not training.done():
            training.wait(limits.steps + 1, timeout=0.1)
            records = training.records
            display.add_records(records[records_shown:])
            records_shown = len(records)
            if trainers > 1 and display.progress >= KILL_AT and display.killed_at is None:
                for procs in training.procs(victim):
                    display.show_kill(victim, training.step)
                    testing.kill(procs)
            display.show_recoveries(training.failures)
            while score.done():
                display.show_evaluation(*score.get())
                score = scores.recv()
        result = training.result()
        display.add_records(result.records[records_shown:])
        while display.evaluated_step < result.steps:
            display.show_evaluation(*score.get())
            score = scores.recv()

    first, *others = result.values
    are_equal = all(torch.equal(first[name], other[name]) for other in others for name in first)
    display.show_summary(evaluator.write.call_one(400).get(), are_equal)
    evaluator_procs.stop().get()
