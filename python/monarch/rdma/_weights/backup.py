"""This module restores a model after a `load_state_dict` that has failed half way."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from monarch._torch.dtensor import local_shard
from monarch.rdma._weights.copying import is_expanded
from monarch.rdma._weights.state_dicts import storage_of
from monarch.rdma._weights.targets import own_tensors


@contextlib.contextmanager
def undoing_on_error(model: nn.Module) -> Iterator[None]:
    """Restores each module's attributes, tensors and extra state if the block raises.

    The copies of the tensors are kept on the CPU.
    """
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
            if isinstance(container, list):
                container.extend(content)
            else:
                container.update(content)
        for tensor, data, values in saved:
            tensor.data = data
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                if not is_expanded(tensor):  # nothing can have written to such a view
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
    for tensor in (*own_tensors(module), *attributes):
        local = local_shard(tensor)
        is_freed = storage_of(local) is not None and not local.untyped_storage().nbytes()
        if not (local.is_meta or is_freed):
            yield local
