"""Modules' plain attributes that the loop changes, such as `training` or a temperature."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from monarch._training.tensor_tree import is_plain

_PLAIN = bool, int, float, str

#: By the module's name, and then by the attribute's.
Changes = dict[str, dict[str, Any]]


class Attributes:
    """A flag or a count may describe something else that a module holds, as the length of a cache
    does. So it is carried only while all else in that module is as it was at first."""

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        self._modules = modules
        # It also keeps the other attributes alive, so that their ids stay theirs.
        self._at_first = {name: dict(vars(each)) for name, each in modules.items()}
        self._tensors_at_first = {
            name: {key: _stamp(value) for key, value in vars(each).items() if _is_carried(value)}
            for name, each in modules.items()
        }
        self._others_at_first = {name: _others(each) for name, each in modules.items()}

    def changes(self) -> Changes:
        altered = {
            module
            for name, module in self._modules.items()
            if _others(module) != self._others_at_first[name]
        }
        found = {}
        for name, module in self._modules.items():
            at_first = self._at_first[name]
            own = {
                key: value
                for key, value in vars(module).items()
                if isinstance(value, _PLAIN)
                and key in at_first
                and (at_first[key] is None or isinstance(at_first[key], _PLAIN))
                and value != at_first[key]
            }
            if own and not altered.isdisjoint(module.modules()):
                own = {k: v for k, v in own.items() if isinstance(v, float) or k == "training"}
            if own:
                found[name] = own
        return found

    def tensors(self) -> Changes:
        """Those that have changed, each with whether it was written to in place and is on a GPU."""
        found = {}
        for name, module in self._modules.items():
            at_first, stamps = self._at_first[name], self._tensors_at_first[name]
            own = {
                key: (value, value is at_first.get(key), not value.is_cpu)
                for key, value in vars(module).items()
                if _is_carried(value) and _stamp(value) != stamps.get(key)
            }
            if own:
                found[name] = own
        return found

    def set_tensors(self, tensors: Changes, device: torch.device) -> None:
        for name in tensors.keys() & self._modules.keys():
            for key, (value, is_in_place, is_on_gpu) in tensors[name].items():
                own = self._at_first[name].get(key) if is_in_place else None
                if own is None or own.shape != value.shape:
                    own = value.to(device if is_on_gpu else "cpu", copy=True)
                elif not torch.equal(own, value.to(own.device)):  # it may be a view of a weight
                    own.copy_(value)
                vars(self._modules[name])[key] = own

    def set(self, changes: Changes) -> None:
        for name, own in self.changes().items():
            vars(self._modules[name]).update({key: self._at_first[name][key] for key in own})
        for name in changes.keys() & self._modules.keys():
            vars(self._modules[name]).update(changes[name])


def _is_carried(value: Any) -> bool:
    """A tensor with a gradient is made anew by each call, as a normalised weight is."""
    return type(value) is Tensor and is_plain(value) and not value.requires_grad


def _others(module: nn.Module) -> dict[str, object]:
    own = {
        key: value
        for key, value in vars(module).items()
        if not (value is None or isinstance(value, _PLAIN) or _is_carried(value))
    }
    # These two are carried, so only a new one counts. FSDP2 swaps the parameters all the time.
    carried = {key: len(own.pop(key, ())) for key in ("_parameters", "_buffers")}
    return {key: _stamp(value) for key, value in own.items()} | carried


def _stamp(value: Any) -> object:
    """It changes when an object is replaced, a tensor is written to, or a container grows. Loading
    the extra state replaces containers, so only what they hold counts."""
    if isinstance(value, Tensor):
        return id(value), value.is_inference() or value._version
    if type(value) in (list, tuple, dict):
        members = value.values() if isinstance(value, dict) else value
        return len(value), [_stamp(each) for each in members if isinstance(each, Tensor)]
    return id(value), isinstance(value, dict | set) and len(value)
