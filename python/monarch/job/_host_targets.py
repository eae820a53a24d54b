"""This module describes hosts that were attached one by one, for `monarch doctor` to check."""

from dataclasses import dataclass

from monarch._runtime.network.key import Key
from monarch.actor import HostMesh, attach_with_key


@dataclass(frozen=True)
class AttachedHost:
    """This is a mesh of one host. Its attachment may still be under way, and may fail."""

    name: str
    mesh: HostMesh
    #: The address of its worker, if that is known.
    address: str = ""

    @staticmethod
    def at(name: str, address: str, key: Key, via: HostMesh | None = None) -> "AttachedHost":
        return AttachedHost(name, attach_with_key([address], [], key, via=via), address)


@dataclass(frozen=True)
class MissingHost:
    """This is a host that a job should have, but for which there is no worker to attach to."""

    name: str
    reason: str | Exception


HostTarget = AttachedHost | MissingHost
