"""The controller of `test_one_copy_storm.py`: `python one_copy_storm.py NETWORK FAULTS SEED`.

A fault is ordered by a file that is named for a point in the trainer's work. The first rank that
gets to that point says where it is, and waits there until the fault has been inflicted.
"""

import collections
import contextlib
import itertools
import os
import pickle
import random
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import monarch
import monarch.testing
from monarch.actor import attach_to_workers
from monarch.parallel import Strategy, parallelize

BATCH, TALLIES, PORT, PATIENCE_S = 12, 1 << 16, 26600, 180
POINTS = "step", "update", "snapshot", "recovery", "save"
#: Their number has no factor in common with that of the points.
FAULTS = [
    *("kill", "kill store", "lose host", "kill", "freeze", "kill"),
    *("kill", "partition", "kill store", "kill", "freeze store", "kill", "kill"),
]
ORDERS = Path("orders").resolve()


def pass_point(point):
    here = ORDERS / f"{socket.gethostname()} {os.getpid()}.here"
    with contextlib.suppress(FileNotFoundError):
        (ORDERS / point).rename(here)
        while here.exists():
            time.sleep(0.005)


class Samples(IterableDataset):
    def __iter__(self):
        for number in itertools.count():
            x = torch.sin(torch.arange(8, dtype=torch.float64) * number + number / 7)
            yield (x, number), x.roll(1) * x


class Model(nn.Module):
    """Each sample lowers its own tally by 1 whenever it counts."""

    def __init__(self):
        super().__init__()
        layers = (nn.Sequential(nn.Linear(8, 24), nn.Tanh(), nn.Linear(24, 8)) for _ in range(6))
        self.layers = nn.ModuleList(layers).double()
        self.tallies = nn.Embedding.from_pretrained(torch.zeros(TALLIES, 1).double(), freeze=False)

    def forward(self, x, numbers):
        for layer in self.layers:
            x = x + layer(x)
        return x, self.tallies(numbers)

    def get_extra_state(self):
        callers = {frame.name for frame in traceback.extract_stack()}
        if "begin_checkpoint" in callers:
            pass_point("save")
        elif "portable_state" in callers:
            pass_point("snapshot")

    def set_extra_state(self, state):
        pass_point("recovery")


class Optimizer(torch.optim.SGD):
    def __init__(self, parameters):
        weights = dict(parameters.items())
        tallies = [weights.pop("tallies.weight")] if "tallies.weight" in weights else []
        groups = [
            {"params": [*weights.values()], "momentum": 0.9},
            {"params": tallies, "lr": BATCH},
        ]
        super().__init__(groups, lr=0.02)

    def step(self):
        super().step()
        pass_point("update")


def loss_of(output, y):
    pass_point("step")
    result, tallies = output
    return ((result - y).square().mean(1) + tallies[:, 0]).mean()


def wait_until(predicate, what):
    deadline = time.monotonic() + PATIENCE_S
    while not (value := predicate()):
        assert time.monotonic() < deadline, f"waited too long for {what}"
        time.sleep(0.01)
    return value


