"""This module splits optimizers' own `state_dict` by parameter, and joins it for other shards.

A rank that is to hold other parameters, or other shards of them, needs more than a named state
dict, whatever its layout is. So an entry of *any* dict in it belongs to a parameter if its key
stands for one. Those of its tensors that are shaped like the parameter are sharded as the
parameter is. All else is common to the ranks.
"""

import copy
import enum
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from monarch._torch.optimizers import STEPPED_FLAG
from monarch._training.optimizer_state import (
    TreePath,
    has_only_parameter_state,
    load_without_casts,
    parameters_of,
    value_at,
    with_wrapped,
)
from monarch._training.tensor_tree import dumps, leaves, loads_stored

#: The entries of a parameter group that list its parameters.
_MEMBER_KEYS = "params", "param_names"


class _KeyKind(enum.IntEnum):
    """A `_KeyKind` is a way in which a dict's key can stand for a parameter."""

    OBJECT = 0
    ADDRESS = 1
    NAME = 2
    INDEX = 3
    GROUP_AND_INDEX = 4
    #: Its index in one of the optimizers that a wrapper combines.
    INDEX_IN_PART = 5


# Checkpoints hold the next two, so they are made of built-in types.
#: A pickle, and those of its tensors that are not sharded, each with whether it was on a GPU.
PickledState = tuple[bytes, list[tuple[Tensor, bool]]]
#: The path to a dict, and the value of the `_KeyKind` of a parameter's key in it.
_Slot = tuple[TreePath, int]

#: The slot in which a single optimizer with torch's layout keeps each parameter's state.
_TORCH_SLOT: _Slot = (0, "state_dict", "state"), _KeyKind.INDEX.value


