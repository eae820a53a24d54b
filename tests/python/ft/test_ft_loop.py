"""These tests check what a step is made of: samples, random numbers, gradients and buffers."""

import random
import sys
import time

import cloudpickle
import numpy
import pytest
import replicas
import torch
from replicas import BATCH, MICRO, X, Y, alone, assert_all_equal, build, loss_of, once, run
from torch import nn
from torch.utils.data import DataLoader, Dataset, SubsetRandomSampler

from monarch import ft
from monarch._native import shuffled

cloudpickle.register_pickle_by_value(sys.modules[__name__])


def loop(make, backward, total=6, at=lambda *where: None, **options):
    """`backward(model, step)` goes through the parts, and may return a count."""

    def train(replica):
        state = replicas.with_optimizer(make(replica))
        for step in replica.steps(total, BATCH, MICRO, **state, **options):
            count = backward(state["model"], step)
            at("before commit", replica, step)
            if step.commit(count):
                replicas.update(**state)
        return state["model"].state_dict()

    return train


def weighted(loss):
    def backward(model, step):
        for part in step.parts:
            (loss(model, part.samples) * part.weight).backward()

    return backward


@pytest.mark.slow
def test_replicas_that_start_from_different_weights_take_those_of_one():
    def unseeded(replica):
        torch.seed()
        return nn.Sequential(nn.Linear(6, 6)).double()

    assert_all_equal(run(loop(unseeded, weighted(loss_of)), 3).values)


def test_more_replicas_than_samples_do_no_harm():
    def train(replica):
        state = replicas.with_optimizer(build())
        for step in replica.steps(4, 2, **state):
            weighted(loss_of)(state["model"], step)
            if step.commit():
                replicas.update(**state)
        return state["model"].state_dict()

    assert_all_equal(run(train, 4).values, alone(4, batch=2))


def token_losses(model, samples):
    rows = list(samples)
    is_token = X[rows] > 0.5  # some samples have none
    return ((model(X[rows]) - Y[rows]) ** 2)[is_token]


def by_tokens(model, step):
    count = 0
    for part in step.parts:
        (losses := token_losses(model, part.samples)).sum().backward()
        count += len(losses)
    return count


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "per_host"), [("", None), ("fsdp", {"a": 2}), ("fsdp tp", {"a": 2, "b": 2})]
)
def test_a_count_weights_by_tokens(tmp_path, how, per_host):
    def make(replica):
        return replicas.split(build(), replica, how)

    train = loop(make, by_tokens, at=once(tmp_path, "before commit", 0, 2))
    expected = alone(6, loss=lambda *both: token_losses(*both).mean())
    assert_all_equal(run(train, 2, per_host=per_host).values, expected)


