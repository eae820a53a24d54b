"""These enums name the states and kinds in an inspection. Their values appear in its JSON."""

import enum


class _StrEnum(str, enum.Enum):
    """A member of this enum is its value, also when it is formatted."""

    __str__ = str.__str__


class HostReachability(_StrEnum):
    """A host's reachability is what the job's controller and the host's own answer tell."""

    OK = "ok"
    SILENT = "silent"  # it has not answered
    LOST = "lost"
    VACANT = "vacant"  # it is lost, and a replacement is awaited


class ProcState(_StrEnum):
    """A proc's state is what its agent reports, refined by how much of the proc has answered."""

    STARTING = "starting"
    RUNNING = "running"
    BUSY = "busy"  # its GIL is held, so Python does not answer
    PAUSED = "paused"  # in the debugger
    SUSPENDED = "suspended"  # by a signal
    SILENT = "silent"  # not even its I/O thread answers
    STOPPED = "stopped"
    DEAD = "dead"


class DiagnosisKind(_StrEnum):
    """These are the kinds of problem that docs/inspecting.md explains."""

    DEADLOCK = "deadlock"
    COLLECTIVE = "collective"
    SLOW = "slow"
    GIL = "gil"
    PAUSED = "paused"
    SUSPENDED = "suspended"
    SILENT = "silent"
    HOST = "host"


class EventKind(_StrEnum):
    """These are the kinds of event in a proc's history, with the names of the native `Activity`."""

    CALL = "call"  # from sending a call to its answer
    HANDLER = "handler"  # an endpoint's run
    COLLECTIVE = "collective"
    TRANSFER = "transfer"
    STEP = "step"
    SPAN = "span"
    ENDING = "ending"  # an actor has stopped or failed
