"""Whatever belongs to a batch's samples is split with them, or the batch is refused."""

import collections
import dataclasses

import pytest
import torch
from models import CASES, Case, adamw, assert_same_steps, assert_same_weights, even
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from monarch.parallel import Strategy, parallelize

ROWS = torch.randn(12, 3, 4, generator=torch.Generator().manual_seed(1))


def two_layers():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))


def two_views(items):
    x = torch.stack([each[0] for each in items] + [each[1] for each in items])
    return x, torch.tensor([1] * len(items) + [0] * len(items))


def windows(items):
    """A sample gives one to three rows."""
    x = torch.cat([each[: 1 + int(each.sum() > 0) + int(each[0, 0] > 0)] for each in items])
    return x, (x[:, 0] > 0).long()


def preference(scores, labels):
    chosen, rejected = scores[:, 0].chunk(2)
    return -F.logsigmoid(chosen - rejected).mean()


def with_names(items):
    x = torch.stack([each[0] for each in items])
    return x, {"names": ["up" if each[0] > 0 else "down" for each in x]}


def by_name(scores, y):
    return F.cross_entropy(scores, torch.tensor([name == "up" for name in y["names"]]).long())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("collate", "loss"),
    [
        (two_views, F.cross_entropy),
        (two_views, preference),
        (windows, F.cross_entropy),
        (with_names, by_name),
    ],
    ids=["two views", "pairs", "windows", "lists"],
)
def test_each_micro_batch_is_collated_by_itself(four_procs, collate, loss):
    loader = DataLoader(ROWS, batch_size=6, collate_fn=collate)
    case = Case(two_layers, lambda *_: None, {"optimizer": adamw, "loss": loss})
    alone = case.alone()
    with case.start(four_procs, Strategy(data=4), data=loader) as trainer:
        for strategy in (None, Strategy(shard=2, pipeline=2, micro_batches=2)):
            if strategy:
                trainer.switch(strategy).get()
            expected = [alone.step(*batch) for batch in loader]
            assert [trainer.step().get() for _ in loader] == pytest.approx(expected, rel=2e-5)
        assert_same_weights(trainer, alone)


def test_a_loader_s_own_iteration_prepares_the_sample_and_every_batch(four_procs):
    class Scaling(DataLoader):
        def __iter__(self):
            for pixels, labels in super().__iter__():
                yield pixels / 255, labels

    pixels = (ROWS[:, 0].sigmoid() * 255).to(torch.uint8)
    loader = Scaling(TensorDataset(pixels, ROWS[:, 1, :2]), batch_size=6)
    case = Case(two_layers, lambda *_: None, {"optimizer": adamw, "loss": F.mse_loss})
    alone = case.alone()
    with case.start(four_procs, Strategy(data=4), data=loader) as trainer:
        expected = [alone.step(*batch) for batch in loader]
        assert [trainer.step().get() for _ in loader] == pytest.approx(expected, rel=2e-5)


@dataclasses.dataclass
class Targets:
    values: torch.Tensor
    lengths: object


@pytest.mark.parametrize(
    "lengths",
    [
        (4, 3, 2, 1, 4),
        range(5),
        collections.deque([4, 3, 2, 1, 4]),
        [torch.ones(1)] * 5,
        [{"boxes": torch.ones(1, 4)} for _ in range(5)],
    ],
    ids=["tuple", "range", "deque", "tensors", "dicts"],
)
def test_a_sequence_with_an_item_for_each_sample_is_refused(four_procs, lengths):
    x, y = ROWS[:5, 0], ROWS[:5, 1, :2]
    options = {"optimizer": adamw, "loss": lambda out, y: F.mse_loss(out, y.values)}
    with pytest.raises(ValueError, match=r"y\.lengths is a list as long as the batch"):
        parallelize(two_layers, four_procs, sample=(x, Targets(y, lengths)), **options)


def test_a_shared_sequence_may_be_as_long_as_a_later_batch(four_procs):
    def batch(rows, length, generator):
        return ROWS[:rows, 0], Targets(ROWS[:rows, 1, :2], (1.0, 2.0, 3.0))

    def loss(out, y):
        return F.mse_loss(out, y.values) * sum(y.lengths)

    case = Case(two_layers, batch, {"optimizer": adamw, "loss": loss})
    alone, batches = case.alone(), case.batches(3)
    assert len(batches[2][0]) == 3
    with case.start(four_procs, Strategy(data=4)) as trainer:
        assert_same_steps(trainer, alone, batches)
        with pytest.raises(ValueError, match=r"y\.lengths is a list as long as the batch"):
            trainer.step(ROWS[:4, 0], Targets(ROWS[:4, 1, :2], (1.0, 2.0, 3.0, 4.0))).get()
        assert_same_weights(trainer, alone)


class Centring(nn.Linear):
    def forward(self, x):
        return super().forward(x - x.mean(0))


