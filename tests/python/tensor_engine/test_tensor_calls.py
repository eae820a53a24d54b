"""These tests use distributed tensors in remote functions, endpoints and replayed steps."""

import asyncio
import collections
import dataclasses
import functools
import itertools
import random
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hosts import PATIENCE_S
from sample_tensors import fail_on, ranked, stacked
from torch import nn
from torch.testing import assert_close

import monarch
from monarch import OpaqueRef, RemoteException, inspect, remote, replayed, replicate
from monarch.actor import Actor, ActorError, SupervisionError, concurrent_endpoint, endpoint
from monarch.builtins.random import set_manual_seed_remote
from monarch.tensor_engine import RemoteProcessGroup


@pytest.fixture(scope="module")
def procs(spawn_for_module):
    return spawn_for_module({"hosts": 2, "gpus": 2}, preload=["monarch.tensor_engine"])


def test_a_remote_function_learns_its_results_from_its_first_call(procs, tmp_path):
    @remote
    def positives(x, path):
        with open(path, "a") as file:
            file.write(".")
        x.add_(1)
        return {"both": torch.stack([x, -x]).t(), "view": x[:1], "name": "kernel"}

    x, values = ranked(procs, 3)
    for _ in range(2):
        result = positives(x, tmp_path / "calls")
    result["view"].zero_()
    assert result["name"] == "kernel" and result["both"].stride() == (1, 3)
    assert_close(stacked(result["both"])[..., 1], -2 - values)
    assert stacked(x)[:, 0].tolist() == [0] * 4 and (tmp_path / "calls").read_text() == "." * 8


def test_a_result_is_held_to_what_propagate_promised(procs):
    x, values = ranked(procs, 2, 2)
    turned = remote(lambda x: x.t(), propagate=torch.empty_like)(x)
    assert_close(stacked(turned.view(4)), values.mT.flatten(1))
    same = remote("torch.as_tensor", propagate=torch.empty_like)(x)
    same.zero_()
    assert_close(stacked(x), values)
    with pytest.raises(RemoteException, match=r"gave float32\[2\] on cpu, where float32\[2, 2\]"):
        inspect(remote(lambda x: x[0], propagate=lambda x: x)(x))
    with pytest.raises(RemoteException, match="ZeroDivisionError"):
        remote(lambda x: 1 / 0)(x)


def test_call_choose_and_stream_give_real_values_on_the_active_mesh(procs):
    x, values = ranked(procs, 2)
    total = remote(lambda x: x.sum().item())
    with procs.slice(hosts=1).activate():
        sums = values.sum(1).tolist()[2:]
        assert total.call(x).get().values() == [f.get() for f in total.stream(x)] == sums
        assert total.choose(x).get() in sums
        with pytest.raises(RemoteException, match="a bad sample"):
            total.call(fail_on(x, rank=0)).get()
        part = torch.ones(1)
    assert monarch.call_on_shard_and_fetch(total, x, shard={"hosts": 1, "gpus": 0}).get() == sums[0]
    with pytest.raises(ValueError, match="no mesh is active"):
        total.call(x)
    with procs.activate(), pytest.raises(ValueError, match="its tensors are on"):
        total.call(part)


def test_an_opaque_object_stays_on_its_worker(procs):
    x, values = ranked(procs, 2)
    box = remote(lambda x: OpaqueRef([x.clone()]))(x)
    remote(lambda box: box.value.append(5), propagate="inspect")(box)
    result = remote(lambda box, x: box.value[0] * box.value[1], propagate=lambda box, x: x + 0)(
        box, x
    )
    assert_close(stacked(result), 5 * values)
    with pytest.raises(RuntimeError, match="only in a remote function"):
        _ = box.value


def test_a_failure_beside_a_users_collective_hangs_nothing(procs):
    @remote(propagate=lambda x, *rest: x + 0)
    def add_up(x, group, bad=-1):
        assert dist.get_rank() != bad, "a bad rank"
        dist.all_reduce(total := x.clone(), group=group)
        return total

    x, values = ranked(procs, 2)
    group = x.mesh.process_group("gpus")
    with pytest.raises(RemoteException, match="a bad rank"):
        inspect(add_up(x, group, 3))
    with pytest.raises(RemoteException, match="a bad sample"):
        inspect(add_up(fail_on(x, rank=1), group))
    assert_close(inspect(add_up(x, group), hosts=1, gpus=0), values[2:].sum(0))


def test_a_rank_may_fail_just_as_a_users_group_has_formed(procs):
    @remote(propagate=lambda x, group: x + 0)
    def add_up(x, group):
        assert group.rank() == 0, "a bad rank"
        dist.all_reduce(total := x.clone(), group=group)
        return total

    x, _ = ranked(procs, 2)
    for _ in range(40):
        with pytest.raises(RemoteException, match="a bad rank"):
            monarch.fetch_shard(add_up(x, RemoteProcessGroup(x.mesh, ("gpus",)))).get(PATIENCE_S)


