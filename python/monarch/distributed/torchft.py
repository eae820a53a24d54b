"""This module has a process group for TorchFT's `Manager`. It does not import TorchFT."""

from datetime import timedelta

from torch.distributed import DistBackendError, TCPStore  # type: ignore[attr-defined]
from torch.distributed.distributed_c10d import PrefixStore, Store

from monarch.distributed._group import ProcessGroupMonarch

__all__ = ["ProcessGroupTorchFT"]


class ProcessGroupTorchFT(ProcessGroupMonarch):
    """This is a group of one, until the `Manager` gives it the members of a quorum.

    `timeout` bounds each operation, and each wait of `configure`.
    """

    def __init__(self, timeout: timedelta = timedelta(seconds=60)) -> None:
        super().__init__(timeout=timeout)
        self._failure: Exception | None = None  # also while there is no group to hold it

    def configure(
        self,
        store_addr: str,
        replica_id: str,
        rank: int,
        world_size: int,
        quorum_id: int | None = None,
        group_rank: int | None = None,
        group_world_size: int | None = None,
        global_ranks: list[int] | None = None,
    ) -> None:
        """Forms the group again at `store_addr`, which is "host:port/prefix".

        The prefix tells quorums apart, so only `rank` and `world_size` are needed beside it. If
        this raises, the group has failed until the next call.
        """
        self._failure = None
        self.shutdown()  # so that the last quorum does not wait for us while we dial
        try:
            self.reform(_dial(store_addr, self._timeout), rank, world_size)
            if self._failure:  # aborted while it dialled
                raise self._failure
        except Exception as error:
            self._failure = error
            super().abort()
            raise

    def abort(self) -> None:
        self._failure = self._failure or DistBackendError("this rank aborted the group")
        super().abort()

    def errored(self) -> Exception | None:
        return self._failure or super().errored()


def _dial(address: str, timeout: timedelta) -> Store:
    server, _, prefix = address.partition("/")
    host, _, port = server.rpartition(":")
    if not host or not port.isdecimal():
        raise ValueError(f"expected a store address like 'host:port/prefix', not {address!r}")
    return PrefixStore(prefix, TCPStore(host.strip("[]"), int(port), timeout=timeout))
