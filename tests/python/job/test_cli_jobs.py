"""These tests run `monarch apply`, `exec`, `shell`, `kill` and `context`."""

import contextlib
import fcntl
import os
import re
import signal
import struct
import subprocess
import sys
import termios
from pathlib import Path

import pytest
from hosts import PATIENCE_S, is_alive

from monarch.job import job_load, load_current_job, set_current_job

MONARCH = sys.executable, "-m", "monarch"
CLUSTER = """
from monarch.job import ProcessJob
job = ProcessJob({"trainers": 2, "judges": 1})
small = ProcessJob({"hosts": 1})
"""


class Project:
    def __init__(self, folder):
        self.folder = folder
        (folder / "cluster.py").write_text(CLUSTER)

    def run(self, *words, status=0, input=b""):
        result = subprocess.run(
            [*MONARCH, *words],
            cwd=self.folder,
            input=input,
            capture_output=True,
            timeout=PATIENCE_S,
        )
        assert result.returncode == status, result.stderr.decode()
        return result

    def __call__(self, *words, **options):
        result = self.run(*words, **options)
        return (result.stdout + result.stderr).decode()

    def script(self, source):
        command = [sys.executable, "-c", f"import cluster; {source}"]
        return subprocess.run(command, cwd=self.folder, capture_output=True, text=True, check=True)

    def pids(self, file="job_state.pkl"):
        return [process.pid for process in job_load(self.folder / ".monarch" / file)._identities()]

    def close(self):
        for file in self.folder.glob(".monarch/**/*state.pkl*"):
            with contextlib.suppress(OSError, ValueError):
                job_load(file).kill()


@pytest.fixture
def monarch(tmp_path):
    with contextlib.closing(Project(tmp_path)) as project:
        yield project


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with contextlib.closing(Project(tmp_path_factory.mktemp("project"))) as project:
        assert project("apply", "cluster.job") == "Job is ready\n"
        yield project


def test_apply_reuses_a_running_job(running):
    before = running.pids()
    assert running("apply") == "Job is ready\n"
    assert running.pids() == before


def test_exec_passes_on_the_first_hosts_bytes_and_status(running):
    text = r'printf "\377$MONARCH_RANK_hosts %s" "$A"; echo "$1" >&2; exit 3'
    result = running.run("exec", "-e", "A=b=$c", "sh", "-c", text, "sh", "--kill", status=3)
    assert (result.stdout, result.stderr) == (b"\xff0 b=$c", b"--kill\n")


def test_exec_goes_to_a_point_of_a_mesh(running):
    words = "--mesh", "trainers", "--point", "hosts=1", "--per-host", "gpus=2"
    shown = running("exec", *words, "--", "sh", "-c", "echo $MONARCH_RANK_hosts$MONARCH_RANK_gpus")
    assert sorted(shown.splitlines()) == ["[exec 0] 10", "[exec 1] 11"]


def test_exec_on_all_hosts_writes_files(running):
    shown = running("exec", "--all", "sh", "-c", "echo hi; exit $MONARCH_RANK_hosts", status=1)
    folder = running.folder / shown.split()[-1]
    assert {
        str(f.parent.relative_to(folder)): f.read_text() for f in folder.rglob("stdout.txt")
    } == {
        "trainers/hosts_0": "hi\n",
        "trainers/hosts_1": "hi\n",
        "judges/hosts_0": "hi\n",
    }


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain", "[[ -n $1 ]] && echo é $1\n"),
        ("windows.sh", "\ufeff#!/bin/sh\r\nif true; then\r\necho é $1\r\nfi\r\n"),
        ("tool.py", "import cluster, sys; print('é', sys.argv[1])"),
    ],
)
def test_exec_sends_a_script(running, tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert running("exec", "--script", tmp_path / name, "word") == "é word\n"


def test_exec_reads_a_script_from_its_input_and_runs_modules(running):
    assert running("exec", "--script", "-", input=b"echo piped") == "piped\n"
    assert running("exec", "-m", "cluster", "--help") == ""
    assert "not UTF-8" in running("exec", "--script", "-", input="ls".encode("utf-16"), status=1)


def test_ctrl_c_ends_the_command_after_it_has_cleaned_up(running, tmp_path):
    text = f"trap 'touch {tmp_path}/clean; exit' TERM; sleep 600 & echo $!; wait"
    command = [*MONARCH, "exec", "sh", "-c", text]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=running.folder, **pipes) as process:
        pid = int(process.stdout.readline())
        process.send_signal(signal.SIGINT)
        assert (process.wait(PATIENCE_S), process.stderr.read()) == (130, b"")
    assert (tmp_path / "clean").exists() and not is_alive(pid)


