"""Modules' plain attributes that the loop changes, such as `training` or a temperature."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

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
                and isinstance(at_first.get(key), _PLAIN)
                and value != at_first[key]
            }
            if own and not altered.isdisjoint(module.modules()):
                own = {k: v for k, v in own.items() if isinstance(v, float) or k == "training"}
            if own:
                found[name] = own
        return found

    def set(self, changes: Changes) -> None:
        for name, own in self.changes().items():
            vars(self._modules[name]).update({key: self._at_first[name][key] for key in own})
        for name in changes.keys() & self._modules.keys():
            vars(self._modules[name]).update(changes[name])


def _others(module: nn.Module) -> dict[str, object]:
    own = {key: value for key, value in vars(module).items() if not isinstance(value, _PLAIN)}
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
