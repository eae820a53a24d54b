"""This workload kills the ranks of FSDP2, which `torchrun` restarts from a checkpoint."""

import math
import os
import subprocess
import sys
import time
from pathlib import Path

import monarch.distributed  # noqa: F401
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import sampling
from one_copy_kills import JOB, KILL_GAP_S, STEPS_MAX, log_save, log_step, open_log, share_lost
from parallel_models import loss, optimizer
from sampling import Samples


def train() -> None:
    dist.init_process_group("monarch")
    rank, folder = dist.get_rank(), Path(os.environ["TMPDIR"])
    newest = folder / "newest"
    with torch.device("meta" if newest.exists() else "cpu"):
        model = JOB.build()
    for module in (*model, model):
        fully_shard(module, reshard_after_forward=False)
    first, interval_s = 0, 0.0
    if newest.exists():
        first, interval_s, weights, state = torch.load(
            folder / f"{newest.read_text()}.{rank}", weights_only=False, mmap=True
        )
        model.load_state_dict(weights, assign=True)
    adamw = optimizer(model.parameters())
    if first:
        adamw.load_state_dict(state)
    x, y = (each.chunk(dist.get_world_size())[rank] for each in JOB.batch())
    saved_at = time.monotonic()
    for step in range(first + 1, STEPS_MAX):
        adamw.zero_grad()
        loss(model(x), y).backward()
        adamw.step()
        log_step(step)
        is_due = torch.tensor(time.monotonic() - saved_at >= interval_s)
        dist.broadcast(is_due, 0)
        if is_due:
            log_save(step)
            began = time.monotonic()
            saved = step, interval_s, model.state_dict(), adamw.state_dict()
            torch.save(saved, folder / f"{step}.{rank}")
            dist.barrier()
            if rank == 0:
                (folder / "next").write_text(str(step))
                (folder / "next").replace(newest)
            dist.barrier()
            for old in {*folder.glob(f"*.{rank}")} - {folder / f"{step}.{rank}"}:
                old.unlink()
            saved_at = time.monotonic()
            interval_s = math.sqrt(2 * (saved_at - began) * KILL_GAP_S)


def kills() -> dict[str, dict[str, Samples]]:
    open_log()
    options = [
        *("--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"),
        *("--max-restarts=100", "--monitor-interval=0.01"),
    ]
    with subprocess.Popen(
        [sys.executable, "-m", "torch.distributed.run", *options, __file__]
    ) as run:
        try:
            return {"launcher": {"kills": share_lost()}}
        finally:
            run.terminate()


if __name__ == "__main__":
    if "RANK" in os.environ:
        train()
    else:
        sampling.main(globals())
