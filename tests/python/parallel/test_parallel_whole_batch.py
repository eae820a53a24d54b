"""What a model computes from a whole batch does not depend on how the batch is split."""

import random

import numpy
import pytest
import torch
import transformers
from hosts import Probe, run_on
from models import VOCABULARY, Case, adamw, assert_same_steps, assert_same_weights, llama_batch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from monarch.parallel import Strategy

REGRESSION = {"optimizer": adamw, "loss": F.mse_loss}


def vectors(rows, length, generator):
    x = torch.randn(rows, 4, generator=generator) + torch.arange(rows)[:, None] / 3
    return x, torch.randn(rows, 4, generator=generator)


class Normalised(nn.Module):
    """Its batch norms come with and without weights and running values, recomputed, as a call."""

    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU())
        self.bare = nn.BatchNorm1d(8, affine=False, momentum=None)
        self.image = nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2, track_running_stats=False))
        self.last = nn.Linear(8, 4)

    def forward(self, x):
        x = self.bare(self.first(x)).view(-1, 2, 2, 2)
        x = checkpoint(self.image, x, use_reentrant=False).flatten(1).tanh()
        return self.last(F.batch_norm(x, None, None, training=True))


@pytest.mark.slow
@pytest.mark.parametrize(
    "strategy",
    ["auto", Strategy(data=4), Strategy(shard=2, tensor=2), Strategy(data=2, pipeline=2)],
    ids=str,
)
def test_batch_normalisation_is_over_all_data_ranks(four_procs, strategy):
    case = Case(Normalised, vectors, REGRESSION)
    alone, larger = case.alone(), case.batches(1, rows=40)
    with case.start(four_procs, strategy) as trainer:
        assert "batch normalisation will be taken over the whole batch" in str(trainer.plan)
        assert_same_steps(trainer, alone, [*case.batches(3), *larger])
        assert_same_weights(trainer, alone, tolerance=1e-4)
        alone.model.eval()
        x = larger[0][0]
        torch.testing.assert_close(trainer.forward(x).get(), alone.infer(x), rtol=1e-3, atol=1e-3)


def test_micro_batches_that_the_user_asks_for_are_those_of_one_process(four_procs):
    def sgd(parameters):
        return torch.optim.SGD(parameters, lr=0.1)

    case = Case(Normalised, vectors, REGRESSION | {"optimizer": sgd})
    alone, (x, y) = case.alone(), case.batches(1, rows=16)[0]
    for half in (slice(8), slice(8, 16)):
        (alone.loss(x[half], y[half]) / 2).backward()
    sgd(alone.model.parameters()).step()
    with case.start(four_procs, Strategy(data=2, pipeline=2, micro_batches=2), rows=16) as trainer:
        assert "will be taken over each micro-batch" in str(trainer.plan)
        trainer.step(x, y).get()
        assert_same_weights(trainer, alone)


class Sometimes(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)

    def forward(self, x):
        hidden = self.first(x)
        return self.last(hidden if x[0, 0] > 100 else self.norm(hidden))


@pytest.mark.parametrize("strategy", [Strategy(data=4), Strategy(shard=4)], ids=str)
def test_a_batch_norm_that_only_some_ranks_call_is_refused(four_procs, strategy):
    case = Case(Sometimes, vectors, REGRESSION)
    with case.start(four_procs, strategy) as trainer:
        x, y = case.batches(1)[0]
        x[0, 0] = 200
        with pytest.raises(ValueError, match="different paths through it"):
            trainer.step(x, y).get(timeout=60)
        assert_same_weights(trainer, case.alone(), tolerance=0)


def mixtral():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.5}
    router = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 1.0}
    config = transformers.MixtralConfig(vocab_size=VOCABULARY, **sizes, **heads, **router)
    return transformers.MixtralForCausalLM(config)


