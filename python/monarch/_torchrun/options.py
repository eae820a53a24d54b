"""What a launcher was asked to do, and how it speaks to the user."""

import contextlib
import os
from dataclasses import dataclass

LOOPBACK = "127.0.0.1"
#: By local rank, and under None for the rest: 1 is stdout, 2 is stderr and 3 is both.
Streams = dict[int | None, int]


class LaunchError(Exception):
    """Its text is all that the user needs."""


@dataclass(frozen=True)
class Rendezvous:
    nodes_min: int
    nodes_max: int
    host: str
    port: int
    run_id: str
    #: With one, it is static: node 0 listens, and torch's store takes over its port.
    node_rank: int | None
    is_host: bool | None
    local_address: str | None
    timeout_s: float
    last_call_s: float
    listener: int | None = None  # an inherited socket, in place of binding `port`

    @property
    def endpoint(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True)
class Logging:
    folder: str | None
    redirects: Streams
    tee: Streams
    shown_ranks: frozenset[int]  # all if empty
    needles: dict[int, list[str]]  # by descriptor


@dataclass(frozen=True)
class Options:
    program: str
    arguments: list[str]
    is_module: bool
    is_python: bool
    may_fork: bool
    ranks: str  # a number, or the kind of device to count
    role: str
    virtual_local_rank: bool
    max_restarts: int
    signals: list[int]
    grace_s: float
    rendezvous: Rendezvous
    logging: Logging


def say(text: str) -> None:
    with contextlib.suppress(OSError):  # the terminal may have hung up
        os.write(2, f"monarch run: {text}\n".encode(errors="backslashreplace"))
