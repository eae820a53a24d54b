"""This module copies and rolls back what a forward pass changes: buffers and extra state."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from monarch._torch.dtensor import local_shard
from monarch._torch.modules import buffer_dict, is_persistent_buffer
from monarch._torch.state_dicts import EXTRA_STATE
from monarch._training.tensor_tree import PackedTree, fingerprint, shaped_like

#: Values by their keys. A buffer is a tensor or None, and extra state is a `PackedTree`.
Values = dict[str, Any]


class Buffers:
    """`Buffers` gives access to the buffers and the extra state of some modules, by key.

    No gradient carries their changes, so replicas take the leader's, or roll back to a mark.
    """

    def __init__(self, modules: Mapping[str, nn.Module], device: torch.device) -> None:
        self._device = device
        self._registrations = {
            f"{prefix}.{name}": (module, name)
            for root, top in modules.items()
            for prefix, module in top.named_modules(prefix=root)
            for name in buffer_dict(module)
        }
        self._with_extra_state = {
            f"{prefix}.{EXTRA_STATE}": module
            for root, top in modules.items()
            for prefix, module in top.named_modules(prefix=root)
            if type(module).get_extra_state is not nn.Module.get_extra_state
            and type(module).set_extra_state is not nn.Module.set_extra_state
        }
        self._keys = [*self._registrations, *self._with_extra_state]
        self._initial_signatures = {key: _signature(self._get(key)) for key in self._registrations}
        self._marked: Values = {}

    def non_persistent(self) -> Values:
        """Returns the buffers that no `state_dict` holds."""
        keys = [
            key
            for key, (module, name) in self._registrations.items()
            if not is_persistent_buffer(module, name)
        ]
        return self.values(keys)

    def reshaped(self) -> Values:
        """Returns the buffers whose shape or type has changed, which a new model cannot load."""
        signatures = self._initial_signatures.items()
        return self.values([key for key, old in signatures if _signature(self._get(key)) != old])

    def values(self, keys: list[str] | None = None) -> Values:
        return {key: self._value(key) for key in (self._keys if keys is None else keys)}

    def mark(self) -> None:
        """Copies the present values, for `changes` and `roll_back`."""
        self._marked = {
            key: value.clone() if isinstance(value, Tensor) else value
            for key, value in self.values().items()
        }

    def changes(self) -> list[bool]:
        """Tells for each key whether its value differs from the marked one."""
        return [not _are_same(now, self._marked[key]) for key, now in self.values().items()]

    def chosen(self, flags: list[bool]) -> Values:
        """Returns the values whose flags are set. The flags are in the order of `changes`."""
        return self.values([key for key, flag in zip(self._keys, flags, strict=True) if flag])

    def roll_back(self) -> None:
        self.set({key: self._marked[key] for key in self.chosen(self.changes())})

    def set(self, values: Values) -> None:
        """Writes in place where it can, since compiled graphs and other modules may hold them."""
        with torch.no_grad():
            for key, value in values.items():
                if key in self._with_extra_state:
                    self._with_extra_state[key].set_extra_state(value.open(self._device))
                    continue
                module, name = self._registrations[key]
                own = self._get(key)
                if value is None:
                    buffer_dict(module)[name] = None
                elif own is None:
                    buffer_dict(module)[name] = value.to(self._device, copy=True)
                elif _fits(local_shard(own), value):
                    if not _are_same(
                        local_shard(own), value.to(own.device)
                    ):  # it may be an expanded one
                        local_shard(own).copy_(value)
                else:
                    buffer_dict(module)[name] = shaped_like(own, value.to(own.device, copy=True))

    def _value(self, key: str) -> Any:
        if key in self._with_extra_state:
            return PackedTree.of(self._with_extra_state[key].get_extra_state())
        buffer = self._get(key)
        return None if buffer is None else local_shard(buffer).detach()

    def _get(self, key: str) -> Tensor | None:
        module, name = self._registrations[key]
        buffer: Tensor | None = buffer_dict(module).get(name)
        return buffer


def _signature(buffer: Tensor | None) -> object:
    return None if buffer is None else (buffer.shape, buffer.dtype)


def _fits(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and one.dtype == other.dtype


def _are_same(one: Any, other: Any) -> bool:
    if one is None or other is None:
        return one is other
    if isinstance(one, PackedTree):
        return fingerprint(one.open()) == fingerprint(other.open())
    if one.is_sparse:
        return _are_same(one.to_dense(), other.to_dense())
    return _fits(one, other) and torch.equal(one, other)
