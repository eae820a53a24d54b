"""This module carries changes to a model's plain attributes into another process.

An `AttributeBaseline` records a newly built model. What has changed since then can be pickled, and
applied to another model that the same function has built.
"""

import contextlib
import weakref
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from monarch._base.errors import UsageError
from monarch._training.equality import are_equal
from monarch._training.tensor_tree import dumps, loads
from monarch._training.variables import FUNCTION_TYPES, Variable
from monarch.parallel._model.attributes.records import (
    LOSS_PATH,
    VARIABLES,
    ObjectRecord,
    Path,
    walk,
    walk_model,
)
from monarch.parallel._model.wrapper_tensor import WrapperTensor


@dataclass
class AttributeChanges:
    """This is a pickle of edits, in which paths stand for the objects that a new model has too."""

    skeleton: bytes = b""
    #: A CPU copy of each tensor in the edits, and whether the tensor was on a GPU.
    tensors: list[tuple[Tensor, bool]] = field(default_factory=list)
    #: The names of the attributes that cannot be pickled, and so are left out.
    unportable: list[str] = field(default_factory=list)
    #: The edits of those attributes, which never leave this process.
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


class _DependsOnPlan(Exception):
    """An edit refers to a weight, a weak reference, or a tensor that is split or on another stage.

    Such an edit is dropped, since the model's next call sets the attribute again.
    """


class _Edit(NamedTuple):
    """An edit sets or deletes one attribute, or replaces all contents of a container."""

    path: Path
    #: Which of the records at that path it is for.
    record_index: int
    #: The name of the attribute, or None for all contents.
    key: Any
    #: The new value as the only item, or no item for a deletion.
    value: tuple[Any, ...]


def _name_of(path: Path, key: Any) -> str:
    parts = (*path, key)
    if path[0] == VARIABLES:
        parts = parts[1:] if path[:2] == LOSS_PATH else parts[2:]
    return ".".join(str(each) for each in parts if each not in ("", None))


class AttributeBaseline:
    """A baseline records a model's attributes as they were built, to tell what has changed."""

    def __init__(self, model: nn.Module, loss: Any = None) -> None:
        walked = list(walk_model(model, loss))
        self._subjects = {path: subject for path, subject, _ in walked}
        self._paths = {id(subject): path for path, subject, _ in walked}
        self._records = {path: records for path, _, records in walked if records}
        self._variables_by_modules: dict[frozenset[str], set[tuple[int, str]]] = {}

    def reaches(self, subject: object) -> bool:
        """Returns whether an attribute led to this object when the baseline was made."""
        return id(subject) in self._paths

    def edited_objects(self) -> dict[str, Any]:
        """Returns the name of each change, such as "model.config.rate", and the changed object.

        An attribute that has been set to an equal value does not count.
        """
        found = {}
        for path, record_index, key, value in self._edits(None):
            record = self._records[path][record_index]
            if key and value and key in record.saved and are_equal(value[0], record.saved[key]):
                continue
            name = _name_of(path, key)
            found[name if path[0] == VARIABLES else f"model.{name}"] = record.subject
        return found

    def changes(self, modules: Collection[str] | None = None) -> AttributeChanges:
        """Returns the changes to the modules with these names, or else to all modules."""
        edits = list(self._edits(modules))
        with contextlib.suppress(Exception):
            return self._pickled(edits)
        portable, local, unportable = [], [], []
        for edit in edits:
            try:
                self._pickled([edit])
                portable.append(edit)
            except _DependsOnPlan:
                pass
            except Exception:
                local.append(edit)
                unportable.append(_name_of(edit.path, edit.key))
        changes = self._pickled(portable)
        changes.unportable = unportable
        changes.local = local
        return changes

    def adopt(self, changes: AttributeChanges, device: torch.device) -> None:
        """Applies the changes to this model. Tensors that were on a GPU go to `device`."""
        tensors = [
            each.to(device if was_on_gpu else "cpu", copy=True)
            for each, was_on_gpu in changes.tensors
        ]

        def look_up(key: Path | int) -> Any:
            return tensors[key] if isinstance(key, int) else self._subjects[key]

        self._apply(loads(changes.skeleton, look_up) if changes.skeleton else [])
        self._apply(changes.local)

    def replace(self, changes: AttributeChanges, device: torch.device) -> None:
        """Adopts these changes in the place of its own, but keeps those that cannot be pickled."""
        local = self.changes().local
        for records in self._records.values():
            for record in records:
                if record.has_changed():
                    record.put(record.saved)
        self.adopt(changes, device)
        self._apply(local)

    def _edits(self, modules: Collection[str] | None) -> Iterator[_Edit]:
        for path, records in self._records.items():
            is_variable = path[0] == VARIABLES
            if not (is_variable or modules is None or path[0] in modules):
                continue
            for index, record in enumerate(records):
                if not record.has_changed() or (is_variable and not self._is_own(path, modules)):
                    continue
                now, before = record.contents(), record.saved
                if not isinstance(record, ObjectRecord):
                    yield _Edit(path, index, None, (now,))
                    continue
                yield from (_Edit(path, index, key, ()) for key in before if key not in now)
                for key, value in now.items():
                    if key not in before or value is not before[key]:
                        yield _Edit(path, index, key, (value,))

    def _is_own(self, path: Path, modules: Collection[str] | None) -> bool:
        """Tells whether the path is under a variable that holds state, which these modules use."""
        if path[:2] == LOSS_PATH:
            return True
        variable = self._subjects[path[:2]]
        if isinstance(variable.holder, type) and isinstance(variable.get(), FUNCTION_TYPES):
            return False  # each pickle of a class replaces its methods with equal ones
        if modules is None:
            return True
        names = frozenset(modules)
        if names not in self._variables_by_modules:
            roots = [(name,) for name in names] + [LOSS_PATH]
            walked = walk((root, self._subjects[root]) for root in roots if root in self._subjects)
            used = {each.key for _, each, _ in walked if type(each) is Variable}
            self._variables_by_modules[names] = used
        return variable.key in self._variables_by_modules[names]

    def _apply(self, edits: list[_Edit]) -> None:
        for path, record_index, key, value in edits:
            if path not in self._records and isinstance(path[1], tuple):
                continue  # a stage has no hooks on another stage's blocks, nor their variables
            record = self._records[path][record_index]
            if key is None:
                record.put(*value)
                continue
            assert isinstance(record, ObjectRecord)
            if not value:
                record.edit({}, [key])
                continue
            if isinstance(key, tuple):
                # A hook gets a negative id, since its own may be that of another hook here.
                registry, handle_id = key
                key = registry, min(handle_id, -1 - handle_id)
            record.edit({key: value[0]}, [])

    def _pickled(self, edits: list[_Edit]) -> AttributeChanges:
        changes = AttributeChanges()
        numbers: dict[int, int] = {}

        def persistent_id(value: Any) -> Path | int | None:
            if isinstance(value, nn.Parameter | WrapperTensor | DTensor | weakref.ref):
                raise _DependsOnPlan
            if id(value) in self._paths and not isinstance(value, tuple | frozenset | type | str):
                return self._paths[id(value)]
            if type(value) is not Tensor:
                return None
            if numbers.setdefault(id(value), len(numbers)) == len(changes.tensors):
                changes.tensors.append((value.detach().to("cpu", copy=True), not value.is_cpu))
            return numbers[id(value)]

        changes.skeleton = dumps(edits, persistent_id) if edits else b""
        return changes
