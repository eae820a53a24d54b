"""This part of the soak trains through seeded faults: `python training.py SEED FAULTS`.

It is a process of its own, since the other part runs without torch. Its trainers follow each other,
with one sharded copy or with replicas, and none may leave a process, a thread or a file open.
"""

import itertools
import os
import random
import signal
import sys
import threading
import time

import resources
import torch
from checks import PATIENCE_S, expect
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from monarch import testing
from monarch.actor import this_host
from monarch.parallel import Cluster, Device, Link, Strategy, parallelize

FAULTS_PER_RUN = 6
WARM_UP_RUNS = 2
STRATEGIES = Strategy(data=2), Strategy(shard=2), Strategy(pipeline=2), Strategy(tensor=2)
CLUSTER = Cluster([Device("CPU", 1e9, 5e10, 1e10, is_gpu=False)] * 2, Link(4e9), Link(1e9))
X = torch.randn(96, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
DATA = DataLoader(TensorDataset(X, X.roll(1, 1) * X), 12)


def build():
    layers = (nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8)) for _ in range(2))
    return nn.Sequential(*layers).double()


def optimizer(parameters):
    return torch.optim.SGD(parameters, lr=0.01, momentum=0.5)


def weights_of_one_process(steps):
    torch.manual_seed(0)
    model = build()
    sgd = optimizer(model.parameters())
    for x, y in itertools.islice(itertools.cycle(DATA), steps):
        sgd.zero_grad()
        nn.functional.mse_loss(model(x), y).backward()
        sgd.step()
    return model.state_dict()


def wait_until(predicate, what):
    deadline = time.monotonic() + PATIENCE_S
    while not predicate():
        expect(time.monotonic() < deadline, f"hang: waited {PATIENCE_S} s for {what}")
        time.sleep(0.01)


def kill_store():
    """A store's proc has threads, unlike a template, and no torch."""
    for pid in resources.descendants():
        maps = resources.read(pid, "maps")
        if "_native" in maps and "libtorch" not in maps and resources.usage(pid)["threads"] > 1:
            return os.kill(pid, signal.SIGKILL)
    raise AssertionError("there is no store")


def train_through_faults(chance, replicas):
    with parallelize(
        build, this_host(), per_host={"ranks": 2}, replicas=replicas, data=DATA, cluster=CLUSTER,
        loss=nn.functional.mse_loss, optimizer=optimizer, strategy=chance.choice(STRATEGIES),
        progress_timeout=3, startup_timeout=30,
    ) as trainer:  # fmt: skip

        def is_whole():
            trainer.step().get(timeout=PATIENCE_S)
            return len(trainer.stats().get().replicas) == (replicas or 1)

        for _ in range(FAULTS_PER_RUN):
            victim = trainer.procs(chance.randrange(replicas or 1))[0]
            victim = victim.slice(ranks=chance.randrange(2))
            fault = chance.choice([testing.kill] * 3 + [testing.crash, testing.freeze])
            hits_store = not replicas and chance.random() < 0.25
            fit = trainer.fit(10**6, progress=False)
            time.sleep(chance.random() / 2)
            kill_store() if hits_store else fault(victim)
            threading.Timer(chance.random() / 2, trainer.stop).start()
            records, steps = fit.get(timeout=PATIENCE_S), trainer.stats().get().steps
            expect(not records or records[-1].step == steps, f"records that go past step {steps}")
            for _ in range(2):
                wait_until(is_whole, "the recovery")
            if chance.random() < 0.25:
                trainer.switch(chance.choice(STRATEGIES)).get(timeout=PATIENCE_S)
        expected = weights_of_one_process(trainer.stats().get().steps)
        torch.testing.assert_close(trainer.state_dict().get(), expected, rtol=0, atol=1e-7)


def held():
    usage = resources.usage(os.getpid())
    return len(resources.descendants()), usage["threads"], usage["descriptors"]


def main(seed, faults):
    chance = random.Random(seed)
    for number in range(faults // FAULTS_PER_RUN):
        train_through_faults(chance, replicas=2 if number % 2 else None)
        if number < WARM_UP_RUNS:
            warm = held()
        else:
            wait_until(
                lambda warm=warm: all(map(int.__le__, held(), warm)),
                f"no more processes, threads and descriptors than {warm}",
            )
    print(f"passed: {faults // FAULTS_PER_RUN} training runs, with {FAULTS_PER_RUN} faults each")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
