"""The training jobs on DDP, which `torchrun` restarts from a checkpoint."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import monarch.distributed  # noqa: F401
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import training_kills
from training_job import JOBS, STEPS_MAX, Learner, scratch


def train(job: str) -> None:
    dist.init_process_group("monarch")
    rank, share = dist.get_rank(), JOBS[job].share
    learner, batch = Learner(job, rank), JOBS[job].replicas * share
    state = {"model": learner.model, "optimizer": learner.optimizer}
    checkpoint, first = scratch("checkpoint"), 0
    if checkpoint.exists():
        first, saved = torch.load(checkpoint)
        for name, each in state.items():
            each.load_state_dict(saved[name])
    model = DistributedDataParallel(learner.model, gradient_as_bucket_view=True)
    for step in range(first, STEPS_MAX):
        learner.optimizer.zero_grad()
        model(learner.windows(step * batch + rank * share, share)).backward()
        learner.optimizer.step()
        learner.log(step, share, batch)
        if rank == 0 and scratch("killing").exists():
            saved = {name: each.state_dict() for name, each in state.items()}
            torch.save((step + 1, saved), scratch("partial"))
            scratch("partial").replace(checkpoint)


@contextmanager
def training(job: str, system: str) -> Iterator[None]:
    options = [
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={JOBS[job].replicas}",
        "--max-restarts=100",
        "--monitor-interval=0.01",
    ]
    command = [sys.executable, "-m", "torch.distributed.run", *options, __file__, job]
    with subprocess.Popen(command) as torchrun:
        try:
            yield
        finally:
            torchrun.terminate()


if __name__ == "__main__":
    if "RANK" in os.environ:
        train(*sys.argv[1:])
    else:
        training_kills.main(training)
