"""All that an object's own state_dict holds comes back, to its rank and through its own code."""

import shutil
import sys
from pathlib import Path

import cloudpickle
import pytest
import replicas
import torch
import torch.distributed as dist
from replicas import BATCH, MICRO, X, assert_all_equal, build, loss_of, once, run
from torch import nn
from torch.distributed.tensor import DTensor, Partial
from torch.testing import assert_close

from monarch import ft
from monarch.ft._rank.state.replicated import ReplicatedState

cloudpickle.register_pickle_by_value(sys.modules[__name__])


class Particular(torch.optim.SGD):
    """Its rate depends on state that is no parameter's, on nested state and on its own entry."""

    calls = 0

    def step(self):
        self.calls += 1
        self.state["total"] = self.state.get("total", 0) + 1
        own = self.state[self.param_groups[0]["params"][0]]
        own["kind"] = own.get("kind", "") + "a"
        own["history"] = [own.get("history", [torch.ones((), dtype=torch.int8)])[0] ^ 1]
        counts = self.calls, self.state["total"], len(own["kind"]), own["history"][0].item()
        self.param_groups[0]["lr"] = 0.5 / sum(counts)
        super().step()

    def state_dict(self):
        return super().state_dict() | {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state.pop("calls")
        super().load_state_dict(state)


class Stateful(nn.Sequential):
    """Its output depends on extra state, on a buffer that grows, on a plain attribute, and on a
    tensor that a load hook works out from the state."""

    def __init__(self):
        super().__init__(*build())
        self.rounds, self.temperature = {"done": 0}, 1.0
        self.register_buffer("marks", torch.ones(1))
        self.derived = [1.0]
        self.written, self.replaced = torch.zeros(1), None
        self.register_load_state_dict_post_hook(lambda module, _: module.derive())

    def derive(self):
        self.derived[0] = 1 / len(self.marks)

    def advance(self):
        self.rounds["done"] += 1
        self.temperature *= 0.9
        self.written += 0.01
        self.replaced = self.written * 2 + (self.replaced or 0)
        self.marks = torch.ones(len(self.marks) + 1)
        self.derive()

    def forward(self, rows):
        shift = self.derived[0] + self.rounds["done"] / 9 + self.written + (self.replaced or 0)
        return super().forward(rows) * self.temperature + shift

    def get_extra_state(self):
        return self.rounds

    def set_extra_state(self, state):
        self.rounds = state


def particular(total, at=None, **options):
    def train(replica):
        model = Stateful()
        optimizer = Particular(model.parameters(), momentum=0.5)
        for step in replica.steps(total, BATCH, MICRO, model=model, optimizer=optimizer, **options):
            for part in step.parts:
                (loss_of(model, part.samples) * part.weight).backward()
            if step.commit():
                optimizer.step()
                model.advance()
            if at:
                at("bottom", replica, step)
        return list(model.parameters())

    return train


def particular_alone(total):
    model = Stateful()
    optimizer = Particular(model.parameters(), momentum=0.5)
    for index in range(total):
        optimizer.zero_grad()
        loss_of(model, range(index * BATCH, (index + 1) * BATCH)).backward()
        optimizer.step()
        model.advance()
    return list(model.parameters())


@pytest.mark.slow
def test_objects_own_state_survives_healing_and_a_checkpoint(tmp_path):
    for total, deaths in (8, 1), (12, 0):
        train = particular(total, once(tmp_path, "bottom", 0, 3))
        result = run(train, 2, checkpoint_dir=tmp_path / "run")
        assert [failure.kind for failure in result.failures] == ["died"] * deaths
        assert_all_equal(result.values, particular_alone(total))


def test_objects_own_state_goes_back_with_a_round(tmp_path):
    def spoil(point, replica, step):
        if step.index == 3 and replicas.first_time(tmp_path / "spoilt"):
            replica._loop._loop_context.state.parameters["0.bias"].data.fill_(torch.nan)

    result = run(particular(9, spoil, sync=ft.LocalSGD(3)), 1)
    assert [failure.kind for failure in result.failures] == ["non_finite"]
    assert_all_equal(result.values, particular_alone(9))


def test_a_compiled_model_s_own_load_hooks_run():
    calls, compiled = [], torch.compile(build(), backend="eager")
    compiled.register_load_state_dict_post_hook(lambda *_: calls.append("hook"))
    cpu, source = torch.device("cpu"), build(seed=1)
    state = ReplicatedState({"model": compiled}, cpu)
    state.restore(ReplicatedState({"model": source}, cpu).snapshot())
    state.restore(state.snapshot())
    assert calls == ["hook", "hook"]
    assert_close(list(compiled.parameters()), list(source.parameters()))


def test_a_step_that_is_tried_again_counts_once_for_a_scheduler_and_for_extra_state(tmp_path):
    class Counting(nn.Sequential):
        steps = torch.tensor(0)

        def get_extra_state(self):
            return self.steps

        def set_extra_state(self, state):
            self.steps = state

    def train(replica):
        state = replicas.with_optimizer(model := Counting(*build()))
        for step in replica.steps(8, BATCH, **state):
            for part in step.parts:
                model.steps = model.steps + 1
                (loss_of(model, part.samples) * part.weight).backward()
            once(tmp_path, "before commit", 1, 3)("before commit", replica, step)
            step.commit()
            replicas.update(**state)
        return model.state_dict()

    result = run(train, 2)
    assert_all_equal(result.values, replicas.alone(8) | {"_extra_state": torch.tensor(8)})


def test_a_grad_scaler_skips_overflows_as_in_one_process(tmp_path):
    def make():
        model = build().float()
        scaler = torch.amp.GradScaler("cpu", growth_interval=3)
        return model, torch.optim.SGD(model.parameters(), lr=1e-3), scaler

    def backward(model, scaler, samples, weight):
        overflow = torch.inf if {13, 50} & {*samples} else 1
        scaler.scale(overflow * model(X[list(samples)].float()).mean() * weight).backward()

    def train(replica):
        model, optimizer, scaler = make()
        for step in replica.steps(30, 4, model=model, optimizer=optimizer, scaler=scaler):
            for part in step.parts:
                backward(model, scaler, part.samples, part.weight)
            once(tmp_path, "before commit", 0, 9)("before commit", replica, step)
            if step.commit():
                scaler.step(optimizer)
                scaler.update()
        return model.state_dict(), scaler.get_scale()

    model, optimizer, scaler = make()
    for index in range(30):
        optimizer.zero_grad()
        backward(model, scaler, range(4 * index, 4 * index + 4), 1)
        scaler.step(optimizer)
        scaler.update()
    result = run(train, 2)
    assert [failure.kind for failure in result.failures] == ["died"]
    assert_close(result.values, [(model.state_dict(), scaler.get_scale())] * 2)


class Tally:
    """Each rank's own, in a tensor, a list and a DTensor that is yet to be summed."""

    def __init__(self):
        self.values = {"sum": torch.zeros(()), "seen": []}

    def add(self, replica, samples):
        self.values["sum"] += replica.rank + 1
        self.values["seen"] += samples
        own = torch.tensor([float(len(self.values["seen"]) + replica.rank)])
        self.values["count"] = DTensor.from_local(own, replica.device_mesh, [Partial()])

    def state_dict(self):
        return self.values

    def load_state_dict(self, state):
        self.values = state


class ByShard(torch.optim.Optimizer):
    """Its momentum is a plain, flat tensor for each rank's shard."""

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            own, gradient = self.state[parameter], parameter.grad.to_local()
            own["momentum"] = own.get("momentum", 0) * 0.9 + gradient.flatten()
            parameter.to_local().sub_(own["momentum"].view_as(gradient), alpha=0.1)


def by_rank(total):
    def train(replica):
        model = nn.Sequential(nn.Linear(6, 5), nn.BatchNorm1d(5), nn.Linear(5, 6)).double()
        for parameter in model.parameters():
            nn.init.normal_(parameter, generator=torch.Generator().manual_seed(0))
        replicas.split(model, replica, "fsdp")
        optimizer, tally = ByShard(model.parameters(), {}), Tally()
        for step in replica.steps(total, 8, model=model, optimizer=optimizer, tally=tally):
            for part in step.parts:
                (loss_of(model, part.samples) * part.weight).backward()
            if step.commit():
                optimizer.step()
                tally.add(replica, [replica.rank] * (replica.rank + 1))
        own = tally.values | {"count": tally.values["count"].full_tensor()}
        dist.all_gather_object(everyones := [None] * 2, (own, dict(model.named_buffers())))
        return model.state_dict(), everyones

    return train


@pytest.mark.slow
def test_state_that_differs_by_rank_comes_back_to_its_rank_or_is_refused(tmp_path):
    stored = Path(__file__).parents[1] / "stored" / "checkpoint-format-2"
    options = {"per_host": {"gpus": 2}, "checkpoint_dir": shutil.copytree(stored, tmp_path / "a")}
    assert run(by_rank(4), 1, **options).steps == 4
    resumed = run(by_rank(6), 1, **options).values
    assert_all_equal(resumed, run(by_rank(6), 1, per_host={"gpus": 2}).values[0])
    with pytest.raises(ft.TrainingError, match=r"differs by rank, such as \['model.1.running_mean"):
        run(by_rank(8), 1, **options | {"per_host": None})


class Factored(torch.optim.Optimizer):
    """As Adafactor does, it keeps a number for each row, which is a DTensor of another shape."""

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            own, rows = self.state[parameter], parameter.grad.square()
            rows = rows.mean(1, keepdim=True) if rows.dim() > 1 else rows
            own["rows"] = own.get("rows", 1e-3) * 0.9 + rows
            parameter.sub_(parameter.grad / own["rows"].sqrt(), alpha=0.01)


@pytest.mark.slow
def test_factored_state_of_sharded_parameters_resumes(tmp_path):
    def factored(total, how):
        def train(replica):
            model = replicas.split(build(), replica, how)
            optimizer = Factored(model.parameters(), {})
            for step in replica.steps(total, BATCH, model=model, optimizer=optimizer):
                for part in step.parts:
                    (loss_of(model, part.samples) * part.weight).backward()
                if step.commit():
                    optimizer.step()
            return model.state_dict()

        return train

    model = build()
    optimizer = Factored(model.parameters(), {})
    for index in range(8):
        optimizer.zero_grad()
        loss_of(model, range(index * BATCH, (index + 1) * BATCH)).backward()
        optimizer.step()
    for total, ranks in (2, 1), (4, 2), (6, 2), (8, 1):
        train = factored(total, "fsdp" if ranks > 1 else "")
        result = run(train, 1, per_host={"gpus": ranks}, checkpoint_dir=tmp_path)
    assert_all_equal(result.values, model.state_dict())
