"""Every strategy gives the losses and the weights of one process."""

import pytest
import torch
from hosts import Probe, run_on
from models import (
    CASES,
    GPT,
    PRELOAD,
    Case,
    adamw,
    assert_same_steps,
    assert_same_weights,
    gpt_batch,
    token_loss,
    weights_held,
)
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from monarch.parallel import Strategy

PURE = [Strategy(data=4), Strategy(shard=4), Strategy(tensor=4), Strategy(pipeline=4)]
MIXED = [
    Strategy(data=2, shard=2, micro_batches=2, reshard=True),
    Strategy(data=2, tensor=2),
    Strategy(data=2, pipeline=2, micro_batches=3),
    Strategy(shard=2, tensor=2, recompute=True, reshard=True),
    Strategy(shard=2, pipeline=2, micro_batches=3),
    Strategy(tensor=2, pipeline=2, micro_batches=4, recompute=True),
]


@pytest.mark.parametrize("strategy", PURE, ids=str)
@pytest.mark.parametrize("name", CASES)
def test_a_strategy_starts_and_trains_as_one_process_does(four_procs, name, strategy):
    case = CASES[name]
    alone, batches = case.alone(seed=7), case.batches(3)
    with case.start(four_procs, strategy, seed=7) as trainer:
        assert_same_weights(trainer, alone, tolerance=0)
        x, y = batches[0]
        torch.testing.assert_close(trainer.forward(x).get(), alone.infer(x), rtol=1e-5, atol=1e-5)
        assert trainer.evaluate(x, y).get() == pytest.approx(alone.loss(x, y).item(), rel=1e-5)
        assert_same_steps(trainer, alone, batches)
        assert_same_weights(trainer, alone)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_training_goes_on_unchanged_through_switches_between_mixed_strategies(four_procs, name):
    case = CASES[name]
    alone, batches = case.alone(), case.batches(len(MIXED) + 1)
    with case.start(four_procs, Strategy(pipeline=4)) as trainer:
        assert_same_steps(trainer, alone, batches[-1:])
        for strategy, batch in zip(MIXED, batches, strict=False):
            assert trainer.switch(strategy).get().strategy.tensor == strategy.tensor
            assert_same_steps(trainer, alone, [batch])
        assert_same_weights(trainer, alone)


@pytest.fixture(scope="module")
def sixteen_procs(spawn_for_module):
    return spawn_for_module({"ranks": 16}, preload=PRELOAD)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_all_dimensions_work_together(sixteen_procs, name):
    case = CASES[name]
    alone, batches = case.alone(), case.batches(2)
    with case.start(sixteen_procs, Strategy(2, 2, 2, 2, micro_batches=2)) as trainer:
        assert_same_steps(trainer, alone, batches[:1])
        trainer.switch(Strategy(shard=4, pipeline=4)).get()
        assert_same_steps(trainer, alone, batches[1:])
        assert_same_weights(trainer, alone)


@pytest.mark.parametrize(("name", "mark"), [("gpt", "layers."), ("llama", "_proj.")])
def test_a_tensor_rank_holds_its_share_of_attention_and_mlp(four_procs, name, mark):
    case = CASES[name]
    matrices = {n: p for n, p in case.build().named_parameters() if mark in n and p.dim() == 2}
    with case.start(four_procs, Strategy(tensor=4)) as trainer:
        for held in run_on(four_procs.spawn("probes", Probe), weights_held):
            assert {n: held[n] for n in matrices} == {n: p.nbytes / 4 for n, p in matrices.items()}
        assert not any("gathered" in trainer.plan.splits[n] for n in matrices)


def test_the_norm_and_the_rates_of_a_step_are_reported(four_procs):
    case = CASES["gpt"]
    alone = case.alone()
    with case.start(four_procs, Strategy(shard=2, tensor=2)) as trainer:
        assert_same_steps(trainer, alone, case.batches(2))
        stats = trainer.stats().get()
        assert (stats.steps, stats.learning_rates) == (2, [0.0095, 0.0095])
        assert stats.gradient_norm == pytest.approx(alone.norm, rel=1e-4) and alone.norm > 0.5
        before = trainer.state_dict().get()
        trainer.set_lr(0)
        trainer.step(*case.batches(1)[0])
        torch.testing.assert_close(trainer.state_dict().get(), before, rtol=0, atol=0)


