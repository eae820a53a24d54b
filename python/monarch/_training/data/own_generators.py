"""This module seeds the random generators that a data set or a collator has of its own.

Every rank and every worker has a copy of those. Left alone, all would draw the same numbers, and
after a restart they would draw the first ones again.
"""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from torch.utils.data import DataLoader

from monarch._native import mix_seed
from monarch._training.equality import CODE_TYPES, GENERATOR_TYPES, HANDLE_PACKAGES
from monarch._training.rng import is_seedable, seed_generator, state_of
from monarch._training.tensor_tree import fingerprint
from monarch._training.variables import VariableFinder

_T = TypeVar("_T")

_DEPTH_MAX = 8
#: A longer container probably holds the samples, and is not searched.
_MEMBERS_MAX = 256
_OBJECTS_MAX = 1 << 14

#: By its id: each generator that this process has seeded, and a checksum of its state before that.
_origins: dict[int, tuple[Any, int]] = {}


class OwnGenerators:
    """`OwnGenerators` are those that the attributes and the code of some objects lead to.

    Those of `loader` itself are left alone, since their seeds fix the order of its samples.
    """

    def __init__(self, loader: DataLoader[Any], *owners: Any) -> None:
        self._owners = owners
        self._of_loader = loader.generator, getattr(loader.sampler, "generator", None)
        self._found: list[Any] | None = None

    def call_seeded(self, seed: int, load: Callable[[], _T]) -> _T:
        """Calls `load` with generators whose streams depend on `seed`, and on their own seeds.

        The first call in a process may make a generator, as Transformers' collators do. It is then
        repeated.
        """
        if self._found is not None:
            _seed(self._found, seed)
            return load()
        before = [*self._search()]
        _seed(before, seed)
        result = load()
        self._found = [*self._search()]
        if [*map(id, self._found)] == [*map(id, before)]:
            return result
        if len(self._found) == len(before):  # a new one's own seed may depend on the worker
            for old, new in zip(before, self._found, strict=True):
                _origins[id(new)] = new, _origins[id(old)][1]
        return self.call_seeded(seed, load)

    def _search(self) -> Iterator[Any]:
        finder = VariableFinder({"__getitem__", "__getitems__"})
        queue = [(0, each) for each in self._owners]
        seen = {*map(id, (*self._owners, *self._of_loader))}
        for depth, subject in queue:
            if isinstance(subject, GENERATOR_TYPES):
                yield from filter(is_seedable, [subject])
            elif depth < _DEPTH_MAX and len(queue) < _OBJECTS_MAX:
                members = [*_members_of(subject), *(each.get() for each in finder.add(subject))]
                for member in members:
                    if not isinstance(member, int | float | str) and id(member) not in seen:
                        seen.add(id(member))
                        queue.append((depth + 1, member))


def _members_of(subject: Any) -> list[Any]:
    kind = type(subject)
    if issubclass(kind, CODE_TYPES) or f"{kind.__module__}.".startswith(HANDLE_PACKAGES):
        return []
    if not issubclass(kind, dict | list | tuple):
        subject = vars(subject) if kind.__dictoffset__ else {}
    if len(subject) > _MEMBERS_MAX:
        return []
    return [*(dict.values(subject) if isinstance(subject, dict) else subject)]


def _seed(generators: list[Any], seed: int) -> None:
    for generator in generators:
        if id(generator) not in _origins:
            _origins[id(generator)] = generator, fingerprint(state_of(generator))
        seed_generator(generator, mix_seed(seed, _origins[id(generator)][1]))
