"""A model's plain attributes can be set back, and carried to a newly built model."""

import collections
import itertools
import pickle
import threading
from dataclasses import dataclass

import numpy
import torch
import transformers
from torch import nn

from monarch.parallel._model.attributes import AttributeBaseline, restore, snapshot

CPU = torch.device("cpu")


@dataclass(slots=True)
class Schedule:
    position: int = 0


class Busy(nn.Module):
    """Its call changes attributes in every way."""

    def __init__(self):
        super().__init__()
        self.inner, self.config = nn.Linear(2, 2), transformers.GPT2Config()
        self.inner.config, self.lock = self.config, threading.Lock()
        self.count, self.doomed, self.schedule = 0, "here", Schedule()
        self.nested = {"recent": collections.deque(maxlen=2), "pair": (torch.zeros(2), {1})}
        self.average, self.array = torch.ones(2), numpy.zeros(2)
        self.ticks = itertools.count(1, 2)
        self.noise = torch.Generator().manual_seed(0)

    def forward(self):
        self.count += next(self.ticks)
        self.config.n_layer += 1
        self.schedule.position += 1
        self.nested["recent"].append(self.count)
        self.nested["pair"][0].add_(1)
        self.nested["pair"][1].add(self.count + 1)
        self.average.data.mul_(0.5)
        self.array += 1
        self.added = [self.inner, self.inner.bias * 2]
        vars(self).pop("doomed", None)
        self.inner.eval()
        return torch.rand(1, generator=self.noise).item()

    def described(self):
        assert self.inner.config is self.config
        plain = self.count, self.config.n_layer, self.schedule, self.nested, self.inner.training
        return repr((plain, self.ticks, self.average, self.array, sorted(vars(self))))


def test_a_snapshot_undoes_calls_but_draws_no_random_number_twice():
    model = Busy()
    before, saved, draws = model.described(), snapshot(model), set()
    for _ in range(2):
        assert not draws or saved.has_changed()
        draws.add(model())
        restore(model, saved)
        assert model.described() == before
    assert len(draws) == 2


def test_a_hook_that_the_first_call_adds_goes_with_the_flag_that_says_so():
    class Hooking(nn.Identity):
        is_hooked = False

        def forward(self, x):
            if not self.is_hooked:
                self.is_hooked = True
                self.register_forward_hook(lambda *given: given[3] + 1, with_kwargs=True)
            return x

    old, new = Hooking(), Hooking()
    origin, before = AttributeBaseline(old), snapshot(old)
    old(0)
    after = snapshot(old)
    restore(old, before)
    old(0)
    assert old(0) == 1
    restore(old, after)
    AttributeBaseline(new).adopt(pickle.loads(pickle.dumps(origin.changes())), CPU)
    assert (old(0), new(0), new(0)) == (1, 1, 1)


def test_changes_reach_a_new_model_whose_shared_objects_stay_shared():
    old, new = Busy(), Busy()
    origin = AttributeBaseline(old)
    assert not origin.changes()
    old()
    old.late_lock = threading.Lock()
    changes = pickle.loads(pickle.dumps(origin.changes()))
    assert changes.unportable == ["late_lock"]
    del old.late_lock
    AttributeBaseline(new).adopt(changes, CPU)
    assert new.added[0] is new.inner
    assert new() == old()
    assert new.described() == old.described()


def test_a_baseline_names_what_has_been_edited_but_not_what_was_set_to_an_equal_value():
    model = Busy()
    origin = AttributeBaseline(model)
    assert origin.reaches(model.nested["recent"]) and not origin.reaches(Schedule())
    model.config.n_layer += 1
    model.nested["recent"].append(1)
    model.average = torch.ones(2)
    edited = origin.edited_objects()
    assert edited.keys() == {"model.config.n_layer", "model.nested.recent"}
    assert edited["model.config.n_layer"] is model.config
