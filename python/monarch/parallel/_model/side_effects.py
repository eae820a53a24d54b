"""This module finds the Python state that a model's `forward` changes, and what that rules out.

A block that counts its calls must not be recomputed. A value that one block leaves in an attribute,
a global or an argument would not reach another pipeline stage, so no cut may come between them.
"""

import collections
import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn

from monarch._base.errors import UsageError
from monarch._torch import patches
from monarch._training.variables import VariableFinder
from monarch.parallel._model.python_values import (
    ATOM_TYPES,
    CODE_TYPES,
    TORCH_ATTRIBUTES,
    differ,
    reachable_values,
    variables_by_module,
)


class Access(NamedTuple):
    """An access is one read or write of a variable, inside a block or in the code after it."""

    block: int
    is_inside: bool
    is_write: bool


@dataclass
class SideEffects:
    """This watches calls of a model: the first shows what changes, and later ones who uses it."""

    model: nn.Module
    #: The name of each variable that changes. A key is a module with an attribute's name, the id of
    #: a mutable object, or the key of a `Variable`.
    names: dict[Any, str] = field(default_factory=dict)
    accesses: dict[Any, list[Access]] = field(default_factory=dict)

    @contextlib.contextmanager
    def watching(self, locate: Callable[[], tuple[int, bool]]) -> Iterator[None]:
        """Watches one call. `locate` gives the latest block, and whether the model is inside it."""
        modules = {module: name for name, module in self.model.named_modules()}
        attributes = {
            id(value): (f"{prefix}.{key}".lstrip("."), value)
            for module, prefix in modules.items()
            for key, value in vars(module).items()
            if key not in TORCH_ATTRIBUTES and not isinstance(value, ATOM_TYPES + CODE_TYPES)
        }
        used = variables_by_module(self.model)
        outer = {module: [each.key for each in own] for module, own in used.items()}
        getters = {each.key: each.get for own in used.values() for each in own}
        before = {key: reachable_values(value) for key, (_, value) in attributes.items()}
        before_outer = {name: reachable_values(get()) for name, get in getters.items()}
        log: dict[Any, list[Access]] = collections.defaultdict(list)
        set_attribute, known = nn.Module.__setattr__, set(self.names)

        def write(module: nn.Module, key: str, value: Any) -> None:
            set_attribute(module, key, value)
            if key in vars(module) and key not in TORCH_ATTRIBUTES and module in modules:
                self.names[module, key] = f"{modules[module]}.{key}".lstrip(".")
                log[module, key].append(Access(*locate(), True))

        def read(module: nn.Module, key: str) -> Any:
            value = object.__getattribute__(module, key)
            variables = outer.get(module, ()) if key == "forward" else (id(value), (module, key))
            for variable in known.intersection(variables):
                log[variable].append(Access(*locate(), False))
            return value

        with patches.intercepting_module_attributes(write, read if known else None):
            yield
        changed: dict[Any, str] = {
            key: name
            for key, (name, value) in attributes.items()
            if differ(before[key], reachable_values(value))
        }
        changed |= {
            name: name[1]
            for name, get in getters.items()
            if differ(before_outer[name], reachable_values(get()))
        }
        for key in changed:  # any read of a changed object may have been what changed it
            log[key] += [each._replace(is_write=True) for each in log[key]]
        self.names |= changed
        self.accesses = log

    def require_shared_with(self, loss: Any) -> None:
        """Raises if the loss uses its own copy of a variable that the model changes.

        The script's functions reach a proc by value, each pickle with its own globals and closures.
        """
        changed = {key[1]: key for key in self.names if type(key) is tuple and type(key[0]) is int}
        for variable in VariableFinder().add(loss):
            is_copy = variable.name in changed and variable.key not in self.names
            if is_copy and not isinstance(variable.holder, type):
                raise UsageError(
                    f"the model changes the variable {variable.name}, but on the procs the loss "
                    "has its own copy of that. Return the value from forward, or keep it in an "
                    "attribute of the model and read it in compute_loss"
                )

    def changes_numbers(self) -> bool:
        """Tells whether a variable that changes may be a counter, as an attribute's number is."""
        attributes = (key for key in self.names if isinstance(key, tuple))
        return any(
            not isinstance(owner, nn.Module) or type(vars(owner).get(name)) in (int, float)
            for owner, name in attributes
        )

    def stateful_blocks(self) -> set[int]:
        """Returns the blocks that read a variable and then write it, and so must not run twice."""
        found = set()
        for accesses in self.accesses.values():
            first_accesses = {each.block: each for each in reversed(accesses) if each.is_inside}
            writers = {each.block for each in accesses if each.is_inside and each.is_write}
            found |= {block for block in writers if not first_accesses[block].is_write}
        return found

    def forbidden_cuts(self, blocks: int) -> dict[int, str]:
        """Returns the reason for each block at which no pipeline stage can begin."""
        found: dict[int, str] = {}
        for variable, accesses in self.accesses.items():
            reads = {each for each in accesses if not each.is_write}
            for write in {*accesses} - reads:
                for read in reads:
                    cuts = range(0)
                    if read.block < write.block and not accesses[0].is_write:
                        cuts = range(read.block + 1, write.block + 1)
                    elif write.is_inside:  # all later stages run the code between blocks again
                        cuts = range(write.block + 1, read.block + 1 if read.is_inside else blocks)
                    reason = f"{self.names[variable]} would change on only one stage"
                    found = dict.fromkeys(cuts, reason) | found
        return found


@contextlib.contextmanager
def watching_arguments(arguments: Any, on_change: Callable[[], None]) -> Iterator[None]:
    """Calls `on_change` if a block changes a number or a flag inside its arguments.

    A Hugging Face cache does not count, since each stage has its own.
    """

    def values() -> list[Any]:
        given = [each for each in arguments if not hasattr(each, "get_seq_length")]
        return [each for each in reachable_values(given) if isinstance(each, bool | int | float)]

    before = values()
    yield
    if before != values():
        on_change()
