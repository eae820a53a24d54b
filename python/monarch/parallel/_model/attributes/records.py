"""This module walks the objects that a model's attributes lead to, and copies the mutable ones.

A record holds a shallow copy of one object's contents, and can put them back in place. So an object
that several modules share, such as a config, stays shared.
"""

import ast
import collections
import contextlib
import copy
import functools
import itertools
import operator
import random
import types
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, TypeVar

import numpy
import torch
from torch import Tensor, nn

from monarch._base.errors import UsageError
from monarch._native import mix_seed
from monarch._torch.modules import (
    CALL_OVERRIDE,
    FORWARD_HOOK_REGISTRIES,
    buffer_dict,
    script_attributes,
    set_script_attribute,
)
from monarch._training.equality import CODE_TYPES, GENERATOR_TYPES, HANDLE_PACKAGES, are_equal
from monarch._training.rng import seed_generator, state_of
from monarch._training.tensor_tree import fingerprint
from monarch._training.variables import UNSET, Variable, VariableFinder
from monarch.parallel._deferred_init.recorder import DeferredTensor

_T = TypeVar("_T")

_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device})
#: These attributes are never recorded: torch's own, those that a plan wraps, and the flag by which
#: Transformers knows that it has installed its hooks, since those hooks stay in place.
_NOT_PLAIN = frozenset(
    {*vars(nn.Module()), "forward", CALL_OVERRIDE, "_output_capturing_hooks_installed"}
    - {"training"}
)

_FOREIGN_HOOKS = "monarch.", "torch.distributed.", "transformers.utils.output_capturing."


#: A path is a module's name, followed by the keys that lead from that module to an object.
Path = tuple[Any, ...]
#: This begins the path of a variable outside the modules, and that of the loss. No module's name
#: can begin with a dot.
VARIABLES = ".variables"
LOSS_PATH = VARIABLES, "loss"


class ContentsRecord:
    """A record refers to one mutable object, its `subject`, and keeps the contents that it had.

    This base class serves lists, deques and bytearrays.
    """

    def __init__(self, subject: Any) -> None:
        self.subject = subject
        self.saved = self.contents()

    def contents(self) -> Any:
        """Returns a shallow copy of the present contents."""
        return list(self.subject)

    def put(self, contents: Any) -> None:
        """Overwrites the contents, in place."""
        self.subject.clear()
        self.subject.extend(contents)

    def has_changed(self) -> bool:
        return not _are_identical(self.subject, self.saved)

    def members(self) -> Iterable[tuple[Any, Any]]:
        """Returns the saved members that may be mutable themselves, each with its key."""
        return () if _ATOMS.issuperset(map(type, self.saved)) else enumerate(self.saved)


class _TupleRecord(ContentsRecord):
    """A tuple never changes, but its members may."""

    def has_changed(self) -> bool:
        return False


class _SetRecord(ContentsRecord):
    """This records a set. Its members are hashable, so the walk does not look into them."""

    def put(self, contents: Any) -> None:
        self.subject.clear()
        self.subject.update(contents)

    def members(self) -> Iterable[tuple[Any, Any]]:
        return ()


class DictRecord(ContentsRecord):
    """This records a dict. In a path, an item whose key is no plain value goes by its position."""

    def contents(self) -> Any:
        return dict(self.subject)

    def put(self, contents: Any) -> None:
        self.subject.clear()
        for key, value in contents.items():
            self.subject[key] = value

    def has_changed(self) -> bool:
        now, saved = self.subject, self.saved
        return not (_are_identical(now, saved) and _are_identical(now.values(), saved.values()))

    def members(self) -> Iterable[tuple[Any, Any]]:
        if _ATOMS.issuperset(map(type, self.saved.values())):
            return ()
        numbered = enumerate(self.saved.items())
        return ((key if type(key) in _ATOMS else n, value) for n, (key, value) in numbered)


class ObjectRecord(DictRecord):
    """This records an object's `__dict__`, whose entries can be edited one by one."""

    def contents(self) -> Any:
        return vars(self.subject).copy()

    def put(self, contents: Any) -> None:
        self.edit(contents, self.contents().keys() - contents.keys())

    def edit(self, values: dict[str, Any], deleted: Iterable[str]) -> None:
        vars(self.subject).update(values)
        for key in deleted:
            vars(self.subject).pop(key, None)

    def has_changed(self) -> bool:
        now, saved = self.contents(), self.saved
        return now.keys() != saved.keys() or not _are_identical(now.values(), saved.values())


class _Count(str):
    """This text stands for an `itertools.count`, which cannot be set back and so is made anew."""

    __slots__ = ()

    def rebuild(self) -> Iterator[Any]:
        return itertools.count(*ast.literal_eval(f"[{self.removeprefix('count(')[:-1]}]"))


