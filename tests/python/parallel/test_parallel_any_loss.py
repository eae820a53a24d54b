"""A loss may call the model itself, several times, and may gather the whole batch."""

import pytest
import torch
from models import CASES, GPT, Alone, adamw, assert_same_steps, assert_same_weights, even
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from monarch.parallel import Strategy, gather_batch, parallelize

pytestmark = pytest.mark.slow
SHARD_AND_TENSOR, PIPELINE = Strategy(shard=2, tensor=2), Strategy(data=2, pipeline=2)


class AloneCalling(Alone):
    def loss(self, x, y=None):
        value = self._loss(self.model, x if y is None else (x, y))
        return value[0] if isinstance(value, tuple) else value


def start(procs, build, function, strategy, **options):
    options |= {"optimizer": adamw, "strategy": strategy, "cluster": even(len(procs))}
    return parallelize(build, procs, compute_loss=function, **options)


def with_teacher():
    return nn.ModuleDict({"student": GPT(), "teacher": GPT(24, 2).requires_grad_(False).eval()})


def distillation(model, batch):
    x, y = batch
    with torch.no_grad():
        soft = model["teacher"](x).softmax(-1)
    logits = model["student"](x)
    mask = (y != -100).float()
    losses = F.cross_entropy(logits.mT, soft.mT, reduction="none")
    hits = ((logits.argmax(-1) == y).sum(), mask.sum())
    return (losses * mask).sum() / mask.sum(), {"accuracy": hits}


def two_views(model, batch):
    x, y = batch
    return F.cross_entropy((model(x) + model(x.flip(1)).flip(1) / 2).mT, y)


@pytest.mark.parametrize(
    ("build", "function", "strategy"),
    [
        (with_teacher, distillation, SHARD_AND_TENSOR),
        (with_teacher, distillation, PIPELINE),
        (GPT, two_views, SHARD_AND_TENSOR),
        (GPT, two_views, Strategy(data=2, shard=2, micro_batches=2, reshard=True, recompute=True)),
    ],
)
def test_it_trains_and_evaluates_as_in_one_process(four_procs, build, function, strategy):
    batches, alone = CASES["gpt"].batches(4), AloneCalling(build, adamw, function)
    with start(four_procs, build, function, strategy, sample=batches[0]) as trainer:
        assert sum(len(stage.blocks) for stage in trainer.plan.stages) >= 7
        assert_same_steps(trainer, alone, batches)
        assert_same_weights(trainer, alone)
        expected = alone.loss(*batches[1]).item()
        assert trainer.evaluate(*batches[1]).get() == pytest.approx(expected, rel=1e-5)
        if build is GPT:
            torch.testing.assert_close(
                trainer.forward(batches[1][0]).get(), alone.infer(batches[1][0])
            )


def test_a_model_that_is_called_twice_has_no_pipeline(four_procs):
    with pytest.raises(ValueError, match=r"compute_loss calls \S+ more than once"):
        start(four_procs, GPT, two_views, PIPELINE, sample=CASES["gpt"].batches(1)[0])


def encoder():
    return nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 8))


def in_batch_negatives(model, batch):
    queries, positives, negatives = (gather_batch(model(each)) for each in batch)
    scores = queries @ torch.cat([positives, negatives]).T
    return F.cross_entropy(scores, torch.arange(len(scores)))


@pytest.mark.parametrize("strategy", [Strategy(data=4), SHARD_AND_TENSOR], ids=str)
def test_a_contrastive_loss_sees_the_whole_batch(four_procs, strategy):
    triples = torch.randn(3, 21, 6, generator=torch.Generator().manual_seed(0))
    loader = DataLoader(TensorDataset(*triples), 7)
    alone = AloneCalling(encoder, adamw, in_batch_negatives)
    with start(four_procs, encoder, in_batch_negatives, strategy, data=loader) as trainer:
        losses = [record.loss for record in trainer.fit(3, progress=False).get()]
        assert losses == pytest.approx([alone.step(batch) for batch in loader], rel=1e-5)
        few = tuple(triples[:, :3])  # which leaves a rank without rows
        assert_same_steps(trainer, alone, [(few,)])
        assert_same_weights(trainer, alone)
        assert trainer.evaluate(few).get() == pytest.approx(alone.loss(few).item(), rel=1e-5)


def test_a_plain_loss_gathers_on_the_last_stage_and_must_gather_all(four_procs):
    def pairwise(output, y, gather_more=gather_batch):
        output, labels = gather_batch(output), gather_batch(y)
        error = (output @ output.T - (labels[:, None] == labels).float()).square().mean()
        return error + gather_more(y).float().mean()

    x, y = torch.randn(9, 6, generator=torch.Generator().manual_seed(0)), torch.arange(9) // 4
    options = {"sample": (x, y), "optimizer": adamw, "strategy": PIPELINE, "cluster": even(4)}
    alone = Alone(encoder, adamw, pairwise)
    with parallelize(encoder, four_procs, loss=pairwise, **options) as trainer:
        assert_same_steps(trainer, alone, [(x, y)] * 2)
        assert_same_weights(trainer, alone)
    with pytest.raises(ValueError, match="Gather all that it uses"):
        parallelize(encoder, four_procs, loss=lambda o, y: pairwise(o, y, lambda t: t), **options)


def test_a_loss_that_needs_the_batch_and_does_not_gather_is_refused(four_procs):
    def spread(model, x):
        return -model(x).var(0, correction=0).sum()

    with pytest.raises(ValueError, match="works with gather_batch"):
        start(four_procs, encoder, spread, Strategy(data=4), sample=torch.randn(8, 6))
