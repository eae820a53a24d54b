"""This module tracks the plain attributes that the loop changes in modules, such as `training`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from monarch._torch.modules import BUFFERS, PARAMETERS
from monarch._torch.tensors import version_of
from monarch._training.tensor_tree import is_plain

_SCALARS = bool, int, float, str

#: Attributes by their module's name, and then by their own.
_ByModule = dict[str, dict[str, Any]]


class AttributeTracker:
    """An `AttributeTracker` finds the scalars and tensors that have changed since `steps` began.

    A flag or a count may describe something else that a module holds, as the length of a cache
    does. So it is reported only while all that is not tracked in that module is as it was at first.
    """

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        self._modules = modules
        # This also keeps the untracked attributes alive, so that no other object gets their ids.
        self._initial = {name: dict(vars(each)) for name, each in modules.items()}
        self._initial_tensor_versions = {
            name: {key: _version(value) for key, value in vars(each).items() if _is_tracked(value)}
            for name, each in modules.items()
        }
        self._initial_untracked = {
            name: _untracked_versions(each) for name, each in modules.items()
        }

    def changed_values(self) -> _ByModule:
        """Returns the scalar attributes that have changed."""
        with_untracked_changes = {
            module
            for name, module in self._modules.items()
            if _untracked_versions(module) != self._initial_untracked[name]
        }
        found = {}
        for name, module in self._modules.items():
            initial = self._initial[name]
            changed = {
                key: value
                for key, value in vars(module).items()
                if isinstance(value, _SCALARS)
                and key in initial
                and (initial[key] is None or isinstance(initial[key], _SCALARS))
                and value != initial[key]
            }
            if changed and not with_untracked_changes.isdisjoint(module.modules()):
                changed = {
                    k: v for k, v in changed.items() if isinstance(v, float) or k == "training"
                }
            if changed:
                found[name] = changed
        return found

    def changed_tensors(self) -> _ByModule:
        """Returns each changed tensor, whether it changed in place, and whether it is on a GPU."""
        found = {}
        for name, module in self._modules.items():
            initial, versions = self._initial[name], self._initial_tensor_versions[name]
            changed = {
                key: (value, value is initial.get(key), not value.is_cpu)
                for key, value in vars(module).items()
                if _is_tracked(value) and _version(value) != versions.get(key)
            }
            if changed:
                found[name] = changed
        return found

    def set_values(self, values: _ByModule) -> None:
        """Undoes this replica's changes of scalars, and applies those from `changed_values`."""
        for name, changed in self.changed_values().items():
            vars(self._modules[name]).update({key: self._initial[name][key] for key in changed})
        for name in values.keys() & self._modules.keys():
            vars(self._modules[name]).update(values[name])

    def set_tensors(self, tensors: _ByModule, device: torch.device) -> None:
        for name in tensors.keys() & self._modules.keys():
            for key, (value, is_in_place, is_on_gpu) in tensors[name].items():
                own = self._initial[name].get(key) if is_in_place else None
                if own is None or own.shape != value.shape:
                    own = value.to(device if is_on_gpu else "cpu", copy=True)
                elif not torch.equal(own, value.to(own.device)):  # it may be a view of a weight
                    own.copy_(value)
                vars(self._modules[name])[key] = own


def _is_tracked(value: Any) -> bool:
    """A tensor with a gradient is left out: each call makes it anew, as a normalised weight."""
    return type(value) is Tensor and is_plain(value) and not value.requires_grad


def _untracked_versions(module: nn.Module) -> dict[str, object]:
    """Returns a version of each attribute that is neither a scalar nor a tracked tensor."""
    untracked = {
        key: value
        for key, value in vars(module).items()
        if not (value is None or isinstance(value, _SCALARS) or _is_tracked(value))
    }
    # The state holds these, so only a new one counts. FSDP2 swaps the parameters all the time.
    counts = {key: len(untracked.pop(key, ())) for key in (PARAMETERS, BUFFERS)}
    return {key: _version(value) for key, value in untracked.items()} | counts


def _version(value: Any) -> object:
    """Returns what changes if an object is replaced, a tensor is written to or a container grows.

    Loading extra state replaces containers, so only what a container holds counts.
    """
    if isinstance(value, Tensor):
        return id(value), None if value.is_inference() else version_of(value)
    if type(value) in (list, tuple, dict):
        members = value.values() if isinstance(value, dict) else value
        return len(value), [_version(each) for each in members if isinstance(each, Tensor)]
    return id(value), len(value) if isinstance(value, dict | set) else None
