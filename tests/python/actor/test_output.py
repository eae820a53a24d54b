"""Every line that a proc writes reaches the controller once, in order, and marked."""

import asyncio
import logging
import os
import re
import subprocess
import sys

import pytest

import monarch.actor
from monarch.actor import Actor, context, endpoint
from monarch.config import configured


class Runner(Actor):
    @endpoint
    def run(self, function, *args):
        return function(*args)


@pytest.mark.parametrize("ending", ["pass", "os.abort()", "os._exit(0)"])
def test_no_line_is_lost_however_the_procs_end(start_job, ending):
    job = start_job(f"""
        import os, sys
        import monarch.actor
        from monarch.actor import *

        class Writer(Actor):
            @endpoint
            def write(self):
                for number in range(5000):
                    print("line", number) if number % 2 else os.write(1, b"line %d\\n" % number)
                    print("line", number, file=sys.stderr)
                os.write(1, b"no end")
                {ending}

        monarch.actor.unhandled_fault_hook = lambda failure: None
        procs = this_host().spawn_procs({{"gpus": 2}}, name="pool")
        procs.spawn("writers", Writer).write.broadcast()
    """)
    assert job.wait() == 0
    numbered = [f"line {number}" for number in range(5000)]
    for text, expected in ((job.stdout, [*numbered, "no end"]), (job.stderr, numbered)):
        assert len(text.splitlines()) == 2 * len(expected)
        for rank in range(2):
            assert re.findall(rf"^\[pool {rank}\] (.*)$", text, re.MULTILINE) == expected


def test_redraws_show_at_once_and_like_lines_and_bad_bytes_all_arrive(
    spawn_procs, capsys, wait_until
):
    procs = spawn_procs(name="p")
    runner = procs.spawn("runner", Runner)
    shown = []
    for percent in (10, 20):
        runner.run.call_one(os.write, 1, b"\r%d%%" % percent).get()
        wait_until(lambda: shown.append(capsys.readouterr().out) or shown[-1])
    losses = b"".join(b"\nloss 0.%02d" % step for step in range(20))
    runner.run.call_one(os.write, 1, losses + b"\n\xff\n\ncaf\xc3\xa9\r\n").get()
    procs.stop().get()
    lines = "".join(f"\n[p 0] loss 0.{step:02d}" for step in range(20))
    expected = f"\r[p 0] 10%\r[p 0] 20%{lines}\n[p 0] \\xff\n[p 0] \n[p 0] café\r\n"
    assert "".join(shown) + capsys.readouterr().out == expected


def test_what_an_endpoint_prints_is_shown_before_its_caller_goes_on(spawn_procs, capsys):
    runner = spawn_procs(name="p").spawn("runner", Runner)
    for step in range(20):
        runner.run.call_one(print, "step", step).get()
        assert capsys.readouterr().out == f"[p 0] step {step}\n"


def test_an_unfinished_line_is_not_joined_by_another_rank(spawn_procs, capsys, wait_until):
    procs = spawn_procs({"gpus": 2}, name="p")
    runners = procs.spawn("runners", Runner)
    runners.slice(gpus=0).run.call_one(os.write, 1, b"waiting").get()
    assert wait_until(lambda: capsys.readouterr().out) == "[p 0] waiting"
    runners.slice(gpus=1).run.call_one(print, "x" * 200_000).get()
    procs.stop().get()
    assert capsys.readouterr().out.splitlines() == ["", "[p 1] " + "x" * 200_000]


def test_a_flood_holds_up_only_the_proc_that_prints(start_job, wait_until):
    job = start_job(
        """
        import os, sys
        from monarch.actor import *

        class Writer(Actor):
            @endpoint
            def write(self, count):
                for _ in range(count):
                    print("x" * 99)

        writers = this_host().spawn_procs({"gpus": 2}).spawn("writers", Writer)
        flood = writers.slice(gpus=0).write.call_one(100_000)
        try:
            flood.get(timeout=1)
        except TimeoutError:
            for _ in range(100):
                writers.slice(gpus=1).write.call_one(1).get()
            this_host().spawn_procs().initialized.get()
            print("flood waits:", not flood.done(), file=sys.stderr)
        flood.get()
        """,
        stdout=subprocess.PIPE,
    )
    wait_until(lambda: "flood waits: True" in job.stderr)
    assert job.process.communicate()[0].count(b"x\n") == 100_100


