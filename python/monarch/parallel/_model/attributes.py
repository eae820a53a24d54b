"""The plain attributes of a model's modules: all that is no parameter, buffer or submodule.

A snapshot holds a shallow copy of each mutable object that the attributes lead to, and restoring
puts the contents back in place, so objects that are shared, such as a config, stay so. An `Origin`
is the snapshot of a newly built model. What has changed since then can be pickled, and given to the
same model in another process.
"""

import ast
import collections
import contextlib
import enum
import functools
import itertools
import operator
import random
import types
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from monarch._base.errors import UsageError
from monarch._native import mix_seed
from monarch._training.tensor_tree import dumps, fingerprint, loads
from monarch.parallel._deferred_init.recorder import DeferredTensor
from monarch.parallel._model.wrapper_tensor import WrapperTensor

_T = TypeVar("_T")

_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device})
#: Torch's own, what a plan wraps, and Transformers' note of hooks, which stay where they are.
_NOT_PLAIN = frozenset(
    {*vars(nn.Module()), "forward", "_compiled_call_impl", "_output_capturing_hooks_installed"}
    - {"training"}
)
#: Their objects are handles to something else, and no state of a model.
_FOREIGN_PACKAGES = (
    *("monarch.", "torch.distributed.", "torch._dynamo.", "torch.fx.", "torch.jit."),
    *("logging.", "threading.", "queue.", "multiprocessing.", "concurrent.", "asyncio."),
)
_HOOKS = "_forward_hooks", "_forward_pre_hooks"
_FOREIGN_HOOKS = "monarch.", "torch.distributed.", "transformers.utils.output_capturing."
_CODE = type, types.ModuleType, types.FunctionType, types.MethodType, enum.Enum

#: A module's name, and the keys that lead from there to an object.
Path = tuple[Any, ...]


class _Record:
    """One mutable object, with what it held. This kind is a list, a deque or a bytearray."""

    def __init__(self, subject: Any) -> None:
        self.subject = subject
        self.held = self.contents()

    def contents(self) -> Any:
        return list(self.subject)

    def put(self, contents: Any) -> None:
        self.subject.clear()
        self.subject.extend(contents)

    def has_changed(self) -> bool:
        return not _are_same(self.subject, self.held)

    def members(self) -> Iterable[tuple[Any, Any]]:
        """Those that may be mutable, with their keys."""
        return () if _ATOMS.issuperset(map(type, self.held)) else enumerate(self.held)


class _Tuple(_Record):
    def has_changed(self) -> bool:
        return False


class _Set(_Record):
    def put(self, contents: Any) -> None:
        self.subject.clear()
        self.subject.update(contents)

    def members(self) -> Iterable[tuple[Any, Any]]:
        return ()


class _Dict(_Record):
    def contents(self) -> Any:
        return dict(self.subject)

    def put(self, contents: Any) -> None:
        self.subject.clear()
        for key, value in contents.items():
            self.subject[key] = value

    def has_changed(self) -> bool:
        now, held = self.subject, self.held
        return not (_are_same(now, held) and _are_same(now.values(), held.values()))

    def members(self) -> Iterable[tuple[Any, Any]]:
        if _ATOMS.issuperset(map(type, self.held.values())):
            return ()
        numbered = enumerate(self.held.items())
        return ((key if type(key) in _ATOMS else n, value) for n, (key, value) in numbered)


class _Object(_Dict):
    """Its attributes change one by one."""

    def contents(self) -> Any:
        return vars(self.subject).copy()

    def put(self, contents: Any) -> None:
        self.edit(contents, self.contents().keys() - contents.keys())

    def edit(self, values: dict[str, Any], deleted: Iterable[str]) -> None:
        vars(self.subject).update(values)
        for key in deleted:
            vars(self.subject).pop(key, None)

    def has_changed(self) -> bool:
        now, held = self.contents(), self.held
        return now.keys() != held.keys() or not _are_same(now.values(), held.values())


class _Count(str):
    """The text of an `itertools.count`, which cannot be set back, and so is made anew."""

    __slots__ = ()

    def anew(self) -> Iterator[Any]:
        return itertools.count(*ast.literal_eval(f"[{self.removeprefix('count(')[:-1]}]"))


_count_of = functools.lru_cache(1024)(_Count)  # so that equal ones are the same object


