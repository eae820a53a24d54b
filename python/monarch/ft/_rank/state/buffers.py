"""Modules' buffers and extra state, which the forward pass changes outside of any gradient."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from monarch._training.tensor_tree import Packed, fingerprint, local, shaped_like

#: A buffer is a tensor or None. Extra state may be anything, so it is `Packed`.
Values = dict[str, Any]


class Buffers:
    def __init__(self, modules: Mapping[str, nn.Module], device: torch.device) -> None:
        self._device = device
        self._places = {
            f"{prefix}.{name}": (module, name)
            for root, top in modules.items()
            for prefix, module in top.named_modules(prefix=root)
            for name in module._buffers
        }
        self._with_extra_state = {
            f"{prefix}._extra_state": module
            for root, top in modules.items()
            for prefix, module in top.named_modules(prefix=root)
            if type(module).get_extra_state is not nn.Module.get_extra_state
            and type(module).set_extra_state is not nn.Module.set_extra_state
        }
        self._keys = [*self._places, *self._with_extra_state]
        self._forms_at_first = {key: _form(self._get(key)) for key in self._places}
        self._marked: Values = {}

    def unsaved(self) -> Values:
        """Those that no `state_dict` holds."""
        places = self._places.items()
        return self.values(
            [key for key, (m, name) in places if name in m._non_persistent_buffers_set]
        )

    def reshaped(self) -> Values:
        """Those that `load_state_dict` would find no room for in a model that was just built."""
        forms = self._forms_at_first.items()
        return self.values([key for key, form in forms if _form(self._get(key)) != form])

    def values(self, keys: list[str] | None = None) -> Values:
        return {key: self._value(key) for key in (self._keys if keys is None else keys)}

    def mark(self) -> None:
        self._marked = {
            key: value.clone() if isinstance(value, Tensor) else value
            for key, value in self.values().items()
        }

    def changes(self) -> list[bool]:
        """For each, whether it differs from the mark."""
        return [not _same(now, self._marked[key]) for key, now in self.values().items()]

    def chosen(self, flags: list[bool]) -> Values:
        return self.values([key for key, flag in zip(self._keys, flags, strict=True) if flag])

    def roll_back(self) -> None:
        self.set({key: self._marked[key] for key in self.chosen(self.changes())})

    def set(self, values: Values) -> None:
        """In place where it can, since compiled graphs and other modules may hold them."""
        with torch.no_grad():
            for key, value in values.items():
                if key in self._with_extra_state:
                    self._with_extra_state[key].set_extra_state(value.open(self._device))
                    continue
                (module, name), own = self._places[key], self._get(key)
                if own is not None and value is not None and _fits(local(own), value):
                    if not _same(local(own), value.to(own.device)):  # it may be an expanded one
                        local(own).copy_(value)
                elif value is None or own is None:
                    module._buffers[name] = (
                        None if value is None else value.to(self._device, copy=True)
                    )
                else:
                    module._buffers[name] = shaped_like(own, value.to(own.device, copy=True))

    def _value(self, key: str) -> Any:
        if key in self._with_extra_state:
            return Packed.of(self._with_extra_state[key].get_extra_state())
        buffer = self._get(key)
        return None if buffer is None else local(buffer).detach()

    def _get(self, key: str) -> Tensor | None:
        module, name = self._places[key]
        buffer: Tensor | None = module._buffers.get(name)
        return buffer


def _form(buffer: Tensor | None) -> object:
    return None if buffer is None else (buffer.shape, buffer.dtype)


def _fits(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and one.dtype == other.dtype


def _same(one: Any, other: Any) -> bool:
    if one is None or other is None:
        return one is other
    if isinstance(one, Packed):
        return fingerprint(one.open()) == fingerprint(other.open())
    if one.is_sparse:
        return _same(one.to_dense(), other.to_dense())
    return _fits(one, other) and torch.equal(one, other)