def test_a_kernel_gets_a_gradient_and_each_proc_its_own_seed(procs):
    cube = remote(lambda x: x**3, propagate=torch.empty_like)

    @monarch.grad_function
    def cubed(x):
        return cube(x), lambda gradient: 3 * gradient * x.detach() ** 2

    x, values = ranked(procs, 2)
    cubed(x.requires_grad_()).sum().backward()
    assert_close(stacked(x.grad), 3 * values**2)
    with procs.activate():
        set_manual_seed_remote(10, procs.rank_tensor("gpus"))
        drawn = torch.rand(2)
    assert_close(stacked(drawn)[3], torch.rand(2, generator=torch.Generator().manual_seed(11)))


def layer_classes():
    class Layer(Actor):
        def __init__(self, weight):
            self.weight = weight.clone()

        @endpoint(propagate=lambda x: x * x)
        def forward(self, x):
            assert x[0] > 0, "not positive"
            return x * self.weight

        @endpoint
        def double(self, x):
            time.sleep(0.05)
            return x.mul_(2).tolist()

        @endpoint(propagate="inspect")
        def update(self, change):
            self.weight += change

    class AsyncLayer(Actor):
        __init__ = Layer.__init__

        @concurrent_endpoint(propagate=lambda x: x * x)
        async def forward(self, x):
            assert x[0] > 0, "not positive"
            return x * self.weight

        @concurrent_endpoint
        async def double(self, x):
            await asyncio.sleep(0.05)
            return x.mul_(2).tolist()

        @endpoint(propagate="inspect")
        async def update(self, change):
            self.weight += change

    return Layer, AsyncLayer


@pytest.mark.parametrize("Layer", layer_classes())
def test_an_endpoint_has_its_place_among_the_operations(procs, Layer):
    x, values = ranked(procs, 2)
    layers = procs.spawn("layers", Layer, x)
    doubled = layers.double.call(x)
    x.add_(1)
    layers.update.broadcast(x)
    layers.update.rref(1)
    assert_close(stacked(layers.forward.rref(x)), (2 * values + 1) * (3 * values + 2))
    assert doubled.get().values() == (2 * values).tolist()
    assert (
        layers.slice(hosts=1, gpus=1).double.call_one(x + 0).get() == (4 * values[3] + 2).tolist()
    )

    with pytest.raises(RemoteException, match="not positive"):
        inspect(layers.forward.rref(-x))
    with pytest.raises(ActorError, match="a bad sample"):
        layers.slice(hosts=0).double.call(fail_on(x, rank=3)).get()
    layers.update.broadcast(fail_on(x, rank=3))
    with pytest.raises(NotImplementedError, match="propagate"):
        layers.double.rref(x)
    with pytest.raises(ValueError, match="not on the proc mesh"):
        layers.double.call(ranked(procs.slice(hosts=0), 2)[0])

    layers.stop().get()
    with pytest.raises(SupervisionError):
        layers.double.call(x).get()
    assert_close(monarch.fetch_shard(x).get(PATIENCE_S), 2 * values[0] + 1)


def training(wrap, optimizer=torch.optim.AdamW, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.Dropout(), nn.Linear(4, 1))
    update = optimizer(model.parameters(), **{"lr": 0.01, "fused": True} | options)

    @wrap
    def step(x, learns=True):
        loss = model(x).square().mean()
        loss.backward()
        if learns:
            for parameter in model.parameters():
                parameter.grad.reduce_("gpus", "avg")
            update.step()
        return {"loss": loss.detach(), "rows": len(x)}

    return model, update, step


@pytest.mark.filterwarnings("ignore:this step is not replayed")  # for the rare shape
def test_a_replay_equals_the_step_through_changes_of_shapes_and_settings(procs):
    def run(wrap):
        model, update, step = training(wrap)
        losses = []
        for index in range(60):
            x = ranked(procs, 5 if index % 10 else 2, 3)[0] / (index + 1)
            update.param_groups[0]["lr"] = 0.01 if index < 20 else 0.02
            model.train(not 30 <= index < 40)
            if index != 55:  # which adds up two steps' gradients
                update.zero_grad()
            losses.append(step(x))
        return step, inspect([losses, [(p, p.grad) for p in model.parameters()]], hosts=1, gpus=1)

    with procs.activate():
        (step, results), (_, expected) = run(replayed), run(lambda function: function)
    assert_close(results, expected, rtol=0, atol=0)
    assert step.replays > 30


def test_a_replay_follows_the_variables_that_it_names(procs):
    x, values = ranked(procs, 2)
    factor, other = 2.0, x
    step = replayed(lambda given: given * factor + other)
    for factor, other in [(2.0, x)] * 4 + [(3.0, x)] * 4 + [(3.0, -x)] * 4:
        assert_close(stacked(step(x)), stacked(x * factor + other))
    assert step.replays == 6
    assert_close(stacked(step(x + 1)), 2 * values + 3)
    with pytest.raises(RemoteException, match="a bad sample"):
        inspect(step(fail_on(x, rank=2)))
    assert_close(stacked(step(x)), 2 * values)


