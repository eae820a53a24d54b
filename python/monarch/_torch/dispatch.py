"""This module gives what is needed to write tensor subclasses and modes, and to bypass them."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, overrides
from torch.overrides import TorchFunctionMode
from torch.utils import _mode_utils, _python_dispatch
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

_NewContext = Callable[[], AbstractContextManager[object]]

#: In this context no dispatch mode and no subclass's `__torch_dispatch__` sees the operators.
no_dispatch: _NewContext = _mode_utils.no_dispatch
#: In this context no dispatch mode sees the operators, but subclasses still do.
no_dispatch_modes: _NewContext = _python_dispatch._disable_current_modes
#: In this context neither modes nor subclasses get calls of `__torch_function__`.
no_torch_function: _NewContext = torch._C.DisableTorchFunction
#: In this context subclasses get no calls of `__torch_function__`, but modes still do.
no_subclass_torch_function: _NewContext = torch._C.DisableTorchFunctionSubclass
#: In this context autocast is off for all types of device.
no_autocast: _NewContext = torch._C._DisableAutocast
#: In this context operators bypass autograd, and also its tracking of views and versions.
below_autograd: _NewContext = torch._C._AutoDispatchBelowADInplaceOrView

#: As a subclass's `__torch_function__`, this leaves all to its `__torch_dispatch__`.
DISABLED_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
#: Takes a class, a shape and more of a layout, and makes an instance that has no memory.
make_wrapper_subclass: Callable[..., Any] = Tensor._make_wrapper_subclass
#: Takes a class, a tensor and `requires_grad`, and makes a leaf of that class on the same memory.
make_subclass: Callable[..., Any] = Tensor._make_subclass

#: Returns this thread's dispatch modes, with the innermost last.
dispatch_modes: Callable[[], list[TorchDispatchMode]] = (
    _python_dispatch._get_current_dispatch_mode_stack
)
#: Returns how many dispatch modes this thread has, without making a list of them.
count_dispatch_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack

#: Returns this thread's innermost function mode, if it has any.
top_function_mode: Callable[[], TorchFunctionMode | None] = overrides._get_current_function_mode
pop_function_mode: Callable[[], TorchFunctionMode] = overrides._pop_mode
push_function_mode: Callable[[TorchFunctionMode], None] = overrides._push_mode


def set_wrapper_layout(
    wrapper: Tensor, storage: Any, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]
) -> None:
    """Gives a wrapper subclass's instance another storage and layout, unseen by its class."""
    meta = torch._C.DispatchKeySet(torch._C.DispatchKey.Meta)
    with no_dispatch():
        torch.ops.aten.set_.source_Storage_storage_offset.redispatch(
            meta, wrapper, storage, offset, shape, strides
        )
