"""This module holds the checked form of a torchrun command line, which `flags.py` makes."""

from dataclasses import dataclass

#: A value of `--redirects` or `--tee` for each local rank, with the default under None.
#: 1 stands for stdout, 2 for stderr and 3 for both.
StreamsByRank = dict[int | None, int]


@dataclass(frozen=True)
class RendezvousOptions:
    """These options say where the nodes of a run find each other, and how many there must be."""

    nodes_min: int
    nodes_max: int
    host: str
    port: int
    run_id: str
    #: Set only for the static backend, where node 0 listens and torch's store takes over its port.
    node_rank: int | None
    #: Whether this node serves the rendezvous. If None, it does if `host` is this machine.
    is_host: bool | None
    local_address: str | None
    timeout_s: float
    last_call_s: float
    #: The descriptor of an inherited socket, which node 0 uses instead of binding `port`.
    listener: int | None = None

    @property
    def endpoint(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True)
class LogOptions:
    """These options say which of the ranks' output goes to files, and which to the console."""

    folder: str | None
    redirects: StreamsByRank
    tee: StreamsByRank
    #: The local ranks whose output reaches the console. If it is empty, all do.
    shown_ranks: frozenset[int]
    #: For each of the descriptors 1 and 2, the texts that send a teed line to one more file.
    duplicate_filters: dict[int, list[str]]


@dataclass(frozen=True)
class LaunchOptions:
    """These options say what a launcher is to run, and how."""

    program: str
    arguments: list[str]
    is_module: bool
    is_python: bool
    may_fork: bool
    #: A number, or the kind of device to count on each node.
    nproc_per_node: str
    role: str
    virtual_local_rank: bool
    max_restarts: int
    signals: list[int]
    grace_s: float
    rendezvous: RendezvousOptions
    logging: LogOptions