def test_a_router_s_loss_is_over_all_data_ranks(four_procs):
    """In the last batch one rank has no rows, and another none with labels."""
    case = Case(mixtral, llama_batch, {"optimizer": adamw})
    alone, batches = case.alone(), case.batches(3)
    with case.start(four_procs, Strategy(data=4)) as trainer:
        x = batches[0][0]
        assert trainer.evaluate(x).get() == pytest.approx(alone.loss(x).item(), rel=1e-5)
        assert_same_steps(trainer, alone, batches)
        assert trainer.switch(Strategy(shard=2, tensor=2)).get().strategy.micro_batches == 1
        assert_same_steps(trainer, alone, batches)
        assert_same_weights(trainer, alone, tolerance=1e-4)


def speech(**changes):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    convolutions = {"conv_dim": (8,), "conv_stride": (8,), "conv_kernel": (8,)}
    positions = {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
    options = sizes | convolutions | positions | {"num_hidden_layers": 1} | changes
    return transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(vocab_size=32, **options))


def utterances(rows, length, generator):
    """Only the batches after the first have padded labels."""
    labels = torch.randint(1, 32, (rows, 12), generator=generator)
    if length < 9:
        labels[2:, 2:] = -100
    return {"input_values": torch.randn(rows, 400, generator=generator), "labels": labels}, None


@pytest.mark.slow
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_model_s_own_loss_need_not_be_a_mean_over_tokens(four_procs, reduction):
    case = Case(
        lambda: speech(ctc_loss_reduction=reduction).eval(), utterances, {"optimizer": adamw}
    )
    alone, batches = case.alone(), case.batches(3)
    with case.start(four_procs, Strategy(data=4)) as trainer:
        x = batches[1][0]
        assert trainer.forward(x).get().loss.item() == pytest.approx(alone.loss(x).item(), rel=1e-5)
        assert_same_steps(trainer, alone, batches)


class Contrasting(nn.Module):
    """From its call number `start` on, training adds a term that compares the samples."""

    def __init__(self, start=0):
        super().__init__()
        self.first, self.last, self.drop = nn.Linear(4, 4), nn.Linear(4, 4), nn.Dropout(0.2 * start)
        self.start, self.calls = start, 0

    def forward(self, x):
        hidden, term = self.last(self.first(x)), 0
        if self.training and self.calls >= self.start:
            term = F.cross_entropy(self.drop(hidden) @ hidden.T, torch.arange(len(x))) / 20
        self.calls += self.training
        return hidden, term


def with_term(output, y):
    return F.mse_loss(output[0], y) + output[1]


def test_a_term_that_compares_samples_in_training_gets_the_whole_batch_or_is_refused(four_procs):
    case = Case(Contrasting, vectors, {"optimizer": adamw, "loss": with_term})
    with pytest.raises(ValueError, match="the loss changes when the batch is split"):
        case.start(four_procs, Strategy(data=4))
    alone = case.alone()
    with case.start(four_procs, Strategy(tensor=4, micro_batches=1)) as trainer:
        assert_same_steps(trainer, alone, [*case.batches(2), *case.batches(1, rows=40)])
        assert_same_weights(trainer, alone)


def test_a_term_that_compares_samples_is_refused_when_it_first_appears(four_procs):
    case = Case(lambda: Contrasting(start=2), vectors, {"optimizer": adamw, "loss": with_term})
    alone, batches = case.alone(), case.batches(2)
    with case.start(four_procs, Strategy(shard=4)) as trainer:
        assert_same_steps(trainer, alone, batches)
        for _ in range(2):
            with pytest.raises(ValueError, match="the loss changes when the batch is split"):
                trainer.step(*batches[0]).get()
        assert_same_weights(trainer, alone)


