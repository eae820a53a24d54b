"""This module defines the messages of the rendezvous, and their form on the wire, which is JSON."""

import json
from dataclasses import asdict, dataclass

from monarch._torchrun.env import NodeAssignment
from monarch._torchrun.options import LaunchOptions

#: Nodes of different versions refuse each other by name. For that, `JoinRequest` and `Exit` must
#: keep their form on the wire.
_PROTOCOL_VERSION = 2


@dataclass(frozen=True)
class JoinRequest:
    """A node asks to take part in the run."""

    name: str
    #: How many ranks it runs.
    ranks: int
    role: str
    node_rank: int | None
    #: The settings on which all nodes must agree, under the names that the user knows.
    terms: dict[str, str | int]
    #: The digests of the user's source files on that node, by path.
    code: dict[str, str]

    @staticmethod
    def of(options: LaunchOptions, name: str, ranks: int, code: dict[str, str]) -> "JoinRequest":
        rendezvous = options.rendezvous
        terms: dict[str, str | int] = {
            "monarch-cpp's launch protocol": _PROTOCOL_VERSION,
            "--nnodes": f"{rendezvous.nodes_min}:{rendezvous.nodes_max}",
            "--rdzv-id": rendezvous.run_id,
            "--rdzv-backend": "c10d" if rendezvous.node_rank is None else "static",
        }
        return JoinRequest(name, ranks, options.role, rendezvous.node_rank, terms, code)


@dataclass(frozen=True)
class RanksFailed:
    """A node reports that one of its ranks, or the store, has failed or could not start."""

    why: str


@dataclass(frozen=True)
class RanksEnded:
    """A node reports that all its ranks of this round have ended, and their output is shown."""


@dataclass(frozen=True)
class Leaving:
    """A node reports that it has got a signal, which all ranks of the run are to get too."""

    signal: int
    why: str


@dataclass(frozen=True)
class StartRanks:
    """The coordinator tells a node to start its ranks for a new round."""

    assignment: NodeAssignment


@dataclass(frozen=True)
class StopRanks:
    """The coordinator tells a node to signal its ranks, and to kill them after the grace."""

    signal: int
    #: If True, the grace also covers the rest of each rank's process group.
    waits_for_groups: bool
    #: What to tell the user, if anything.
    why: str


@dataclass(frozen=True)
class Notice:
    """The coordinator gives a node a line to show to the user."""

    why: str


@dataclass(frozen=True)
class Exit:
    """The coordinator tells a node to stop its ranks, and then to exit with `status`."""

    status: int
    #: What to tell the user, if anything.
    why: str


#: What a node sends to the coordinator.
Report = JoinRequest | RanksFailed | RanksEnded | Leaving
#: What the coordinator sends to a node.
NodeCommand = StartRanks | StopRanks | Notice | Exit

_REPORTS: dict[str, type[Report]] = {
    "join": JoinRequest,
    "failed": RanksFailed,
    "ended": RanksEnded,
    "leaving": Leaving,
}
_COMMANDS: dict[str, type[NodeCommand]] = {
    "start": StartRanks,
    "stop": StopRanks,
    "note": Notice,
    "end": Exit,
}
_TAGS: dict[type, str] = {kind: tag for tag, kind in [*_REPORTS.items(), *_COMMANDS.items()]}


def encode(message: Report | NodeCommand) -> str:
    return json.dumps({"kind": _TAGS[type(message)], **asdict(message)})


def decode_report(text: str) -> Report:
    fields = json.loads(text)
    return _REPORTS[fields.pop("kind")](**fields)


def decode_command(text: str) -> NodeCommand:
    fields = json.loads(text)
    kind = _COMMANDS[fields.pop("kind")]
    if kind is StartRanks:
        return StartRanks(NodeAssignment(**fields["assignment"]))
    return kind(**fields)
