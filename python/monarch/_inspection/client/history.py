"""What a job's procs have done and printed lately."""

import json
import os
import struct
from collections.abc import Iterator
from typing import NamedTuple

from monarch._inspection.client import formatting
from monarch._inspection.client.probe import Job, Survey
from monarch._native import EVENT_FORMAT, Activity, Inspect, Topic

_ACTIVITIES = {each.value: each.name.lower() for each in Activity}


class Event(NamedTuple):
    mesh: str
    rank: int
    host: int
    activity: str
    began_us: float  # by its host's wall clock, after the reader's `origin`
    took_us: float
    call: int
    actor: int
    actor_name: str  # only of a handler or an ending
    name: str
    other: int
    failed: bool


class Line(NamedTuple):
    time: float
    mesh: str
    rank: int
    is_error: bool
    text: str


class Reader:
    """Each question gives only what is new to it."""

    def __init__(self, job: Job, origin: float = 0.0) -> None:
        self._job, self._number, self.origin = job, int.from_bytes(os.urandom(7), "big") + 1, origin
        self._shifts: dict[int, float] = {}  # fixed for each host, so that its events stay in step

    def events(self, count_max: int = 2**32 - 1) -> Survey:
        """Cheap, since nothing is decoded until `decoded`."""
        return self._job.survey(Inspect(Topic.EVENTS, reader=self._number, count_max=count_max))

    def decoded(self, survey: Survey) -> Iterator[Event]:
        for finding in survey.findings:
            place = survey.name_of(finding), finding.rank, finding.host
            shift_us = (survey.hosts[finding.host].time_of(0) - self.origin) * 1e6
            if abs(shift_us - self._shifts.setdefault(finding.host, shift_us)) > 1e5:
                self._shifts[finding.host] = shift_us  # another machine has taken its place
            shift_us = self._shifts[finding.host]
            for fields in struct.iter_unpack(EVENT_FORMAT, finding.data):
                began_ns, took_ns, call, actor, other, activity, failed, cut, name = fields
                times = began_ns / 1e3 + shift_us, took_ns / 1e3
                owner, own = (
                    p.rstrip(b"\0").decode(errors="ignore") for p in (name[:cut], name[cut:])
                )
                yield Event(
                    *place,
                    _ACTIVITIES[activity],
                    *times,
                    call,
                    actor,
                    owner,
                    formatting.method(own),
                    other,
                    failed,
                )

    def lines(self, count_max: int = 2**32 - 1) -> tuple[Survey, list[Line]]:
        survey = self._job.survey(Inspect(Topic.OUTPUT, reader=self._number, count_max=count_max))
        lines = []
        for finding in survey.findings:
            host, name = survey.hosts[finding.host], survey.name_of(finding)
            for piece in json.loads(finding.outside)["output"]:
                for text in piece["text"].removesuffix("\n").split("\n"):
                    last_drawn = text.rstrip("\r").rpartition("\r")[2]
                    lines.append(
                        Line(
                            host.time_of(piece["at"]),
                            name,
                            finding.rank,
                            piece["is_error"],
                            last_drawn,
                        )
                    )
        return survey, sorted(lines, key=lambda line: line.time)


def missed(survey: Survey) -> int:
    return sum(json.loads(finding.outside)["missed"] for finding in survey.findings)
