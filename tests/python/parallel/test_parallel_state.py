"""A trainer's state opens under any strategy, on any mesh, within its memory."""

import gc
import json
import resource
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hosts import Probe, run_on, status
from models import CASES, PRELOAD, Case, assert_same_steps, assert_same_weights, weights_held
from torch import nn
from torch.nn import functional as F

from monarch.actor import ActorError
from monarch.parallel import Plan, Strategy, parallelize

STORED = Path(__file__).parents[1] / "stored"
GPT = CASES["gpt"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt", "dlrm"])
def test_a_checkpoint_loads_under_another_strategy_on_fewer_procs(four_procs, tmp_path, name):
    case, path = CASES[name], tmp_path / "new folder" / "saved"
    alone, batches = case.alone(), case.batches(4)
    with case.start(four_procs, Strategy(shard=2, tensor=2)) as trainer:
        trainer.save(path).get()
        (path / "notes").write_text("mine")
        assert_same_steps(trainer, alone, batches[:2])
        trainer.save(path).get()
    assert [each.name for each in path.parent.iterdir()] == ["saved"]
    assert (path / "notes").read_text() == "mine"
    plain = {"model": {n: torch.empty_like(p) for n, p in alone.model.named_parameters()}}
    dcp.load(plain, checkpoint_id=path, no_dist=True)
    torch.testing.assert_close(plain["model"], dict(alone.model.named_parameters()))
    with case.start(four_procs.slice(ranks=slice(1, 4)), Strategy(pipeline=3)) as trainer:
        assert trainer.load(path).get() == 2
        assert_same_steps(trainer, alone, batches[2:])
        assert_same_weights(trainer, alone)


def tiny():
    def batch(rows, length, generator):
        x = torch.arange(rows * 4.0).view(rows, 4).sin()
        return x, x.flip(1)

    def build():
        model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
        for each in model.parameters():
            each.data = torch.arange(each.numel()).view(each.shape).cos() / 2
        return model

    return Case(build, batch, GPT.options | {"loss": F.mse_loss})


def test_a_stored_plan_and_checkpoint_of_format_1_open(four_procs):
    case = tiny()
    alone, batches = case.alone(), case.batches(4)
    for batch in batches[:2]:
        alone.step(*batch)
    with case.start(four_procs, Plan.load(STORED / "plan-format-1.json")) as trainer:
        assert trainer.plan.strategy == Strategy(shard=2, pipeline=2, micro_batches=2)
        assert trainer.load(STORED / "trainer-format-1").get() == 2
        assert_same_steps(trainer, alone, batches[2:])


def test_a_wrong_checkpoint_or_folder_is_refused_and_nothing_is_lost(four_procs, tmp_path):
    case, saved, own = tiny(), tmp_path / "saved", tmp_path / "own"
    alone = case.alone()
    own.mkdir()
    (own / "notes").write_text("mine")
    with case.start(four_procs, Strategy(shard=4)) as trainer:
        trainer.save(saved)
        assert_same_steps(trainer, alone, case.batches(1))
        with pytest.raises(ValueError, match="exists and is no checkpoint"):
            trainer.save(own).get()
        assert (own / "notes").read_text() == "mine"
        with pytest.raises(ValueError, match="is not a checkpoint"):
            trainer.load(own).get()
        other = GPT.start(four_procs, Strategy(data=4))
        with other, pytest.raises(ValueError, match=r"lacks layers\.0"):
            other.load(saved).get()
        piece = saved / "__3_0.distcp"
        piece.write_bytes(piece.read_bytes()[:-1])
        with pytest.raises(ValueError, match=r"damaged: __3_0\.distcp"):
            trainer.load(saved).get()
        (saved / "monarch.json").write_text(json.dumps({"format": 3}))
        with pytest.raises(ValueError, match="has the format 3"):
            trainer.load(saved).get()
        with pytest.raises(ValueError, match=r"0\.bias is \(4,\) in the model, but \(3,\)"):
            trainer.load_state_dict(alone.model.state_dict() | {"0.bias": torch.ones(3)}).get()
        assert_same_steps(trainer, alone, case.batches(2))
        trainer.load_state_dict(case.build().state_dict())
        assert_same_weights(trainer, case.alone(), tolerance=0)


@pytest.mark.slow
def test_the_state_moves_to_other_procs_and_other_hosts(four_procs, cluster):
    alone, batches = GPT.alone(), GPT.batches(3)
    remote = cluster.attach(cluster.workers(2)).spawn_procs(preload=["torch"])
    probes = four_procs.spawn("probes", Probe)
    with GPT.start(four_procs, Strategy(shard=2, tensor=2)) as trainer:
        assert_same_steps(trainer, alone, batches[:1])
        with pytest.raises(ValueError, match="is for 4 procs, but there are 2"):
            trainer.switch(Strategy(data=4), four_procs.slice(ranks=slice(2))).get()
        trainer.switch(Strategy(pipeline=2), four_procs.slice(ranks=slice(2, 4)))
        assert_same_steps(trainer, alone, batches[1:2])
        assert [bool(each) for each in run_on(probes, weights_held)] == [False, False, True, True]
        assert "on 2 hosts" in trainer.switch(Strategy(shard=2), remote).get().cluster
        assert_same_steps(trainer, alone, batches[2:])
        assert_same_weights(trainer, alone)


def test_two_trainers_share_procs_and_a_dropped_one_frees_them(four_procs, wait_until):
    cases = GPT, CASES["irregular"]
    trainers = [case.start(four_procs, Strategy(shard=2, pipeline=2)) for case in cases]
    losses = [
        [t.step(*batch) for batch in c.batches(2)] for t, c in zip(trainers, cases, strict=True)
    ]
    for case, futures in zip(cases, losses, strict=True):
        alone = case.alone()
        expected = [alone.step(*batch) for batch in case.batches(2)]
        assert [each.get() for each in futures] == pytest.approx(expected, rel=2e-5)
    del trainers
    gc.collect()
    probes = four_procs.spawn("probes", Probe)
    wait_until(lambda: not any(run_on(probes, weights_held)))
    wait_until(lambda: not any(run_on(probes, torch.distributed.is_initialized)))


def cap_memory(extra):
    """Past what the proc has now, any allocation fails."""
    limit = int(status("self", "VmData").split()[0]) * 1024 + extra
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))