class Storm:
    def __init__(self, network, seed):
        self.network, self.chance = network, random.Random(seed)
        self.hosts = {host.name: host for host in network.hosts}
        self.may_return = threading.Event()
        self.losses = collections.Counter()
        self.step = 0
        self.sizes = set()

    def start_worker(self, index):
        host = self.network.hosts[index]
        host.start([sys.executable, "-m", "monarch", "worker"], stdin=subprocess.DEVNULL)
        wait_until(lambda: PORT in host.listening_ports(), "a worker")
        return f"tcp://{host.name}:{PORT}"

    def replace(self, index):
        self.may_return.wait()
        self.network.hosts[index].kill()
        self.network.heal()
        return self.start_worker(index)

    def note(self, record):
        self.step = record.step
        self.sizes.add(len(self.trainer.procs()))

    def await_steps(self, hosts):
        wait_until(lambda: len(self.trainer.procs()) == hosts, f"{hosts} hosts")
        for _ in range(2):  # the first record may be of steps before the fault
            step = self.step
            wait_until(lambda step=step: self.step > step, "a step")

    def strike(self, point, fault):
        (ORDERS / point).touch()
        if point == "recovery":
            monarch.testing.kill(self.chance.choice(self.trainer.procs()))
        (here,) = wait_until(lambda: [*ORDERS.glob("*.here")], f"a rank at {point}")
        name, pid = here.stem.split()
        host = self.hosts[name]
        loses_host = fault in ("lose host", "partition")
        if loses_host:
            self.may_return.clear()
            host = min(self.hosts.values(), key=lambda each: (self.losses[each], each != host))
            self.losses[host] += 1  # since a host that is lost too often is given up
        number = signal.SIGSTOP if "freeze" in fault else signal.SIGKILL
        print(
            f"--- {fault} on {host.name}, at the point {point!r}, at step {self.step}", flush=True
        )
        if fault == "lose host":
            host.kill()
        elif fault == "partition":
            self.network.partition([host])
        else:
            pid = store_on(host) if "store" in fault else int(pid)
            os.kill(pid, number)
        here.unlink()
        if loses_host:
            self.await_steps(len(self.hosts) - 1)
            self.may_return.set()
        else:
            wait_until(lambda: not Path(f"/proc/{pid}").exists(), "the victim's end")
        self.await_steps(len(self.hosts))

    def break_link(self):
        one, other = self.network.hosts[:2]
        rule = f"ip saddr {other.address} meta l4proto tcp reject with tcp reset"
        chain = f"chain input {{ type filter hook input priority 0; {rule}; }}"
        one.run("nft", "-f", "-", input=f"table ip link {{\n{chain}\n}}\n")
        self.await_steps(len(self.hosts) - 1)


def store_on(host):
    """Finds the Python process that has threads, unlike a template, and no torch."""

    def is_store(pid):
        with contextlib.suppress(OSError):
            maps = Path(f"/proc/{pid}/maps").read_text()
            is_proc = len(os.listdir(f"/proc/{pid}/task")) > 1
            return is_proc and "_native" in maps and "libtorch" not in maps

    return max(filter(is_store, host.pids()))


def weights_of_one_process(steps):
    torch.manual_seed(0)
    model = Model()
    optimizer = Optimizer(dict(model.named_parameters()))
    for x, y in itertools.islice(DataLoader(Samples(), BATCH), steps):
        optimizer.zero_grad()
        loss_of(model(*x), y).backward()
        optimizer.step()
    return dict(model.named_parameters())


def main(network, faults, seed):
    ORDERS.mkdir()
    monarch.configure(liveness_timeout="5s")
    storm = Storm(network, seed)
    addresses = [*map(storm.start_worker, range(len(network.hosts)))]
    hosts = attach_to_workers(workers=addresses, replace=storm.replace)
    with parallelize(
        Model, hosts, data=DataLoader(Samples(), BATCH), loss=loss_of, optimizer=Optimizer,
        strategy=Strategy(shard=len(hosts)), checkpoint_dir="run", checkpoint_every=4,
        progress_timeout=5, startup_timeout=60,
    ) as trainer:  # fmt: skip
        storm.trainer = trainer
        fit = trainer.fit(TALLIES // BATCH, callbacks=[storm.note], progress=False)
        fit.add_done_callback(lambda done: print("the fit has ended:", done.exception()))
        storm.await_steps(len(hosts))
        try:
            for number in range(faults):
                storm.strike(POINTS[number % len(POINTS)], FAULTS[number % len(FAULTS)])
            storm.break_link()
        finally:
            shutil.rmtree(ORDERS)  # which frees a rank that waits
            storm.may_return.set()
        trainer.stop()
        steps = len(fit.get())
        weights = trainer.state_dict().get()
    counts = -weights["tallies.weight"][:, 0]
    torch.testing.assert_close(counts, (torch.arange(TALLIES) < steps * BATCH).double())
    for name, expected in weights_of_one_process(steps).items():
        torch.testing.assert_close(weights[name], expected.detach(), rtol=0, atol=1e-7)
    assert storm.sizes == {len(hosts) - 1, len(hosts)}
    print(f"each of {steps * BATCH} samples has counted once")
    hosts.shutdown().get()


if __name__ == "__main__":
    main(pickle.loads(Path(sys.argv[1]).read_bytes()), *map(int, sys.argv[2:]))
