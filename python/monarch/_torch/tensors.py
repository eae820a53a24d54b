"""This module reads and sets what torch keeps private on a tensor, also to pickle it.

It does not import torch, because every proc loads it. Whoever has a tensor has imported torch.
"""

import struct
import sys
from collections.abc import Callable, Sequence
from operator import attrgetter, methodcaller
from typing import TYPE_CHECKING, Any, Final

from monarch import _native

if TYPE_CHECKING:
    from torch import Tensor

#: A tensor subclass's instance counts as an `nn.Parameter` if this attribute of it is true.
PARAMETER_FLAG: Final = "_is_param"
_PICKLING_METHODS = "__reduce_ex__", "__reduce__", "_reduce_ex_internal", "__torch_dispatch__"

#: Returns the counter that torch increments whenever a tensor or a view of it is changed in place.
version_of: "Callable[[Tensor], int]" = attrgetter("_version")
#: Returns the tensor of which autograd takes this one to be a view, if any.
view_base_of: "Callable[[Tensor], Tensor | None]" = attrgetter("_base")
#: Returns the dicts of `register_hook` and of `register_post_accumulate_grad_hook`. Each is None
#: until it has had a hook.
gradient_hook_dicts: Callable[[Any], tuple[Any, Any]] = attrgetter(
    "_backward_hooks", "_post_accumulate_grad_hooks"
)
#: Returns whether a tensor is one of autograd's zeros, which have no memory.
is_zero_tensor: "Callable[[Tensor], bool]" = methodcaller("_is_zerotensor")


def set_lazy_flags(tensor: "Tensor", is_conj: bool, is_neg: bool) -> None:
    """Says in place whether the tensor's values are the conjugates or negatives of its memory's."""
    native = sys.modules["torch"]._C
    native._set_conj(tensor, is_conj)
    native._set_neg(tensor, is_neg)


def is_held_by_torch(tensor: "Tensor") -> bool:
    """Returns whether more than its Python object holds the tensor, as a backward pass may."""
    return bool(tensor._use_count() > 1)  # type: ignore[attr-defined]


def has_storage(tensor: "Tensor") -> bool:
    return bool(sys.modules["torch"]._C._has_storage(tensor))


def sparse_values(tensor: "Tensor") -> "Tensor":
    """Returns a sparse tensor's values. Unlike `values()`, it takes one that is not coalesced."""
    return tensor._values()


def lazy_clone(tensor: "Tensor") -> "Tensor":
    """Returns a copy that shares the tensor's memory until either of them is written to."""
    clone: Tensor = sys.modules["torch"]._lazy_clone(tensor)
    return clone


def read_only_address(tensor: "Tensor") -> int:
    """Returns the address of the tensor's storage. `data_ptr` would make a lazy clone copy it."""
    return int(sys.modules["torch"]._C._data_address(tensor))


def zero_all(tensors: list[Any]) -> None:
    """Fills the tensors with zeros, in as few kernels as possible."""
    sys.modules["torch"]._foreach_zero_(tensors)


def copy_all(targets: Sequence[Any], sources: Sequence[Any]) -> None:
    """Copies each of the sources into its target, in one call."""
    sys.modules["torch"]._foreach_copy_(targets, sources)


def without_dispatch() -> Any:
    """Returns `dispatch.no_dispatch()`, for a module that must not import torch."""
    return sys.modules["torch"]._C._DisableTorchDispatch()


def reduce_gpu_storage(typed_storage: Any) -> Any:
    """Reduces a `TypedStorage` as a copy on the CPU. Returns None unless it is on a GPU."""
    storage = typed_storage._untyped_storage
    if storage.device.type in ("cpu", "meta"):
        return None
    kind = type(typed_storage)
    return kind(wrap_storage=storage.cpu(), dtype=typed_storage.dtype, _internal=True).__reduce__()


def has_own_pickling(subclass: type) -> bool:
    """Returns whether a subclass of `Tensor` overrides anything that decides how it is pickled."""
    base = sys.modules["torch"].Tensor
    return any(getattr(subclass, name) is not getattr(base, name) for name in _PICKLING_METHODS)


def as_plain_tensor(instance: Any) -> Any:
    """Returns a plain tensor on the memory of a subclass's instance. It runs no code of that."""
    torch = sys.modules["torch"]
    with torch._C.DisableTorchFunctionSubclass():
        return instance.detach().as_subclass(torch.Tensor).requires_grad_(instance.requires_grad)


def reduce_as_subclass(instance: Any, rebuild: Any, arguments: Any) -> tuple[Any, ...]:
    """Reduces a subclass's instance, whose plain tensor `rebuild(*arguments)` gives."""
    torch = sys.modules["torch"]
    state = torch._utils._get_obj_state(instance)
    return torch._tensor._rebuild_from_type_v2, (rebuild, type(instance), arguments, state)


# A CPU generator's state begins with its seed, one more than the words that are left, whether it
# was seeded, the index of the next word, and the words.
_GENERATOR_STATE = struct.Struct("=QiiQ624Q")


def discard_random_words(generator: Any, count: int) -> None:
    """Moves a CPU generator on by at least one draw of 32 bits, without making the numbers."""
    state = generator.get_state()
    seed, left, is_seeded, _, *words = _GENERATOR_STATE.unpack_from(state.numpy())
    words, drawn = _native.discard_mt19937(words, len(words) + 1 - left, count)
    fields = seed, len(words) + 1 - drawn, is_seeded, drawn, *words
    _GENERATOR_STATE.pack_into(state.numpy(), 0, *fields)
    generator.set_state(state)
