"""This module gives the private parts of Dynamo, which is the front end of `torch.compile`.

Importing Dynamo takes about a second, so only the functions that need it do so.
"""

from typing import Any

from monarch._base.on_import import when_imported

#: A process that will compile, or make an optimizer, does well to preload this module.
DYNAMO_MODULE = "torch._dynamo"


def never_trace(package: str) -> None:
    """Has Dynamo call the functions of that package and not trace them, once it is imported."""
    when_imported(DYNAMO_MODULE, lambda dynamo: dynamo.trace_rules.add(package))


def uncompiled(value: Any) -> Any:
    """Returns the module that `torch.compile` has wrapped, and any other value as it is."""
    return getattr(value, "_orig_mod", value)


def compiled_module_type() -> type[Any]:
    """Returns the class of the wrapper that `torch.compile` makes for a module."""
    from torch._dynamo import OptimizedModule

    return OptimizedModule


def compiler_error_type() -> type[Exception]:
    """Returns the base of the errors with which `torch.compile` gives up."""
    from torch._dynamo.exc import TorchDynamoException

    return TorchDynamoException
