"""Layers that count their calls outside their own attributes, in a module that procs import."""

import itertools

import torch
from torch import nn

calls = 0
counts = {"calls": 0}
_numbers = itertools.count()


def reset():
    global calls, _numbers
    calls = counts["calls"] = InClass.calls = Clock.time = Numbered.built = 0
    _numbers = itertools.count()
    InDefault.forward.__defaults__[0].clear()
    InClassTensor.total.zero_()


class Layer(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)

    def _save_to_state_dict(self, *arguments):
        """With this, a trainer's `state_dict` builds a whole model beside the one in use."""
        super()._save_to_state_dict(*arguments)

    def forward(self, x):
        return super().forward(x) + self.count() / 20


class InClass(Layer):
    calls = 0

    def count(self):
        type(self).calls += self.training
        return self.calls


class InClassTensor(Layer):
    total = torch.zeros(())

    def count(self):
        return self.total.add_(int(self.training)).clone()


def _count(step):
    global calls
    calls += step
    return calls


class InGlobal(Layer):
    def count(self):
        return _count(self.training)


class InGlobalDict(Layer):
    def count(self):
        counts["calls"] += self.training
        return counts["calls"]


class Clock:
    time = 0

    @classmethod
    def advance(cls, step):
        cls.time += step
        return cls.time


class InHelperClass(Layer):
    def __init__(self):
        super().__init__()
        self.clock = Clock()

    def count(self):
        return self.clock.advance(self.training)


class InClosure(Layer):
    def __init__(self):
        super().__init__()
        seen = 0

        def advance(step):
            nonlocal seen
            seen += step
            return seen

        self.advance = advance

    def count(self):
        return self.advance(self.training)


class InDefault(Layer):
    def forward(self, x, seen=[]):  # noqa: B006
        seen += [1] * self.training
        return nn.Linear.forward(self, x) + len(seen) / 20


class Numbered(Layer):
    """Each takes its number from how many have been built."""

    built = 0

    def __init__(self):
        super().__init__()
        Numbered.built += 1
        self.number = Numbered.built + next(_numbers)

    def count(self):
        return self.number


class _Scriptable(nn.Module):
    seen: list[int]

    def __init__(self):
        super().__init__()
        self.linear, self.calls, self.seen, self.decay = nn.Linear(4, 4), 0, [0], torch.ones(())

    def forward(self, x):
        if self.training:
            self.calls += 1
            self.seen.append(self.calls)
            self.decay.mul_(0.9)
        return self.linear(x) * self.decay.clone() + (self.calls + len(self.seen)) / 20


def scripted():
    return torch.jit.script(_Scriptable())


def sent_by_value():
    """Returns a class as a script defines it, with a counter in it and one in a closure."""
    seen = 0

    class InScript(Layer):
        calls = 0

        def count(self):
            nonlocal seen
            seen += self.training
            InScript.calls += self.training
            return seen + self.calls

    return InScript
