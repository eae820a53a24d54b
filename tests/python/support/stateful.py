"""Models and optimizers that keep state in their own ways."""

import collections

import torch
from models import Case
from torch import nn
from torch.nn import functional as F


class Shift:
    """A hook with state."""

    calls = 0

    def __call__(self, module, inputs, output):
        self.calls += module.training
        return output + self.calls / 50


class Warming(nn.Linear):
    """Its result depends on how often it has trained."""

    def __init__(self):
        super().__init__(4, 4)
        self.calls, self.history, self.decay = 0, [], torch.ones(())
        self.register_forward_hook(Shift())
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        if self.training:
            self.calls += 1
            self.history.append(self.calls)
            self.decay.mul_(0.9)
            self.seen += 1
        return super().forward(x) * self.decay + (self.calls + sum(self.history) + self.seen) / 50


class Derived(nn.Linear):
    """It saves its weight under another name, with a count, and derives a scale when it loads."""

    def __init__(self):
        super().__init__(4, 4)
        self.scale, self.loads = torch.ones(()), 0
        self.register_load_state_dict_post_hook(Derived.derive)

    def derive(self, keys):
        self.scale = self.weight.detach().norm()

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "kernel"] = destination.pop(prefix + "weight").t()
        destination[prefix + "loads"] = torch.tensor(self.loads)

    def _load_from_state_dict(self, state, prefix, metadata, *arguments):
        assert metadata["version"] == 1
        state[prefix + "weight"] = state.pop(prefix + "kernel").t()
        self.loads = int(state.pop(prefix + "loads")) + 1
        super()._load_from_state_dict(state, prefix, metadata, *arguments)

    def forward(self, x):
        return super().forward(x) * self.scale + self.loads


class Averaging(torch.optim.Optimizer):
    """With nested state, a key that is no parameter, and a count that it saves itself."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05})
        self.calls = 0

    @torch.no_grad()
    def step(self):
        self.calls += 1
        self.state["total"] = self.state.get("total", 0) + self.calls
        for each in self.param_groups[0]["params"]:
            fresh = {"kind": "mean", "past": {"recent": collections.deque(maxlen=2)}}
            own = self.state[each] = self.state[each] or fresh
            own["past"]["recent"].append(each.grad.clone())
            assert own["kind"] == "mean"
            rate = self.param_groups[0]["lr"] * self.calls / self.state["total"]
            each.sub_(sum(own["past"]["recent"]), alpha=rate)

    def state_dict(self):
        return super().state_dict() | {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]
        super().load_state_dict(state)


class Lookahead(torch.optim.Optimizer):
    """It wraps another, and saves its slow weights by their places. `turn` is in no state_dict."""

    def __init__(self, parameters):
        self.inner, self.turn = Averaging(parameters), 0
        super().__init__(self.inner.param_groups, {})
        self.param_groups = self.inner.param_groups
        self.slow = {each: each.detach().clone() for each in parameters}

    @torch.no_grad()
    def step(self):
        self.inner.step()
        self.turn ^= 1
        for each in () if self.turn else self.param_groups[0]["params"]:
            each.copy_(self.slow[each].lerp_(each, 0.5))

    def state_dict(self):
        slow = {(0, n): self.slow[each] for n, each in enumerate(self.param_groups[0]["params"])}
        return {"inner": self.inner.state_dict(), "slow": slow}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["inner"])
        self.param_groups = self.inner.param_groups
        self.slow = {
            each: state["slow"][0, n] for n, each in enumerate(self.param_groups[0]["params"])
        }


def picky_loss(output, y):
    if (y > 100).any():
        raise OverflowError("a bad target")
    return F.mse_loss(output, y)


def case_of(layer, optimizer=Lookahead):
    def batch(rows, length, generator):
        x = torch.randn(rows, 4, generator=generator)
        return x, x.flip(1)

    def build():
        return nn.Sequential(layer(), nn.Tanh(), layer())

    return Case(build, batch, {"loss": picky_loss, "optimizer": optimizer})


def spoilt(batch):
    """Only its last row makes the loss fail."""
    x, y = batch
    return x, y.index_fill(0, torch.tensor(len(y) - 1), 1000)


class Combined(torch.optim.Optimizer):
    def __init__(self, *optimizers):
        self.optimizers = optimizers
        super().__init__([group for each in optimizers for group in each.param_groups], {})

    def step(self, closure=None):
        for each in self.optimizers:
            each.step()

    def state_dict(self):
        return {"parts": [each.state_dict() for each in self.optimizers]}

    def load_state_dict(self, state):
        for each, part in zip(self.optimizers, state["parts"], strict=True):
            each.load_state_dict(part)
        self.param_groups = [group for each in self.optimizers for group in each.param_groups]
