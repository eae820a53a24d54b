"""Puts a model back as it was, after a `load_state_dict` that has failed half way."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from monarch.rdma._weights.owners import own_tensors
from monarch.rdma._weights.tensors import local_part, storage_of


@contextlib.contextmanager
def undoing_on_error(model: nn.Module) -> Iterator[None]:
    """It covers each module's attributes, tensors and extra state. The copies are on the CPU."""
    modules = list(model.modules())
    extra_states = [(m, copy.deepcopy(m.get_extra_state())) for m in modules if _has_extra_state(m)]
    containers: list[Any] = [vars(module) for module in modules]
    containers += [v for m in modules for v in vars(m).values() if isinstance(v, dict | list | set)]
    contents = [each.copy() for each in containers]
    tensors = {id(each): each for module in modules for each in _tensors_of(module)}
    saved = [(t, t.data, t.detach().to("cpu", copy=True)) for t in tensors.values()]
    try:
        yield
    except BaseException:
        for module, state in extra_states:
            module.set_extra_state(state)
        for container, content in zip(containers, contents, strict=True):
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(content)
        for tensor, data, values in saved:
            tensor.data = data
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                if not _is_expanded(tensor):
                    tensor.copy_(values)
        raise


def _has_extra_state(module: nn.Module) -> bool:
    kind = type(module)
    return (
        kind.get_extra_state is not nn.Module.get_extra_state
        and kind.set_extra_state is not nn.Module.set_extra_state
    )


def _tensors_of(module: nn.Module) -> Iterator[Tensor]:
    attributes = (each for each in vars(module).values() if isinstance(each, Tensor))
    for each in (*own_tensors(module), *attributes):
        local = local_part(each)
        is_freed = storage_of(local) is not None and not local.untyped_storage().nbytes()
        if not (local.is_meta or is_freed):
            yield local


def _is_expanded(tensor: Tensor) -> bool:
    """Nothing can have written to such a view."""
    return tensor.layout is torch.strided and any(
        size > 1 and not step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
