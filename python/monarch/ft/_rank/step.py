"""This module has the steps that the user's loop gets, and their parts."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from monarch._base.errors import UsageError
from monarch.ft import _record_values
from monarch.ft._protocol import Records


class Part:
    """A `Part` is one micro-batch of this rank."""

    def __init__(self, samples: Sequence[int], weight: float, is_last: bool, data: Any) -> None:
        self.samples = samples
        self.is_last = is_last
        self.data = data
        self._weight = weight
        self._was_weighted = False

    @property
    def weight(self) -> float:
        """Gives the factor that makes the mean loss of these samples their share of the batch's."""
        self._was_weighted = True
        return self._weight


class Parts:
    """`Parts` gives a step's micro-batches, and can be gone through once.

    It ends early if the step can no longer be committed.
    """

    def __init__(self, count: int = 0, parts: Iterator[Part] | None = None) -> None:
        self._count = count
        self._parts = parts or iter(())
        self._last: Part | None = None
        self._begun = self._ended = False

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Part]:
        if self._begun and self._count:
            raise UsageError("step.parts can be gone through only once")
        self._begun = True
        for part in self._parts:
            self._last = part
            yield part
        self._ended = True


class Step:
    """A `Step` is one try at a step of the run, which counts only if `commit` says so."""

    def __init__(
        self,
        index: int,
        is_leader: bool,
        parts: Parts,
        decide: Callable[[float | None], bool],
        keep: Callable[[Records], None],
    ) -> None:
        self.index = index
        self.is_leader = is_leader
        self.parts = parts
        self._decide = decide
        self._keep = keep
        self._decision: bool | None = None
        self._recorded_bytes = 0

    def commit(self, count: float | Tensor | None = None) -> bool:
        """Sums the gradients over the replicas. All get the same answer: whether the step counts.

        With `count`, such as this rank's tokens, the sums are divided by the total count.
        """
        if self._decision is not None:
            raise UsageError(f"commit() was called twice in step {self.index}")
        if self.parts and not self.parts._ended:
            raise UsageError(f"commit() came before the end of the parts of step {self.index}")
        if count is not None:
            count = float(count)
            if not 0 <= count < math.inf:
                raise UsageError(f"count must be a finite number from 0, not {count}")
            if self.parts._last and self.parts._last._was_weighted:
                raise UsageError(
                    "part.weight and commit(count=...) would each scale the gradients. With count, "
                    "call backward() on the plain sum of the losses"
                )
        self._decision = self._decide(count)
        return self._decision

    def record(self, /, **values: Any) -> None:
        """Reports to the controller, if this replica's work in this step is committed."""
        if self._decision is not False:
            plain = {name: _plain(value) for name, value in values.items()}
            data = _record_values.encode(plain, self._recorded_bytes)
            self._recorded_bytes += len(data)
            self._keep([(self.index, data)])

    def _require_commit(self) -> bool:
        if self._decision is None:
            raise UsageError(f"step {self.index} ended without commit(), which the others wait for")
        return self._decision


def _plain(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    tensor = value.detach()
    tensor = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
    return tensor.item() if tensor.dim() == 0 else tensor.cpu()
