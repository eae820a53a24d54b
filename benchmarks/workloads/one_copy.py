"""These workloads time a trainer with one sharded copy, with and without failures."""

import time
from typing import Any

import torch
from monarch.actor import this_host
from monarch.parallel import Strategy, Trainer, parallelize
from torch.utils.data import DataLoader, TensorDataset

import sampling
from one_copy_kills import JOB, STEPS_MAX, log_save, log_step, open_log, share_lost
from parallel_models import loss, optimizer
from sampling import Samples

TURNS, TURN_STEPS = 5, 16
STRATEGY = Strategy(shard=2, micro_batches=1, recompute=False, reshard=False)


def logging_optimizer(parameters: Any) -> torch.optim.Optimizer:
    def step_of(made: torch.optim.Optimizer) -> int:
        return int(next(iter(made.state.values()), {"step": 0})["step"])

    made = optimizer(parameters)
    made.register_step_post_hook(lambda made, *_: log_step(step_of(made)))
    made.register_state_dict_pre_hook(lambda made: log_save(step_of(made)))
    return made


def start(on: Any, **options: Any) -> Trainer:
    x, y = JOB.batch()
    options = {"optimizer": optimizer, "loss": loss, "strategy": STRATEGY} | options
    data = DataLoader(TensorDataset(x, y), len(x))
    return parallelize(JOB.build, on, data=data, device="cpu", **options)


def protected_step() -> dict[str, dict[str, Samples]]:
    shape = {"procs": 2}
    trainers = {
        "ours": start(this_host(), per_host=shape),
        "floor": start(this_host().spawn_procs(shape, preload=["monarch.parallel"])),
    }
    times: dict[str, Samples] = {name: [] for name in trainers}
    for _ in range(1 + TURNS):
        for name, trainer in trainers.items():
            trainer.step().get()  # with the snapshot that has fallen due in the other's turn
            until = trainer.stats().get().steps + TURN_STEPS
            began = time.perf_counter()
            trainer.fit(until, progress=False).get()
            times[name].append((time.perf_counter() - began) / TURN_STEPS)
    for trainer in trainers.values():
        trainer.close()
    return {name: {"protected_step": each[1:]} for name, each in times.items()}


def lost_to_kills(hosts: Any, **options: Any) -> Samples:
    with start(hosts, optimizer=logging_optimizer, **options) as trainer:
        open_log()  # only now, since the planner has stepped optimizers too
        fit = trainer.fit(STEPS_MAX, progress=False)
        lost = share_lost()
        trainer.stop()
        fit.get()
    return lost


def kills() -> dict[str, dict[str, Samples]]:
    return {"ours": {"kills": lost_to_kills(this_host(), per_host={"procs": 2})}}


if __name__ == "__main__":
    sampling.main(globals())
