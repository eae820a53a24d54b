"""This module keeps the process groups of one rank of a trainer."""

import contextlib
import gc
from collections.abc import Iterator
from typing import Any

from torch.distributed.distributed_c10d import Store

from monarch._groups.groups import Groups

_WORLD = "world"


class RankGroups:
    """`RankGroups` has the group of all ranks, the engine's groups, and those of one command."""

    store: Store  # of the current command
    world: Any  # from `reform_world` on

    def __init__(self, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size
        #: The first has the group of all ranks and the engine's. Any others are for one command.
        self._groups: list[Groups] = []

    @property
    def lasting(self) -> Groups:
        return self._groups[0]

    def abort(self) -> None:
        for groups in self._groups:
            groups.abort()

    def failures(self) -> list[str]:
        return [failure for groups in self._groups for failure in groups.failures()]

    def lost_ranks(self) -> set[int]:
        return self.lasting.lost_members() if self._groups else set()

    def close(self, keep_world: bool = False) -> None:
        while len(self._groups) > int(keep_world):
            self._groups.pop().close()
        if keep_world:
            self.lasting.close_all_but(_WORLD)
        # Modules and their hooks refer to each other, and one cycle can hide another behind C++.
        for _ in range(3):
            if not gc.collect():
                break

    def reform_world(self) -> None:
        """Forms the group of all ranks on this command's store, and closes all other groups."""
        has_world = bool(self._groups) and _WORLD in self.lasting
        self.close(keep_world=has_world)
        if has_world:
            self.lasting.reform(_WORLD, self.store)
        else:
            self._groups.append(Groups(self.store, self.rank))
            self.world = self.lasting.form(_WORLD, range(self.size))

    @contextlib.contextmanager
    def bridge(self, rank: int, size: int) -> Iterator[Any]:
        """Forms a group of the ranks of two meshes, in which the senders come first."""
        with self.temporary(rank) as groups:
            bridge = groups.form("bridge", range(size))
            yield bridge
            bridge.barrier().wait()

    @contextlib.contextmanager
    def temporary(self, rank: int) -> Iterator[Groups]:
        """Gives groups that last for the block. After an error they stay, to be aborted."""
        groups = Groups(self.store, rank)
        self._groups.append(groups)
        yield groups
        self._groups.pop().close()
