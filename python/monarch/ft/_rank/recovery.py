"""This module carries a member's state and gradient sums to a replica that heals."""

import traceback
from collections.abc import Callable
from typing import Any

import torch

from monarch._base.errors import UsageError
from monarch._groups.store_actor import ScopeClosed, store_answer
from monarch._native import ALL_STEPS
from monarch.ft._rank import offer
from monarch.ft._rank.offer import Offer, Places
from monarch.ft._rank.supervisor_client import SupervisorClient
from monarch.rdma import RDMATransferError

#: The number under which the state is published, in the place of a step.
STATE = -1

#: Gives a value whose tensors are not copies, and the places in which some of them lie.
Capture = Callable[[], tuple[Any, Places]]


class FetchFailed(Exception):
    """The member has gone, or could not offer what was wanted."""


class RecoveryTransport:
    """A `RecoveryTransport` publishes one rank's offers, or reads another's.

    Their descriptions go through the supervisor's store. The member runs no code for a read.
    """

    def __init__(self, client: SupervisorClient, device: torch.device) -> None:
        self._client = client
        self._device = device
        self._scope = 0
        self._room_bytes = 0
        #: By step. None stands for an offer that could not be made.
        self._offers: dict[int, Offer | None] = {}

    @property
    def is_open(self) -> bool:
        return self._scope != 0

    def open(self, scope: int, room_bytes: int) -> None:
        """Begins to publish in that scope of the store, with so much memory for copies."""
        self._scope = scope
        self._room_bytes = room_bytes

    def publish(self, step: int, capture: Capture) -> bool:
        """Returns whether it has lent tensors, which must stay as they are until their release.

        If the offer cannot be made, that is the reader's failure, and not this member's.
        """
        used_bytes = sum(each.copied_bytes for each in self._offers.values() if each)
        made = None
        description: bytes | str
        try:
            made = Offer(*capture(), self._room_bytes - used_bytes)
            description = made.description
        except UsageError:
            raise
        except Exception as error:
            description = "".join(traceback.format_exception(error)).rstrip()
        self._offers[step] = made
        self._client.supervisor.set_key.broadcast(self._scope, self._key(step), description)
        return made is not None and made.has_loans

    def is_published(self, step: int) -> bool:
        return step in self._offers

    def release(self, before: int) -> None:
        """Drops the state and the sums of the earlier steps. `ALL_STEPS` ends the publishing."""
        for step in [step for step in self._offers if step < before]:
            if made := self._offers.pop(step):
                made.withdraw()
        if before == ALL_STEPS:
            self._scope = 0

    def fetch(self, scope: int, step: int, places: Places) -> Any:
        """Reads the state, or the sums of a step. Raises `FetchFailed`."""
        try:
            with self._client.waiting():
                call = self._client.supervisor.get_keys.call_one(scope, [self._key(step)])
                (description,) = store_answer(call)
            if isinstance(description, str):
                raise FetchFailed(f"the replica that it heals from raised an error:\n{description}")
            return offer.read(description, places, self._device)
        except (ScopeClosed, RDMATransferError) as error:
            raise FetchFailed(error) from None

    def _key(self, step: int) -> str:
        return f"{self._client.rank}/{step}"