def test_several_batches_make_one_step_and_one_with_no_tokens_changes_nothing(four_procs):
    case = CASES["gpt"]
    alone, ((x, y), (short_x, short_y)) = case.alone(), case.batches(2)
    with case.start(four_procs, Strategy(data=2, pipeline=2)) as trainer:
        assert trainer.step(x, torch.full_like(y, -100)).get() != 0  # but NaN
        assert_same_weights(trainer, alone, tolerance=0)
        padded = F.pad(short_x, (0, 3)), F.pad(short_y, (0, 3), value=-100)
        expected = alone.step(torch.cat([x, padded[0]]), torch.cat([y, padded[1]]))
        assert trainer.step_many([(x, y), (short_x, short_y)]).get() == pytest.approx(expected)
        assert_same_weights(trainer, alone)


def test_a_mean_times_its_count_survives_a_micro_batch_that_is_all_padding(four_procs):
    def loss(logits, targets):
        mask = targets != -100
        each = F.cross_entropy(logits.transpose(1, 2), targets, reduction="none")
        return (each * mask).sum() / mask.sum() * mask.sum(), mask.sum()

    case = CASES["gpt"]
    alone = case.alone(loss=loss)
    with case.start(four_procs, Strategy(shard=4, micro_batches=3), loss=loss) as trainer:
        assert_same_steps(trainer, alone, case.batches(3))
        assert_same_weights(trainer, alone)