@dataclass
class OptimizerShards:
    """`OptimizerShards` are the state of all of one rank's optimizers, split by parameter."""

    common: PickledState
    #: Each parameter's entries, by its name.
    entries: dict[str, PickledState] = field(default_factory=dict)
    #: Each parameter's sharded tensors, by its name and by their labels, such as "exp_avg".
    tensors: dict[str, dict[str, Tensor]] = field(default_factory=dict)

    @classmethod
    def of(
        cls, optimizers: list[Optimizer], parameters: Mapping[str, Tensor], with_attributes: bool
    ) -> "OptimizerShards":
        """Splits the optimizers' state. It copies no tensor that is shaped like its parameter."""
        entries: dict[str, dict[_Slot, Any]] = {}
        common = []
        for number, optimizer in enumerate(optimizers):
            tree: dict[str, Any] = {"state_dict": optimizer.state_dict()}
            if with_attributes:
                tree["attributes"] = dict(enumerate(_plain_attributes(with_wrapped(optimizer))))
            common.append(_ParameterKeys(optimizer, parameters).extract(tree, (number,), entries))
        return cls._pickled(common, entries, parameters)

    @classmethod
    def of_named_state_dict(
        cls, state_dict: dict[str, Any], parameters: Mapping[str, Tensor]
    ) -> "OptimizerShards":
        """Splits a named state dict, which must have only parameters' state."""
        common = {"state": {}, "param_groups": [*map(group_settings, state_dict["param_groups"])]}
        entries = {name: {_TORCH_SLOT: state} for name, state in state_dict["state"].items()}
        return cls._pickled([{"state_dict": common}], entries, parameters)

    @classmethod
    def _pickled(
        cls, common: Any, entries: dict[str, dict[_Slot, Any]], parameters: Mapping[str, Tensor]
    ) -> "OptimizerShards":
        shards = cls(_pickle(common, lambda _: None))
        for name, own_entries in entries.items():
            shards.tensors[name] = {}
            label_of = _labeller(own_entries, parameters[name], shards.tensors[name])
            shards.entries[name] = _pickle(own_entries, label_of)
        return shards

    def load_into(
        self, optimizers: list[Optimizer], parameters: Mapping[str, Tensor], device: torch.device
    ) -> None:
        """Joins the state of these parameters, and gives it to the optimizers' own loading."""
        trees = _unpickle(self.common, {}, device)
        keys = [_ParameterKeys(optimizer, parameters) for optimizer in optimizers]
        for name in parameters:
            for (path, kind), value in self._entries_of(name, device).items():
                container = trees
                for key in path:
                    container = container[key]
                container[keys[path[0]].key_of(name, _KeyKind(kind))] = value
        for optimizer, own_keys, tree in zip(optimizers, keys, trees, strict=True):
            for number, member in enumerate(with_wrapped(optimizer)):
                vars(member).update(tree.get("attributes", {}).get(number, {}))
            paths = [*own_keys.fill_groups(tree["state_dict"])]
            load_without_casts(optimizer, tree["state_dict"], paths)

    def as_named_state_dict(self, groups: Sequence[list[str]]) -> dict[str, Any] | None:
        """Joins the state of a single optimizer, whose `groups` have these parameters.

        It returns None if the optimizer's `state_dict` has more than torch's layout has.
        """
        cpu = torch.device("cpu")
        [tree] = _unpickle(self.common, {}, cpu)
        common = tree["state_dict"]
        if not (
            isinstance(common, dict) and common.get("state") == {} and "param_groups" in common
        ):
            return None
        for group, members in zip(common["param_groups"], groups, strict=True):
            group["params"] = members
        for name in self.entries:
            entries = self._entries_of(name, cpu)
            if entries.keys() != {_TORCH_SLOT}:
                return None
            common["state"][name] = entries[_TORCH_SLOT]
        return common if has_only_parameter_state(common) else None

    def unsharded_shapes(self, name: str | None) -> list[torch.Size]:
        """Lists the shapes of the other tensors of a parameter, or with None of the common ones."""
        _, tensors = self.common if name is None else self.entries.get(name, (b"", []))
        return [tensor.shape for tensor, _ in tensors if tensor.dim()]

    def _entries_of(self, name: str, device: torch.device) -> dict[_Slot, Any]:
        if name not in self.entries:
            return {}
        return dict(_unpickle(self.entries[name], self.tensors.get(name, {}), device))


