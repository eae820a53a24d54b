"""What the tests of real schedulers share: namespaces, and the demo through the loss of a host."""

import importlib.util
import os
import sys
import time
from pathlib import Path

PATIENCE_S = 120

_spec = importlib.util.spec_from_file_location(
    "namespaces", Path(__file__).resolve().parents[2] / "benchmarks" / "namespaces.py"
)
namespaces = sys.modules.setdefault("namespaces", importlib.util.module_from_spec(_spec))
_spec.loader.exec_module(namespaces)


def wait_until(predicate, timeout=PATIENCE_S):
    deadline = time.monotonic() + timeout
    while not (value := predicate()):
        assert time.monotonic() < deadline, f"the condition was still false after {timeout} s"
        time.sleep(0.1)
    return value


def train_through_a_loss(namespace, folder, job_source, lose_a_host, env=None):
    """Runs the demo in `namespace`, on the `job` that the source defines, and leaves that."""
    (folder / "spec.py").write_text(job_source)
    log = folder / "demo.log"
    command = [
        sys.executable,
        "-u",
        "-m",
        "monarch",
        "demo",
        "--job",
        "spec.job",
        "--seconds",
        "60",
    ]
    variables = (env or os.environ) | {"MONARCH_LIVENESS_TIMEOUT": "5s"}
    with log.open("w") as output:
        demo = namespace.start(command, folder, env=variables, stdout=output, stderr=output)
    try:
        wait_until(lambda: "held-out loss" in log.read_text() or demo.poll() is not None)
        assert demo.poll() is None, log.read_text()
        lose_a_host()
        status = demo.wait(2 * PATIENCE_S)
    finally:
        demo.kill()
    text = log.read_text()
    assert status == 0 and "Traceback" not in text, text
    assert "takes the place of host" in text, text
    assert text.count("going on from the snapshot") >= 2, text  # the host's loss, and the kill
    assert "weights are identical" in text, text
    return text
