"""A member needs no second copy of its state, and no failed join or save is its own failure."""

import resource
import sys
import traceback
from pathlib import Path

import cloudpickle
import pytest
import replicas
import torch
from replicas import FAULTS, alone, assert_all_equal, first_time, once, run, trainer
from torch.distributed.checkpoint import load

from monarch import ft

pytestmark = pytest.mark.slow

cloudpickle.register_pickle_by_value(sys.modules[__name__])


def kinds_of(result):
    return [(failure.kind, failure.replica) for failure in result.failures]


def leave_room(size_bytes):
    used_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used_bytes + size_bytes,) * 2)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_replicas_without_room_for_a_copy_heal_and_save(tmp_path):
    def train(replica):
        model = torch.nn.Linear(4, 4)
        model.tables = torch.nn.ParameterList(torch.zeros(4 << 20) for _ in range(12))  # 192 MiB
        model.tables.requires_grad_(False)
        optimizer = torch.optim.SGD([model.weight, model.bias], lr=0.01)
        for step in replica.steps(8, global_batch=4, model=model, optimizer=optimizer):
            if step.index == 3 and step.parts:
                leave_room(120 << 20)
            once(tmp_path, "top", 1, 5)("top", replica, step)
            for part in step.parts:
                (model(torch.ones(4)).sum() * part.weight).backward()
            if step.commit():
                optimizer.step()
                model.tables[step.index].data[-1] += 1
        return model.weight.detach(), [table[-1].item() for table in model.tables]

    result = run(train, 2, checkpoint_dir=tmp_path / "run")
    assert kinds_of(result) == [("died", 1)] and result.replicas == [0, 1]
    assert_all_equal(result.values)
    assert result.values[1][1] == [1] * 8 + [0] * 4
    saved = {"model": {"weight": torch.empty(4, 4)}}
    load(saved, checkpoint_id=tmp_path / "run" / "step-00000008", no_dist=True)
    assert torch.equal(saved["model"]["weight"], result.values[0][0])


def test_sharded_replicas_outlast_an_offer_that_fails_and_a_reader_that_dies(tmp_path):
    killed = tmp_path / "top 1 3"

    class Troubled:
        def state_dict(self):
            is_offer = any(frame.name == "capture" for frame in traceback.extract_stack())
            if is_offer and killed.exists() and first_time(tmp_path / "offer"):
                raise MemoryError
            return {}

        def load_state_dict(self, state):
            if killed.exists() and first_time(tmp_path / "reader"):
                FAULTS["kill"]()

    def at(point, replica, step):
        if point == "start" and replica.rank == 0:  # so that only one rank has lent anything
            replicas.lend_everything()
        once(tmp_path, "top", 1, 3)(point, replica, step)

    train = trainer(40, at, how="fsdp", pause_s=0.01, troubled=Troubled())
    result = run(train, 2, per_host={"ranks": 2})
    assert kinds_of(result) == [("died", 1)] * 2 and (tmp_path / "offer").exists()
    assert result.replicas == [0, 1]
    assert_all_equal(result.values, alone(40))


def test_a_member_does_not_wait_long_for_a_reader_that_has_frozen(tmp_path):
    class Freezing:
        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            if (tmp_path / "top 1 3").exists() and first_time(tmp_path / "reader"):
                FAULTS["freeze"]()

    def at(point, replica, step):
        if point == "start":
            replicas.lend_everything()
        once(tmp_path, "top", 1, 3)(point, replica, step)

    train = trainer(40, at, pause_s=0.01, freezing=Freezing())
    result = run(train, 2, progress_timeout=5, startup_timeout=1000)
    assert kinds_of(result) == [("died", 1), ("stalled", 1)]
    assert_all_equal(result.values, alone(40))


@pytest.mark.parametrize("sync", [None, ft.LocalSGD(every=2)], ids=["every step", "rounds"])
def test_a_transformer_with_tied_weights_heals_by_loans(tmp_path, sync):
    from models import llama

    def train(replica):
        replicas.lend_everything()
        torch.manual_seed(replica.index)
        model = llama(tie_word_embeddings=True)
        model.model.layers[0].requires_grad_(False)
        optimizer = torch.optim.AdamW(model.parameters())
        for step in replica.steps(10**6, 4, model=model, optimizer=optimizer, sync=sync):
            once(tmp_path, "top", 0, 2)("top", replica, step)
            for part in step.parts:
                tokens = (torch.tensor(part.samples)[:, None] + torch.arange(6)) % 16
                (model(tokens, labels=tokens).loss * part.weight).backward()
            if step.commit():
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()
                if replica.index == 0 and step.parts and step.index > 2:
                    (tmp_path / "returned").touch()
        return model.state_dict()

    with ft.start(
        train, 2, preload=["replicas", "transformers.models.llama.modeling_llama"]
    ) as ran:
        while not (tmp_path / "returned").exists() and not ran.done():
            assert ran.wait(ran.step + 1, timeout=100)
        ran.stop()
        result = ran.result(100)
    assert kinds_of(result) == [("died", 0)] and result.replicas == [0, 1]
    assert_all_equal(result.values)
