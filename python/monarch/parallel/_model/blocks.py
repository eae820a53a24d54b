"""Finds the blocks that a plan is made of, and the places of a model's tensors."""

from collections.abc import Collection, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from monarch.parallel._tensor_parallel import rules  # noqa: F401, which registers them

#: A module and the name under which it has a parameter or a buffer.
Place = tuple[nn.Module, str]


_T = TypeVar("_T")


_LISTS = nn.ModuleList, nn.ModuleDict, nn.Sequential


def choose_blocks(model: nn.Module, unfit: Collection[nn.Module]) -> list[str]:
    """The layers of a stack, and the modules with parameters that stand beside it."""
    total = _size(model)

    def is_stack(module: nn.Module) -> bool:
        return isinstance(module, _LISTS) and sum(map(_is_composite, module.children())) > 1

    def within(name: str, module: nn.Module, is_layer: bool) -> Iterator[str]:
        is_large = _is_composite(module) and 2 * _size(module) > total
        has_stack = not is_layer and any(map(is_stack, module.modules()))
        is_list = isinstance(module, nn.ModuleList | nn.ModuleDict | nn.ParameterList)
        is_attention = isinstance(module, nn.MultiheadAttention)  # it calls none of its children
        if module in unfit or is_list or ((is_large or has_stack) and not is_attention):
            for key, child in module.named_children():
                yield from within(f"{name}.{key}".lstrip("."), child, is_stack(module))
        elif _size(module):
            yield name

    found = {model.get_submodule(name): name for name in reversed([*within("", model, False)])}
    return [*reversed(found.values())] or [""]


def _size(module: nn.Module) -> int:
    return sum(each.numel() for each in module.parameters())


def _is_composite(module: nn.Module) -> bool:
    return any(next(child.parameters(), None) is not None for child in module.children())


def places_of(model: nn.Module, kind: str) -> dict[str, list[Place]]:
    """Of "_parameters" or "_buffers", by the first name of each tensor."""
    names: dict[int, str] = {}
    places: dict[str, list[Place]] = {}
    for prefix, module in model.named_modules():
        for key, tensor in getattr(module, kind).items():
            if tensor is not None:
                name = names.setdefault(id(tensor), f"{prefix}.{key}".lstrip("."))
                places.setdefault(name, []).append((module, key))
    return places


def unaliased(result: _T) -> _T:
    """FSDP's hook on a view is lost if the view is changed in place. This copies nothing."""

    def is_view(leaf: Any) -> bool:
        return isinstance(leaf, Tensor) and leaf._base is not None and leaf.requires_grad

    def own(leaf: Any) -> Any:
        return torch.ops.aten._unsafe_view(leaf, leaf.shape) if is_view(leaf) else leaf

    return pytree.tree_map(own, result) if any(map(is_view, pytree.tree_leaves(result))) else result
