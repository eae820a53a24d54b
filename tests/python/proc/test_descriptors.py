"""An ordinary user may have only `ulimit -n` descriptors in transit between processes."""

import resource
import subprocess
import sys
import textwrap
from pathlib import Path

from hosts import PATIENCE_S, PREAMBLE

AS_A_USER = [sys.executable, Path(__file__).parents[3] / "scripts/without_root_exemptions.py"]

# Fills the user's allowance with descriptors that nobody receives, until `release` is called.
HOARD = """
        import errno, socket, threading

        def hoard():
            ends = socket.socketpair()
            try:
                while True:
                    socket.send_fds(ends[0], [b"x"], [0] * 100)
            except OSError as error:
                assert error.errno == errno.ETOOMANYREFS, error
            return lambda: [end.close() for end in ends]
"""


def run(source, descriptors):
    return subprocess.run(
        [*AS_A_USER, sys.executable, "-c", textwrap.dedent(PREAMBLE + source)],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors, descriptors)),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=PATIENCE_S,
    )


def test_many_procs_can_all_call_each_other():
    source = """
        class Peer(Actor):
            @concurrent_endpoint
            async def measure(self, payload):
                return len(payload)

            @concurrent_endpoint
            async def total(self, peers):
                return sum((await peers.measure.call(bytes(100_000))).values())

        peers = this_host().spawn_procs({"procs": 32}).spawn("peers", Peer)
        print(set(peers.total.call(peers).get().values()))
    """
    done = run(source, 600)
    assert (done.stdout, done.stderr) == ("{3200000}\n", "")


def test_spawns_links_and_large_messages_wait_for_room():
    source = """
        old = this_host().spawn_procs().spawn("old", Probe)
        old.run.call_one(int).get()
        release = hoard()
        new = this_host().spawn_procs().spawn("new", Probe)
        calls = [probe.run.call_one(len, bytes(1 << 20)) for probe in (old, new)]
        threading.Timer(0.3, release).start()
        print([call.get() for call in calls])
    """
    done = run(HOARD + source, 256)
    assert (done.stdout, done.stderr) == ("[1048576, 1048576]\n", "")


def test_a_proc_that_has_no_descriptor_left_for_a_link_says_so():
    source = """
        import contextlib, monarch.actor

        def use_up():
            with contextlib.suppress(OSError):
                while True:
                    os.dup(0)

        monarch.actor.unhandled_fault_hook = lambda failure: None
        full, other = (this_host().spawn_procs().spawn("probe", Probe) for _ in range(2))
        full.run.call_one(use_up).get()
        print(other.run.call_one(lambda: full.run.call_one(int).get()).exception())
    """
    assert "has run out of descriptors (see ulimit -n)" in run(source, 256).stdout