@pytest.mark.parametrize("rows", [1, 8], ids=["one row", "equal rows"])
def test_a_sample_that_shows_nothing_leaves_the_check_to_the_first_batch(four_procs, rows):
    sample = torch.zeros(rows, 4), torch.zeros(rows, 2)
    options = {"optimizer": adamw, "loss": F.mse_loss, "cluster": even(4), "sample": sample}
    with parallelize(
        lambda: Centring(4, 2), four_procs, strategy=Strategy(4), **options
    ) as trainer:
        before = trainer.state_dict().get()
        for _ in range(2):
            with pytest.raises(ValueError, match="depends on the other samples"):
                trainer.step(ROWS[:8, 0], ROWS[:8, 1, :2]).get()
        torch.testing.assert_close(trainer.state_dict().get(), before, rtol=0, atol=0)


def plain_cross_entropy(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def weighted_classes(logits, targets):
    weight = torch.linspace(0.1, 2, logits.shape[-1])
    return 2 * F.cross_entropy(logits.transpose(1, 2), targets, weight)


def masked_mean(logits, targets):
    return (logits.square().mean(-1) * (targets >= 0)).sum() / (targets >= 0).sum()


def normalised_mask(logits, targets):
    return (logits.square().mean(-1) * ((targets >= 0) / (targets >= 0).sum())).sum()


@pytest.mark.slow
@pytest.mark.parametrize(
    "loss", [plain_cross_entropy, weighted_classes, masked_mean, normalised_mask]
)
def test_a_mean_is_weighted_by_what_it_divides_by(four_procs, loss):
    """The sample has no padding, and later one micro-batch has nothing else."""
    case = CASES["gpt"]
    alone, batches = case.alone(loss=loss), case.batches(3)
    sample = batches[0][0], batches[0][1].clamp(0)
    with case.start(four_procs, Strategy(data=4), loss=loss, sample=sample) as trainer:
        expected = alone.loss(*batches[0]).item()
        assert trainer.evaluate(*batches[0]).get() == pytest.approx(expected, rel=1e-5)
        assert_same_steps(trainer, alone, batches)
        assert_same_weights(trainer, alone)


class AgainstReference(nn.Module):
    """Its result is 0 for every row, until it has been trained."""

    def __init__(self, how):
        super().__init__()
        self.policy, self.reference = two_layers(), two_layers().requires_grad_(False)
        self.reference.load_state_dict(self.policy.state_dict())
        if how == "zeros":
            for each in (*self.policy[2].parameters(), *self.reference[2].parameters()):
                nn.init.zeros_(each)

    def forward(self, x):
        return self.policy(x) - self.reference(x)


@pytest.mark.parametrize("how", ["zeros", "copy"])
def test_first_weights_do_not_hide_that_a_loss_pairs_its_rows(four_procs, how):
    def loss(scores, y):
        return -F.logsigmoid(scores[:, 0] - scores[:, 0].flip(0)).mean()

    options = {"optimizer": lambda p: torch.optim.SGD(p, lr=0.1), "loss": loss}
    case = Case(lambda: AgainstReference(how), lambda *_: (ROWS[:8, 0], ROWS[:8, 1]), options)
    with pytest.raises(ValueError, match="the loss changes when the batch is split"):
        case.start(four_procs, Strategy(data=4))
    alone = case.alone()
    with case.start(four_procs, "auto") as trainer:
        assert_same_weights(trainer, alone, tolerance=0)
        assert_same_steps(trainer, alone, case.batches(2))


class Decoding(nn.Linear):
    def __init__(self, how):
        super().__init__(4, 2)
        self.how = how

    def forward(self, x):
        scores = super().forward(x)
        return {
            "list": scores.argmax(1).tolist(),
            "tensors": list(scores),
            "total": scores.sum(),
        }[self.how]


@pytest.mark.parametrize("how", ["list", "tensors", "total"])
def test_a_result_that_cannot_be_joined_comes_from_the_whole_batch(four_procs, how):
    case, x = Case(lambda: Decoding(how), lambda *_: ROWS[:8, 0], {}), ROWS[:8, 1]
    with case.start(four_procs, Strategy(data=4)) as trainer:
        torch.testing.assert_close(trainer.forward(x).get(), case.alone().infer(x))


def test_a_seed_wins_over_a_loader_s_generator_also_in_a_script_that_resumes(four_procs, tmp_path):
    def start(generator, **seed):
        generator = torch.Generator().manual_seed(generator)
        data = DataLoader(TensorDataset(*ROWS.unbind(1)[:2]), 4, True, generator=generator)
        case = Case(
            lambda: nn.Linear(4, 4), lambda *_: None, {"optimizer": adamw, "loss": F.mse_loss}
        )
        return case.start(four_procs, Strategy(data=4), data=data, **seed)

    with start(1) as one, start(2) as other:
        assert one.step().get() != other.step().get()
    with start(1, seed=5) as one, start(2, seed=5) as other, start(3) as resumed:
        assert one.step().get() == other.step().get()
        one.save(tmp_path / "saved").get()
        resumed.load(tmp_path / "saved").get()
        assert resumed.step().get() == one.step().get()