class _Module(_Object):
    """A model may add a hook in its first call and note that in a flag, so such hooks count too.
    Their keys are pairs of a registry's name and a handle's number."""

    def contents(self) -> Any:
        own = vars(self.subject)
        found: dict[Any, Any] = {key: each for key, each in own.items() if key not in _NOT_PLAIN}
        if itertools.count in map(type, found.values()):
            found |= {k: _count_of(repr(v)) for k, v in found.items() if type(v) is itertools.count}
        for name in _HOOKS:
            for number, hook in own[name].items() if own.get(name) else ():
                home = getattr(getattr(hook, "func", hook), "__module__", None)
                if not f"{home}.".startswith(_FOREIGN_HOOKS):
                    found[name, number] = hook
                    if number in own[f"{name}_with_kwargs"]:
                        found[f"{name}_with_kwargs", number] = True
        return found

    def members(self) -> Iterable[tuple[Any, Any]]:
        """A hook is known by its place in its registry, since its number differs between models."""
        places: dict[str, int] = {}
        for key, value in self.held.items():
            if type(value) in _ATOMS:
                continue
            if isinstance(key, tuple):
                places[key[0]] = places.get(key[0], -1) + 1
                key = key[0], places[key[0]]
            yield key, value

    def edit(self, values: dict[Any, Any], deleted: Iterable[Any]) -> None:
        def place(key: Any) -> tuple[dict[Any, Any], Any]:
            own = vars(self.subject)
            return (own[key[0]], key[1]) if isinstance(key, tuple) else (own, key)

        for key, value in values.items():
            holder, key = place(key)
            holder[key] = value.anew() if isinstance(value, _Count) else value
        for holder, key in map(place, deleted):
            holder.pop(key, None)


class _Slots(_Object):
    def contents(self) -> Any:
        names = _slots_of(type(self.subject))
        return {name: getattr(self.subject, name) for name in names if hasattr(self.subject, name)}

    def edit(self, values: dict[str, Any], deleted: Iterable[str]) -> None:
        for key, value in values.items():
            object.__setattr__(self.subject, key, value)
        for key in deleted:
            object.__delattr__(self.subject, key)


class _Tensor(_Record):
    """Its version does not tell, since a change through `.data` leaves that as it is."""

    def contents(self) -> Any:
        return self.subject.detach().clone()

    def put(self, contents: Any) -> None:
        own = self.subject.data
        if (own.shape, own.dtype) == (contents.shape, contents.dtype):
            own.copy_(contents)
        else:
            self.subject.data = contents.to(own.device, copy=True)

    def has_changed(self) -> bool:
        return not are_equal(self.subject, self.held)

    def members(self) -> Iterable[tuple[Any, Any]]:
        return ()


class _Array(_Tensor):
    def contents(self) -> Any:
        return self.subject.copy()

    def put(self, contents: Any) -> None:
        self.subject[...] = contents


class _Generator(_Tensor):
    """Of random numbers. It is never set back, or else micro-batches would draw the same ones."""

    def contents(self) -> Any:
        if isinstance(self.subject, numpy.random.Generator):
            return self.subject.bit_generator.state
        is_python = isinstance(self.subject, random.Random)
        return self.subject.getstate() if is_python else self.subject.get_state()

    def put(self, contents: Any) -> None:
        if isinstance(self.subject, numpy.random.Generator):
            self.subject.bit_generator.state = contents
        elif isinstance(self.subject, random.Random):
            self.subject.setstate(contents)
        else:
            self.subject.set_state(contents)

    def branch(self, number: int) -> None:
        """Goes on with a stream that depends on the present state and on `number`."""
        seed = mix_seed(fingerprint(self.contents()), number)
        if isinstance(self.subject, numpy.random.Generator):
            self.put(type(self.subject.bit_generator)(seed).state)
        elif isinstance(self.subject, torch.Generator):
            self.subject.manual_seed(seed)
        else:
            self.subject.seed(seed % 2**32)

    def has_changed(self) -> bool:
        return not are_equal(self.contents(), self.held)


def _are_same(one: Collection[Any], other: Collection[Any]) -> bool:
    return len(one) == len(other) and all(map(operator.is_, one, other))


