"""Modules' buffers, which the forward pass changes outside of any gradient."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from monarch.ft._packing import local, shaped_like

Values = dict[str, Tensor | None]


class Buffers:
    def __init__(self, modules: Mapping[str, nn.Module], device: torch.device) -> None:
        self._device = device
        self._places = {
            f"{prefix}.{name}": (module, name)
            for root, top in modules.items()
            for prefix, module in top.named_modules(prefix=root)
            for name in module._buffers
        }
        self._marked: Values = {}

    def __len__(self) -> int:
        return len(self._places)

    def unsaved(self) -> Values:
        """Those that no `state_dict` holds."""
        places = self._places.items()
        return self.values(
            [key for key, (m, name) in places if name in m._non_persistent_buffers_set]
        )

    def values(self, keys: list[str] | None = None) -> Values:
        found = {key: self._get(key) for key in (self._places if keys is None else keys)}
        return {key: None if each is None else local(each).detach() for key, each in found.items()}

    def mark(self) -> None:
        self._marked = {k: None if v is None else v.clone() for k, v in self.values().items()}

    def changes(self) -> list[bool]:
        """For each, whether it differs from the mark."""
        return [not _same(now, self._marked[key]) for key, now in self.values().items()]

    def chosen(self, flags: list[bool]) -> Values:
        return self.values([key for key, flag in zip(self._places, flags, strict=True) if flag])

    def roll_back(self) -> None:
        self.set({key: self._marked[key] for key in self.chosen(self.changes())})

    def set(self, values: Values) -> None:
        """In place where it can, since compiled graphs and other modules may hold them."""
        with torch.no_grad():
            for key, value in values.items():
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

    def _get(self, key: str) -> Tensor | None:
        module, name = self._places[key]
        buffer: Tensor | None = module._buffers.get(name)
        return buffer


def _fits(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and one.dtype == other.dtype


def _same(one: Tensor | None, other: Tensor | None) -> bool:
    if one is None or other is None:
        return one is other
    if one.is_sparse:
        return _same(one.to_dense(), other.to_dense())
    return _fits(one, other) and torch.equal(one, other)