@pytest.mark.slow
def test_what_a_replay_would_get_wrong_is_run_as_it_is_or_refused(procs):
    x, values = ranked(procs, 2, 3)
    history, state = [], {"total": x}

    @replayed
    def accumulate(x):
        state["total"] = state["total"] + x

    remember = replayed(lambda x: history.append(x + 1))
    for step in accumulate, remember:
        with pytest.warns(UserWarning, match="not replayed"):
            for _ in range(9):
                step(x)
    assert len(history) == 9
    assert_close(stacked(state["total"]), 10 * values)
    with procs.activate():
        _, update, step = training(replayed, fused=False)
        with pytest.raises(NotImplementedError, match="fused=True"):
            step(x)
        with pytest.raises(NotImplementedError, match="scheduler"):
            scheduler = torch.optim.lr_scheduler.StepLR(update, 10)
            replayed(lambda: scheduler.step())()
        assert_close(inspect(replicate(values) + 1), values + 1)


@pytest.mark.parametrize("function", [torch.neg, lambda x: x[1:], lambda x: x.as_strided([2], [1])])
def test_a_replay_takes_views_from_any_place(procs, function):
    x, values = ranked(procs, 3, 4)
    step = replayed(function)
    for row in 1, 1, 1, 1, 2:
        result = step(x[row]).as_strided([2], [1])
        assert_close(inspect(result), function(values[0, row]).as_strided([2], [1]))
    assert step.replays == (3 if function is torch.neg else 2)


def test_a_backward_pass_through_a_remote_function_raises(procs):
    x = ranked(procs, 2)[0].requires_grad_()
    with pytest.raises(RuntimeError, match="has no gradient"):
        (remote(lambda x: x * 2)(x) + x).sum().backward()


class Keeper(Actor):
    def __init__(self):
        self.own = torch.zeros(2)

    @endpoint(propagate=lambda: torch.empty(2))
    def get(self):
        return self.own

    @endpoint
    def bump(self):
        self.own += 1

    @endpoint
    def spoil(self, x):
        x.zero_()
        raise ValueError("half way")


def test_an_rref_is_a_copy(procs):
    keeper = procs.spawn("keeper", Keeper)
    got = keeper.get.rref()
    inspect(got)
    keeper.bump.call().get()
    assert inspect(got).tolist() == [0, 0]


def test_an_error_taints_what_was_changed_without_a_declaration(procs):
    (x, _), (y, _), (untouched, values) = (ranked(procs, 2) for _ in range(3))
    remote(lambda x, _: x.zero_() + 1 / 0, propagate="inspect")(x, untouched)
    with pytest.raises(ActorError):
        procs.spawn("keeper", Keeper).spoil.call(y).get()
    for spoiled in x, y:
        with pytest.raises(RemoteException):
            inspect(spoiled)
    assert_close(stacked(untouched), values)


SCALE = 1.0


class Scaled(nn.Module):
    def forward(self, x):
        return x * SCALE


def test_a_replay_follows_state_that_is_far_from_it(procs, monkeypatch):
    class Settings:
        scale = 1.0

    @dataclasses.dataclass(slots=True)
    class Slotted:
        scale: float = 1.0

    slotted, array, queue, module = Slotted(), np.ones(1), collections.deque([1.0]), Scaled()
    nested, inner_scale = {"train": {"loss": {"scale": 1.0}}}, [1.0]
    inner = replayed(lambda x: x * inner_scale[0])

    @replayed
    def step(x):
        far = Settings.scale * slotted.scale * nested["train"]["loss"]["scale"]
        return inner(module(x)) * far * float(array[0]) * queue[0]

    changes = [
        lambda: None,
        lambda: setattr(Settings, "scale", 2.0),
        lambda: setattr(slotted, "scale", 2.0),
        lambda: nested["train"]["loss"].update(scale=2.0),
        lambda: array.fill(2),
        lambda: queue.appendleft(2.0),
        lambda: inner_scale.insert(0, 2.0),
        lambda: monkeypatch.setitem(globals(), "SCALE", 2.0),
    ]
    with procs.activate():
        one = torch.ones(())
    for power, change in enumerate(changes):
        change()
        assert [step(one).item() for _ in range(4)] == [2**power] * 4
    assert step.replays >= len(changes)


@pytest.mark.parametrize(
    "make",
    [
        lambda: random.Random(0).random,
        lambda: np.random.default_rng(0).random,
        lambda: functools.partial(next, itertools.count()),
    ],
)
def test_a_step_that_draws_from_its_own_source_is_not_replayed(procs, make):
    draw, same = make(), make()
    step = replayed(lambda x: x * (draw() > 0.1))
    with procs.activate(), pytest.warns(UserWarning, match="not replayed"):
        assert [step(torch.ones(())).item() for _ in range(30)] == [same() > 0.1 for _ in range(30)]


def test_a_replay_notices_a_new_hook_on_a_weight(procs):
    with procs.activate():
        weight, x = torch.ones((), requires_grad=True), torch.ones(())
    step = replayed(lambda x: torch.autograd.grad(weight * x, weight)[0])
    assert [step(x).item() for _ in range(4)] == [1] * 4 and step.replays
    weight.register_hook(lambda gradient: gradient * 3)
    assert step(x).item() == 3
