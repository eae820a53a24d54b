"""This module finds the modules behind a dict of tensors, which a pull into it would bypass.

A tensor does not know its module, so the garbage collector's list of objects is searched.
"""

import gc
import sys
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from monarch._torch.dtensor import local_shard
from monarch._torch.fsdp import module_of_record, parameter_record_types
from monarch._torch.modules import buffer_dict, child_dict, is_constructed, parameter_dict
from monarch._torch.state_dicts import metadata_of
from monarch._torch.storage import use_count
from monarch.rdma._weights import hooks
from monarch.rdma._weights.state_dicts import require_state, storage_of

State = Mapping[str, Any]

# The key is the storage of a state dict's first tensor. This saves a search in each later pull.
_module_by_storage: Any = WeakIdKeyDictionary()


class PullTarget(NamedTuple):
    """A target is what a pull loads into."""

    state: State
    model: nn.Module | None  # whose state dict that is
    modules: list[nn.Module]  # that compute with it

    def addresses(self) -> list[int]:
        """Returns the addresses of the tensors that it has now."""
        if self.model is None:
            return [*map(_address, self.state.values())]
        return [_address(each) for module in self.model.modules() for each in own_tensors(module)]


def is_module(value: object) -> bool:
    return isinstance(value, nn.Module)


def target_of(model: Any, state: State) -> PullTarget:
    """Raises `ValueError` for a dict whose model would not run what is put into it."""
    require_state(state)
    if isinstance(model, nn.Module):
        return PullTarget(state, model, list(model.modules()))
    tensors = [each for each in state.values() if isinstance(each, Tensor)]
    if not tensors or (metadata_of(state) is None and not any(map(_may_be_shared, tensors))):
        return PullTarget(state, None, [])
    key = _first_storage(tensors)
    known = _module_by_storage[key]() if key in _module_by_storage else None
    if known is not None and _is_state_of(known, state):
        return PullTarget(state, known, list(known.modules()))
    modules, sharded = _live_objects()
    users = _users_of(state, modules, sharded)
    for module in reversed(users):
        if _is_state_of(module, state):
            _module_by_storage[key] = weakref.ref(module)
            return PullTarget(state, module, list(module.modules()))
    _require_no_bypass(users)
    _require_no_copies(state, modules)
    return PullTarget(state, None, users)


def own_tensors(module: nn.Module) -> Iterator[Tensor]:
    held = *parameter_dict(module).values(), *buffer_dict(module).values()
    return (each for each in held if each is not None)


def _address(value: Any) -> int:
    return 0 if storage_of(value) is None else int(local_shard(value).data_ptr())


def _may_be_shared(tensor: Tensor) -> bool:
    """A storage that no other tensor shares has two users: its tensor, and this function."""
    if type(tensor) is not Tensor or (storage := storage_of(tensor)) is None:
        return True
    return use_count(storage) > 2


def _first_storage(tensors: list[Any]) -> object:
    first = local_shard(tensors[0])
    return first if storage_of(first) is None else first.untyped_storage()


def _live_objects() -> tuple[list[nn.Module], list[Any]]:
    """Returns all modules, and all of FSDP2's records of a parameter."""
    kinds: tuple[type[Any], ...] = (nn.Module, *parameter_record_types())
    found = [each for each in gc.get_objects() if issubclass(type(each), kinds)]
    modules = [each for each in found if is_module(each) and is_constructed(each)]
    sharded = [each for each in found if not is_module(each) and hasattr(each, "sharded_param")]
    return modules, sharded


def _users_of(state: State, modules: list[nn.Module], sharded: list[Any]) -> list[nn.Module]:
    """Returns the modules that hold one of its tensors, and then those that contain them."""
    storages = {*map(storage_of, state.values())} - {None}
    users = [m for m in modules if not storages.isdisjoint(map(storage_of, own_tensors(m)))]
    # While FSDP2 has gathered a weight, its module does not hold the shard.
    users += (module_of_record(p) for p in sharded if storage_of(p.sharded_param) in storages)
    parents = defaultdict(list)
    for module in modules:
        for child in child_dict(module).values():
            parents[id(child)].append(module)
    found: dict[int, nn.Module] = {}
    for module in users:  # the list grows meanwhile
        if id(module) not in found:
            found[id(module)] = module
            users += parents[id(module)]
    return list(found.values())


def _is_state_of(module: nn.Module, state: State) -> bool:
    own = module.state_dict()
    return own.keys() == state.keys() and all(
        storage_of(value) == storage_of(own[name]) for name, value in state.items()
    )


def _require_no_bypass(users: list[nn.Module]) -> None:
    sharded = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    for module in users:
        if isinstance(module, sharded) or hooks.has_load_code(module):
            raise ValueError(
                f"these tensors are in use by a {type(module).__name__}, which would not hear of "
                "the new weights, although it has load hooks or is sharded by FSDP2. Pull into "
                "the module, or into clones that you then give to load_state_dict"
            )


def _require_no_copies(state: State, modules: list[nn.Module]) -> None:
    """Raises if the state is that of a module which copies it, or was cast or moved since."""
    paths = (metadata_of(state) or {}).keys()
    children = {path for path in paths if path and "." not in path}
    if not paths:
        return
    for module in modules:
        if child_dict(module).keys() != children:
            continue
        own = module.state_dict()
        if own.keys() != state.keys():
            continue
        held = {storage_of(each) for each in (*module.parameters(), *module.buffers())}
        makes_copies = not {*map(storage_of, own.values())} <= held | {None}
        if makes_copies or _types_and_devices(own, own) != _types_and_devices(state, own):
            raise ValueError(
                f"this state dict holds copies of the weights of a {type(module).__name__}, which "
                "would go on with its old ones. Pull into the module. To fill only the copies, "
                "pull into dict(state_dict)"
            )


def _types_and_devices(state: State, names: Iterable[str]) -> list[object]:
    values = (state[name] for name in names)
    return [(each.dtype, each.device) if isinstance(each, Tensor) else None for each in values]
