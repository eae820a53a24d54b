"""This workload runs every plan that the planner weighs for a model, beside hand-written loops.

Each has procs of its own. They take turns, and must all have the same losses.
"""

import functools
import itertools
import math
import os
import statistics
import tempfile
import time
from collections.abc import Iterable
from typing import Any

from monarch.actor import this_host
from monarch.parallel import Plan, Strategy, parallelize

import parallel_by_hand as by_hand
import sampling
from parallel_meters import Meter, Reading, compile_counter
from parallel_models import JOBS, Job, loss, optimizer
from sampling import Samples
from units import dimensions

PROCS = 2
PRELOAD = ["parallel_plans", "torch._dynamo"]
WARM_STEPS = 3  # DDP rebuilds its buckets in the second
TIMED_STEPS = 3  # in a turn, after one that finds the caches as another has left them
WATCHED_STEPS = 7
LOSS_ERROR_MAX = 1e-3  # relative

ON_GLOO = {
    "ddp": by_hand.replicated,
    "fsdp-lean": functools.partial(by_hand.sharded, reshard=True),
    "fsdp-fast": functools.partial(by_hand.sharded, reshard=False),
}

Rows = dict[str, dict[str, Any]]  # by system, then by row


class Contender:
    """A contender is one way to train the model, with its own procs and their meters."""

    backend = "monarch"
    loss = math.nan  # of the last step

    def __init__(self) -> None:
        self.procs = this_host().spawn_procs({"procs": PROCS}, preload=PRELOAD)
        self._meters = self.procs.spawn("meter", Meter, compile_counter())
        self._meters.take_peak_bytes.call().get()
        self.times_s: Samples = []

    def run(self, steps: int) -> list[float]:
        """Runs the steps, and returns when each ended."""
        raise NotImplementedError

    def take_turn(self) -> None:
        instants = self.run(1 + TIMED_STEPS)
        self.times_s += (end - start for start, end in itertools.pairwise(instants))

    @property
    def seconds(self) -> float:
        return statistics.median(self.times_s)

    def peaks_bytes(self) -> list[int]:
        """Runs one more step, and returns each proc's peak in it."""
        self._meters.take_peak_bytes.call().get()
        self.run(1)
        return [*self._meters.take_peak_bytes.call().get().values()]

    def watch_step(self) -> Reading:
        """Runs one more step. Returns the bytes of all ranks, and the time of the average one."""
        self._meters.watch.call(self.backend).get()
        self.run(1)
        sent, times, gathered = zip(*self._meters.read.call().get().values(), strict=True)
        return Reading(sum(sent), statistics.mean(times), sum(gathered))


class Planned(Contender):
    """This contender is a trainer that follows one plan."""

    def __init__(self, job: Job, plan: Plan) -> None:
        super().__init__()
        self.plan, self._batch = plan, job.batch()
        self._trainer = start(job, self.procs, plan)

    def run(self, steps: int) -> list[float]:
        instants = []
        for _ in range(steps):
            self.loss = self._trainer.step(*self._batch).get()
            instants.append(time.monotonic())
        return instants


class ByHand(Contender):
    """This contender is a loop that is written with torch's own pieces."""

    def __init__(self, job: Job, setup: by_hand.Setup, backend: str) -> None:
        super().__init__()
        self.backend, store = backend, f"{tempfile.mkdtemp()}/store"
        self.ranks = self.procs.spawn("rank", by_hand.Rank, job, setup, backend, store)

    def run(self, steps: int) -> list[float]:
        instants, losses = zip(*self.ranks.run.call(steps).get().values(), strict=True)
        self.loss = statistics.mean(itertools.chain(*losses))
        return [*map(max, *instants)]


def start(job: Job, procs: Any, strategy: Plan | Strategy | str) -> Any:
    options = {"optimizer": optimizer, "loss": loss, "device": "cpu"}
    return parallelize(job.build, procs, sample=job.batch(), strategy=strategy, **options)


def candidates(job: Job) -> list[Planned]:
    """Returns a trainer for each plan, the chosen one first. The mesh is measured only once.

    None is interleaved, since the loops by hand are not.
    """
    procs = this_host().spawn_procs({"procs": PROCS}, preload=PRELOAD)
    with start(job, procs, Strategy.auto(interleave=1)) as trainer:
        plans = [trainer.plan]
        plans += [trainer.switch(each.strategy).get() for each in plans[0].runners_up]
    procs.stop().get()
    return [Planned(job, plan) for plan in plans]


def race(contenders: list[Contender], turns: int) -> None:
    for each in contenders:
        each.run(WARM_STEPS)
    for turn in range(turns):
        for each in contenders[:: -1 if turn % 2 else 1]:
            each.take_turn()
        losses = [each.loss for each in contenders]
        if not all(math.isclose(each, losses[0], rel_tol=LOSS_ERROR_MAX) for each in losses):
            raise AssertionError(f"the losses differ: {losses}")


def planner_rows(name: str, planned: list[Planned]) -> Rows:
    def steps(each: Planned) -> dict[str, Any]:
        return {"samples": each.times_s, "remark": dimensions(each.plan.strategy)}

    def worst(ratios: Iterable[float]) -> dict[str, Any]:
        ratio, each = max(zip(ratios, planned, strict=True), key=lambda pair: abs(pair[0] - 1))
        remark = f"too {'high' if ratio > 1 else 'low'} for {dimensions(each.plan.strategy)}"
        return {"samples": [abs(ratio - 1)], "remark": remark}

    return {
        "ours": {
            f"{name}_chosen": steps(planned[0]),
            f"{name}_memory": worst(p.plan.memory / max(p.peaks_bytes()) for p in planned),
            f"{name}_bytes": worst(p.plan.sent_bytes / p.watch_step().sent_bytes for p in planned),
            f"{name}_seconds": worst(p.plan.seconds / p.seconds for p in planned),
        },
        "best": {f"{name}_chosen": steps(min(planned, key=lambda each: each.seconds))},
    }


def systems() -> list[str]:
    return os.environ["BENCH_SYSTEM"].split("+")


def activations() -> Rows:
    job = JOBS["activations"]
    planned = candidates(job)
    pairs: list[dict[str, Contender]] = [{"ours": each} for each in planned]
    if "by-hand" in systems():
        for pair, each in zip(pairs, planned, strict=True):
            pair["by-hand"] = ByHand(job, by_hand.following(each.plan), "monarch")
    race([each for pair in pairs for each in pair.values()], turns=12)
    rows = planner_rows("activations", planned)
    for pair, each in zip(pairs, planned, strict=True):
        row = f"by_hand_{dimensions(each.plan.strategy).partition('=')[0]}"
        for system, contender in pair.items():
            rows.setdefault(system, {})[row] = contender.times_s
    return rows


def state() -> Rows:
    job = JOBS["state"]
    planned = candidates(job)
    peers = {name: ByHand(job, ON_GLOO[name], "gloo") for name in systems() if name in ON_GLOO}
    race([*planned, *peers.values()], turns=6)
    rows, compared = planner_rows("state", planned), {"ours": planned[0], **peers}
    for system, each in compared.items():
        rows.setdefault(system, {}).update(
            gloo_step=each.times_s, gloo_peak=[max(each.peaks_bytes())], gloo_communication=[]
        )
    for each in peers.values():
        each.ranks.reduce_from_python.call().get()
    for _, (system, each) in itertools.product(range(WATCHED_STEPS), compared.items()):
        rows[system]["gloo_communication"].append(each.watch_step().communicating_s)
    return rows


if __name__ == "__main__":
    sampling.main(globals())
