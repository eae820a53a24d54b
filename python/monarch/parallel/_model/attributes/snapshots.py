"""This module takes snapshots of a model's plain attributes, and restores them in place."""

import itertools
import operator
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from monarch._torch.modules import child_dict
from monarch._torch.tensors import is_held_by_torch
from monarch.parallel._model.attributes.records import (
    ContentsRecord,
    DictRecord,
    GeneratorRecord,
    ModuleRecord,
    Path,
    TensorRecord,
    walk_model,
)


class Snapshot:
    """A snapshot holds the records of all mutable objects that a model's attributes lead to."""

    def __init__(self, model: nn.Module, records: list[ContentsRecord]) -> None:
        self.model, self.records = model, records
        modules = [each.subject for each in records if type(each) is ModuleRecord]
        self._others = [each for each in records if type(each) is not ModuleRecord]
        # A TorchScript module keeps its submodules, which never change, in something that is no
        # dict.
        children = (each for each in map(child_dict, modules) if isinstance(each, dict))
        self._dicts: list[Any] = [*map(vars, modules), *children]
        self._values = [*self._present_values()]

    def has_changed(self) -> bool:
        records = self._others if self._has_same_modules() else self.records
        return any(record.has_changed() for record in records)

    def is_current(self) -> bool:
        """Returns whether a new snapshot would be the same as this one."""
        return self._has_same_modules() and not any(each.has_changed() for each in self._others)

    def _has_same_modules(self) -> bool:
        """Compares the attributes of all modules in one pass, since each micro-batch asks."""
        is_as_long = sum(map(len, self._dicts)) == len(self._values)
        return is_as_long and all(map(operator.is_, self._present_values(), self._values))

    def _present_values(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(map(dict.values, self._dicts))


def snapshot(model: nn.Module, loss: Any = None) -> Snapshot:
    """Takes a snapshot. It copies plain tensors and arrays, and nothing else that is large."""
    return Snapshot(model, [each for *_, own in walk_model(model, loss) for each in own])


def generators_of(model: nn.Module) -> dict[Path, GeneratorRecord]:
    """Returns the random generators that the attributes lead to, each with its present state."""
    walked = walk_model(model)
    return {
        path: each for path, _, own in walked for each in own if isinstance(each, GeneratorRecord)
    }


def restore(model: nn.Module, earlier: Snapshot) -> None:
    """Undoes all changes to the attributes since `earlier`, which can be restored many times."""
    assert earlier.model is model
    changed = [r for r in earlier.records if not isinstance(r, GeneratorRecord) and r.has_changed()]
    # A tensor that a backward pass still needs keeps its values, and a copy takes its place.
    copies = {
        id(each.subject): each.saved.clone()
        for each in changed
        if type(each) is TensorRecord and is_held_by_torch(each.subject)
    }
    for record in changed:
        if id(record.subject) not in copies:
            record.put(record.saved)
    if not copies:
        return
    # A tensor inside a tuple cannot be replaced, so it is overwritten after all.
    irreplaceable = copies.keys() - _replace_in_containers(earlier.records, copies)
    for record in changed:
        if id(record.subject) in irreplaceable:
            record.put(record.saved)


def _replace_in_containers(records: list[ContentsRecord], copies: dict[int, Tensor]) -> set[int]:
    """Puts each copy in the place of the tensor with its id. Returns the ids that it has found."""
    replaced = set()
    for record in records:
        if not (isinstance(record, DictRecord) or type(record) is ContentsRecord):
            continue
        contents = record.saved.copy()
        keys = contents if isinstance(contents, dict) else range(len(contents))
        for key in keys:
            if id(contents[key]) in copies:
                replaced.add(id(contents[key]))
                contents[key] = copies[id(contents[key])]
                record.put(contents)
    return replaced
