"""This module has what the replicas run in the tests of monarch.ft, and the same in one process."""

import ctypes
import os
import signal
import time

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import mse_loss
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

from monarch import ft
from monarch.ft._rank import offer, replication

BATCH, MICRO = 23, 4  # which nothing divides
X, Y = torch.randn(2, 1000, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
OPTIONS = {"preload": ["replicas"]}


def build(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 10), nn.Tanh(), nn.Linear(10, 6)).double()


def with_optimizer(model):
    """With a rate that changes in every step."""
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def loss_of(model, samples):
    rows = [sample % len(X) for sample in samples]
    return mse_loss(model(X[rows]), Y[rows])


def update(model, optimizer, scheduler):
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()
    scheduler.step()


def alone(total, model=None, batch=BATCH, but=(), loss=loss_of):
    state = with_optimizer(model or build())
    for step in range(total):
        if step not in but:
            loss(state["model"], range(step * batch, (step + 1) * batch)).backward()
            update(**state)
            state["optimizer"].zero_grad()
    return state["model"].state_dict()


def split(model, replica, how):
    mesh = replica.device_mesh
    if "tp" in how:
        plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        parallelize_module(model, mesh[mesh.mesh_dim_names[-1]], plan)
    if "fsdp" in how:
        for module in model[0], model:
            fully_shard(module, mesh=mesh[mesh.mesh_dim_names[0]])
    return model


def trainer(total, at=lambda *where: None, how="", pause_s=0.0, **options):
    """`at(point, replica, step)` is called at each point of the loop."""

    def train(replica):
        at("start", replica, None)
        state = with_optimizer(split(build(), replica, how))
        for step in replica.steps(total, BATCH, MICRO, **state, **options):
            at("top", replica, step)
            for part in step.parts:
                (loss_of(state["model"], part.samples) * part.weight).backward()
                step.record(samples=list(part.samples))
                time.sleep(pause_s)
                at("part", replica, step)
            at("before commit", replica, step)
            if step.commit():
                at("after commit", replica, step)
                update(**state)
                step.record(rate=state["scheduler"].get_last_lr()[0], state=fingerprint(state))
            state["optimizer"].zero_grad()
            if at("bottom", replica, step) == "break":
                break
        at("end", replica, None)
        return state["model"].state_dict()

    return train


def fingerprint(state):
    moments = [each for own in state["optimizer"].state.values() for each in own.values()]
    tensors = [*state["model"].parameters(), *moments]
    shards = tree_map_only(DTensor, DTensor.to_local, tensors)
    return sorted(shard.detach().numpy().tobytes() for shard in shards)


def run(train, replicas, timeout=100, **options):
    with ft.start(train, replicas, **OPTIONS | options) as handle:
        return handle.result(timeout)


def first_time(marker):
    """True in one process only, and only once."""
    try:
        marker.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def fail():
    raise ZeroDivisionError("a bug")


FAULTS = {
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "segfault": lambda: ctypes.string_at(0),
    "exit": lambda: os._exit(3),
    "raise": fail,
    "freeze": lambda: signal.raise_signal(signal.SIGSTOP),
    "hold the GIL": lambda: ctypes.PyDLL(None).sleep(1000),
    "hang": lambda: time.sleep(1000),
}


def once(folder, point, index, step=None, fault="kill"):
    """An `at` that strikes one rank of that replica, or with None of each, once."""

    def at(here, replica, now):
        is_due = here == point and index in (None, replica.index)
        is_due = is_due and (now is None or now.index == step)
        if is_due and first_time(folder / f"{point} {replica.index} {step}"):
            FAULTS[fault]()

    return at


def assert_all_equal(values, expected=None):
    for value in values:
        assert_close(value, values[0], rtol=0, atol=0)
    if expected is not None:
        assert_close(values[0], expected, rtol=1e-9, atol=1e-9)


def assert_counted_once(result, times=1):
    taken = [n for record in result.records for n in record.values.get("samples", ())]
    assert sorted(taken) == sorted([*range(result.steps * BATCH)] * times)


def lend_everything():
    """Has this proc treat every tensor as one that is too large to copy for a replacement."""
    replication._COPIES_BYTES_MAX = replication._COPIES_BYTES_MAX_IN_ROUNDS = 0
    offer._SMALL_BYTES = 0