def are_equal(one: Any, other: Any) -> bool:
    """By value, through containers and objects. NaN equals NaN."""
    if one is other:
        return True
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        if (one.shape, one.dtype) != (other.shape, other.dtype):
            return False
        one, other = one.detach().to_dense(), other.detach().to_dense().to(one.device)
        return torch.equal(one, other) or bool(((one == other) | one.isnan() & other.isnan()).all())
    if type(one) is not type(other):
        return False
    if isinstance(one, numpy.ndarray):
        return bool(one.shape == other.shape and one.tobytes() == other.tobytes())
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(are_equal(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple | collections.deque):
        return len(one) == len(other) and all(map(are_equal, one, other))
    if isinstance(one, set | frozenset | str):
        return bool(one == other)
    if _kinds_of(type(one)) == (_Object,) and vars(one):
        return are_equal(vars(one), vars(other))
    return dumps(one, lambda _: None) == dumps(other, lambda _: None)


def _by_class(function: Callable[[Any], _T]) -> Callable[[Any], _T]:
    return functools.lru_cache(1024)(function)


@_by_class
def _slots_of(kind: Any) -> list[str]:
    return [
        name
        for base in kind.__mro__
        for name, each in vars(base).items()
        if isinstance(each, types.MemberDescriptorType) and hasattr(base, "__slots__")
    ]


@_by_class
def _kinds_of(kind: Any) -> tuple[type[_Record], ...]:
    """The records that an object of this class needs."""
    generators = torch.Generator, random.Random, numpy.random.Generator, numpy.random.RandomState
    if issubclass(kind, generators):
        return () if issubclass(kind, random.SystemRandom) else (_Generator,)
    if issubclass(kind, Tensor):
        return (_Tensor,) if kind is Tensor else ()
    if issubclass(kind, _CODE) or f"{kind.__module__}.".startswith(_FOREIGN_PACKAGES):
        return ()
    if issubclass(kind, nn.Module):
        return (_Module,)
    found: list[type[_Record]] = []
    if issubclass(kind, dict):
        found.append(_Dict)
    elif issubclass(kind, list | collections.deque | bytearray):
        found.append(_Record)
    elif issubclass(kind, tuple):
        found.append(_Tuple)
    elif issubclass(kind, set):
        found.append(_Set)
    elif kind is numpy.ndarray:
        found.append(_Array)
    if kind.__dictoffset__:
        found.append(_Object)
    return (*found, _Slots) if _slots_of(kind) else tuple(found)


def _walk(roots: Iterable[tuple[str, Any]]) -> Iterator[tuple[Path, Any, list[_Record]]]:
    """Each object that the roots lead to, once, by its shortest path."""
    waiting: list[tuple[Path, Any]] = [((name,), each) for name, each in roots]
    seen = {id(each) for _, each in waiting}
    for path, subject in waiting:
        own = subject
        if type(subject) is DeferredTensor:  # in a container, where a stage has not replaced it
            with contextlib.suppress(UsageError):
                own = subject._settled()
        kinds = (_Module,) if isinstance(own, nn.Module) else _kinds_of(type(own))
        if type(own) is Tensor and (own.grad_fn or own.is_meta or own.layout != torch.strided):
            kinds = ()
        records = [kind(own) for kind in kinds]
        yield path, subject, records
        for record in records:
            for key, member in record.members():
                if type(member) not in _ATOMS and id(member) not in seen:
                    seen.add(id(member))
                    waiting.append(((*path, key), member))


class Snapshot:
    def __init__(self, model: nn.Module, records: list[_Record]) -> None:
        self.model, self.records = model, records
        modules = [each.subject for each in records if type(each) is _Module]
        self._others = [each for each in records if type(each) is not _Module]
        # TorchScript keeps its submodules, which never change, in something else.
        children = (each._modules for each in modules if isinstance(each._modules, dict))
        self._dicts: list[Any] = [*map(vars, modules), *children]
        self._values = [*self._present_values()]

    def has_changed(self) -> bool:
        records = self._others if self._has_same_modules() else self.records
        return any(record.has_changed() for record in records)

    def is_current(self) -> bool:
        """Whether a new one would be the same."""
        return self._has_same_modules() and not any(each.has_changed() for each in self._others)

    def _has_same_modules(self) -> bool:
        """It is asked for each micro-batch, so it compares all modules in one pass."""
        is_as_long = sum(map(len, self._dicts)) == len(self._values)
        return is_as_long and all(map(operator.is_, self._present_values(), self._values))

    def _present_values(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(map(dict.values, self._dicts))


def snapshot(model: nn.Module) -> Snapshot:
    """It copies plain tensors and arrays, and nothing else that is large."""
    return Snapshot(model, [each for *_, own in _walk(model.named_modules()) for each in own])


def generators_of(model: nn.Module) -> dict[Path, _Generator]:
    """The random generators that its attributes lead to, each with its present state."""
    walked = _walk(model.named_modules())
    return {path: each for path, _, own in walked for each in own if isinstance(each, _Generator)}


def restore(model: nn.Module, earlier: Snapshot) -> None:
    """Undoes what has happened to the attributes since. A snapshot can be restored many times."""
    assert earlier.model is model
    changed = [r for r in earlier.records if not isinstance(r, _Generator) and r.has_changed()]
    # A tensor that a backward pass still needs keeps its values, and a copy takes its place.
    copies = {
        id(each.subject): each.held.clone()
        for each in changed
        if type(each) is _Tensor and each.subject._use_count() > 1
    }
    for record in changed:
        if id(record.subject) not in copies:
            record.put(record.held)
    placed = set()
    for record in earlier.records if copies else ():
        if isinstance(record, _Dict) or type(record) is _Record:
            held = record.held.copy()
            for key in held if isinstance(held, dict) else range(len(held)):
                if id(held[key]) in copies:
                    placed.add(id(held[key]))
                    held[key] = copies[id(held[key])]
                    record.put(held)
    for record in changed:
        if id(record.subject) in copies.keys() - placed:  # it is in a tuple
            record.put(record.held)


@dataclass
class Changes:
    """A pickle of edits, in which the objects that a new model has too stand as their paths."""

    skeleton: bytes = b""
    #: Each on the CPU, and whether it was on a GPU.
    tensors: list[tuple[Tensor, bool]] = field(default_factory=list)
    #: The names of those that cannot be pickled, and are left out.
    unportable: list[str] = field(default_factory=list)

    #: Their edits, which only this process has.
    local: list["_Edit"] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.skeleton or self.unportable)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"local": []}

    def require_portable(self, setter: str) -> None:
        if self.unportable:
            raise UsageError(
                f"{setter} has set {self.unportable[0]} to something that cannot be pickled, so it "
                "cannot move to other ranks. Set it in build_model, or keep it outside the model"
            )


