"""`monarch doctor` reports on each host, whatever is wrong with the others."""

import http.server
import json
import os
import resource
import signal
import socket
import subprocess
import sys
import threading

import pytest
from hosts import PATIENCE_S, is_alive

from monarch.job import LocalJob, ProcessJob, job_load


@pytest.fixture
def doctor(tmp_path):
    def run(*words, workers=(), status=0):
        words += tuple(f"--worker={getattr(each, 'address', each)}" for each in workers)
        command = [sys.executable, "-m", "monarch", "doctor", *words]
        ran = subprocess.run(
            command, cwd=tmp_path, capture_output=True, text=True, timeout=PATIENCE_S
        )
        assert (ran.returncode, ran.stderr) == (status, ""), ran.stdout
        return [" ".join(line.split()) for line in ran.stdout.splitlines()]

    return run


def about(lines, start):
    """The text of the one line that starts so, and the line after it."""
    [index] = [n for n, line in enumerate(lines) if line.startswith(start)]
    return " ".join(lines[index : index + 2])


def test_it_checks_this_machine_and_starts_no_job(doctor, tmp_path):
    (tmp_path / "cluster.py").write_text("open('imported', 'w')")
    (tmp_path / ".monarch/default").mkdir(parents=True)
    (tmp_path / ".monarch/default/spec").write_text("cluster.job")
    topics = {line.split()[1] for line in doctor() if "this machine:" in line}
    assert topics == {"network", "versions", "limits", "GPUs", "RDMA"}
    assert not (tmp_path / "imported").exists()


def test_a_jobs_like_hosts_fold_and_a_dead_one_hides_none(doctor, tmp_path, wait_until):
    file = tmp_path / ".monarch/job_state.pkl"
    job = ProcessJob({"pool": 4})
    job.apply()
    try:
        job.dump(file)
        os.kill(pid := job_load(file)._identities()[3].pid, signal.SIGKILL)
        wait_until(lambda: not is_alive(pid))
        lines = doctor(status=1)
    finally:
        job.kill()
    assert "worker has ended fix:" in about(lines, "FAULT network pool[3]:")
    assert "monarch-cpp" in about(lines, "ok versions pool[0-2]:")


def test_any_other_job_is_asked_for_its_hosts(doctor, tmp_path):
    job = LocalJob(["first", "second"])
    job.apply()
    job.dump(tmp_path / ".monarch/job_state.pkl")
    assert "it answers" in about(doctor(), "ok network first[0], second[0]:")


def test_a_missing_pod_hides_no_other(doctor, cluster, tmp_path, monkeypatch):
    from monarch.job.kubernetes import KubeConfig, KubernetesJob

    relay, worker = cluster.workers(2)
    pod = {
        "metadata": {"name": "p-1", "uid": "1", "labels": {"apps.kubernetes.io/pod-index": "1"}},
        "spec": {"containers": [{"name": "worker"}]},
        "status": {"podIP": "127.0.0.1", "conditions": [{"type": "Ready", "status": "True"}]},
    }

    class Api(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            page = {"items": [pod], "metadata": {"resourceVersion": "1"}}
            self.wfile.write(json.dumps(page).encode())

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Api) as api:
        threading.Thread(target=api.serve_forever, args=(0.005,), daemon=True).start()
        config = {
            "clusters": [
                {"name": "a", "cluster": {"server": f"http://127.0.0.1:{api.server_port}"}}
            ],
            "contexts": [{"name": "a", "context": {"cluster": "a"}}],
            "current-context": "a",
        }
        (tmp_path / "config").write_text(json.dumps(config))
        job = KubernetesJob("ns", None, KubeConfig.from_path(tmp_path / "config"), relay.address)
        job.add_mesh("pods", 2, port=worker.port)
        job.apply()
        job.dump(tmp_path / ".monarch/job_state.pkl")
        lines = doctor(status=1)
        api.shutdown()
    assert "no pod in the namespace ns" in about(lines, "FAULT network pods[0]:")
    assert "it answers" in about(lines, "ok network pods[1]:")


@pytest.mark.slow
def test_each_workers_fault_is_named_with_its_fix(doctor, cluster, tmp_path):
    def tool(name, text):
        (tmp_path / name).mkdir()
        (tmp_path / name / "nvidia-smi").write_text(f"#!/bin/sh\n{text}")
        (tmp_path / name / "nvidia-smi").chmod(0o755)
        return {"PATH": f"{tmp_path / name}:{os.environ['PATH']}"}

    (tmp_path / "old/torch-2.4.0.dist-info").mkdir(parents=True)
    (tmp_path / "old/torch-2.4.0.dist-info/METADATA").write_text("Name: torch\nVersion: 2.4.0\n")
    (tmp_path / "old/torch.py").write_text("raise RuntimeError('no kernel image')")
    gpus = tool("good", "echo H100, 550.1; echo H100, 550.1")
    old = gpus | {"PYTHONPATH": str(tmp_path / "old"), "CUDA_VISIBLE_DEVICES": "0"}
    workers = {
        "hidden": cluster.worker(env=gpus),
        "driver": cluster.worker(env=tool("bad", "echo version mismatch; exit 18")),
        "files": cluster.worker(
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (512, 512))
        ),
        "old": cluster.worker(env=old),
        "key": cluster.worker(env={"MONARCH_KEY_FILE": str(tmp_path / "other")}),
    }
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        at = {name: worker.address for name, worker in workers.items()}
        at["absent"] = f"tcp://127.0.0.1:{closed.getsockname()[1]}"
        lines = doctor("--timeout=2", workers=at.values(), status=1)
    assert "nothing listens there fix: start" in about(lines, f"FAULT network {at['absent']}")
    assert str(tmp_path / "other") in workers["key"].log
    assert "key" in about(lines, f"FAULT network {at['key']}").partition("fix:")[0]
    assert "2 x H100 with driver 550.1, hidden" in about(lines, f"warning GPUs {at['hidden']}")
    assert "version mismatch fix: reload" in about(lines, f"FAULT GPUs {at['driver']}")
    assert "no kernel image fix: install" in about(lines, f"FAULT GPUs {at['old']}")
    assert "512 open files" in about(lines, f"FAULT limits {at['files']}")
    assert "fix: pip install" in about(lines, f"FAULT versions {at['old']}: torch 2.4.0 is too old")
    assert "other hosts have" in about(lines, f"FAULT versions {at['old']}: Python")
    assert not [line for line in lines if "cannot reach" in line]