def test_a_shell_without_a_terminal_reads_commands(running, tmp_path):
    words = "shell", "--point", "hosts=1", "-e", "A=b", "--workdir", tmp_path
    assert running(*words, input=b"echo $A $PWD; (exit 4)", status=4) == f"b {tmp_path}\n"


def test_a_shell_has_a_real_terminal(running, wait_until):
    keyboard, terminal = os.openpty()
    os.set_blocking(keyboard, False)
    modes, screen = termios.tcgetattr(terminal), bytearray()

    def resize(rows, columns):
        fcntl.ioctl(keyboard, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def shows(text):
        with contextlib.suppress(BlockingIOError):
            screen.extend(os.read(keyboard, 1 << 16))
        return text in screen

    resize(31, 97)
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], terminal)
    process = subprocess.Popen([*MONARCH, "shell"], cwd=running.folder, **streams)
    try:
        wait_until(lambda: not termios.tcgetattr(terminal)[3] & termios.ICANON)
        os.write(keyboard, b"sh -c 'while :; do stty size; sleep 0.05; done'\r")
        wait_until(lambda: shows(b"31 97"))
        resize(40, 120)
        wait_until(lambda: shows(b"40 120"))
        os.write(keyboard, b"\x03")
        wait_until(lambda: shows(b"^C"))
        os.write(keyboard, b"exit 7\r")
        assert process.wait(PATIENCE_S) == 7
        assert termios.tcgetattr(terminal) == modes
    finally:
        process.kill()
        os.close(keyboard)
        os.close(terminal)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("apply cluster.py", "MODULE.ATTRIBUTE"),
        ("apply cluster.ProcessJob", "not a job"),
        ("apply broken.job", "broken.py, line 1: ZeroDivisionError"),
        ("exec --mesh other true", "only trainers, judges"),
        ("shell --point hosts=2", "hosts=2 lies outside"),
        ("kill other", "no context and no saved job"),
        ("kill cluster.py", "not a job that monarch-cpp saved"),
        ("context use other", "only default"),
        ("context create ../up", "cannot name a context"),
        ("context rm logs", "no context 'logs'"),
    ],
)
def test_an_error_is_one_line(running, words, cause):
    (running.folder / "broken.py").write_text("1 / 0")
    [line] = running(*words.split(), status=1).splitlines()
    assert cause in line
    assert (running.folder / ".monarch/default/spec").read_text() == "cluster.job\n"


def test_exec_can_start_a_job_and_kill_it(monarch, monkeypatch):
    monkeypatch.chdir(monarch.folder)
    with pytest.raises(FileNotFoundError, match="monarch apply"):
        load_current_job()
    set_current_job("cluster.small")
    assert not is_alive(int(monarch("exec", "--kill", "sh", "-c", "echo $PPID")))
    assert monarch("context", "ls") == "* default (cluster.small): no job\n"


def test_kill_needs_neither_the_spec_nor_the_jobs_class(monarch):
    source = f"{CLUSTER}\nclass Own(ProcessJob): pass\njob = Own({{'hosts': 1}})"
    (monarch.folder / "own.py").write_text(source)
    monarch("apply", "own.job")
    pid = int(monarch("exec", "sh", "-c", "cut -d' ' -f4 /proc/$PPID/stat"))
    (monarch.folder / "own.py").unlink()
    assert monarch("kill") == "Killed the Own\n"
    assert not is_alive(pid)
    assert monarch("kill") == "The context default has no job\n"


def test_contexts_keep_their_jobs_apart(monarch):
    monarch("apply", "cluster.small")
    first = monarch.pids()
    monarch("context", "create", "second")
    monarch("context", "use", "second")
    monarch.script("cluster.small.state()")
    second = monarch.pids()
    assert monarch("context", "ls").splitlines() == [
        "  default (cluster.small): ProcessJob, active",
        "* second: ProcessJob, active",
    ]
    monarch("context", "rm", "second")
    assert not any(map(is_alive, second)) and not (monarch.folder / ".monarch/second").exists()
    assert monarch.pids() == first and all(map(is_alive, first))


def test_jobs_from_before_contexts_are_kept_and_never_forgotten(monarch):
    monarch.script("cluster.small.state()")
    left = monarch.pids()
    file = re.search(r"`monarch kill (\S+)`", monarch.script("cluster.job.state()").stderr)[1]
    current = monarch.pids()
    assert f"{Path(file).name}: ProcessJob, active" in monarch("context", "ls")
    monarch("apply", "cluster.job")
    assert monarch.pids("default/state.pkl") == current
    assert "left running" in monarch("context", "rm", "default", status=1)
    assert all(map(is_alive, left + current))
    monarch("kill", file)
    assert not any(map(is_alive, left)) and all(map(is_alive, current))
    assert monarch("context", "ls") == "* default (cluster.job): ProcessJob, active\n"
