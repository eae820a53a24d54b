"""What the supervisor sends to ranks."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from monarch.ft._options import Options


@dataclass
class RankConfig:
    """For the procs of one replica on one host."""

    options: Options
    supervisor: Any
    monitor: Any
    replica_id: int
    index: int
    pulse_interval: float
    first_rank: int
    first_gpu: int


class Order(NamedTuple):
    """As in cpp/monarch/quorum/messages.h."""

    act: str
    replica: int
    replica_index: int
    ticket: int
    scope: int
    step: int
    until: int
    position: int
    members: int
    digest: bool
    careful: bool
    total_count: float
    cause: str
    text: str
