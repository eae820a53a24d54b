"""What cannot work is refused with its cause, and a failure loses nothing."""

import importlib
import random
import sys

import pytest
import torch
from models import CASES, Case, adamw, assert_same_steps, assert_same_weights, even
from torch import nn
from torch.nn import functional as F

from monarch import testing
from monarch.actor import ActorError, SupervisionError
from monarch.parallel import Strategy, parallelize

GPT = CASES["gpt"]


def vectors(rows, length, generator):
    return torch.randn(rows, 4, generator=generator), torch.randn(rows, 4, generator=generator)


def simple(build, **changes):
    return Case(build, vectors, {"optimizer": adamw, "loss": F.mse_loss} | changes)


def two_layers():
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))


def overlapping():
    model = two_layers()
    model[1].weight = nn.Parameter(model[0].weight.t())
    return model


class Clamping(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)

    def forward(self, x):
        self.weight.data.clamp_(-0.1, 0.1)
        return super().forward(x)


@pytest.mark.slow
@pytest.mark.parametrize(
    "loss",
    [
        lambda out, y: F.mse_loss(out, y, reduction="sum"),
        lambda out, y: F.mse_loss(out, y * torch.arange(1, 5)).sqrt(),
        lambda out, y: F.cross_entropy(out @ y.T, torch.arange(len(y))),
        lambda out, y: (F.mse_loss(out, y), len(y)),
        lambda out, y: 1 - (out.sigmoid() * y.abs()).sum() / (out.sigmoid() + y.abs()).sum(),
    ],
    ids=["sum", "root", "contrastive", "mean and count", "dice"],
)
def test_a_loss_that_changes_when_the_batch_is_split_is_refused(four_procs, loss):
    with pytest.raises(ValueError, match=r"changes when the batch is split.*\(sum, count\)"):
        simple(two_layers, loss=loss).start(four_procs, Strategy(data=4))


def test_means_over_both_tokens_and_samples_are_refused_when_padding_first_appears(four_procs):
    def loss(logits, targets):
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten()) + logits.square().mean()

    x, y = GPT.batches(1)[0]
    with pytest.raises(ValueError, match=r"padding.*\(sum, count\)"):
        GPT.start(four_procs, Strategy(data=4), loss=loss)
    alone, full = GPT.alone(loss=loss), (x, y.clamp(0))
    with GPT.start(four_procs, Strategy(data=4), loss=loss, sample=full) as trainer:
        with pytest.raises(ValueError, match=r"padding.*\(sum, count\)"):
            trainer.step(x, y).get()
        assert_same_steps(trainer, alone, [full])
        assert_same_weights(trainer, alone)


class Stashing(nn.Linear):
    def forward(self, x):
        self.last = super().forward(x).tanh()
        return self.last * 2


class Reversal(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, gradient: -gradient)


class Tangled(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how, self.first, self.second = how, Stashing(4, 4), nn.Linear(4, 4)
        self.listed = [self.second.bias]

    def forward(self, x):
        x = self.first(x)
        if self.how == "function":
            return self.second(Reversal.apply(x))
        if self.how == "alias":
            view, result = x[:, :2], self.second(x.clone())
            view.mul_(2)
            return result + x
        return self.second(x) + (self.first.last if self.how == "stash" else self.listed[0])


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("stash", "first passes a tensor on other than as a result"),
        ("function", "an autograd.Function after first"),
        ("alias", "changes a tensor that has another view"),
        ("listed", "keeps second.bias, or a view of it, outside its module"),
    ],
)
def test_a_model_that_cannot_be_cut_is_refused_but_can_be_copied(four_procs, how, message):
    case = simple(lambda: Tangled(how))
    alone = case.alone()
    with case.start(four_procs, Strategy(data=4)) as trainer:
        assert_same_steps(trainer, alone, case.batches(1))
        with pytest.raises(ValueError, match=message):
            trainer.switch(Strategy(data=2, pipeline=2)).get()
        assert_same_steps(trainer, alone, case.batches(2))
        assert_same_weights(trainer, alone)


