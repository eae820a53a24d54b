"""This module has the base class for loaders whose batches come only one after another."""

import abc
import base64
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch.utils.data import DataLoader

from monarch._base.errors import UsageError
from monarch._groups.groups import gather
from monarch._training.data.sampling import Sampling, Span

#: It gives this rank's micro-batches, as spans within a batch that has so many samples.
SpansFor = Callable[[int], list[Span]]


class BatchSequence(abc.ABC):
    """A `BatchSequence` gives batch `n` of those that a loader gives one process, epoch by epoch.

    Every rank of a mesh has one, and makes the same calls. `history` is how many batches back a
    caller may go, as after a failed step, without the sequence being read from its start.
    """

    def __init__(self, loader: DataLoader[Any], history: int) -> None:
        self._loader = loader
        self._history = history
        #: What must be the same wherever a run reads the sequence. `identify` fills it.
        self.identity: dict[str, Any] = {}

    def identify(self, group: Any) -> None:
        """Refuses a loader that gives other samples each time, or on each rank. Collective."""
        if self.identity:
            return
        own = [self._read_identity() for _ in range(1 if group.size() > 1 else 2)]
        first, *others = (each for of_rank in gather(group, own) for each in of_rank)
        if any(each != first for each in others):
            raise UsageError(
                "data gives another first batch each time or on each rank, so samples would be "
                "skipped or repeated. Give what shuffles it a seed, or let it use the global "
                "generators. Do not split it by rank: each step's samples are shared out for you"
            )
        self.identity = first

    def bookmark(self, number: int | None = None) -> str:
        """Returns a text from which `restart` goes on, at or before that batch or the latest."""
        fields = {"identity": self.identity, "cursor": self._cursor_before(number)}
        return base64.b64encode(pickle.dumps(fields)).decode()

    def restart(self, sampling: Sampling, bookmark: str | None) -> None:
        """Takes the run's random numbers, and its place. Call it before reading."""
        self._restart(sampling, _opened(bookmark)["cursor"] if bookmark else None)

    def catch_up(self, group: Any) -> None:  # noqa: B027
        """Reads up to the bookmark now, while no other replica waits for this one. Collective."""

    @abc.abstractmethod
    def rows(self, number: int, group: Any) -> int:
        """Moves to a batch, and returns how many samples it has. It is collective."""

    @abc.abstractmethod
    def load(self, spans_for: SpansFor, group: Any) -> Iterator[tuple[Sequence[int], Any]]:
        """Gives each micro-batch of the present batch: its samples' numbers, and their collation.

        The call is collective, and going through its result is not.
        """

    @abc.abstractmethod
    def first_batch(self) -> DataLoader[Any]:
        """Returns a plain loader that has just the samples of the first batch."""

    @abc.abstractmethod
    def _read_identity(self) -> dict[str, Any]: ...

    @abc.abstractmethod
    def _restart(self, sampling: Sampling, cursor: Any) -> None: ...

    def _cursor_before(self, number: int | None) -> Any:
        """Returns plain values that spare `_restart` the reading up to there, if there are any."""
        return None


def require_same_data(sequence: BatchSequence | None, bookmark: str | None, advice: str) -> None:
    """Raises unless the run that has left the bookmark, or none, read the same data in that way."""
    plain = {"source": "a data set with a length"}
    stored = _opened(bookmark)["identity"] if bookmark else plain
    for name, value in (sequence.identity if sequence else plain).items():
        if stored[name] != value:
            raise UsageError(
                f"data cannot go on where the checkpoint left it: its {name} was {stored[name]}, "
                f"and is now {value}. {advice}"
            )


def _opened(bookmark: str) -> Any:
    return pickle.loads(base64.b64decode(bookmark))
