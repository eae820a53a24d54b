"""The planner measures a link that is really throttled, and a proc that is really slow."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
pytestmark = pytest.mark.timeout(300)

PREAMBLE = """
    import subprocess, sys, threading, torch
    from hosts import Probe, run_on
    from models import GPT, adamw, token_loss
    from monarch.actor import attach_to_workers, this_host
    from monarch.parallel import Strategy, plan

    tokens = torch.zeros(16, 64, dtype=torch.int64)
    job = dict(sample=(tokens, tokens), optimizer=adamw, loss=token_loss)
    build = lambda: GPT(width=256)
"""


def run(tmp_path, source, start=subprocess.Popen):
    (script := tmp_path / "script.py").write_text(textwrap.dedent(PREAMBLE + source))
    command = [sys.executable, str(script)]
    process = start(command, env=environment(tmp_path), stdout=subprocess.PIPE, text=True)
    output = process.communicate()[0]
    assert process.returncode == 0
    return output.split()


def environment(tmp_path):
    own = {"MONARCH_KEY_FILE": tmp_path / "key", "PYTHONPATH": ROOT / "tests/python/support"}
    return os.environ | {name: str(value) for name, value in own.items()}


def test_a_throttled_link_leads_to_stages(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import namespaces

    # Each host would take all of this machine's cores. Beside any other work, their threads then
    # wait for each other so long that computing costs more than the throttled link does.
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    source = """
    hosts = attach_to_workers(workers=["tcp://host0:26600", "tcp://host1:26600"])
    strategy = Strategy.auto(tensor=1, micro_batches=1)
    chosen = plan(build, hosts.spawn_procs(preload=["torch"]), strategy=strategy, **job)
    print(chosen.strategy.pipeline)
    """
    with namespaces.network(2) as network:
        command = [sys.executable, "-m", "monarch", "worker"]
        workers = [host.start(command, env=environment(tmp_path)) for host in network.hosts]
        assert run(tmp_path, source, network.controller.start) == ["1"]
        limit = "tbf", "rate", "10mbit", "burst", "128kb", "latency", "200ms"
        network.hosts[0].run("tc", "qdisc", "add", "dev", namespaces.INTERFACE, "root", *limit)
        assert run(tmp_path, source, network.controller.start) == ["2"]
    for worker in workers:
        worker.wait()


def test_a_proc_that_shares_its_time_gets_fewer_samples(tmp_path):
    source = """
    def spin():
        while True:
            pass

    procs = this_host().spawn_procs({"ranks": 2}, preload=["torch"])
    slow = procs.slice(ranks=1).spawn("probe", Probe)
    run_on(slow, lambda: threading.Thread(target=spin, daemon=True).start())
    print(*plan(build, procs, strategy=Strategy(data=2), **job).rows)
    """
    fast, slow = map(int, run(tmp_path, source))
    assert fast + slow == 16 and fast > 2 * slow