class Remembering(nn.Module):
    """Training reads and changes its buffers: in place, by growing them, and through `.data`."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.register_buffer("centre", torch.zeros(4))
        self.register_buffer("large", torch.zeros(1 << 15), persistent=False)
        self.register_buffer("seen", torch.zeros(0), persistent=False)

    def forward(self, x):
        result = self.layer(x - self.centre) + self.large[0] + len(self.seen) / 100
        if self.training:
            self.centre.data.copy_(x[0] * x[-1])
            if x[0, 1] > 0:
                self.large += x[0, 0]
            if x[0, 2] > 0:
                self.seen = torch.cat([self.seen, x[:, 0]])
        return result


class Tallying(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 4), nn.Linear(4, 4)
        self.register_buffer("centre", torch.zeros(4))
        self.register_buffer("load", torch.zeros(4, dtype=torch.int64))
        self.register_buffer("highest", torch.full((4,), -torch.inf))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        result = self.last(self.first(x) - self.centre)
        if self.training:
            self.centre = self.centre.lerp(result.detach().mean(0), 0.5)
            self.load += F.one_hot(x.argmax(1), 4).sum(0)
            self.highest.copy_(self.highest.maximum(x.amax(0)))
            self.calls += 1
        return result


def test_running_averages_counts_and_extremes_are_those_of_the_whole_batch(four_procs):
    case = Case(Tallying, vectors, REGRESSION)
    alone = case.alone()
    with case.start(four_procs, Strategy(data=2, shard=2, micro_batches=2)) as trainer:
        assert_same_steps(trainer, alone, case.batches(4))
        assert_same_weights(trainer, alone)


def buffers_held():
    import gc

    from monarch.parallel._rank.partition import ModelPartition

    (partition,) = (each for each in gc.get_objects() if type(each) is ModelPartition)
    return dict(partition.model.named_buffers())


def test_any_other_buffers_are_those_that_the_first_micro_batch_left(four_procs):
    case = Case(Remembering, vectors, REGRESSION)
    probes, first = four_procs.spawn("probes", Probe), Remembering()
    generator = torch.Generator().manual_seed(0)
    with case.start(four_procs, Strategy(data=4, micro_batches=2), rows=16) as trainer:
        for _ in range(6):
            x, y = torch.randn(2, 16, 4, generator=generator)
            trainer.step(x, y).get()
            first(x[:2])
            for held in run_on(probes, buffers_held):
                torch.testing.assert_close(held, dict(first.named_buffers()))


class Dropping(nn.Module):
    """It notes in a buffer which layers its last call kept."""

    def __init__(self, draw):
        super().__init__()
        layers = (nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4)) for _ in range(6))
        self.layers, self.draw, self.forced = nn.ModuleList(layers), draw, None
        self.register_buffer("kept", torch.zeros(6))

    def forward(self, x):
        kept = self.forced or [not self.training or bool(self.draw() >= 0.4) for _ in self.layers]
        for layer, is_kept in zip(self.layers, kept, strict=True):
            x = x + layer(x) if is_kept else x
        self.kept = torch.tensor(kept).float()
        return x


@pytest.mark.parametrize(
    ("draw", "strategy"),
    [
        (lambda: torch.rand([]), Strategy(shard=4, micro_batches=2)),
        (lambda: 1 - torch.rand(1).item(), Strategy(shard=2, pipeline=2, micro_batches=2)),
        (lambda: random.random(), Strategy(data=2, shard=2)),
    ],
    ids=["torch", "pipeline", "python"],
)
def test_layer_drop_skips_the_same_layers_for_a_whole_batch(four_procs, draw, strategy):
    case = Case(lambda: Dropping(draw), vectors, REGRESSION)
    alone, patterns = case.alone(), set()
    with case.start(four_procs, strategy) as trainer:
        for x, y in case.batches(6):
            loss = trainer.step(x, y).get()
            alone.model.forced = trainer.state_dict().get()["kept"].bool().tolist()
            patterns.add(tuple(alone.model.forced))
            assert loss == pytest.approx(alone.step(x, y), rel=2e-5)
        assert_same_weights(trainer, alone)
    assert len(patterns) > 3


class Counting(nn.Linear):
    calls = 0

    def forward(self, x, notes=None):
        self.calls += self.training
        if notes is not None:
            notes["gain"] = notes.get("gain", 0) + 1
        return super().forward(x).tanh() * (1 + self.calls / 10)


NOTES = {"calls": 0}


class Noting(nn.Linear):
    def forward(self, x):
        NOTES["calls"] += 1
        return super().forward(x) * (1 + NOTES["calls"] % 2)


class Passing(nn.Module):
    """A value goes from one end of the model to the other outside any tensor that it returns."""

    def __init__(self, how):
        super().__init__()
        kind = Noting if how == "global" else Counting
        self.how, self.first, self.last, self.steps = how, kind(4, 4), kind(4, 4), 0
        self.register_buffer("shift", torch.zeros(()))

    def forward(self, x):
        notes = {"gain": 0}
        if self.how == "argument":
            return self.last(self.first(x, notes)) * notes["gain"]
        if self.how == "late attribute":
            result = self.last(self.first(x + self.steps))
            self.steps += 1
            return result
        if self.how == "late buffer":
            result = self.last(self.first(x + self.shift))
            self.shift += 1
            return result
        return self.last(self.first(x)) * (self.first.calls if self.how == "attribute" else 1)


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("attribute", "first.calls would change on only one stage"),
        ("late attribute", "steps would change on only one stage"),
        ("late buffer", "shift is used before that, and changed after"),
        ("argument", "first changes a Python value in its arguments"),
        ("global", "NOTES would change on only one stage"),
    ],
)
def test_no_cut_comes_between_the_users_of_a_value_that_changes(four_procs, how, message):
    with pytest.raises(ValueError, match=f"pipeline=2 cannot work.*{message}"):
        Case(lambda: Passing(how), vectors, REGRESSION).start(four_procs, Strategy(2, pipeline=2))


def test_a_block_s_counter_advances_once_in_a_step_however_often_it_runs(four_procs):
    case = Case(lambda: Passing("nothing"), vectors, REGRESSION)
    alone, strategy = case.alone(), Strategy(2, pipeline=2, micro_batches=3, recompute=True)
    with case.start(four_procs, strategy) as trainer:
        assert_same_steps(trainer, alone, case.batches(3))
        assert_same_weights(trainer, alone)


class WithLoss(torch.autograd.Function):
    forward = staticmethod(lambda context, x, loss: x.clone())
    backward = staticmethod(lambda context, gradient: (gradient, gradient.new_ones(())))


class Injecting(nn.Linear):
    def forward(self, x):
        scores = super().forward(x)
        return WithLoss.apply(scores, scores.softmax(1).mean(0).square().sum())


def test_a_loss_that_only_the_backward_pass_knows_of_is_refused(four_procs):
    with pytest.raises(
        ValueError, match=r"gives WithLoss, an autograd\.Function.*add it to the loss"
    ):
        Case(lambda: Injecting(4, 4), vectors, REGRESSION).start(four_procs, "auto")


def test_auto_splits_no_batch_that_a_buffer_needs_whole(four_procs):
    case = Case(Remembering, vectors, REGRESSION)
    alone = case.alone()
    with case.start(four_procs, "auto") as trainer:
        assert_same_steps(trainer, alone, case.batches(3))
        assert_same_weights(trainer, alone)


class WarmingUp(Contrasting):
    def forward(self, x):
        weight, (hidden, term) = self.calls / 10, super().forward(x)
        return hidden, weight * term


def test_a_term_whose_weight_starts_at_zero_is_refused_when_it_counts(four_procs):
    case = Case(WarmingUp, vectors, {"optimizer": adamw, "loss": with_term})
    alone, batches = case.alone(), case.batches(1)
    with case.start(four_procs, Strategy(data=4)) as trainer:
        assert_same_steps(trainer, alone, batches)
        with pytest.raises(ValueError, match="the loss changes when the batch is split"):
            trainer.step(*batches[0]).get()
        assert_same_weights(trainer, alone)


def test_a_term_for_samples_of_one_class_is_refused_although_the_sample_has_none(four_procs):
    def loss(scores, classes):
        distances = (scores[:, None] - scores).square().sum(-1)
        return (distances * (classes[:, None] == classes)).sum(1).mean()

    def batch(rows, length, generator):
        return torch.randn(rows, 4, generator=generator), torch.arange(rows)

    case = Case(lambda: nn.Linear(4, 4), batch, {"optimizer": adamw, "loss": loss})
    with pytest.raises(ValueError, match="the loss changes when the batch is split"):
        case.start(four_procs, Strategy(data=4))


def test_answers_beyond_the_window_count_for_nothing(four_procs):
    def build():
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
        config = transformers.BertConfig(vocab_size=VOCABULARY, num_attention_heads=2, **sizes)
        return transformers.BertForQuestionAnswering(config).eval()

    def batch(rows, length, generator):
        ids, starts = llama_batch(rows, length, generator)[0]["input_ids"], torch.arange(rows) % 9
        starts[1] = 8 * (length < 9)
        return {"input_ids": ids, "start_positions": starts, "end_positions": starts.clone()}, None

    case = Case(build, batch, {"optimizer": adamw})
    with case.start(four_procs, Strategy(data=4)) as trainer:
        assert_same_steps(trainer, case.alone(), case.batches(3))


class Clipped(nn.Sequential):
    def __init__(self, clip):
        super().__init__(nn.Linear(4, 4), nn.Linear(4, 4))
        self.clip = clip

    def forward(self, x):
        if (hidden := self[0](x).tanh()).requires_grad:
            hidden.register_hook(self.clip)
        return self[1](hidden)


def by_value():
    return Clipped(lambda gradient: gradient.clamp(-0.01, 0.01))


def by_norm():
    return Clipped(lambda gradient: gradient * (0.01 / gradient.norm()).clamp(max=1))


def over_elements(output, y):
    return (output - y).square().sum(), y.numel()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "loss", "strategy"),
    [
        (by_value, F.mse_loss, Strategy(data=2, shard=2)),
        (by_value, F.mse_loss, Strategy(data=2, pipeline=2, micro_batches=2)),
        (by_value, over_elements, Strategy(tensor=2, pipeline=2, micro_batches=1)),
        (by_norm, F.mse_loss, "auto"),
    ],
)
def test_a_hook_that_clips_an_activation_s_gradient_sees_one_process_s(
    four_procs, build, loss, strategy
):
    case = Case(build, vectors, {"optimizer": adamw, "loss": loss})
    alone = case.alone()
    with case.start(four_procs, strategy) as trainer:
        assert_same_steps(trainer, alone, case.batches(3))
        assert_same_weights(trainer, alone)


@pytest.mark.parametrize(("build", "loss"), [(by_value, over_elements), (by_norm, F.mse_loss)])
def test_clipping_that_needs_the_whole_batch_is_refused(four_procs, build, loss):
    case = Case(build, vectors, {"optimizer": adamw, "loss": loss})
    with (
        pytest.raises(ValueError, match="clips the gradient of an activation"),
        case.start(four_procs, Strategy(data=4)) as trainer,
    ):
        trainer.step(*case.batches(1)[0]).get()


class OwnNoise(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.torch, self.numpy = torch.Generator().manual_seed(1), numpy.random.default_rng(2)
        self.python, self.shared = random.Random(3), torch.Generator().manual_seed(4)

    def forward(self, x):
        draws = [
            torch.randint(1 << 20, (len(x),), generator=self.torch),
            torch.tensor(self.numpy.integers(1 << 20, size=len(x))),
            torch.tensor([self.python.randrange(1 << 20) for _ in x]),
            torch.randint(1 << 20, (), generator=self.shared).expand(len(x)),
        ]
        return super().forward(x) * 0 + torch.stack(draws, 1)


def test_a_model_s_own_generators_give_each_sample_other_noise(four_procs):
    case = Case(OwnNoise, vectors, {"sample": torch.randn(8, 4)})
    with case.start(four_procs, Strategy(data=4)) as trainer:
        calls = [trainer.forward(torch.randn(8, 4)).get() for _ in range(2)]
    assert [len(column.unique()) for column in torch.cat(calls).T] == [16, 16, 16, 2]


@pytest.mark.slow
def test_a_loss_is_checked_however_many_signatures_it_has_had(four_procs):
    class Growing(nn.Linear):
        calls = 0

        def forward(self, x):
            self.calls += self.training
            return super().forward(x), self.calls

    def loss(output, y):
        scores, calls = output
        value = F.mse_loss(scores, y)
        for _ in range(calls):
            value = value + 1
        return value + scores.mean(0).square().sum() if calls == 11 else value

    case = Case(lambda: Growing(4, 4), vectors, {"optimizer": adamw, "loss": loss})
    alone, batch = case.alone(), case.batches(1)[0]
    with case.start(four_procs, Strategy(data=4)) as trainer:
        assert_same_steps(trainer, alone, [batch] * 10)
        with pytest.raises(ValueError, match="the loss changes when the batch is split"):
            trainer.step(*batch).get()