def test_a_model_that_mixes_its_samples_is_refused(four_procs):
    def build():
        return nn.TransformerEncoderLayer(4, 2, 8, dropout=0)

    def batch(rows, length, generator):
        return (torch.randn(rows, 2, 4, generator=generator),) * 2

    with pytest.raises(ValueError, match=r"depends on the other samples.*batch_first"):
        Case(build, batch, {"optimizer": adamw, "loss": F.mse_loss}).start(four_procs, Strategy(4))


def test_an_optimizer_that_needs_whole_weights_gets_them(four_procs):
    case = simple(two_layers, optimizer=lambda params: torch.optim.Adafactor(params, lr=0.1))
    alone = case.alone()
    with case.start(four_procs, Strategy(data=2, pipeline=2)) as trainer:
        assert_same_steps(trainer, alone, case.batches(2))
        assert trainer.switch(Strategy(shard=4)).get().strategy.shard == 4
        assert_same_steps(trainer, alone, case.batches(2))


def test_groups_that_depend_on_shapes_see_the_whole_shapes(four_procs):
    def by_size(params):
        return torch.optim.SGD([{"params": [p], "lr": 1 / p.numel()} for p in params])

    case = simple(two_layers, optimizer=by_size)
    with case.start(four_procs, Strategy(shard=2, pipeline=2)) as trainer:
        assert_same_steps(trainer, case.alone(), case.batches(3))


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])

    def forward(self, x):
        for expert in self.experts if x[0, 0] < 100 else reversed(self.experts):
            x = expert(x)
        return x


def test_shard_ranks_that_call_different_blocks_change_no_weight(four_procs):
    case = simple(Experts)
    with case.start(four_procs, Strategy(shard=4)) as trainer:
        x, y = case.batches(1)[0]
        x[0, 0] = 200
        with pytest.raises(ValueError, match="different blocks on different ranks"):
            trainer.step(x, y).get()
        assert_same_weights(trainer, case.alone(), tolerance=0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"strategy": Strategy(tensor=2)}, "is for 2 procs, but there are 4"),
        (
            {"strategy": Strategy(pipeline=4)},
            "2 stages at most. Its blocks, each called once, are 0, 1",
        ),
        ({"strategy": "fsdp"}, 'must be "auto", a Strategy or a Plan'),
        ({"build_model": two_layers()}, "must be a function that makes the model"),
        ({"build_model": lambda: nn.LazyLinear(4)}, "weight has no values"),
        ({"build_model": Clamping}, "forward changes weight, so its copies would drift"),
        (
            {"build_model": overlapping, "strategy": Strategy(shard=4)},
            "0.weight and 1.weight share memory",
        ),
        ({"loss": None}, "training needs a loss"),
        ({"loss": lambda out, y: out - y}, r"one element, not a tensor of \(2, 4\)"),
        ({"sample": (torch.ones(3, 4), torch.ones(2, 4))}, "x has 3, y has 2"),
        ({"sample": ({"x": torch.ones(2, 4), "n": [3, 4]}, None)}, "x.n is a list as long"),
        ({"sample": None}, "needs sample"),
        ({"optimizer": torch.optim.LBFGS}, "cannot take a step"),
        ({"memory_per_proc": "lots"}, 'a size like "24GiB"'),
        ({"cluster": even(2)}, "has 2 devices, but there are 4"),
        ({"replicas": 2}, "Give hosts in the place of procs"),
    ],
)
def test_a_mistake_is_named(four_procs, changes, message):
    given = {"build_model": two_layers, "optimizer": adamw, "loss": F.mse_loss, "cluster": even(4)}
    given["sample"] = torch.ones(8, 4), torch.ones(8, 4)
    with pytest.raises(ValueError, match=message):
        parallelize(procs=four_procs, **given | changes)


@pytest.mark.slow
@pytest.mark.parametrize(
    "strategy",
    [Strategy(data=2, tensor=2), Strategy(shard=2, pipeline=2, micro_batches=2)],
    ids=str,
)
def test_an_error_on_one_rank_is_raised_and_training_goes_on(four_procs, strategy):
    alone, batches = GPT.alone(), GPT.batches(3)
    with GPT.start(four_procs, strategy) as trainer:
        assert_same_steps(trainer, alone, batches[:1])
        x, y = (each.clone() for each in batches[0])
        x[-1, 0] = 1000
        failed = trainer.step(x, y)
        assert_same_steps(trainer, alone, batches[1:])
        assert_same_weights(trainer, alone)
        with pytest.raises(ActorError, match="index out of range") as caught:
            failed.get()
        assert isinstance(caught.value.exception, IndexError)


