"""This module divides a model into blocks, and finds where its tensors are registered.

A block is a module that a plan treats as a whole, such as a transformer layer. It is what FSDP
gathers at once, what is recomputed, and what a pipeline stage is made of.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from monarch._torch.modules import PARAMETERS, Registry

#: A registration is a module, and the name under which it has a parameter or a buffer.
Registration = tuple[nn.Module, str]
#: For each registration, a function gives the tensor that is to replace the registered one.
Replacements = Mapping[Registration, Callable[[Any], Tensor]]

_LISTS = nn.ModuleList, nn.ModuleDict, nn.Sequential


class OpLocation(NamedTuple):
    """This says in or after which block of the model an operation runs.

    Code between blocks belongs to the block before it, and the code before all to the first.
    """

    block: int
    is_inside: bool
    is_backward: bool
    #: Whether it works on a weight's finished gradient, as that weight's hooks do.
    is_for_weight: bool = False


def choose_blocks(
    model: nn.Module, unfit: Collection[nn.Module], undivided: Collection[nn.Module] = ()
) -> list[str]:
    """Returns the names of the layers of each stack, and of the other modules with parameters.

    A module in `unfit` is no block itself, and is divided into its children. One in `undivided`
    is divided only then.
    """
    total = _size(model)

    def is_stack(module: nn.Module) -> bool:
        return isinstance(module, _LISTS) and sum(map(_is_composite, module.children())) > 1

    def within(name: str, module: nn.Module, is_layer: bool) -> Iterator[str]:
        is_large = _is_composite(module) and 2 * _size(module) > total
        has_stack = not is_layer and any(map(is_stack, module.modules()))
        is_list = isinstance(module, nn.ModuleList | nn.ModuleDict | nn.ParameterList)
        # Torch's attention calls none of its children.
        is_unit = isinstance(module, nn.MultiheadAttention) or module in undivided
        if module in unfit or is_list or ((is_large or has_stack) and not is_unit):
            for key, child in module.named_children():
                yield from within(f"{name}.{key}".lstrip("."), child, is_stack(module))
        elif _size(module):
            yield name

    # A module that has several names is one block, under the first of them.
    names = list(within("", model, False))
    found = {model.get_submodule(name): name for name in reversed(names)}
    return list(reversed(found.values())) or [""]


def _size(module: nn.Module) -> int:
    return sum(each.numel() for each in module.parameters())


def _is_composite(module: nn.Module) -> bool:
    return any(next(child.parameters(), None) is not None for child in module.children())


def registrations_of(model: nn.Module, registry: Registry) -> dict[str, list[Registration]]:
    """Returns all registrations of each tensor, by its first name. A tied weight has several."""
    names: dict[int, str] = {}
    registrations: dict[str, list[Registration]] = {}
    for prefix, module in model.named_modules():
        for key, tensor in getattr(module, registry).items():
            if tensor is not None:
                name = names.setdefault(id(tensor), f"{prefix}.{key}".lstrip("."))
                registrations.setdefault(name, []).append((module, key))
    return registrations


def register(registrations: list[Registration], registry: Registry, tensor: Tensor | None) -> None:
    """Puts `tensor` at each of these registrations, without calling the modules' own setters."""
    for module, key in registrations:
        getattr(module, registry)[key] = tensor


@contextlib.contextmanager
def replacing_tensors(
    replacements: Replacements, registry: Registry = PARAMETERS
) -> Iterator[None]:
    """Replaces each of these tensors with what its function makes of it, until the context ends."""
    originals = {(module, key): getattr(module, registry)[key] for module, key in replacements}
    try:
        for (module, key), replace in replacements.items():
            getattr(module, registry)[key] = replace(originals[module, key])
        yield
    finally:
        for (module, key), original in originals.items():
            getattr(module, registry)[key] = original
