"""Finds the Python state that a model's `forward` changes, and what that rules out.

A block that counts its calls must not be recomputed. A value that one block leaves in an attribute,
a global or an argument would not reach another pipeline stage, so no cut may come between them.
"""

import collections
import contextlib
import functools
import inspect
import itertools
import operator
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from unittest import mock

from torch import Tensor, nn

_ATOMS = type(None), bool, int, float, str
_CODE = type, types.ModuleType, types.FunctionType, types.MethodType, nn.Module
_TORCH_S_OWN = frozenset(vars(nn.Module()))
_LIBRARIES = "logging", "monarch", "torch."
_DEPTH_MAX = 4
_PLAIN_VALUES_MAX = 1024


class Access(NamedTuple):
    block: int
    is_inside: bool
    is_write: bool


@dataclass
class SideEffects:
    """Watches calls of a model. The first finds what changes, and later ones who uses that."""

    model: nn.Module
    #: What each variable is called. Its key is a module and a name, or a mutable object's id.
    names: dict[Any, str] = field(default_factory=dict)
    accesses: dict[Any, list[Access]] = field(default_factory=dict)

    @contextlib.contextmanager
    def watching(self, place: Callable[[], tuple[int, bool]]) -> Iterator[None]:
        """`place` gives the latest block, and whether the model is inside it."""
        modules = {module: name for name, module in self.model.named_modules()}
        attributes = {
            id(value): (f"{prefix}.{key}".lstrip("."), value)
            for module, prefix in modules.items()
            for key, value in vars(module).items()
            if key not in _TORCH_S_OWN and not isinstance(value, _ATOMS + _CODE)
        }
        outer = {kind: outer_variables(kind) for kind in {*map(type, modules)}}
        getters = {name: get for each in outer.values() for name, get in each.items()}
        before = {key: _contents(value) for key, (_, value) in attributes.items()}
        before_outer = {name: _contents(get()) for name, get in getters.items()}
        log: dict[Any, list[Access]] = collections.defaultdict(list)
        set_attribute, known = nn.Module.__setattr__, set(self.names)

        def write(module: nn.Module, key: str, value: Any) -> None:
            set_attribute(module, key, value)
            if key in vars(module) and key not in _TORCH_S_OWN and module in modules:
                self.names[module, key] = f"{modules[module]}.{key}".lstrip(".")
                log[module, key].append(Access(*place(), True))

        def read(module: nn.Module, key: str) -> Any:
            value = object.__getattribute__(module, key)
            variables = (
                outer.get(type(module), ()) if key == "forward" else (id(value), (module, key))
            )
            for variable in known.intersection(variables):
                log[variable].append(Access(*place(), False))
            return value

        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.object(nn.Module, "__setattr__", write))
            if known:
                stack.enter_context(mock.patch.object(nn.Module, "__getattribute__", read))
            yield
        changed: dict[Any, str] = {
            key: name
            for key, (name, value) in attributes.items()
            if _differ(before[key], _contents(value))
        }
        changed |= {
            name: name[1]
            for name, get in getters.items()
            if _differ(before_outer[name], _contents(get()))
        }
        for key in changed:  # any use of it may have been the change
            log[key] += [each._replace(is_write=True) for each in log[key]]
        self.names |= changed
        self.accesses = log

    def stateful_blocks(self) -> set[int]:
        """Those that would find another value if they ran again."""
        found = set()
        for accesses in self.accesses.values():
            firsts = {each.block: each for each in reversed(accesses) if each.is_inside}
            writers = {each.block for each in accesses if each.is_inside and each.is_write}
            found |= {block for block in writers if not firsts[block].is_write}
        return found

    def barriers(self, blocks: int) -> dict[int, str]:
        """Why no stage can begin at a block."""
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
    """For the plain values in a block's arguments. A Hugging Face cache is each stage's own."""

    def values() -> list[Any]:
        given = [each for each in arguments if not hasattr(each, "get_seq_length")]
        return [each for each in _contents(given) if isinstance(each, _ATOMS[1:4])]

    before = values()
    yield
    if before != values():
        on_change()


def outer_variables(kind: Any) -> dict[tuple[int, str], Callable[[], Any]]:
    """The globals and the closure that a class's `forward` names."""
    function = inspect.unwrap(
        vars(next(e for e in kind.__mro__ if "forward" in vars(e)))["forward"]
    )
    if not isinstance(function, types.FunctionType):
        return {}
    scope, code = function.__globals__, function.__code__
    found: dict[tuple[int, str], Callable[[], Any]] = {
        (id(scope), name): functools.partial(scope.get, name)
        for name in code.co_names
        if name in scope
    }
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        found[id(cell), name] = functools.partial(_value_in, cell)
    return found


def _value_in(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # its variable is not bound yet
        return None


def plain_values(value: Any) -> list[Any]:
    """The first numbers and strings that it is or holds."""
    first = itertools.islice(_walk(value), _PLAIN_VALUES_MAX)
    return [each for each in first if isinstance(each, _ATOMS)]


def _contents(value: Any) -> list[Any]:
    return [*_walk(value)]


def _walk(value: Any, depth: int = _DEPTH_MAX) -> Iterator[Any]:
    """It, and what it holds. A library's own objects, such as loggers, are not looked into."""
    members: Any = ()
    if isinstance(value, dict):
        members = value.values()
    elif isinstance(value, list | tuple | set | collections.deque):
        members = value
    elif not (
        isinstance(value, (Tensor, *_ATOMS, *_CODE))
        or type(value).__module__.startswith(_LIBRARIES)
    ):
        members = getattr(value, "__dict__", {}).values()
    yield value
    for member in members if depth else ():
        yield from _walk(member, depth - 1)


def _differ(one: list[Any], other: list[Any]) -> bool:
    return len(one) != len(other) or not all(map(operator.is_, one, other))
