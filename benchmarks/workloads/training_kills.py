"""Kills the replicas of a running job, and reads the cost from their log, alike for all systems."""

import itertools
import json
import os
import signal
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

from sampling import Samples, check
from training_job import JOBS, Commit, Job, scratch

PHASES = (0.125, 0.625, 0.375, 0.875)  # of a step, one for each kill
KILLING_S_MAX = 60  # a system that recovers slowly gets fewer kills
WARM_STEPS = 10
POLL_INTERVAL_S = 0.005

Step = list[Commit]


class Kill(NamedTuple):
    victim: Commit  # its last
    instant: float


class Log:
    def __init__(self) -> None:
        scratch("commits").write_text("")
        self._file = scratch("commits").open()
        self._rest = ""
        self.commits: list[Commit] = []

    def next(self, matches: Callable[[Commit], bool], after: float = 0.0) -> Commit:
        """Waits for a commit that matches, and is made from now on and later than `after`."""
        after = max(after, time.monotonic())
        while True:
            time.sleep(max(after - time.monotonic(), POLL_INTERVAL_S))
            *lines, self._rest = (self._rest + self._file.read()).split("\n")
            fresh = [Commit(*json.loads(line)) for line in lines]
            self.commits += fresh
            for commit in fresh:
                if commit.instant > after and matches(commit):
                    return commit

    def steps(self) -> list[Step]:
        """A step that was done again counts once. All its replicas must have the same weights."""
        latest = {(commit.step, commit.replica): commit for commit in self.commits}
        groups = itertools.groupby(map(latest.get, sorted(latest)), lambda commit: commit.step)
        steps = [list(commits) for _, commits in groups]
        for step in steps:
            check({commit.weights for commit in step}, {step[0].weights})
        check([step[0].step for step in steps], list(range(len(steps))))
        return steps


def end_of(step: Step) -> float:
    """When the last replica that had samples in it committed it."""
    return max(commit.instant for commit in step if commit.samples)


def is_whole(step: Step) -> bool:
    """Whether all who had samples in it lived to commit it."""
    return sum(commit.samples for commit in step) == step[0].batch


def samples_per_second(steps: list[Step]) -> float:
    return sum(step[0].batch for step in steps[1:]) / (end_of(steps[-1]) - end_of(steps[0]))


def step_times(steps: list[Step]) -> Samples:
    return [end - start for start, end in itertools.pairwise(map(end_of, steps))]


def inflict(job: Job, log: Log) -> tuple[list[Step], list[Kill]]:
    """The steps without failures, and the kills after them, each of which was recovered from."""
    full = job.replicas * job.share
    first = log.next(lambda commit: commit.batch == full).step + WARM_STEPS
    log.next(lambda commit: commit.step > first + job.calm_steps)
    calm = log.steps()[first : first + job.calm_steps]
    step_s = statistics.median(step_times(calm))
    scratch("killing").touch()
    log.next(lambda commit: True, time.monotonic() + 2 * step_s)
    kills: list[Kill] = []
    start = time.monotonic()
    for number, phase in enumerate(PHASES):
        if time.monotonic() > start + KILLING_S_MAX:
            break
        replica, due = number % job.replicas, start + number * job.kill_gap_s
        victim = log.next(lambda commit, replica=replica: commit.replica == replica, due)
        time.sleep(max(victim.instant + phase * step_s - time.monotonic(), 0))
        kills.append(Kill(victim, time.monotonic()))
        os.kill(victim.pid, signal.SIGKILL)
        log.next(lambda commit: is_return(commit, kills[-1]))
    last = log.next(lambda commit: True, start + len(PHASES) * job.kill_gap_s)
    log.next(lambda commit: commit.step > last.step + 1)
    return calm, kills


def is_return(commit: Commit, kill: Kill) -> bool:
    is_heir = commit.replica == kill.victim.replica and commit.pid != kill.victim.pid
    return is_heir and commit.samples > 0 and commit.instant > kill.instant


def pause(kill: Kill, steps: list[Step]) -> float:
    """Until the first step that owes nothing to the victim."""
    for step in steps[kill.victim.step + 1 :]:
        if is_whole(step) and all(commit.pid != kill.victim.pid for commit in step):
            return end_of(step) - kill.instant
    raise AssertionError("no step was committed without the victim")


def longest_pause(kill: Kill, commits: list[Commit]) -> float:
    """The longest time between two commits of a survivor, until the victim's heir has returned."""
    back = next(each for each in commits if is_return(each, kill))
    instants: dict[int, list[float]] = {}
    for each in commits:
        if each.replica != kill.victim.replica and kill.victim.step <= each.step <= back.step:
            instants.setdefault(each.replica, []).append(each.instant)
    return max(b - a for own in instants.values() for a, b in itertools.pairwise(own))


def measure(name: str, training: AbstractContextManager[object]) -> dict[str, Samples]:
    log = Log()
    with training:
        calm, kills = inflict(JOBS[name], log)
    steps = log.steps()[:-1]  # the last may be half logged
    kept = samples_per_second(steps[kills[0].victim.step :]) / samples_per_second(calm)
    return {
        f"{name}_step": step_times(calm),
        f"{name}_pause": [pause(kill, steps) for kill in kills],
        f"{name}_longest": [longest_pause(kill, log.commits) for kill in kills],
        f"{name}_return": [
            next(each.instant for each in log.commits if is_return(each, kill)) - kill.instant
            for kill in kills
        ],
        f"{name}_lost": [1 - kept],
    }


def main(training: Callable[[str, str], AbstractContextManager[object]]) -> None:
    """`python FILE training_JOB OUTPUT`. Replicas train within `training(job, system)`."""
    work, output = sys.argv[1:]
    job, system = work.removeprefix("training_"), os.environ["BENCH_SYSTEM"]
    Path(output).write_text(json.dumps({system: measure(job, training(job, system))}))
