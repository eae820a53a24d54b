"""The demo trains on the GPUs that there are, also if its procs must share one."""

import subprocess
import sys


def test_the_demo_trains_on_a_gpu_through_its_kill():
    command = [sys.executable, "-m", "monarch", "demo", "--steps", "20"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert "Device: GPU" in done.stdout and "weights are identical" in done.stdout
