"""A run goes on when two of its hosts cannot reach each other, though both reach all the rest."""

import os
import pickle
import sys
import time
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent
BENCHMARKS = HERE.parents[1] / "benchmarks"
SUPPORT = HERE.parent / "python" / "support"


@pytest.mark.timeout(400)
@pytest.mark.parametrize(("how", "spares"), [("reset", 1), ("drop", 0)])
def test_one_end_is_left_out_and_no_weight_changes(tmp_path, monkeypatch, how, spares):
    monkeypatch.syspath_prepend(BENCHMARKS)
    import namespaces

    environment = os.environ | {
        "MONARCH_KEY_FILE": str(tmp_path / "key"),
        "PYTHONPATH": f"{BENCHMARKS}:{SUPPORT}",
    }
    with namespaces.network(3 + spares) as network:
        (tmp_path / "network").write_bytes(pickle.dumps(network))
        command = [sys.executable, "-m", "monarch", "worker"]
        workers = [host.start(command, tmp_path, env=environment) for host in network.hosts]
        while not all(host.listening_ports() for host in network.hosts):
            time.sleep(0.1)
        script = [sys.executable, str(HERE / "bad_link_job.py"), "network", how, str(spares)]
        status = network.controller.start(script, tmp_path, env=environment).wait()
    for worker in workers:
        worker.wait()
    assert status == 0
