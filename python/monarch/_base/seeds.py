"""This module gives a forked proc the global random generators that a fresh one would have."""

import contextlib
import functools
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

from monarch._base.on_import import when_imported


class Seeds:
    """This object watches a template's imports, and sets the generators after each fork.

    A generator that a preloaded module has seeded keeps its state. The others get new seeds.
    """

    def __init__(self) -> None:
        self._seeded: set[str] = set()
        self._torchs_first_seed: int | None = None
        self._pythons_state: Any = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as restore:
            finders = list(sys.meta_path)
            for name in "random", "numpy.random":
                when_imported(name, functools.partial(self._watch, restore))
            when_imported("torch", self._note_torchs_seed)
            hooks = [finder for finder in sys.meta_path if finder not in finders]
            yield
            sys.meta_path[:] = [finder for finder in sys.meta_path if finder not in hooks]
        self._pythons_state = random.getstate()

    def _watch(self, restore: contextlib.ExitStack, module: Any) -> None:
        seed: Callable[..., None] = module.seed

        @functools.wraps(seed)
        def seed_and_note(*args: Any, **kwargs: Any) -> None:
            arguments = [*args, *kwargs.values()]
            if arguments and arguments[0] is not None:
                self._seeded.add(module.__name__)
            else:  # the seed comes from the operating system
                self._seeded.discard(module.__name__)
            seed(*args, **kwargs)

        module.seed = seed_and_note
        restore.callback(setattr, module, "seed", seed)

    def _note_torchs_seed(self, torch: Any) -> None:
        self._torchs_first_seed = torch.initial_seed()

    def set_after_fork(self) -> None:
        if "random" in self._seeded:  # Python has just reseeded it
            random.setstate(self._pythons_state)
        numpy_random = sys.modules.get("numpy.random")
        if numpy_random and "numpy.random" not in self._seeded:
            numpy_random.seed()
        torch = sys.modules.get("torch")
        if torch and torch.initial_seed() == self._torchs_first_seed:
            torch.default_generator.seed()