class Irregular(nn.Module):
    """Over a bucket's size, with a sparse, a frozen, a rare, an unused and a transposed weight."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(50, 6, sparse=True)
        self.frozen = nn.Linear(6, 6).requires_grad_(False)
        self.rare, self.wide = nn.Linear(6, 6), nn.Linear(6, 400)
        self.unused = nn.Linear(6, 6)
        self.large = nn.Parameter(torch.randn(400, 400).t() / 20)
        self.double()

    def forward(self, samples):
        rows = torch.tensor(list(samples))
        hidden = self.frozen(X[rows])
        if (is_rare := rows % 60 == 0).any():
            hidden = hidden + is_rare[:, None] * self.rare(self.table(rows % 50))
        return (self.wide(hidden) @ self.large).square().mean()


@pytest.mark.slow
@pytest.mark.parametrize("late", ["nothing", "backward", "scaling"])
def test_irregular_gradients_and_late_changes_equal_one_process(tmp_path, late):
    def step_of(model, pieces, has_parts=True):
        for samples, weight in pieces:
            for _ in range(2 if late == "backward" else 1):
                (model(samples) * weight).backward()
        if late == "scaling" and has_parts:
            model.large.grad.mul_(0.5)

    def train(replica):
        model = Irregular()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        for step in replica.steps(30, BATCH, MICRO, model=model, optimizer=optimizer):
            step_of(model, ((part.samples, part.weight) for part in step.parts), step.parts)
            once(tmp_path, "before commit", 1, 2)("before commit", replica, step)
            if step.commit():
                assert (
                    model.unused.weight.grad is model.frozen.weight.grad is None or step.index > 3
                )
                assert model.large.grad.stride() == model.large.stride()
                optimizer.step()
                model.frozen.requires_grad_(step.index >= 3)
        return model.state_dict()

    model = Irregular()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for index in range(30):
        optimizer.zero_grad()
        step_of(model, [(range(index * BATCH, (index + 1) * BATCH), 1)])
        optimizer.step()
        model.frozen.requires_grad_(index >= 3)
    result = run(train, 2)
    assert [failure.kind for failure in result.failures] == ["died"]
    assert_all_equal(result.values, model.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize("how", ["", "fsdp"])
def test_edits_that_torch_does_not_track_count(how):
    def shard(parameter):
        return parameter.grad._local_tensor if how else parameter.grad

    edits = [
        lambda parameter, view: shard(parameter).data.neg_(),
        lambda parameter, view: setattr(shard(parameter), "data", -shard(parameter)),
        lambda parameter, view: setattr(parameter, "grad", -parameter.grad),
        lambda parameter, view: numpy.negative(*[shard(parameter).numpy()] * 2),
        lambda parameter, view: numpy.negative(view, view),
    ]

    def make():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(6, 600), nn.Linear(600, 600), nn.Linear(600, 6)).double()

    def train(replica):
        model, gradients = replicas.split(make(), replica, how), []
        optimizer = torch.optim.SGD(model.parameters())
        for step in replica.steps(1 + len(edits), 8, 1, model=model, optimizer=optimizer):
            replica._loop._loop_context.gradients._steps_without_overlap, view = 0, None
            for part in step.parts:
                (loss_of(model, [0]) * part.weight).backward()
                if view is None and step.index == len(edits):  # from before the last part
                    view = shard(model[2].bias).numpy()
            if step.index:
                edits[step.index - 1](model[2].bias, view)
            step.commit()
            gradients.append(model[2].bias.grad.clone())
        return gradients

    loss_of(model := make(), [0]).backward()
    expected = [model[2].bias.grad] + [-model[2].bias.grad] * len(edits)
    assert_all_equal(run(train, 2, per_host={"gpus": 2} if how else None).values, expected)


def test_the_sum_starts_during_the_backward_pass():
    def train(replica):
        model = nn.Sequential(nn.Linear(6, 600), nn.Linear(600, 600), nn.Linear(600, 6)).double()
        optimizer = torch.optim.SGD(model.parameters())
        for step in replica.steps(3, 4, 1, model=model, optimizer=optimizer):
            for part in step.parts:
                loss_of(model, part.samples).backward()
                step.record(
                    is_last=part.is_last, sums=len(replica._loop._loop_context.gradients._works)
                )
            model[1].weight.grad.data.mul_(1)  # which changes nothing
            step.commit()

    records = [record for record in run(train, 2).records if record.step]
    assert [record["sums"] for record in records] == [2 * record["is_last"] for record in records]


def test_buffers_are_equal_after_a_commit_and_rolled_back_after_a_failure(tmp_path):
    class Caching(nn.Sequential):
        def forward(self, rows):
            self.cache = torch.ones(len(rows))
            return super().forward(rows)

    def make(replica):
        model = Caching(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Dropout()).double()
        model.register_buffer("cache", None, persistent=False)
        return model

    def backward(model, step):
        step.record(seen=model[1].num_batches_tracked, parts=len(step.parts) * step.is_leader)
        step.record(buffers={name: each.tolist() for name, each in model.named_buffers()})
        weighted(loss_of)(model, step)

    result = run(loop(make, backward, 40, once(tmp_path, "before commit", 0, 2)), 3)
    assert_all_equal(result.values)
    counts = [record for record in result.records if "seen" in record.values]
    for record in counts:
        assert record["seen"] == sum(each["parts"] for each in counts if each.step < record.step)
    buffers = [record for record in result.records if "buffers" in record.values]
    assert len({(record.step, str(record["buffers"])) for record in buffers}) == 40


def test_an_optimizer_keeps_its_wider_state_through_healing(tmp_path):
    class Wide(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                own = self.state[parameter].setdefault("master", parameter.float())
                parameter.copy_(own.sub_(parameter.grad, alpha=1e-3))

    def train(replica):
        model, scale = build().bfloat16(), torch.ones((), dtype=torch.bfloat16, requires_grad=True)
        optimizer = Wide([*model.parameters(), scale], {})
        for step in replica.steps(30, BATCH, model=model, optimizer=optimizer):
            for part in step.parts:
                (model(X[part.samples].bfloat16()).square().mean() * scale * part.weight).backward()
            once(tmp_path, "top", 0, 3)("top", replica, step)
            if step.commit():
                optimizer.step()
        return [optimizer.state[each]["master"] for each in optimizer.param_groups[0]["params"]]

    result = run(train, 2)
    assert len(result.failures) == 1 and len(result.values) == 2
    assert_all_equal(result.values)


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, None], ids=["healing", "a checkpoint"])
def test_what_no_state_dict_holds_comes_back_too(tmp_path, victim):
    table = numpy.ones(100_000)

    def trainer(at):
        def train(replica):
            table[0] = 2  # what a function captures is its own
            model = nn.Sequential(*build(), nn.Dropout(1.0))
            model.register_buffer("gain", torch.ones(()), persistent=False)
            optimizer = torch.optim.Adam(model[2].parameters())
            for step in replica.steps(8, BATCH, model=model, optimizer=optimizer):
                at("top", replica, step)
                weighted(lambda *both: loss_of(*both) * model.gain)(model, step)
                if step.commit():
                    optimizer.step()
                    model.gain += 1
                    if step.index == 1:
                        model[3].eval()
                        optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.1})
            return model.state_dict()

        return train

    def at(point, replica, step):
        while step.index == 5 and not list(tmp_path.glob("step-*")):
            time.sleep(0.01)
        once(tmp_path, "top", victim, 5)(point, replica, step)

    result = run(trainer(at), 2, checkpoint_dir=tmp_path, checkpoint_every=4)
    assert {failure.kind for failure in result.failures} == {"died"}
    assert_all_equal(result.values, run(trainer(lambda *where: None), 1).values[0])


class Noisy(Dataset):
    def __len__(self):
        return 30

    def __getitem__(self, index):
        return index, random.random()


def draw():
    return torch.rand(()).item(), numpy.random.rand(), random.random()


@pytest.mark.slow
def test_a_loader_gives_each_epoch_once_and_the_same_noise_with_any_workers(tmp_path):
    def taken(at, count, workers=0, **options):
        def train(replica):
            state = replicas.with_optimizer(build())
            context = "fork" if workers else None
            loader = DataLoader(
                Noisy(), 99, True, num_workers=workers, multiprocessing_context=context
            )
            for step in replica.steps(10, 6, 1, data=loader, **state, **options):
                for part in step.parts:
                    assert part.data[0].tolist() == part.samples
                    step.record(all=(part.samples[0], part.data[1].item(), draw()))
                at("before commit", replica, step)
                step.commit()

        return [record["all"] for record in run(train, count).records]

    calm = taken(lambda *where: None, 1)
    epochs = [[each[0] for each in epoch] for epoch in (calm[:30], calm[30:])]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(30)) != epochs[0] != epochs[1]
    assert len({number for each in calm for number in (each[1], *each[2])}) == 4 * 60
    assert taken(once(tmp_path, "before commit", 0, 3), 3, workers=2) == calm
    assert taken(lambda *where: None, 1, seed=1) != calm


def test_samples_keep_their_order_from_release_to_release():
    assert shuffled(5, 10, 10, 0) == [1, 7, 8, 6, 0, 7, 2, 9, 3, 8]


def skip_commit(replica, state):
    for _ in replica.steps(2, 4, **state):
        pass


def commit_early(replica, state):
    for step in replica.steps(2, 4, 1, **state):
        step.commit()


def lose_the_last_part(replica, state):
    for step in replica.steps(2, 4, **state):
        next(iter(step.parts))
        step.commit()


def weigh_twice(replica, state):
    for step in replica.steps(2, 4, **state):
        step.commit(count=sum(part.weight for part in step.parts))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (skip_commit, "step 0 ended without commit()"),
        (commit_early, "before the end of the parts"),
        (lose_the_last_part, "before the end of the parts"),
        (lambda r, state: r.steps(2, 4, **state | {"model": build()}), "none of the model's"),
        (weigh_twice, "part.weight and commit(count=...)"),
        (lambda replica, state: None, "without calling replica.steps()"),
        (lambda r, state: r.steps(2, 4, model=state["model"]), "needs the optimizer"),
        (lambda r, state: r.steps(2, 0.5, **state), "global_batch must be a whole number"),
        (lambda r, state: r.steps(2, 4, shufle=True, **state), "no option 'shufle'"),
        (lambda r, state: r.steps(2, 4, shuffle=True, **state), "needs a dataset_size"),
        (lambda r, state: [*r.steps(r.index, 4, **state)], "the replicas train differently"),
        (
            lambda r, s: r.steps(2, 4, data=DataLoader(X, sampler=SubsetRandomSampler([])), **s),
            "the sampler of data gives no batch",
        ),
    ],
)
def test_a_mistake_in_the_loop_ends_the_run_at_once(mistake, words):
    with pytest.raises(ft.TrainingError) as caught:
        run(lambda replica: mistake(replica, replicas.with_optimizer(build())), 2)
    assert words in str(caught.value)
    assert caught.value.result.failures == []


@pytest.mark.parametrize(
    "options",
    [
        {"replicas": 0},
        {"hosts_per_replica": 2},
        {"per_host": 8},
        {"spares": 1},
        {"checkpoint_every": 5},
        {"checkpoint_dir": ""},
        {"keep": 0},
        {"progress_timeout": float("nan")},
        {"non_finite": "ignore"},
        {"preload": "numpy"},
    ],
    ids=str,
)
def test_a_bad_option_is_named_before_anything_starts(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        ft.run(print, **{"replicas": 2} | options)