def group_settings(group: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a parameter group without its parameters."""
    return {key: value for key, value in group.items() if key not in _MEMBER_KEYS}


class _ParameterKeys:
    """`_ParameterKeys` are all keys that can stand for an optimizer's parameters on this rank."""

    def __init__(self, optimizer: Optimizer, parameters: Mapping[str, Tensor]) -> None:
        self._parameters = parameters
        self._groups = optimizer.param_groups
        names = {parameter: name for name, parameter in parameters.items()}
        self._keys: dict[str, dict[_KeyKind, Any]] = {}
        for group_index, group in enumerate(self._groups):
            for index_in_group, parameter in enumerate(group["params"]):
                self._keys[names[parameter]] = {
                    _KeyKind.OBJECT: parameter,
                    _KeyKind.ADDRESS: id(parameter),
                    _KeyKind.NAME: names[parameter],
                    _KeyKind.INDEX: len(self._keys),
                    _KeyKind.GROUP_AND_INDEX: (group_index, index_in_group),
                }
        self._owners = {
            key: (name, kind)
            for name, keys in self._keys.items()
            for kind, key in keys.items()
            if kind is not _KeyKind.OBJECT
        }
        self._optimizer = optimizer
        self._parts = _combined_parts(optimizer)
        #: Torch's `state_dict` holds each parameter's very state, which tells whose it is.
        self._owners_by_state: dict[int, str] = {}
        for part in self._parts:
            for index, parameter in enumerate(parameters_of(part)):
                self._keys[names[parameter]][_KeyKind.INDEX_IN_PART] = index
                if parameter in part.state:
                    self._owners_by_state[id(part.state[parameter])] = names[parameter]
        self._is_wrapper = len(with_wrapped(optimizer)) > 1
        #: The paths to its own state in torch's layout. It may also save a helper optimizer's.
        self._own_paths: set[TreePath] = set()

    def key_of(self, name: str, kind: _KeyKind) -> Any:
        return self._keys[name][kind]

    def extract(self, tree: Any, path: TreePath, entries: dict[str, dict[_Slot, Any]]) -> Any:
        """Returns a copy of the tree without the parameters' entries, which go to `entries`."""
        if type(tree) in (list, tuple):
            branches = (self.extract(each, (*path, n), entries) for n, each in enumerate(tree))
            return type(tree)(branches)
        if not isinstance(tree, dict):
            return tree
        rest = copy.copy(tree)
        is_group = len(path) > 2 and path[-2] == "param_groups" and path[:-2] in self._own_paths
        if self._has_own_groups(tree):
            self._own_paths.add(path)
        for key, value in tree.items():
            owner = self._owner_of(key, value, path)
            if owner:
                name, kind = owner
                entries.setdefault(name, {})[path, kind.value] = value
            if owner or isinstance(key, nn.Parameter) or (is_group and key in _MEMBER_KEYS):
                del rest[key]
            else:
                rest[key] = self.extract(value, (*path, key), entries)
        return rest

    def fill_groups(self, tree: Any, path: TreePath = ()) -> Iterator[TreePath]:
        """Gives the groups this rank's parameters, and yields the path to each dict of groups."""
        groups = tree.get("param_groups") if isinstance(tree, dict) else None
        if isinstance(groups, list) and not any("params" in each for each in groups):
            first = 0
            present = value_at(self._optimizer.state_dict(), path) if self._parts else None
            own_groups = present["param_groups"] if present else self._groups
            for group, own_group in zip(groups, own_groups, strict=False):
                end = first + len(own_group["params"])
                group["params"] = [*range(first, end)]
                first = end
            yield path
        if isinstance(tree, dict | list | tuple):
            branches = tree.items() if isinstance(tree, dict) else enumerate(tree)
            for key, branch in branches:
                yield from self.fill_groups(branch, (*path, key))

    def _has_own_groups(self, tree: dict[Any, Any]) -> bool:
        groups = tree.get("param_groups")
        if not isinstance(groups, list) or (self._own_paths and not self._is_wrapper):
            return False
        if self._parts:
            return isinstance(tree.get("state"), dict)
        sizes = [len(each.get("params", ())) for each in groups if isinstance(each, dict)]
        return sizes == [len(each["params"]) for each in self._groups]

    def _owner_of(self, key: Any, value: Any, path: TreePath) -> tuple[str, _KeyKind] | None:
        """Returns the parameter to which an entry belongs, and the kind of its key."""
        if isinstance(key, Tensor):
            owner = self._owners.get(id(key))
            return (owner[0], _KeyKind.OBJECT) if owner else None
        if self._parts and isinstance(key, int) and path[-1] == "state":
            keys = self._keys.get(name := self._owners_by_state.get(id(value), ""), {})
            kinds = _KeyKind.INDEX_IN_PART, _KeyKind.INDEX
            return next(((name, kind) for kind in kinds if keys.get(kind) == key), None)
        owner = self._owners.get(key)
        if not owner or path[1:] == ("attributes",):
            return None
        name, kind = owner
        if kind is _KeyKind.ADDRESS or (kind is _KeyKind.INDEX and path[-1] == "state"):
            return owner
        # Any other key may match by chance, so the entry must have a tensor of the right shape.
        shape = self._parameters[name].shape
        fits = any(isinstance(each, Tensor) and each.shape == shape for _, each in leaves(value))
        return owner if fits else None


def _combined_parts(optimizer: Optimizer) -> list[Optimizer]:
    """Lists the optimizers among which a wrapper shares out its parameters, if it does."""
    parts = [each for each in with_wrapped(optimizer)[1:] if len(with_wrapped(each)) == 1]
    held = sorted(id(parameter) for each in parts for parameter in parameters_of(each))
    return parts if len(parts) > 1 and held == sorted(map(id, parameters_of(optimizer))) else []


@functools.cache
def _torch_attributes() -> set[str]:
    """This is no constant, since making an optimizer imports the compiler, which is slow."""
    return {*vars(Optimizer([torch.zeros(1, device="cpu")], {})), STEPPED_FLAG}


def _plain_attributes(optimizers: list[Optimizer]) -> Iterator[dict[str, Any]]:
    """Yields each one's attributes, without the code, handles and parameters that a new one has."""
    shared = {
        id(getattr(optimizer, key, optimizer))
        for optimizer in optimizers
        for key in ("state", "param_groups", "defaults")
    }
    for optimizer in optimizers:
        yield {
            key: value
            for key, value in vars(optimizer).items()
            if key not in _torch_attributes() and id(value) not in shared and _is_data(value)
        }


def _is_data(value: Any) -> bool:
    """Tells whether it is no code, and can be pickled without a parameter, module or optimizer."""
    if isinstance(value, dict):
        return all(map(_is_data, value.values()))

    def skip_tensors(member: Any) -> int | None:
        if isinstance(member, nn.Parameter | nn.Module | Optimizer):
            raise TypeError
        return 0 if isinstance(member, Tensor) else None

    try:
        dumps(value, skip_tensors)
    except Exception:
        return False
    return not callable(value)


def _labeller(
    entries: dict[_Slot, Any], parameter: Tensor, sharded: dict[str, Tensor]
) -> Callable[[Tensor], tuple[str, bool] | None]:
    """Makes a function that adds a tensor to `sharded` if it has the parameter's elements.

    That returns the tensor's label, and whether it is flattened. In torch's layout, the label is
    its key, such as "exp_avg".
    """
    labels: dict[int, str] = {}
    for (path, _), value in entries.items():
        prefix = "" if path[2:] == ("state",) else ".".join(map(str, path[2:]))
        for label, leaf in leaves(value, prefix):
            labels.setdefault(id(leaf), label)

    def label_of(tensor: Tensor) -> tuple[str, bool] | None:
        is_flat = tensor.shape == (parameter.numel(),) and parameter.dim() > 1
        if not (tensor.dim() and (tensor.shape == parameter.shape or is_flat)):
            return None
        label = labels.get(id(tensor)) or f"tensor.{len(sharded)}"
        labels[id(tensor)] = label
        sharded[label] = tensor.detach().to_dense().view(parameter.shape)
        return label, is_flat

    return label_of


def _pickle(tree: Any, label_of: Callable[[Tensor], tuple[str, bool] | None]) -> PickledState:
    unsharded: list[tuple[Tensor, bool]] = []
    indices: dict[int, int] = {}

    def reference_to(value: Any) -> tuple[str, bool] | int | None:
        if not isinstance(value, Tensor):
            return None
        if type(value) in (Tensor, nn.Parameter) and (label := label_of(value)):
            return label
        if id(value) not in indices:
            indices[id(value)] = len(unsharded)
            unsharded.append((value if value.is_cpu else value.cpu(), value.is_cuda))
        return indices[id(value)]

    return dumps(tree, reference_to), unsharded


def _unpickle(pickled: PickledState, sharded: Mapping[str, Tensor], device: torch.device) -> Any:
    data, on_cpu = pickled
    unsharded = [tensor.to(device) if was_on_gpu else tensor for tensor, was_on_gpu in on_cpu]

    def look_up(reference: tuple[str, bool] | int) -> Tensor:
        if isinstance(reference, int):
            return unsharded[reference]
        label, is_flat = reference
        return sharded[label].view(-1) if is_flat else sharded[label]

    return loads_stored(data, look_up)