class RarelyUsedWeight(nn.Module):
    """Only some samples use `rare`, and a one-row batch would lose its dimension."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 4), nn.Linear(4, 1)
        self.rare = nn.Parameter(torch.ones(4))

    def forward(self, x):
        hidden, is_rare = self.first(x), x[:, :1] > 5
        if is_rare.any():
            hidden = torch.where(is_rare, hidden * self.rare, hidden)
        return self.last(hidden).squeeze()


@pytest.mark.parametrize("strategy", [Strategy(data=4), Strategy(shard=2, pipeline=2)], ids=str)
def test_a_weight_is_updated_in_just_those_steps_in_which_any_sample_uses_it(four_procs, strategy):
    if strategy.shard > 1 and torch.__version__ < (2, 13):
        pytest.skip("FSDP2 needs all ranks to use the same weights")

    def batch(rows, length, generator):
        x = torch.randn(rows, 4, generator=generator)
        x[-1, 0] += 10 * (length == 6)
        return x, x.sum(1)

    case = Case(RarelyUsedWeight, batch, {"optimizer": adamw, "loss": F.mse_loss})
    alone = case.alone()
    with case.start(four_procs, strategy) as trainer:
        assert_same_steps(trainer, alone, case.batches(4))
        assert_same_weights(trainer, alone)
        assert trainer.forward(torch.ones(5, 4)).get().shape == (5,)


class Customised(nn.Module):
    """This model has hooks and marks on parameters, and buffers that count calls.

    It also has complex numbers, padding masks, and the samples in its result's second dimension.
    """

    def __init__(self):
        super().__init__()
        self.first = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
        layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True)
        self.encoder, self.last = nn.TransformerEncoder(layer, 2), nn.Linear(4, 4)
        self.register_buffer("calls", torch.zeros(()))
        self.last.weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        self.last.bias.register_post_accumulate_grad_hook(
            lambda p: p.grad[:2].zero_() is None or None
        )
        self.encoder.layers[0].linear1.weight.is_fast = True

    def forward(self, x):
        self.calls = self.calls + self.training
        hidden = self.first(x) * (1 + self.calls / 10)
        if hidden.requires_grad:
            hidden.register_hook(lambda gradient: gradient * 2)
        hidden = self.encoder(hidden, src_key_padding_mask=x[..., 0] > 100)
        turned = torch.view_as_complex(hidden.unflatten(-1, (2, 2))) * torch.tensor(0.6 + 0.8j)
        return self.last(torch.view_as_real(turned).flatten(2)).transpose(0, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "strategy",
    [Strategy(data=4, micro_batches=2), Strategy(shard=2, pipeline=2), Strategy(2, tensor=2)],
    ids=str,
)
def test_hooks_marks_and_counters_act_as_in_one_process(four_procs, strategy):
    def batch(rows, length, generator):
        x = torch.randn(rows, length, 4, generator=generator)
        return x, x.flip(1)

    def optimizer(params):
        groups = [{"params": [p], "lr": 0.5 if hasattr(p, "is_fast") else 0.05} for p in params]
        return torch.optim.SGD(groups)

    def loss(output, y):
        return (F.mse_loss(output.transpose(0, 1), y) + F.l1_loss(output.transpose(0, 1), y)) / 2

    case = Case(Customised, batch, {"optimizer": optimizer, "loss": loss})
    alone, x = case.alone(), torch.randn(8, 4, 4)
    with case.start(four_procs, strategy) as trainer:
        assert_same_steps(trainer, alone, case.batches(3))
        assert_same_weights(trainer, alone)
        alone.model.eval()
        torch.testing.assert_close(trainer.forward(x).get(), alone.infer(x))


@pytest.mark.slow
def test_workers_load_the_same_samples_under_any_strategy_and_go_on_after_a_load(
    four_procs, tmp_path
):
    case = CASES["gpt"]
    x, y = gpt_batch(25, 9, torch.Generator().manual_seed(3))
    data, alone = DataLoader(TensorDataset(x, y), batch_size=10), case.alone()
    rows = torch.arange(40).view(4, 10) % 25
    expected = [alone.step(x[each], y[each]) for each in rows]
    with case.start(four_procs, Strategy(data=4), data=data, sample=None) as trainer:
        losses = [trainer.step().get()]
        trainer.switch(Strategy(shard=2, pipeline=2))
        losses += [trainer.step().get(), trainer.step().get()]
        trainer.save(tmp_path / "saved").get()
    with case.start(four_procs, Strategy(data=2, tensor=2), data=data, sample=None) as trainer:
        assert trainer.load(tmp_path / "saved").get() == 3
        assert [*losses, trainer.step().get()] == pytest.approx(expected, rel=2e-5)


@pytest.mark.slow
def test_dropout_is_repeatable_survives_recomputation_and_keeps_tensor_ranks_equal(four_procs):
    case = Case(lambda: GPT(dropout=0.3), gpt_batch, {"optimizer": adamw, "loss": token_loss})
    runs = []
    for recompute in (False, True):
        with case.start(four_procs, Strategy(tensor=4, recompute=recompute)) as trainer:
            runs.append([trainer.step(*batch).get() for batch in case.batches(3)])
            x, y = case.batches(1)[0]
            unsplit = GPT().eval()
            unsplit.load_state_dict(trainer.state_dict().get())
            torch.testing.assert_close(trainer.forward(x).get(), unsplit(x), rtol=1e-5, atol=1e-5)
    assert runs[0] == pytest.approx(runs[1], rel=1e-6)
    assert runs[0][0] != pytest.approx(CASES["gpt"].alone().step(x, y), rel=1e-4)


def test_bfloat16_computes_as_autocast_does_and_keeps_the_weights_wide(four_procs):
    case = CASES["llama"]
    alone, (x, _) = case.alone(), case.batches(1)[0]
    with case.start(four_procs, Strategy(shard=2, tensor=2, precision="bfloat16")) as trainer:
        assert trainer.forward(x).get().logits.dtype == torch.bfloat16
        with torch.autocast("cpu", torch.bfloat16):
            expected = alone.loss(x).item()
        assert trainer.step(x).get() == pytest.approx(expected, rel=5e-3)
        assert {each.dtype for each in trainer.state_dict().get().values()} == {torch.float32}


@pytest.mark.slow
def test_batch_statistics_are_the_same_wherever_they_are_used(four_procs):
    def build():
        return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 1))

    def batch(rows, length, generator):
        return torch.randn(rows, 4, generator=generator) + 3, torch.ones(rows, 1)

    case = Case(build, batch, {"optimizer": adamw, "loss": F.mse_loss})
    with case.start(
        four_procs, Strategy(data=2, pipeline=2, micro_batches=1, recompute=True)
    ) as trainer:
        for x, y in case.batches(3):
            trainer.step(x, y)
        unsplit, x = build().eval(), case.batches(1)[0][0]
        unsplit.load_state_dict(trainer.state_dict().get())
        assert unsplit[1].num_batches_tracked == 3
        torch.testing.assert_close(trainer.forward(x).get(), unsplit(x))
        trainer.switch(Strategy(shard=4))
        torch.testing.assert_close(trainer.forward(x).get(), unsplit(x))