def large():
    return nn.Sequential(*(nn.Sequential(nn.Linear(768, 768), nn.Tanh()) for _ in range(64)))


@pytest.mark.slow
def test_a_model_too_large_for_one_proc_trains_under_auto(spawn_procs):
    """It has 144 MiB of weights, so 576 MiB with its gradients and Adam's state."""
    procs = spawn_procs({"ranks": 4}, preload=PRELOAD)
    x = torch.randn(8, 768, generator=torch.Generator().manual_seed(0))
    case = Case(
        large, lambda *_: (x, x.tanh()), {"optimizer": torch.optim.Adam, "loss": F.mse_loss}
    )
    run_on(procs.spawn("probes", Probe), cap_memory, 400 << 20)
    with pytest.raises(ValueError, match=r"no plan fits.*state alone takes 6 such procs"):
        case.start(procs, "auto", memory_per_proc="100MiB")
    whole = case.start(procs, Strategy(data=4))
    with whole, pytest.raises(ActorError, match=r"allocate|can't start new thread"):
        whole.step(x, x).get()
    with case.start(procs, "auto", memory_per_proc="200MiB", cluster=None) as trainer:
        assert_same_steps(trainer, case.alone(), case.batches(2))


@pytest.mark.slow
def test_no_proc_holds_the_whole_model_or_a_whole_table_while_it_starts(spawn_procs):
    def build():
        return nn.Sequential(nn.Embedding(1 << 19, 128, sparse=True), nn.Linear(128, 768), large())

    procs, ids = (
        spawn_procs({"ranks": 4}, preload=PRELOAD),
        torch.tensor([0, 300000, (1 << 19) - 1]),
    )
    probes = procs.spawn("probes", Probe)

    def peaks():
        return torch.tensor(run_on(probes, lambda: int(status("self", "VmHWM").split()[0]) << 10))

    before = peaks()
    with parallelize(build, procs, sample=ids, strategy=Strategy(shard=4, reshard=True)) as trainer:
        assert (peaks() - before).max() < 256 << 20  # the table's size; the model has 400 MiB
        torch.manual_seed(0)
        torch.testing.assert_close(trainer.forward(ids).get(), build()(ids))