# Records compare by identity, so equal texts must be the same object.
_count_of = functools.lru_cache(1024)(_Count)


class ModuleRecord(ObjectRecord):
    """This records a module's plain attributes, and the user's forward hooks.

    Hooks count because a model may add one in its first call, and set a flag to say so. The key of
    a hook is a pair: the name of its registry, and the id of its handle.
    """

    def contents(self) -> Any:
        own = vars(self.subject)
        found: dict[Any, Any] = {key: each for key, each in own.items() if key not in _NOT_PLAIN}
        if itertools.count in map(type, found.values()):
            found |= {k: _count_of(repr(v)) for k, v in found.items() if type(v) is itertools.count}
        for registry, with_kwargs in FORWARD_HOOK_REGISTRIES.items():
            if not own.get(registry):
                continue
            for handle_id, hook in own[registry].items():
                defining_module = getattr(getattr(hook, "func", hook), "__module__", None)
                if not f"{defining_module}.".startswith(_FOREIGN_HOOKS):
                    found[registry, handle_id] = hook
                    if handle_id in own[with_kwargs]:
                        found[with_kwargs, handle_id] = True
        return found

    def members(self) -> Iterable[tuple[Any, Any]]:
        """In a path a hook goes by its position, since its handle's id differs between models."""
        positions: dict[str, int] = {}
        for key, value in self.saved.items():
            if type(value) in _ATOMS:
                continue
            if isinstance(key, tuple):
                registry = key[0]
                positions[registry] = positions.get(registry, -1) + 1
                key = registry, positions[registry]
            yield key, value

    def edit(self, values: dict[Any, Any], deleted: Iterable[Any]) -> None:
        def locate(key: Any) -> tuple[dict[Any, Any], Any]:
            own = vars(self.subject)
            return (own[key[0]], key[1]) if isinstance(key, tuple) else (own, key)

        for key, value in values.items():
            holder, key = locate(key)
            holder[key] = value.rebuild() if isinstance(value, _Count) else value
        for holder, key in map(locate, deleted):
            holder.pop(key, None)


class VariableRecord(ObjectRecord):
    """This records a global, a class's attribute or a closure's variable."""

    def contents(self) -> Any:
        value = self.subject.get()
        if type(value) is itertools.count:
            value = _count_of(repr(value))
        return {} if value is UNSET else {self.subject.name: value}

    def edit(self, values: dict[str, Any], deleted: Iterable[str]) -> None:
        value = values.get(self.subject.name, UNSET)
        self.subject.set(value.rebuild() if isinstance(value, _Count) else value)


class _SlotsRecord(ObjectRecord):
    """This records the attributes that an object keeps in `__slots__`."""

    def contents(self) -> Any:
        names = _slots_of(type(self.subject))
        return {name: getattr(self.subject, name) for name in names if hasattr(self.subject, name)}

    def edit(self, values: dict[str, Any], deleted: Iterable[str]) -> None:
        for key, value in values.items():
            object.__setattr__(self.subject, key, value)
        for key in deleted:
            object.__delattr__(self.subject, key)


class TensorRecord(ContentsRecord):
    """This records a tensor's values. Its version would not show a change through `.data`."""

    def contents(self) -> Any:
        return self.subject.detach().clone()

    def put(self, contents: Any) -> None:
        own = self.subject.data
        if (own.shape, own.dtype) == (contents.shape, contents.dtype):
            own.copy_(contents)
        else:
            self.subject.data = contents.to(own.device, copy=True)

    def has_changed(self) -> bool:
        return not are_equal(self.subject, self.saved)

    def members(self) -> Iterable[tuple[Any, Any]]:
        return ()


class _ArrayRecord(TensorRecord):
    """This records the values of a NumPy array."""

    def contents(self) -> Any:
        return self.subject.copy()

    def put(self, contents: Any) -> None:
        self.subject[...] = contents


class _ScriptRecord(TensorRecord):
    """This records a TorchScript module's attributes by value, since each read copies them."""

    def contents(self) -> Any:
        return copy.deepcopy(script_attributes(self.subject))

    def put(self, contents: Any) -> None:
        for name, value in contents.items():
            set_script_attribute(self.subject, name, copy.deepcopy(value))

    def has_changed(self) -> bool:
        return not are_equal(script_attributes(self.subject), self.saved)


