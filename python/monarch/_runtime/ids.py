"""These classes are printable, hashable ids for procs and actors."""

import os
import re
from dataclasses import dataclass, field

from monarch._native import Members


@dataclass(frozen=True, repr=False)
class Uid:
    """An id is unique by its digits. Its label is only for people."""

    digits: str
    label: str | None = field(default=None, compare=False)

    @staticmethod
    def anonymous() -> "Uid":
        return Uid.instance()

    @staticmethod
    def instance(label: str | None = None) -> "Uid":
        return Uid(os.urandom(8).hex(), label)

    @staticmethod
    def from_string(text: str) -> "Uid":
        match = re.fullmatch(r"(.*)<([0-9a-f.]+)>", text, re.DOTALL)
        if match is None:
            raise ValueError(f"{text!r} is not an id such as 'trainer<1f2e>'")
        return Uid(match[2], match[1] or None)

    def __repr__(self) -> str:
        return f"{self.label or ''}<{self.digits}>"


@dataclass(frozen=True, repr=False)
class ProcId:
    """This id names one proc."""

    uid: Uid

    @staticmethod
    def from_string(text: str) -> "ProcId":
        return ProcId(Uid.from_string(text))

    @property
    def label(self) -> str | None:
        return self.uid.label

    def __repr__(self) -> str:
        return repr(self.uid)


@dataclass(frozen=True, repr=False)
class ActorId:
    """This id names one actor, and the proc that it is in."""

    uid: Uid
    proc_id: ProcId

    @property
    def actor_name(self) -> str:
        return self.uid.label or ""

    def __repr__(self) -> str:
        return f"{self.uid}.{self.proc_id}"


def actor_id(address: Members, name: str | None = None, proc_name: str | None = None) -> ActorId:
    proc = Uid(f"{address.host:x}.{address.mesh:x}.{address.view.ndslice.offset}", proc_name)
    return ActorId(Uid(f"{address.inbox:x}", name), ProcId(proc))
