"""Takes an optimizer's own `state_dict` apart by parameter, and puts it together for other shards.

An entry of any dict in it belongs to a parameter if its key stands for one. Those of its tensors
that are shaped like the parameter are split as the parameter is. All else is common to the ranks.
"""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from monarch._training.tensor_tree import dumps, leaves, loads

_MEMBERS = "params", "param_names"
#: The ways in which a key can stand for a parameter.
_OBJECT, _ADDRESS, _NAME, _NUMBER, _GROUP_AND_NUMBER = range(5)

#: A pickle, and those of its tensors that are not split, each with whether it was on a GPU.
Pickled = tuple[bytes, list[tuple[Tensor, bool]]]
#: The keys that lead to a dict, and the way in which its key stands for the parameter.
_Slot = tuple[tuple[Any, ...], int]


@dataclass
class OptimizerState:
    """Of all of one rank's optimizers."""

    common: Pickled
    #: By parameter: its entries, and its tensors that are shaped like it, by their labels.
    entries: dict[str, Pickled] = field(default_factory=dict)
    tensors: dict[str, dict[str, Tensor]] = field(default_factory=dict)

    def unsplit_shapes(self, name: str | None) -> list[torch.Size]:
        """Of a parameter's entries, or of what is common."""
        _, tensors = self.common if name is None else self.entries.get(name, (b"", []))
        return [each.shape for each, _ in tensors if each.dim()]


def family(optimizer: Optimizer) -> list[Optimizer]:
    """It and those that it wraps."""
    found = [optimizer]
    for each in found:
        for value in vars(each).values():
            for member in value if isinstance(value, list | tuple) else [value]:
                if isinstance(member, Optimizer) and member not in found:
                    found.append(member)
    return found


def take_apart(
    optimizers: list[Optimizer], parameters: Mapping[str, nn.Parameter], with_attributes: bool
) -> OptimizerState:
    """It copies no tensor that is shaped like its parameter."""
    entries: dict[str, dict[_Slot, Any]] = {}
    trees = []
    for number, optimizer in enumerate(optimizers):
        tree: dict[str, Any] = {"state_dict": optimizer.state_dict()}
        if with_attributes:
            tree["attributes"] = dict(enumerate(_attributes(family(optimizer))))
        trees.append(_Keys(optimizer, parameters).remove(tree, (number,), entries))
    state = OptimizerState(_pickled(trees, lambda _: None))
    for name, own in entries.items():
        state.tensors[name] = {}
        state.entries[name] = _pickled(own, _labeller(own, parameters[name], state.tensors[name]))
    return state


def put_together(
    optimizers: list[Optimizer],
    parameters: Mapping[str, nn.Parameter],
    state: OptimizerState,
    device: torch.device,
) -> None:
    """Gives the state to the optimizers' own `load_state_dict`."""
    trees = _unpickled(state.common, {}, device)
    keys = [_Keys(optimizer, parameters) for optimizer in optimizers]
    for name in (each for each in parameters if each in state.entries):
        own = _unpickled(state.entries[name], state.tensors.get(name, {}), device)
        for (path, way), value in own.items():
            container = trees
            for key in path:
                container = container[key]
            container[keys[path[0]].of(name, way)] = value
    for optimizer, own_keys, tree in zip(optimizers, keys, trees, strict=True):
        for number, member in enumerate(family(optimizer)):
            vars(member).update(tree.get("attributes", {}).get(number, {}))
        usual = [*own_keys.fill_groups(tree["state_dict"])]
        optimizer.load_state_dict(tree["state_dict"])
        for member in family(optimizer):
            for states in usual:
                _undo_casts(member, states)


class _Keys:
    """What stands for each of an optimizer's parameters on this rank."""

    def __init__(self, optimizer: Optimizer, parameters: Mapping[str, nn.Parameter]) -> None:
        self._parameters, self._groups = parameters, optimizer.param_groups
        names = {parameter: name for name, parameter in parameters.items()}
        self._keys: dict[str, tuple[Any, ...]] = {}
        for number, group in enumerate(self._groups):
            for place, each in enumerate(group["params"]):
                keys = each, id(each), names[each], len(self._keys), (number, place)
                self._keys[names[each]] = keys
        self._is_wrapper = len(family(optimizer)) > 1
        #: The paths of its state in torch's form. It may also save some helper optimizer's.
        self._own_forms: set[tuple[Any, ...]] = set()
        self._owners = {
            keys[way]: (name, way)
            for name, keys in self._keys.items()
            for way in (_ADDRESS, _NAME, _NUMBER, _GROUP_AND_NUMBER)
        }

    def of(self, name: str, way: int) -> Any:
        return self._keys[name][way]

    def remove(self, tree: Any, path: tuple[Any, ...], entries: dict[str, dict[_Slot, Any]]) -> Any:
        """A copy of the tree without the parameters' entries, which go to `entries`."""
        if type(tree) in (list, tuple):
            return type(tree)(self.remove(each, (*path, n), entries) for n, each in enumerate(tree))
        if not isinstance(tree, dict):
            return tree
        rest = copy.copy(tree)
        is_group = len(path) > 2 and path[-2] == "param_groups" and path[:-2] in self._own_forms
        if self._has_own_groups(tree):
            self._own_forms.add(path)
        for key, value in tree.items():
            owner = self._owner(key, value, path)
            if owner:
                entries.setdefault(owner[0], {})[path, owner[1]] = value
            if owner or isinstance(key, nn.Parameter) or (is_group and key in _MEMBERS):
                del rest[key]
            else:
                rest[key] = self.remove(value, (*path, key), entries)
        return rest

    def fill_groups(self, tree: Any) -> Iterator[dict[nn.Parameter, Any]]:
        """Gives the groups this rank's members, and yields each state in torch's form."""
        groups = tree.get("param_groups") if isinstance(tree, dict) else None
        if isinstance(groups, list) and not any("params" in each for each in groups):
            first = 0
            for group, own in zip(groups, self._groups, strict=False):
                group["params"] = [*range(first, first := first + len(own["params"]))]
            states = tree.get("state", {})
            yield {
                k[_OBJECT]: states[k[_NUMBER]] for k in self._keys.values() if k[_NUMBER] in states
            }
        if isinstance(tree, dict | list | tuple):
            for branch in tree.values() if isinstance(tree, dict) else tree:
                yield from self.fill_groups(branch)

    def _has_own_groups(self, tree: dict[Any, Any]) -> bool:
        groups = tree.get("param_groups")
        if not isinstance(groups, list) or (self._own_forms and not self._is_wrapper):
            return False
        sizes = [len(each.get("params", ())) for each in groups if isinstance(each, dict)]
        return sizes == [len(each["params"]) for each in self._groups]

    def _owner(self, key: Any, value: Any, path: tuple[Any, ...]) -> tuple[str, int] | None:
        if isinstance(key, Tensor):
            found = self._owners.get(id(key))
            return found and (found[0], _OBJECT)
        if not (found := self._owners.get(key)) or path[1:] == ("attributes",):
            return None
        shape = self._parameters[found[0]].shape
        is_certain = found[1] == _ADDRESS or (found[1] == _NUMBER and path[-1] == "state")
        is_like = (isinstance(each, Tensor) and each.shape == shape for _, each in leaves(value))
        return found if is_certain or any(is_like) else None


