"""This module describes the overloads in `torch.ops`, and names ATen's private operators."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch

#: `Tensor.to` becomes this operator if it has to copy.
TO_COPY: Any = torch.ops.aten._to_copy
#: `Tensor.item` becomes this operator.
ITEM: Any = torch.ops.aten._local_scalar_dense
#: This operator is like `view`, but autograd does not take its result for a view.
UNSAFE_VIEW: Any = torch.ops.aten._unsafe_view
#: This multiplies each group of rows with its own matrix, as a layer of experts does.
GROUPED_MM: Any = torch.ops.aten._grouped_mm
#: `F.embedding_bag` becomes one of these, depending on whether it needs a gradient.
EMBEDDING_BAGS: tuple[Any, ...] = (
    torch.ops.aten._embedding_bag,
    torch.ops.aten._embedding_bag_forward_only,
)
#: The names of the schemas of operators that work element by element on lists begin with these.
ELEMENTWISE_LIST_PREFIXES = "aten::_foreach_", "aten::_fused_adam"

#: Returns an overload's schema, with its `name`, `arguments` and `returns`.
schema_of: Callable[[Any], Any] = attrgetter("_schema")
#: Returns the native function that an overload's `__call__` passes its arguments on to.
native_function_of: Callable[[Any], Callable[..., Any]] = attrgetter("_op")


def is_composite(op: Any) -> bool:
    """Returns whether an overload has no kernel of its own, and only calls other operators."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return has_kernel(op.name(), "CompositeImplicitAutograd") and not has_kernel(op.name(), "CPU")


def is_embedding_bag(name: str) -> bool:
    """Returns whether this is the name of one of `EMBEDDING_BAGS`, or of its backward pass."""
    return "_embedding_bag" in name


def defining_module_of(op: Any) -> str:
    """Returns the name of the module that a process must import to have this overload."""
    custom = torch._library.custom_ops.OPDEFS.get(op.name())
    return getattr(custom and custom._init_fn, "__module__", "torch")