class Spotty(torch.utils.data.Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, row):
        assert row != 7, "unreadable"
        return torch.ones(4), torch.ones(4)


def test_a_sample_that_one_rank_cannot_load_hangs_no_other(four_procs):
    data = torch.utils.data.DataLoader(Spotty(), batch_size=8)
    trainer = simple(two_layers).start(four_procs, Strategy(data=4), data=data)
    with trainer:
        assert "unreadable" in str(trainer.step().exception(timeout=30))
        assert trainer.step().get() > 0


def test_a_scheduler_that_runs_out_and_a_loss_near_zero_cost_no_weights(four_procs):
    def schedule(optimizer):
        return torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-7, total_steps=2, pct_start=0.1)

    case, x = simple(two_layers, scheduler=schedule), torch.randn(8, 4)
    fitted = x, case.alone().infer(x) + 1e-5
    with case.start(four_procs, Strategy(data=4), sample=fitted) as trainer:
        errors = [trainer.step(*fitted).exception() for _ in range(3)]
        assert "Tried to step" in str(errors[2]) and errors[:2] == [None, None]
        assert_same_weights(trainer, case.alone())


def test_an_update_that_fails_halfway_stops_training_until_a_load(four_procs, tmp_path):
    class Fragile(torch.optim.SGD):
        def step(self):
            super().step()
            assert self.param_groups[0]["lr"] < 1, "too fast"

    case = simple(two_layers, optimizer=lambda params: Fragile(params, lr=0.1))
    alone, batches = case.alone(), case.batches(2)
    with case.start(four_procs, Strategy(shard=4)) as trainer:
        trainer.save(tmp_path / "saved")
        trainer.set_lr(2)
        with pytest.raises(ActorError, match="too fast"):
            trainer.step(*batches[0]).get()
        with pytest.raises(ActorError, match="state is not whole"):
            trainer.state_dict().get()
        trainer.load(tmp_path / "saved")
        assert_same_steps(trainer, alone, batches)


@pytest.mark.slow
def test_a_dead_proc_makes_every_call_raise(spawn_procs, faults):
    procs = spawn_procs({"ranks": 2}, preload=["torch"])
    case = simple(two_layers)
    with case.start(procs, Strategy(pipeline=2)) as trainer:
        testing.kill(procs.slice(ranks=1))
        for _ in range(2):
            with pytest.raises(SupervisionError, match="SIGKILL"):
                trainer.step(*case.batches(1)[0]).get(timeout=30)
    assert faults.get(timeout=30).crashed_ranks == [1]
    with pytest.raises(RuntimeError, match="has been closed"):
        trainer.stats()


@pytest.mark.parametrize("strategy", [Strategy(data=4), Strategy(shard=4)], ids=str)
def test_a_module_that_draws_when_it_is_imported_changes_no_weight(four_procs, tmp_path, strategy):
    name = f"draws_{strategy.data}"
    (tmp_path / f"{name}.py").write_text("import torch; noise = torch.randn(100)")

    def build():
        sys.path.append(str(tmp_path))
        importlib.import_module(name)
        sys.path.pop()
        return nn.Linear(4, 4)

    torch.manual_seed(0)
    expected = nn.Linear(4, 4).state_dict()
    with parallelize(build, four_procs, sample=torch.randn(8, 4), strategy=strategy) as trainer:
        x = torch.ones(8, 4)
        torch.testing.assert_close(trainer.forward(x).get(), F.linear(x, **expected))


def test_a_builder_that_draws_without_a_seed_is_refused(four_procs):
    def build():
        model = nn.Linear(4, 4)
        nn.init.constant_(model.bias, random.SystemRandom().random())
        return model

    with pytest.raises(ValueError, match="given bias other values on another rank"):
        parallelize(build, four_procs, sample=torch.randn(8, 4), strategy=Strategy(data=4))
