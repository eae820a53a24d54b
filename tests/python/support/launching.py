"""These helpers run `monarch run` or torchrun, and track every process that descends from it."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import textwrap
import time
import uuid

from hosts import PATIENCE_S

OURS = [sys.executable, "-m", "monarch", "run"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]

# Each rank notes its pid in a file, and waits for a signal or for the file "go".
WAITER = """
import os, time
name = "rank{RANK}of{WORLD_SIZE}.try{TORCHELASTIC_RESTART_COUNT}".format(**os.environ)
with open(f"{name}.draft", "w") as file:
    file.write(str(os.getpid()))
os.rename(f"{name}.draft", name)
while not os.path.exists("go"):
    time.sleep(0.005)
"""

# Likewise, but on a signal it takes a while to save. The rank $OVERRUNS never finishes.
SAVER = (
    """
import os, signal, sys, time

def save(number, frame):
    time.sleep(1000 if os.environ["RANK"] == os.environ.get("OVERRUNS") else 0.3)
    open(f"saved{os.environ['RANK']}.{signal.Signals(number).name}", "w").close()
    sys.exit(0)

signal.signal(signal.SIGTERM, save)
signal.signal(signal.SIGUSR1, save)
"""
    + WAITER
)


def until(predicate, timeout_s=PATIENCE_S):
    deadline = time.monotonic() + timeout_s
    while not (value := predicate()):
        assert time.monotonic() < deadline, f"the condition was still false after {timeout_s} s"
        time.sleep(0.005)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Launch:
    def __init__(self, command, folder, env, popen, input):
        name = uuid.uuid4().hex
        self._mark = f"MONARCH_TEST_LAUNCH={name}"
        self._files = [folder / f"{name}.{stream}" for stream in ("in", "out", "err")]
        self._files[0].write_text(input)
        with contextlib.ExitStack() as stack:
            streams = map(stack.enter_context, map(open, self._files, "rww"))
            self.process = popen(
                command,
                cwd=folder,
                env=os.environ | {"MONARCH_TEST_LAUNCH": name} | env,
                start_new_session=True,
                **dict(zip(("stdin", "stdout", "stderr"), streams, strict=True)),
            )

    stdout = property(lambda self: self._files[1].read_text(errors="surrogateescape"))
    stderr = property(lambda self: self._files[2].read_text(errors="surrogateescape"))

    def wait(self):
        return self.process.wait(PATIENCE_S)

    def lines(self):
        """Waits for a success, and returns the sorted lines of the output."""
        assert self.wait() == 0, self.stderr
        return sorted(self.stdout.splitlines())

    def pids(self):
        found = []
        for pid in filter(str.isdecimal, os.listdir("/proc")):
            with contextlib.suppress(OSError), open(f"/proc/{pid}/environ", "rb") as environment:
                if self._mark.encode() in environment.read():
                    found.append(int(pid))
        return found


class Site:
    """A site is a folder to launch in. Closing it fails if a launch has left a process."""

    def __init__(self, folder):
        self.folder, self._launches = folder, []
        (folder / "tmp").mkdir()

    def write(self, source, name="script.py"):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(textwrap.dedent(source))

    def start(self, flags, *words, launcher=OURS, popen=subprocess.Popen, input="", **env):
        """`flags` is split at spaces, and `words` follow as they are."""
        env["TMPDIR"] = str(self.folder / "tmp")
        command = [*launcher, *flags.split(), *words]
        self._launches.append(Launch(command, self.folder, env, popen, input))
        return self._launches[-1]

    def await_ranks(self, count, attempt=0):
        """Waits until the ranks of `WAITER` run, and returns their pids."""
        files = [self.folder / f"rank{rank}of{count}.try{attempt}" for rank in range(count)]
        until(lambda: all(file.exists() for file in files))
        return [int(file.read_text()) for file in files]

    def release(self):
        (self.folder / "go").touch()

    def saved(self):
        return sorted(file.name for file in self.folder.glob("saved*"))

    def close(self):
        try:
            until(lambda: not any(launch.pids() for launch in self._launches), 5)
        finally:
            for launch in self._launches:
                for pid in launch.pids():
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
                launch.wait()


# Prints all that a rank can see of how it was started.
PROBE = """
import os, sys
import torch
import atexit, gc, json, multiprocessing, random, signal, threading, traceback
import numpy

def child(queue):
    queue.put([__name__, os.environ["RANK"]])

def report():
    descriptors = sorted(os.listdir("/proc/self/fd"))
    context = multiprocessing.get_context("spawn")
    queue = context.SimpleQueue()
    spawned = None
    if os.environ["RANK"] == "1" and "SPAWN" in os.environ:
        context.Process(target=child, args=[queue]).start()
        spawned = queue.get()
    status = dict(line.split(":", 1) for line in open("/proc/self/status"))
    seen = {
        "rank": os.environ["RANK"],
        "argv": [sys.argv, sys.orig_argv, open("/proc/self/cmdline").read()],
        "main": [__name__, __file__, __package__, __spec__ and __spec__.name, sorted(globals())],
        "loader": type(__loader__).__name__,
        "path": sys.path,
        "flags": [str(sys.flags), sys.stdout.write_through, gc.isenabled()],
        "stack": [frame.name for frame in traceback.extract_stack()],
        "monarch": "monarch" in sys.modules,
        "environment": dict(os.environ),
        "threads": torch.get_num_threads(),
        "native_id": threading.main_thread().native_id == os.getpid() == os.getsid(0),
        "signals": [status[name] for name in ("SigBlk", "SigIgn", "SigCgt")],
        "descriptors": descriptors,
        "stdin": sys.stdin.read() if os.environ["RANK"] == "0" else "",
        "spawned": spawned,
        "random": [random.random(), numpy.random.rand(), torch.rand(1, dtype=float).item()],
    }
    atexit.register(os.write, 1, json.dumps(seen).encode() + b"\\n")

if __name__ == "__main__":
    report()
"""
_VARYING = "MASTER_PORT TORCHELASTIC_RUN_ID TORCHELASTIC_ERROR_FILE MONARCH_TEST_LAUNCH"


def comparable(reports, varying=""):
    """Returns the reports of `PROBE`, without what differs between any two runs."""
    numbers = [number for report in reports for number in report.pop("random")]
    assert len(set(numbers)) == len(numbers)
    for report in reports:
        for name in f"{_VARYING} {varying}".split():
            del report["environment"][name]
    return reports
