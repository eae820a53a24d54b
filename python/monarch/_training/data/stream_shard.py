"""This module reads a stream as one of a `DataLoader`'s workers would, from any position.

A *shard* is what that worker gives, epoch after epoch. Its *events* are its batches and the ends of
its epochs. To get back to a position, a shard tries the data set's own `state_dict` from a little
earlier, and checks that the same samples follow. If they do not, it reads again and skips.
"""

import collections
import contextlib
import copy
import itertools
import pickle
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.utils import data

from monarch._base.errors import UsageError
from monarch._native import mix_seed
from monarch._runtime.serialization import pickling
from monarch._training.data.digest import digest
from monarch._training.rng import seed_all

#: A state counts as exact if so many samples after it are the right ones.
_VERIFIED_SAMPLES = 64
#: Taking states may use at most this share of a reader's time.
_STATE_TIME_SHARE = 0.05


class Position(NamedTuple):
    """A `Position` is a place in a shard. A checkpoint holds its fields."""

    events: int = 0
    #: How many events came before this epoch.
    epoch_start: int = 0
    #: The digests of the last few events.
    digests: tuple[int, ...] = ()
    #: A pickle of the data set's state before those, with the `events` and `epoch_start` it had.
    state: bytes = b""
    state_events: int = 0
    state_epoch_start: int = 0


@dataclass
class StreamShard:
    """A stream shard is what the worker with this `index` reads. It never changes `dataset`."""

    dataset: Any
    batch_size: int
    drop_last: bool
    index: int
    num_workers: int
    persistent_workers: bool
    worker_init_fn: Callable[[int], None] | None
    seed: int

    def read(self, position: Position) -> Iterator[tuple[Position, list[Any]]]:
        """Yields each event after `position`: where it leads, and its samples if it is a batch."""
        reader = self._reader_at(position)
        states = collections.deque([position[3:]])
        state_due_at = 0.0
        while True:
            samples = reader.advance()
            if reader.is_stuck:
                reader = self._replayed(position)
                continue
            began = time.monotonic()
            if samples and began >= state_due_at:
                states.append((reader.state(), reader.events, reader.epoch_start))
                state_due_at = began + (time.monotonic() - began) / _STATE_TIME_SHARE
            while len(states) > 1 and states[1][1] <= reader.events - self.window:
                states.popleft()
            position = Position(reader.events, reader.epoch_start, (*reader.digests,), *states[0])
            yield position, samples

    @property
    def window(self) -> int:
        """Gives the number of events whose digests a position has."""
        return -(-_VERIFIED_SAMPLES // self.batch_size)

    @property
    def begins_epochs_afresh(self) -> bool:
        """Tells whether no epoch depends on those before it, as with workers that start anew."""
        datasets = sys.modules.get("datasets")
        is_hugging_face = datasets and type(self.dataset) is datasets.IterableDataset
        return bool(is_hugging_face or (self.num_workers and not self.persistent_workers))

    def _reader_at(self, position: Position) -> "_Reader":
        if position.state:
            with contextlib.suppress(Exception):  # an error of the stream itself will come again
                reader = _Reader(self, position.state_events, position.state_epoch_start)
                reader.load(position.state)
                if reader.reaches(position):
                    return reader
        return self._replayed(position)

    def _replayed(self, position: Position) -> "_Reader":
        start = position.epoch_start if self.begins_epochs_afresh else 0
        reader = _Reader(self, start, start)
        if not reader.reaches(position):
            raise UsageError(
                "the stream no longer gives the samples that the run has read, so it cannot go on "
                "where it was. Restore its files and its code, or begin another run"
            )
        return reader


class _Reader:
    """A `_Reader` goes through a copy of the data set, with each event's own random numbers."""

    def __init__(self, shard: StreamShard, events: int, epoch_start: int) -> None:
        self._shard = shard
        self.events, self.epoch_start = events, epoch_start
        self.digests: collections.deque[int] = collections.deque(maxlen=shard.window)
        #: Whether the data set begins each epoch at the state that it was given, and not anew.
        self.is_stuck = False
        self._loaded_at: int | None = None
        self._digest_after_load: int | None = None
        self._dataset: Any = None
        self._iterator: Any = None
        self._has_ended = False

    def load(self, state: bytes) -> None:
        of_dataset, of_iterator = pickle.loads(state)
        self._dataset = self._new_copy()
        if of_dataset is not None:
            self._dataset.load_state_dict(of_dataset)
        self._iterator = iter(self._dataset)
        if of_iterator is not None:
            self._iterator.load_state_dict(of_iterator)
        if not self._shard.begins_epochs_afresh:
            self._loaded_at = self.events

    def state(self) -> bytes:
        iterator: Any = None if self._iterator is self._dataset else self._iterator
        holders: list[Any] = [self._dataset, iterator]
        states = [e.state_dict() if hasattr(e, "load_state_dict") else None for e in holders]
        return b"" if all(each is None for each in states) else pickling.dumps(states)

    def reaches(self, position: Position) -> bool:
        """Skips to the position, and returns whether the last events were as they had been."""
        while self.events < position.events and not self.is_stuck:
            is_needed = self.events >= position.events - self._shard.window
            self.advance(with_digest=is_needed or self._loaded_at is not None)
        pairs = zip(reversed(self.digests), reversed(position.digests), strict=False)
        is_same = all(own == stored for own, stored in pairs)
        self.digests = collections.deque(position.digests, self._shard.window)
        return is_same and self.epoch_start == position.epoch_start and not self.is_stuck

    def advance(self, with_digest: bool = True) -> list[Any]:
        """Returns the next batch's samples, or none at the end of an epoch."""
        shard = self._shard
        if self._dataset is None:
            self._dataset = self._new_copy()
        seed_all(mix_seed(shard.seed, self.events))
        if self._iterator is None:
            self._iterator = iter(self._dataset)
        samples = [] if self._has_ended else [*itertools.islice(self._iterator, shard.batch_size)]
        self._has_ended = len(samples) < shard.batch_size
        if self._has_ended and shard.drop_last:
            samples = []
        self.digests.append(digest(samples) if with_digest else 0)
        if self.events == self._loaded_at:
            self._digest_after_load = self.digests[-1]
        elif self._loaded_at is not None and self.events == self.epoch_start:
            self.is_stuck = not samples or self.digests[-1] == self._digest_after_load
        self.events += 1
        if not samples:
            self.epoch_start, self._iterator, self._has_ended = self.events, None, False
            if shard.begins_epochs_afresh:
                self._dataset = None
        return samples

    def _new_copy(self) -> Any:
        shard = self._shard
        try:
            dataset = copy.deepcopy(shard.dataset)
        except TypeError as error:
            raise UsageError(
                f"the stream cannot be copied, to be read again after a failure: {error}. Open "
                "its files and generators in __iter__"
            ) from None
        seed = mix_seed(mix_seed(shard.seed, self.epoch_start), 0) >> 1
        seed_all(seed)
        if shard.num_workers:
            # This process is the only worker of a loader of ours.
            own = {"id": shard.index, "num_workers": shard.num_workers, "seed": seed}
            for name, value in (own | {"dataset": dataset}).items():
                object.__setattr__(data.get_worker_info(), name, value)
            if shard.worker_init_fn is not None:
                shard.worker_init_fn(shard.index)
        return dataset
