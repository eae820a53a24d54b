"""This module reads an `IterableDataset` on the ranks of a mesh.

The loader's workers are spread over the ranks. They take turns, as they do in one process, and the
rank whose worker has read a batch sends each other rank its samples.
"""

import collections
import functools
import itertools
import pickle
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset

from monarch._base.errors import UsageError
from monarch._groups.groups import gather, is_same_on_all_ranks
from monarch._runtime.serialization import pickling
from monarch._training.change_detection import shallow_signature
from monarch._training.data.batch_sequence import BatchSequence, SpansFor
from monarch._training.data.digest import digest
from monarch._training.data.own_generators import OwnGenerators
from monarch._training.data.sampling import LOADING, ORDER, Sampling
from monarch._training.data.stream_shard import Position, StreamShard

#: Where an event leads, and a pickle of each of its samples.
_Event = tuple[Position, list[bytes]]


class _Cursor(NamedTuple):
    """A `_Cursor` is the place before one batch. It is the same on all ranks."""

    number: int
    #: The worker whose turn it is, and those whose epoch has ended.
    turn: int
    ended: frozenset[int]
    positions: tuple[Position, ...]


class StreamBatches(BatchSequence):
    """`StreamBatches` gives a stream's batches. Each sample is read by one rank of the mesh."""

    def __init__(self, loader: DataLoader[Any], history: int) -> None:
        super().__init__(loader, history)
        self._workers = max(loader.num_workers, 1)
        self._signature = shallow_signature(loader.dataset)
        self._start = _Cursor(0, 0, frozenset(), (Position(),) * self._workers)

    def catch_up(self, group: Any) -> None:
        self.rows(self._cursors[-1].number, group)

    def rows(self, number: int, group: Any) -> int:
        if shallow_signature(self._loader.dataset) != self._signature:
            raise UsageError(
                "the stream has been changed, as by set_epoch, but the run reads copies of it. Let "
                "its __iter__ shuffle with the global generators, which differ for each epoch"
            )
        try:
            # A failure may have stopped the ranks at different places.
            own = 2 * self._cursors[-1].number + bool(self._readers)
            if not is_same_on_all_ranks(group, own):
                self._go_to(gather(group, self._latest_before(number))[0])
            is_present = bool(self._sizes) and self._cursors[-1].number == number + 1
            if not is_present and self._cursors[-1].number > number:
                self._go_to(self._latest_before(number))
            while self._cursors[-1].number <= number:
                self._read_batch(group)
        except BaseException:
            self._go_to(self._latest_before(number))
            raise
        return len(self._sizes)

    def load(self, spans_for: SpansFor, group: Any) -> Iterator[tuple[Sequence[int], Any]]:
        spans = spans_for(len(self._sizes))
        begin = min((first for first, _ in spans), default=0)
        end = max((first + count for first, count in spans), default=0)
        pickles = self._scatter(begin, end, group)
        start = (self._cursors[-1].number - 1) * (self._loader.batch_size or 1)

        def collate(first: int, count: int) -> tuple[Sequence[int], Any]:
            def load() -> Any:
                samples = [*map(pickle.loads, pickles[first - begin :][:count])]
                self._sampling.reseed(LOADING, start + first)
                return self._loader.collate_fn(samples)

            seed = self._sampling.seed_for(LOADING, start + first)
            batch = self._collators_generators.call_seeded(seed, load)
            return range(start + first, start + first + count), batch

        return itertools.starmap(collate, spans)

    @functools.cached_property
    def _collators_generators(self) -> OwnGenerators:
        return OwnGenerators(self._loader, self._loader.collate_fn)

    def first_batch(self) -> DataLoader[Any]:
        samples: Any = self._first_samples()
        return DataLoader(samples, len(samples), collate_fn=self._loader.collate_fn)

    def _read_identity(self) -> dict[str, Any]:
        return {
            "source": "a stream",
            "batch size": self._loader.batch_size,
            "number of workers": self._workers,
            "drop_last": self._loader.drop_last,
            "first batch's checksum": digest(self._first_samples()),
        }

    def _restart(self, sampling: Sampling, cursor: Any) -> None:
        self._sampling = sampling
        if cursor is None:
            self._go_to(self._start)
        else:
            number, turn, ended, positions = cursor
            self._go_to(_Cursor(number, turn, ended, tuple(Position(*e) for e in positions)))

    def _cursor_before(self, number: int | None) -> Any:
        cursor = self._latest_before(self._cursors[-1].number - 1 if number is None else number)
        if number is None and len(self._cursors) == 1:
            cursor = self._cursors[0]
        return *cursor[:3], [*map(tuple, cursor.positions)]

    def _latest_before(self, number: int) -> _Cursor:
        return next((e for e in reversed(self._cursors) if e.number <= number), self._start)

    def _go_to(self, cursor: _Cursor) -> None:
        self._cursors = collections.deque([cursor], maxlen=self._history + 2)
        #: For each worker, its events if it is this rank's, or else None.
        self._readers: list[Iterator[_Event] | None] = []
        #: The present batch: the rank that has it, and each sample's size and, there, its pickle.
        self._owner = 0
        self._sizes: list[int] = []
        self._pickles: list[bytes] = []

    def _read_batch(self, group: Any) -> None:
        number, turn, ended, known = self._cursors[-1]
        positions = list(known)
        # Evenly spaced ranks are on different hosts.
        owners = [worker * group.size() // self._workers for worker in range(self._workers)]
        if not self._readers:
            self._readers = [
                self._open(worker, positions[worker], self._sampling)
                if owner == group.rank()
                else None
                for worker, owner in enumerate(owners)
            ]
        for _ in range(2 * self._workers):
            while turn in ended:
                turn = (turn + 1) % self._workers
            header = None
            if (reader := self._readers[turn]) is not None:
                position, self._pickles = next(reader)
                header = position, [*map(len, self._pickles)]
            self._owner = owners[turn]
            position, self._sizes = gather(group, header)[self._owner]
            if position.state_events == positions[turn].state_events:
                position = position._replace(state=positions[turn].state)
            positions[turn] = position
            if self._sizes:
                following = (turn + 1) % self._workers
                self._cursors.append(_Cursor(number + 1, following, ended, (*positions,)))
                return
            ended |= {turn}
            if len(ended) == self._workers:
                turn, ended = 0, frozenset()
        raise self._no_batch()

    def _scatter(self, begin: int, end: int, group: Any) -> list[bytes]:
        """Returns the pickles of these samples of the present batch."""
        wanted = gather(group, (begin, end))
        if group.rank() == self._owner:
            messages = {
                rank: torch.frombuffer(bytearray().join(self._pickles[a:b]), dtype=torch.uint8)
                for rank, (a, b) in enumerate(wanted)
                if a < b and rank != self._owner
            }
            for work in [group.send([each], rank, 0) for rank, each in messages.items()]:
                work.wait()
            return self._pickles[begin:end]
        if begin == end:
            return []
        sizes = self._sizes[begin:end]
        message = torch.empty(sum(sizes), dtype=torch.uint8, device="cpu")
        group.recv([message], self._owner, 0).wait()
        return [each.numpy().tobytes() for each in message.split_with_sizes(sizes)]

    def _first_samples(self) -> list[Any]:
        for worker in range(self._workers):
            _, pickles = next(self._open(worker, Position(), Sampling(0, None, False)))
            if pickles:
                return [*map(pickle.loads, pickles)]
        raise self._no_batch()

    def _no_batch(self) -> UsageError:
        size = f" of {self._loader.batch_size} samples" if self._loader.drop_last else ""
        return UsageError(f"an epoch of the stream gives no batch{size}")

    def _open(self, worker: int, position: Position, sampling: Sampling) -> Iterator[_Event]:
        loader = self._loader
        shard = StreamShard(
            loader.dataset,
            loader.batch_size or 1,
            loader.drop_last,
            worker,
            loader.num_workers,
            loader.persistent_workers,
            loader.worker_init_fn,
            sampling.seed_for(ORDER, worker),
        )
        events = _Events(shard, position)
        if not loader.num_workers:
            return iter(events)
        in_worker: DataLoader[Any] = DataLoader(
            events,
            batch_size=None,
            collate_fn=tuple,
            num_workers=1,
            prefetch_factor=loader.prefetch_factor,
            timeout=loader.timeout,
            multiprocessing_context=loader.multiprocessing_context,
            generator=torch.Generator(),
        )
        return iter(in_worker)


class _Events(IterableDataset[_Event]):
    """This data set gives a shard's events, and each state of the user's data set only once."""

    def __init__(self, shard: StreamShard, position: Position) -> None:
        self._shard, self._position = shard, position

    def __iter__(self) -> Iterator[_Event]:
        known = self._position.state_events
        for position, samples in self._shard.read(self._position):
            sent = position._replace(state=b"") if position.state_events == known else position
            known = position.state_events
            yield sent, [*map(pickling.dumps, samples)]