class _OfThePlan(Exception):
    """A weight, a weak reference, or a tensor that is split or on another stage. The next call of
    the model sets it anew."""


#: A record's path and its place there; an attribute's name, or None for all; no value or one.
_Edit = tuple[Path, int, Any, tuple[Any, ...]]


class Origin:
    """A model's attributes as they were built."""

    def __init__(self, model: nn.Module) -> None:
        walked = list(_walk(model.named_modules()))
        self._subjects = {path: subject for path, subject, _ in walked}
        self._paths = {id(subject): path for path, subject, _ in walked}
        self._records = {path: records for path, _, records in walked if records}

    def changes(self, modules: Collection[str] | None = None) -> Changes:
        """Of the modules with these names, or of all."""
        edits, unportable = list(self._edits(modules)), []
        with contextlib.suppress(Exception):
            return self._pickled(edits)
        portable, local = [], []
        for edit in edits:
            try:
                self._pickled([edit])
                portable.append(edit)
            except _OfThePlan:
                pass
            except Exception:
                local.append(edit)
                unportable.append(".".join(map(str, (*edit[0], edit[2] or ""))).strip("."))
        changes = self._pickled(portable)
        changes.unportable, changes.local = unportable, local
        return changes

    def adopt(self, changes: Changes, device: torch.device) -> None:
        """Tensors that were on a GPU go to `device`."""
        tensors = [
            each.to(device if was_on_gpu else "cpu", copy=True)
            for each, was_on_gpu in changes.tensors
        ]

        def look_up(key: Path | int) -> Any:
            return tensors[key] if isinstance(key, int) else self._subjects[key]

        self._apply(loads(changes.skeleton, look_up) if changes.skeleton else [])
        self._apply(changes.local)

    def replace(self, changes: Changes, device: torch.device) -> None:
        """Makes them the only changes, apart from those that cannot be pickled."""
        local = self.changes().local
        for records in self._records.values():
            for record in records:
                if record.has_changed():
                    record.put(record.held)
        self.adopt(changes, device)
        self._apply(local)

    def _edits(self, modules: Collection[str] | None) -> Iterator[_Edit]:
        for path, records in self._records.items():
            for place, record in enumerate(
                records if modules is None or path[0] in modules else ()
            ):
                if not record.has_changed():
                    continue
                now, held = record.contents(), record.held
                if not isinstance(record, _Object):
                    yield path, place, None, (now,)
                    continue
                yield from ((path, place, key, ()) for key in held if key not in now)
                for key, value in now.items():
                    if key not in held or value is not held[key]:
                        yield path, place, key, (value,)

    def _apply(self, edits: list[_Edit]) -> None:
        for path, place, key, value in edits:
            if path not in self._records and isinstance(path[1], tuple):
                continue  # a stage has no hooks on another stage's blocks
            record = self._records[path][place]
            if key is None:
                record.put(*value)
            else:
                assert isinstance(record, _Object)
                if isinstance(key, tuple) and value:  # its number may be another hook's here
                    key = key[0], min(key[1], -1 - key[1])
                record.edit({key: value[0]} if value else {}, [] if value else [key])

    def _pickled(self, edits: list[_Edit]) -> Changes:
        changes = Changes()
        numbers: dict[int, int] = {}

        def stand_in(value: Any) -> Path | int | None:
            if isinstance(value, nn.Parameter | WrapperTensor | DTensor | weakref.ref):
                raise _OfThePlan
            if id(value) in self._paths and not isinstance(value, tuple | frozenset | type | str):
                return self._paths[id(value)]
            if type(value) is not Tensor:
                return None
            if numbers.setdefault(id(value), len(numbers)) == len(changes.tensors):
                changes.tensors.append((value.detach().to("cpu", copy=True), not value.is_cpu))
            return numbers[id(value)]

        changes.skeleton = dumps(edits, stand_in) if edits else b""
        return changes