@functools.cache
def _torch_attributes() -> set[str]:
    """Not on import, since making an optimizer imports the compiler."""
    return {*vars(Optimizer([torch.zeros(1, device="cpu")], {})), "_opt_called"}


def _attributes(members: list[Optimizer]) -> Iterator[dict[str, Any]]:
    """Each one's, apart from those that making it anew gives: code, handles and parameters."""
    shared = {
        id(getattr(m, key, m)) for m in members for key in ("state", "param_groups", "defaults")
    }

    def is_plain(value: Any) -> bool:
        if isinstance(value, dict):
            return all(map(is_plain, value.values()))

        def stand_in(each: Any) -> int | None:
            if isinstance(each, nn.Parameter | nn.Module | Optimizer):
                raise TypeError
            return 0 if isinstance(each, Tensor) else None

        try:
            dumps(value, stand_in)
        except Exception:
            return False
        return not callable(value)

    for member in members:
        yield {
            key: value
            for key, value in vars(member).items()
            if key not in _torch_attributes() and id(value) not in shared and is_plain(value)
        }


def _labeller(
    entries: dict[_Slot, Any], parameter: Tensor, found: dict[str, Tensor]
) -> Callable[[Tensor], Any]:
    """In torch's form, a tensor's label is its key, such as "exp_avg"."""
    labels: dict[int, str] = {}
    for (path, _), value in entries.items():
        prefix = "" if path[2:] == ("state",) else ".".join(map(str, path[2:]))
        for label, leaf in leaves(value, prefix):
            labels.setdefault(id(leaf), label)

    def label_of(tensor: Tensor) -> Any:
        is_flat = tensor.shape == (parameter.numel(),) and parameter.dim() > 1
        if not (tensor.dim() and (tensor.shape == parameter.shape or is_flat)):
            return None
        label = labels.get(id(tensor))
        label = labels[id(tensor)] = label or f"tensor.{len(found)}"
        found[label] = tensor.detach().to_dense().view(parameter.shape)
        return label, is_flat

    return label_of


def _pickled(tree: Any, label_of: Callable[[Tensor], Any]) -> Pickled:
    tensors: list[tuple[Tensor, bool]] = []
    numbers: dict[int, int] = {}

    def stand_in(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return None
        if type(value) in (Tensor, nn.Parameter) and (label := label_of(value)):
            return label
        if numbers.setdefault(id(value), len(numbers)) == len(tensors):
            tensors.append((value if value.is_cpu else value.cpu(), value.is_cuda))
        return numbers[id(value)]

    return dumps(tree, stand_in), tensors


def _unpickled(pickled: Pickled, labelled: Mapping[str, Tensor], device: torch.device) -> Any:
    own = [each.to(device) if was_on_gpu else each for each, was_on_gpu in pickled[1]]

    def look_up(key: Any) -> Tensor:
        if isinstance(key, int):
            return own[key]
        label, is_flat = key
        return labelled[label].view(-1) if is_flat else labelled[label]

    return loads(pickled[0], look_up)


def _undo_casts(optimizer: Optimizer, states: dict[nn.Parameter, Any]) -> None:
    """Torch's loading rounds tensors to their parameter's type, such as float32 moments to
    bfloat16, and takes a string or a deque for any other iterable."""

    def is_spoilt(loaded: Any, given: Any) -> bool:
        if isinstance(given, Tensor):
            return isinstance(loaded, Tensor) and loaded.dtype != given.dtype
        if isinstance(given, str):
            return isinstance(loaded, str) and loaded != given
        if getattr(given, "maxlen", None) != getattr(loaded, "maxlen", None):
            return True
        if isinstance(given, dict) and isinstance(loaded, dict):
            return any(is_spoilt(loaded.get(key), each) for key, each in given.items())
        are_sequences = isinstance(given, list | tuple) and isinstance(loaded, list | tuple)
        return are_sequences and any(map(is_spoilt, loaded, given))

    for parameter, given in states.items():
        loaded = optimizer.state.get(parameter)
        if isinstance(given, dict) and isinstance(loaded, dict):
            loaded |= {k: v for k, v in given.items() if k in loaded and is_spoilt(loaded[k], v)}
