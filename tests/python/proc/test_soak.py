"""Sustained load and faults leave everything in order, and bounded."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

SOAK = Path(__file__).parents[2] / "soak"


def test_a_short_soak():
    command = [sys.executable, str(SOAK), "--seed", "1", "--faults", "150"]
    soak = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert soak.returncode == 0, soak.stdout + soak.stderr


def test_a_flood_of_large_broadcasts_waits_for_a_slow_actor(run_script):
    # A controller of its own, so that the peak of its memory is this test's.
    result = run_script("""
        import os, re, time
        from monarch.actor import Actor, endpoint, this_host
        from monarch.config import configure

        def peak_mib():
            return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10

        class Slow(Actor):
            def __init__(self):
                self.seen, self.delay = [], 0.003

            @endpoint
            def take(self, number, payload):
                time.sleep(self.delay)
                assert payload == bytes([number % 256]) * 2**20
                self.seen.append(number)

            @endpoint
            def report(self, delay):
                self.delay = delay
                return self.seen, peak_mib(), os.getpid()

        def flood(count):
            for number in range(count):
                slow.take.broadcast(number, bytes([number % 256]) * 2**20)

        configure(send_queue_bytes=64 << 20, stop_actor_timeout="200ms")
        procs = this_host().spawn_procs()
        slow = procs.spawn("slow", Slow)
        _, theirs_before, pid = slow.report.call_one(0.003).get()
        ours_before = peak_mib()
        flood(1000)
        seen, theirs, _ = slow.report.call_one(1).get()
        assert seen == list(range(1000))
        print(peak_mib() - ours_before, theirs - theirs_before)

        flood(70)  # over a minute of work, most of it still in the sender
        procs.stop().get(timeout=20)
        assert not os.path.exists(f"/proc/{pid}")
    """)
    assert result.returncode == 0, result.stderr
    sender_mib, receiver_mib = map(int, result.stdout.split())
    # The queue's 64 MiB and the mailbox's 16 lie in shared memory, which counts for both sides.
    assert sender_mib < 128 and receiver_mib < 128
