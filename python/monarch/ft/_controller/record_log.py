"""This module keeps a run's records in bounded memory, and shows them as a sequence."""

import bisect
import itertools
import math
import operator
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, overload

from monarch.ft import _record_values
from monarch.ft._protocol import Records
from monarch.ft._results import Record
from monarch.ft._spill_log import SpillLog

# A record's step, replica and rank, and the offset and the size of its values.
_Entry = tuple[int, int, int, int, int]
_ENTRY = struct.Struct("5q")
#: So many entries are read at once.
_BLOCK_ENTRIES = 4096


class RecordView(Sequence[Record]):
    """A `RecordView` has the records that a run had at one moment, and reads each when asked to.

    It can be sliced, compared, added and pickled as a list can. Any thread may use it.
    """

    def __init__(self, entries: SpillLog, values: SpillLog) -> None:
        self._entries = entries
        self._values = values
        self._count = len(entries) // _ENTRY.size

    def __len__(self) -> int:
        return self._count

    @overload
    def __getitem__(self, at: int) -> Record: ...

    @overload
    def __getitem__(self, at: slice) -> list[Record]: ...

    def __getitem__(self, at: int | slice) -> Record | list[Record]:
        if isinstance(at, slice):
            return [self[position] for position in range(self._count)[at]]
        if not -self._count <= operator.index(at) < self._count:
            raise IndexError(f"there is no record {at} among {self._count}")
        return self._open(self._entry(at % self._count))

    def __iter__(self) -> Iterator[Record]:
        return map(self._open, itertools.chain.from_iterable(self._blocks()))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, list | RecordView):
            return NotImplemented
        return len(self) == len(other) and all(map(operator.eq, self, other))

    def __add__(self, other: Iterable[Record]) -> list[Record]:
        return [*self, *other]

    def __radd__(self, other: Iterable[Record]) -> list[Record]:
        return [*other, *self]

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (), None, iter(self)

    def __repr__(self) -> str:
        if self._count <= 1000:
            return repr([*self])
        return f"[{self[0]!r}, ... {self._count - 2} more ..., {self[-1]!r}]"

    def _entry(self, position: int) -> _Entry:
        return _ENTRY.unpack(self._entries.read(position * _ENTRY.size, _ENTRY.size))

    def _blocks(self) -> Iterator[list[_Entry]]:
        for first in range(0, self._count, _BLOCK_ENTRIES):
            size = min(_BLOCK_ENTRIES, self._count - first) * _ENTRY.size
            yield [*_ENTRY.iter_unpack(self._entries.read(first * _ENTRY.size, size))]

    def _open(self, entry: _Entry) -> Record:
        step, replica, rank, offset, size = entry
        return Record(step, replica, rank, _record_values.decode(self._values.read(offset, size)))


class RecordLog:
    """A `RecordLog` has the records' values as the ranks sent them, and an entry for each.

    One thread changes it. Nothing is overwritten, so a view stays as it was.
    """

    def __init__(self) -> None:
        self._entries = SpillLog()
        self._values = SpillLog()

    def view(self) -> RecordView:
        return RecordView(self._entries, self._values)

    def add(self, replica: int, rank: int, records: Records) -> None:
        for step, data in records:
            offset = self._values.append(data)
            self._entries.append(_ENTRY.pack(step, replica, rank, offset, len(data)))

    def drop_from(self, step: int) -> None:
        """Forgets the records of that step and of all later ones."""
        blocks = self.view()._blocks()
        self._replace_entries([each for each in block if each[0] < step] for block in blocks)

    def sort(self) -> None:
        """Orders the records by step, replica and rank, and otherwise as they came."""
        self._replace_entries(self._sorted_blocks())

    def losses(self, count: int) -> dict[int, float]:
        """Returns by step the loss, or NaN, of about `count` records that are spread over all."""
        view = self.view()
        positions = range(len(view))
        sample = map(view._entry, [*positions[: -1 : len(view) // count + 1], *positions[-1:]])
        loss = _record_values.LOSS
        return {
            step: loss.unpack(self._values.read(at, loss.size))[0] for step, *_, at, _ in sample
        }

    def _sorted_blocks(self) -> Iterator[list[_Entry]]:
        """Records come nearly in order, so it holds only those that a later block may precede."""
        view = self.view()
        first_steps = [min(block)[0] for block in view._blocks()]
        first_from = [*itertools.accumulate(reversed(first_steps), min, initial=math.inf)][::-1]
        held: list[_Entry] = []
        for block, first_to_come in zip(view._blocks(), first_from[1:], strict=True):
            held = sorted(held + block)
            ready = bisect.bisect_left(held, first_to_come, key=operator.itemgetter(0))
            yield held[:ready]
            del held[:ready]

    def _replace_entries(self, blocks: Iterable[list[_Entry]]) -> None:
        entries = SpillLog()
        for block in blocks:
            entries.append(b"".join(itertools.starmap(_ENTRY.pack, block)))
        self._entries = entries
