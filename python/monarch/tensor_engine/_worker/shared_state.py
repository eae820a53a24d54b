"""What one proc's streams and actors have in common for one engine."""

import os
import threading
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from monarch._groups.actor_store import ActorStore
from monarch._groups.groups import Groups
from monarch._groups.scoped_store import ScopeClosed, ScopedStore
from monarch._native import Shape
from monarch.actor import Actor, concurrent_endpoint, context, endpoint

_lock = threading.RLock()
_shares: dict[str, "Share"] = {}


@dataclass
class Loan:
    """Tensors for one call of an actor. Their stream waits until they are back."""

    offered: Future[Any] = field(default_factory=Future)
    returned: Future[Any] = field(default_factory=Future)
    is_claimed: bool = False
    parties: int = 2  # the stream, and the message that follows the call


class Share:
    def __init__(self) -> None:
        self.groups: dict[str, Groups] = {}  # by stream
        self.default_group: Any = None
        self.is_prepared = False
        self._notes: dict[int, Future[Any]] = {}
        self._loans: dict[int, Loan] = {}
        self._failure: RuntimeError | None = None

    @staticmethod
    def of(engine: str) -> "Share":
        with _lock:
            return _shares.setdefault(engine, Share())

    def prepare(self, procs: Shape, rank: int, local_size: int) -> None:
        """It must come before the first use of a GPU."""
        with _lock:
            if not self.is_prepared:
                _set_variables(procs, rank, local_size)
            self.is_prepared = True

    def post(self, key: int, note: object) -> None:
        """From one stream to another, once for each key."""
        with _lock:
            if not self._failure:
                self._notes.setdefault(key, Future()).set_result(note)

    def collect(self, key: int) -> Any:
        with _lock:
            future = self._guarded(self._notes.setdefault(key, Future()))
        note = future.result()
        del self._notes[key]
        return note

    def loan(self, key: int) -> Loan:
        with _lock:
            loan = self._loans.setdefault(key, Loan())
            self._guarded(loan.offered)
            self._guarded(loan.returned)
            return loan

    def leave_loan(self, key: int, abandons: bool) -> None:
        with _lock:
            loan = self.loan(key)
            if abandons and not loan.is_claimed and not loan.returned.done():
                loan.returned.set_exception(
                    RuntimeError("the call was cancelled, or its actor has ended")
                )
            loan.parties -= 1
            if not loan.parties:
                del self._loans[key]

    def abort(self, cause: str) -> None:
        """Ends every wait."""
        with _lock:
            self._failure = self._failure or RuntimeError(cause)
            for key in self._loans:
                self.loan(key)
            for note in self._notes.values():
                self._guarded(note)
        for groups in list(self.groups.values()):
            groups.abort()

    def _guarded(self, future: Future[Any]) -> Future[Any]:
        if self._failure and not future.done():
            future.set_exception(self._failure)
        return future


def _set_variables(procs: Shape, rank: int, local_size: int) -> None:
    point = procs.coordinates(procs.ndslice.get(rank))
    label = next((name for name in ("gpus", "gpu") if name in point), None)
    local_rank = point[label] if label else rank % local_size
    numbers = {"RANK": rank, "WORLD_SIZE": len(procs), "LOCAL_RANK": local_rank}
    numbers["LOCAL_WORLD_SIZE"] = procs.extent[label] if label else local_size
    os.environ.update({name: str(number) for name, number in numbers.items()})
    if not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        every = range(torch.cuda.device_count() or local_rank + 1)
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, every))).split(",")
        os.environ["CUDA_VISIBLE_DEVICES"] = visible[local_rank % len(visible)]


def own_gpu() -> int:
    """It is 0 unless `CUDA_VISIBLE_DEVICES` came too late for the driver, or does not bind it."""
    # Before this, torch counts by reading the variables, and the driver may see other GPUs.
    torch.cuda.init()  # type: ignore[no-untyped-call]
    return int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count()


class Desk(Actor):
    """It answers while the streams are busy. The first one is the store of their groups."""

    def __init__(self, engine: str) -> None:
        self._engine, self._share, self._board = engine, Share.of(engine), ScopedStore()

    @concurrent_endpoint
    async def board(self, method: str, *arguments: Any) -> Any:
        try:
            return await getattr(self._board, method)(*arguments)
        except ScopeClosed:
            return ScopeClosed("a proc of the mesh has gone")

    @endpoint
    async def abandon(self, loan: int) -> None:
        self._share.leave_loan(loan, abandons=True)

    @endpoint
    async def abort(self, cause: str) -> None:
        self._board.close(0)
        self._share.abort(cause)

    async def __cleanup__(self, error: Exception | None) -> None:
        self._share.abort("the distributed tensors have been stopped")
        if self._share.default_group is not None and self._share.default_group is dist.group.WORLD:
            dist.destroy_process_group()
        del _shares[self._engine]


def store_at(desk: Any) -> ActorStore:
    mailbox, ask = context()._mailbox, desk.board

    def call(*arguments: Any) -> Any:
        ticket = mailbox.call(ask._target, (arguments, {}), False)
        ticket.wait(None)
        answer = (
            ticket.outcome()[1]
            if ticket.answered()
            else ScopeClosed("the mesh's first proc has gone")
        )
        if isinstance(answer, Exception):
            raise answer
        return answer

    return ActorStore(call, 0)
