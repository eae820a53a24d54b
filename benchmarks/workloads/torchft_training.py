"""The training jobs on TorchFT, with its default settings and tuned for a short pause."""

import subprocess
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torchft
from torchft.checkpointing.pg_transport import PGTransport
from torchft.coordination import LighthouseServer

import training_kills
from training_job import JOBS, Learner


class Settings(NamedTuple):
    lighthouse: dict[str, int]
    manager: dict[str, Any]
    group: dict[str, Any]


SETTINGS = {
    # As in its `torchft_lighthouse` command. With the class's 100 ms, quorums may never settle.
    "torchft": Settings({"join_timeout_ms": 60_000}, {}, {}),
    "torchft-tuned": Settings(
        {"heartbeat_timeout_ms": 50, "join_timeout_ms": 1000, "quorum_tick_ms": 5},
        {"heartbeat_interval": timedelta(milliseconds=10)},
        {"timeout": timedelta(milliseconds=100)},
    ),
}
# A sum of large gradients outlasts 100 ms, and busy cores delay heartbeats. With two replicas the
# survivor needs no time-out, as it is next to the victim.
LARGE_SETTINGS = Settings(
    {"heartbeat_timeout_ms": 300, "join_timeout_ms": 10_000, "quorum_tick_ms": 5},
    {"heartbeat_interval": timedelta(milliseconds=10)},
    {},
)


def settings_of(job: str, system: str) -> Settings:
    return LARGE_SETTINGS if (job, system) == ("large", "torchft-tuned") else SETTINGS[system]


def train(job: str, system: str, lighthouse: str, index: str) -> None:
    learner, share = Learner(job, int(index)), JOBS[job].share
    state = {"model": learner.model, "optimizer": learner.optimizer}

    def load(saved: dict[str, Any]) -> None:
        for name, each in state.items():
            each.load_state_dict(saved[name])

    store = dist.TCPStore("localhost", 0, is_master=True, wait_for_workers=False)
    settings = settings_of(job, system)
    group = torchft.ProcessGroupGloo(**settings.group)
    transport = None  # which is HTTP
    if settings is LARGE_SETTINGS:
        transport = PGTransport(group, timedelta(seconds=60), torch.device("cpu"))
    manager = torchft.Manager(
        group,
        load_state_dict=load,
        state_dict=lambda: {name: each.state_dict() for name, each in state.items()},
        min_replica_size=JOBS[job].replicas - 1,
        rank=0,
        world_size=1,
        store_addr="localhost",
        store_port=store.port,
        lighthouse_addr=lighthouse,
        replica_id=index,
        init_sync=False,
        checkpoint_transport=transport,
        **settings.manager,
    )
    # TorchFT's DDP wrapper raises when Gloo loses a peer, which would end the survivors too.
    parameters = list(learner.model.parameters())
    sizes = [each.numel() for each in parameters]
    gradients = torch.zeros(sum(sizes))
    for parameter, gradient in zip(parameters, gradients.split(sizes), strict=True):
        parameter.grad = gradient.view_as(parameter)
    while True:
        manager.start_quorum()
        gradients.zero_()
        first = (manager.current_step() * JOBS[job].replicas + learner.replica) * share
        learner.model(learner.windows(first, share)).backward()
        manager.allreduce(gradients).wait()
        if manager.should_commit():
            learner.optimizer.step()
            samples, batch = share * manager.is_participating(), share * manager.num_participants()
            learner.log(manager.current_step() - 1, samples, batch)


@contextmanager
def training(job: str, system: str) -> Iterator[None]:
    count = JOBS[job].replicas
    lighthouse = LighthouseServer(
        "[::]:0", min_replicas=count - 1, **settings_of(job, system).lighthouse
    )
    command = [sys.executable, __file__, job, system, lighthouse.address()]
    replicas: dict[int, subprocess.Popen[bytes]] = {}
    over, starting = threading.Event(), threading.Lock()

    def keep_alive(index: int) -> None:
        while True:
            with starting:
                if over.is_set():
                    return
                replicas[index] = subprocess.Popen([*command, str(index)])
            replicas[index].wait()

    with ThreadPoolExecutor(count) as pool:
        pool.map(keep_alive, range(count))
        try:
            yield
        finally:
            with starting:
                over.set()
                for replica in replicas.values():
                    replica.kill()
    lighthouse.shutdown()


if __name__ == "__main__":
    if sys.argv[1] in JOBS:
        train(*sys.argv[1:])
    else:
        training_kills.main(training)