class GeneratorRecord(TensorRecord):
    """This records the state of a random generator.

    Restoring a snapshot never sets it back, or else all micro-batches would draw the same numbers.
    """

    def contents(self) -> Any:
        return state_of(self.subject)

    def put(self, contents: Any) -> None:
        if isinstance(self.subject, numpy.random.Generator):
            self.subject.bit_generator.state = contents
        elif isinstance(self.subject, random.Random):
            self.subject.setstate(contents)
        else:
            self.subject.set_state(contents)

    def branch(self, number: int) -> None:
        """Switches to another stream, which depends on the present state and on `number`."""
        seed_generator(self.subject, mix_seed(fingerprint(self.contents()), number))

    def has_changed(self) -> bool:
        return not are_equal(self.contents(), self.saved)


def _are_identical(one: Collection[Any], other: Collection[Any]) -> bool:
    return len(one) == len(other) and all(map(operator.is_, one, other))


def _cached_by_class(function: Callable[[Any], _T]) -> Callable[[Any], _T]:
    return functools.lru_cache(1024)(function)


@_cached_by_class
def _slots_of(kind: Any) -> list[str]:
    return [
        name
        for base in kind.__mro__
        for name, each in vars(base).items()
        if isinstance(each, types.MemberDescriptorType) and hasattr(base, "__slots__")
    ]


@_cached_by_class
def _kinds_of(kind: Any) -> tuple[type[ContentsRecord], ...]:
    """Returns the kinds of record that an object of this class needs."""
    if issubclass(kind, GENERATOR_TYPES):
        return () if issubclass(kind, random.SystemRandom) else (GeneratorRecord,)
    if kind is Variable:
        return (VariableRecord,)
    if issubclass(kind, nn.Module):
        is_script = issubclass(kind, torch.jit.ScriptModule)
        return (ModuleRecord, _ScriptRecord) if is_script else (ModuleRecord,)
    if issubclass(kind, Tensor):
        return (TensorRecord,) if kind is Tensor else ()
    if issubclass(kind, CODE_TYPES) or f"{kind.__module__}.".startswith(HANDLE_PACKAGES):
        return ()
    found: list[type[ContentsRecord]] = []
    if issubclass(kind, dict):
        found.append(DictRecord)
    elif issubclass(kind, list | collections.deque | bytearray):
        found.append(ContentsRecord)
    elif issubclass(kind, tuple):
        found.append(_TupleRecord)
    elif issubclass(kind, set):
        found.append(_SetRecord)
    elif kind is numpy.ndarray:
        found.append(_ArrayRecord)
    if kind.__dictoffset__:
        found.append(ObjectRecord)
    return (*found, _SlotsRecord) if _slots_of(kind) else tuple(found)


def container_records(value: Any) -> list[ContentsRecord]:
    """Returns a record of a dict, a list or a set, and none of anything else."""
    is_container = issubclass(type(value), dict | list | set)
    return [kind(value) for kind in _kinds_of(type(value))] if is_container else []


Walked = Iterator[tuple[Path, Any, list[ContentsRecord]]]


def walk_model(model: nn.Module, loss: Any = None, only_variables: bool = False) -> Walked:
    """Walks from each module of the model, and from the loss, whose buffers count as attributes."""
    roots: list[tuple[Path, Any]] = [((name,), each) for name, each in model.named_modules()]
    if isinstance(loss, nn.Module):
        loss = tuple((each, buffer_dict(each)) for each in loss.modules())
    return walk(roots if loss is None else [*roots, (LOSS_PATH, loss)], only_variables)


def walk(roots: Iterable[tuple[Path, Any]], only_variables: bool = False) -> Walked:
    """Yields each object that the roots lead to once, with its first path and its records.

    It goes on through the variables that the code of those objects uses. With `only_variables` it
    yields only what is under those, and computes no deferred tensor.
    """
    queue = [*roots]
    seen = {id(each) for _, each in queue}
    finder = VariableFinder()
    scopes: collections.Counter[Any] = collections.Counter()
    for path, subject in queue:
        own, is_wanted = subject, path[0] == VARIABLES or not only_variables
        if not is_wanted and issubclass(type(subject), Tensor | numpy.ndarray):
            continue
        # A partition replaces deferred tensors that are attributes, but not those in containers.
        if type(subject) is DeferredTensor and not only_variables:
            with contextlib.suppress(UsageError):
                own = subject.materialized()
        kinds = _kinds_of(type(own))
        if type(own) is Tensor and (own.grad_fn or own.is_meta or own.layout != torch.strided):
            kinds = ()
        records = [kind(own) for kind in kinds]
        if is_wanted:
            yield path, subject, records
        for variable in finder.add(subject, path):
            # Functions that came by value in two pickles have two dicts of globals with one name.
            label = variable.scope, variable.name
            scopes[label] += 1
            queue.append(((VARIABLES, (*label, scopes[label])), variable))
        for record in records:
            for key, member in record.members():
                if type(member) not in _ATOMS and id(member) not in seen:
                    seen.add(id(member))
                    queue.append(((*path, key), member))
