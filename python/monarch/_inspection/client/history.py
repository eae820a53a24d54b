"""This module reads what a job's procs have done and printed lately."""

import json
import os
import struct
from collections.abc import Iterator
from typing import NamedTuple

from monarch._inspection.client.formatting import method_name
from monarch._inspection.client.job_client import HostStatus, JobClient, Survey
from monarch._inspection.client.kinds import EventKind
from monarch._native import EVENT_FORMAT, Activity, Inspect, Topic

_KINDS = {activity.value: EventKind[activity.name] for activity in Activity}
_ALL = 2**32 - 1
# A host whose clocks move apart by more than this has been replaced by another machine.
_CLOCK_JUMP_US = 1e5


class Event(NamedTuple):
    """An event is something that a proc has finished, such as a call or a collective."""

    mesh: str
    rank: int
    host: int
    activity: EventKind
    began_us: float  # by its host's wall clock, after the reader's `origin`
    took_us: float
    call: int  # the id that a call and its handlers share
    actor: int
    actor_name: str  # only for a handler or an ending
    name: str
    other: int  # the actor that a call goes to, a number of bytes, or the number of a step
    failed: bool


class OutputLine(NamedTuple):
    """This is one line that a proc has printed."""

    time: float
    mesh: str
    rank: int
    is_error: bool
    text: str


class HistoryReader:
    """A history reader fetches a job's events and output. Each read gives only what is new."""

    def __init__(self, job: JobClient, origin: float = 0.0) -> None:
        self._job = job
        self._id = int.from_bytes(os.urandom(7), "big") + 1  # by which agents remember its place
        self.origin = origin
        self._clock_offsets_us: dict[int, float] = {}  # by host

    def events(self, count_max: int = _ALL) -> Survey:
        """Fetches each proc's newest events. It is cheap, since only `decoded` looks into them."""
        return self._job.survey(Inspect(Topic.EVENTS, reader=self._id, count_max=count_max))

    def decoded(self, survey: Survey) -> Iterator[Event]:
        for result in survey.results:
            mesh = survey.mesh_name(result)
            rank, host = result.rank, result.host
            offset_us = self._clock_offset_us(survey.hosts[host])
            for fields in struct.iter_unpack(EVENT_FORMAT, result.data):
                began_ns, took_ns, call, actor, other, activity, failed, split_at, names = fields
                yield Event(
                    mesh,
                    rank,
                    host,
                    _KINDS[activity],
                    began_ns / 1e3 + offset_us,
                    took_ns / 1e3,
                    call,
                    actor,
                    _text(names[:split_at]),
                    method_name(_text(names[split_at:])),
                    other,
                    failed,
                )

    def _clock_offset_us(self, host: HostStatus) -> float:
        """The first offset that is measured for a host is kept, so that its events stay in step."""
        measured = (host.wall_time(0) - self.origin) * 1e6
        kept = self._clock_offsets_us.get(host.index)
        if kept is None or abs(measured - kept) > _CLOCK_JUMP_US:
            self._clock_offsets_us[host.index] = measured
        return self._clock_offsets_us[host.index]

    def lines(self, count_max: int = _ALL) -> tuple[Survey, list[OutputLine]]:
        """Fetches each proc's newest output, and sorts the lines by time."""
        survey = self._job.survey(Inspect(Topic.OUTPUT, reader=self._id, count_max=count_max))
        lines = []
        for result in survey.results:
            mesh = survey.mesh_name(result)
            for piece in json.loads(result.outside)["output"]:
                time = survey.hosts[result.host].wall_time(piece["at"])
                for text in piece["text"].removesuffix("\n").split("\n"):
                    last_drawn = text.rstrip("\r").rpartition("\r")[2]  # as of a progress bar
                    lines.append(OutputLine(time, mesh, result.rank, piece["is_error"], last_drawn))
        return survey, sorted(lines, key=lambda line: line.time)


def _text(padded: bytes) -> str:
    return padded.rstrip(b"\0").decode(errors="ignore")


def missed(survey: Survey) -> int:
    """Returns how many events or lines were overwritten before this read."""
    return sum(json.loads(result.outside)["missed"] for result in survey.results)
