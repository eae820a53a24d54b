"""The record of a mesh's code chooses what each proc runs, and keeps each source only once."""

import io
import os
import time

import pytest

from monarch._base.pinned_sources import digest
from monarch._base.source_snapshot import SourceSnapshot
from monarch._proc import pinned_code
from monarch._runtime.code import record
from monarch._runtime.code.record import Choice, CodeRecord, SourceLoad

PATH = "/project/model.py"
OLD, NEW = b"VALUE = 1\n", b"VALUE = 2\n"


@pytest.fixture
def new_record(monkeypatch):
    """Begins a record whose snapshot has a copy of its own of `source`, as if read from a file."""
    monkeypatch.setattr(record, "_records", {})

    def begin(source):
        snapshot = SourceSnapshot({PATH: bytes(bytearray(source))}, {"model": PATH})
        made = CodeRecord(snapshot, is_for_replicas=True, host="here")
        record._records[os.urandom(16)] = made
        return made

    return begin


def load_of(on_disk, is_reload=False):
    return SourceLoad("here", ("pool", 0), False, "model", PATH, digest(on_disk), True, is_reload)


def test_records_of_the_same_file_share_one_copy_of_it(new_record):
    sources = [new_record(OLD).choose(load_of(NEW), None) for _ in range(3)]
    assert sources[0] == OLD
    assert all(source is sources[0] for source in sources)


def test_a_record_does_not_keep_the_sources_of_other_records(new_record):
    new_record(OLD)
    later = new_record(NEW)
    assert later.choose(load_of(OLD), None) == NEW
    assert later.choose(load_of(OLD, is_reload=True), None) is Choice.SEND_THE_FILE


def test_a_reload_puts_the_new_content_on_record(new_record):
    code = new_record(OLD)
    assert code.choose(load_of(OLD), None) is Choice.RUN_THE_FILE
    assert code.choose(load_of(NEW, is_reload=True), NEW) is Choice.RUN_THE_FILE
    assert code.choose(load_of(OLD), None) == NEW


AGENT, MIDDLE = 100, 200
AGENTS_AGE_S = 1


@pytest.fixture
def see_parents(monkeypatch):
    """Makes `getppid` give these pids, the last for ever. Only the agent has a file in /proc."""
    started_s = time.clock_gettime(time.CLOCK_BOOTTIME) - AGENTS_AGE_S
    ticks = int(started_s * os.sysconf("SC_CLK_TCK"))

    def install(pids, error):
        def open_stat(path):
            if path != f"/proc/{AGENT}/stat":
                raise error
            return io.StringIO(f"{AGENT} (monarch-host) S 1 {'0 ' * 17}{ticks} 0")

        remaining = iter(pids)
        monkeypatch.setattr(os, "getppid", lambda: next(remaining, pids[-1]))
        monkeypatch.setattr(pinned_code, "open", open_stat, raising=False)
        return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + started_s

    return install


@pytest.mark.parametrize("error", [FileNotFoundError, ProcessLookupError])
def test_a_proc_finds_its_agent_although_its_first_parent_exits_meanwhile(see_parents, error):
    started = see_parents([MIDDLE, AGENT], error)
    assert pinned_code._agent_start_time() == pytest.approx(started, abs=AGENTS_AGE_S)


def test_a_proc_whose_parent_stays_hidden_gives_up_the_search(see_parents):
    see_parents([MIDDLE], FileNotFoundError)
    assert pinned_code._agent_start_time() == 0