def test_a_reader_that_goes_away_stops_nothing(start_job):
    job = start_job(
        """
        from monarch.actor import *

        class Writer(Actor):
            @endpoint
            def write(self):
                print("x\\n" * 500_000)

        this_host().spawn_procs().spawn("writer", Writer).write.call_one().get()
        """,
        stdout=subprocess.PIPE,
    )
    job.process.stdout.close()
    assert job.wait() == 0


def test_merging_counts_lines_that_differ_in_digits_until_it_is_turned_off(spawn_procs, capsys):
    procs = spawn_procs({"gpus": 2}, name="p")
    runners = procs.spawn("runners", Runner)
    asyncio.run(procs.logging_option(stream_to_client=True, aggregate_window_sec=3600))
    for step in range(10):
        runners.run.call(print, "step", step).get()
    runners.slice(gpus=1).run.call_one(print, "alone").get()
    asyncio.run(procs.logging_option(stream_to_client=True))
    runners.run.call(print, "step 10").get()
    procs.stop().get()
    merged, alone, *rest = capsys.readouterr().out.splitlines()
    assert re.fullmatch(r"\[20 similar log lines\] \[p \d\] step 0", merged)
    assert [alone, *sorted(rest)] == ["[p 1] alone", "[p 0] step 10", "[p 1] step 10"]


def test_a_proc_shows_info_by_default(spawn_procs, capsys):
    runner = spawn_procs().spawn("runner", Runner)
    for level in (logging.DEBUG, logging.INFO):
        runner.run.call_one(logging.getLogger("mine").log, level, f"at level {level}").get()
    runner.stop().get()
    (line,) = capsys.readouterr().err.splitlines()
    assert line.endswith("at level 20")


def test_logging_option_sets_the_level_and_checks_its_arguments(spawn_procs, capsys):
    procs = spawn_procs()
    runner = procs.spawn("runner", Runner)
    for level in (logging.DEBUG, logging.ERROR):
        asyncio.run(procs.logging_option(level=level))
        runner.run.call_one(logging.info, "at level %d", level).get()
    with pytest.raises(ValueError, match="256"):
        asyncio.run(procs.logging_option(level=256))
    with pytest.raises(RuntimeError, match="stream_to_client"):
        asyncio.run(procs.logging_option(aggregate_window_sec=1))
    procs.stop().get()
    (line,) = capsys.readouterr().err.splitlines()
    assert line.endswith(f"[actor=<root>.<{__name__}.Runner runner>] at level 10")


def test_log_records_name_their_actor_unless_that_is_turned_off(caplog, monkeypatch):
    context()
    logging.warning("50%")
    logging.warning("")
    monkeypatch.setattr(monarch.actor.config, "prefix_python_logs_with_actor", False)
    logging.warning("%s", "plain")
    assert caplog.messages == ["[actor=<root>] 50%", "", "plain"]


def test_output_can_be_copied_to_files_and_left_unmarked(spawn_procs, tmp_path, capsys):
    with configured(enable_file_capture=True, log_dir=str(tmp_path), prefix_with_rank=False):
        procs = spawn_procs({"gpus": 2}, name="../pool")
    runners = procs.spawn("runners", Runner)
    runners.run.call(lambda: print("out") or print("err", file=sys.stderr)).get()
    procs.stop().get()
    (folder,) = tmp_path.iterdir()
    files = {file.name: file.read_text() for file in folder.iterdir()}
    assert files == {f"{rank}.std{name}": f"{name}\n" for rank in "01" for name in ("out", "err")}
    assert capsys.readouterr().out == "out\nout\n"
