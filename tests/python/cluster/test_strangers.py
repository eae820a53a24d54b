"""Whoever lacks the key gets nothing from a worker, and the running job goes on."""

import contextlib
import os
import pickle
import random
import re
import socket
import ssl
import subprocess
import threading
import time
from pathlib import Path

import pytest
from hosts import PREAMBLE, SLACK_S, descendants, homes, listeners, peers, run_on, status

from monarch.config import configured


@pytest.fixture
def worker(cluster):
    return cluster.worker()


@pytest.fixture
def job(cluster, worker):
    """An actor on the worker, which must be the same one when the test is over."""
    probe = cluster.probes([worker], liveness_s=3)
    pids = run_on(probe, os.getpid)
    yield probe
    assert run_on(probe, os.getpid) == pids


def dial(worker):
    return socket.create_connection(("127.0.0.1", worker.port), timeout=20)


def read_until_closed(connection):
    received = b""
    with contextlib.suppress(ConnectionError):
        while chunk := connection.recv(4096):
            received += chunk
    return received


def client_hello():
    outgoing = ssl.MemoryBIO()
    session = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).wrap_bio(
        ssl.MemoryBIO(), outgoing, False, "w"
    )
    with contextlib.suppress(ssl.SSLWantReadError):
        session.do_handshake()
    return outgoing.read()


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_local_job_has_no_tcp_socket_and_needs_no_key(
    start_job, wait_until, monkeypatch, tmp_path
):
    monkeypatch.setenv("MONARCH_KEY_FILE", str(tmp_path / "key"))
    job = start_job(
        PREAMBLE
        + """
        print(this_host().spawn_procs().spawn("probe", Probe).run.call_one(int).get())
        sys.stdin.read()
        """,
        stdin=subprocess.PIPE,
    )
    with job.process.stdin:
        wait_until(lambda: job.stdout)
        assert listeners(*job.pids()) == peers(*job.pids()) == []
    assert job.wait() == 0 and not (tmp_path / "key").exists()


def test_a_worker_listens_on_its_one_address_and_the_controller_on_none(
    worker, start_job, wait_until
):
    job = start_job(
        PREAMBLE
        + f"""
        hosts = attach_to_workers(workers=["{worker.address}"])
        print(hosts.spawn_procs().spawn("probe", Probe).run.call_one(int).get())
        sys.stdin.read()
        """,
        stdin=subprocess.PIPE,
    )
    with job.process.stdin:
        wait_until(lambda: job.stdout)
        assert listeners(*job.pids()) == []
        assert listeners(worker.pid, *descendants(worker.pid)) == [("127.0.0.1", worker.port)]
    assert job.wait() == 0


def test_garbage_is_never_unpickled_and_is_shown_the_door(worker, job, tmp_path):
    before = descendants(worker.pid)
    noise = random.Random(0).randbytes(100_000)
    for garbage in [
        pickle.dumps(Touch(tmp_path / "unpickled")),
        b"GET / HTTP/1.1\r\n\r\n",
        noise,
        b"\x16\x03\x01\x3f\xff\x01\x01\x00\x00" + noise,
        client_hello()[:60] + noise,
    ]:
        with dial(worker) as connection:
            connection.settimeout(5)
            with contextlib.suppress(ConnectionError):
                connection.sendall(garbage)
            assert len(read_until_closed(connection)) < 100
    assert not (tmp_path / "unpickled").exists() and descendants(worker.pid) == before


def test_tls_without_the_key_is_refused(worker, job):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    with dial(worker) as connection, pytest.raises((ssl.SSLError, ConnectionError)):
        context.wrap_socket(connection)


def test_a_wrong_key_is_refused_with_fingerprints_and_the_right_one_is_let_in(
    cluster, worker, job, key_file, wait_until
):
    before = descendants(worker.pid)
    wrong = b"not the key of this worker"
    with configured(mesh_attach_config_timeout="30s"):
        error = str(cluster.attach([worker], private_key=wrong).initialized.exception(timeout=10))
    assert worker.address in error and re.search(r"another key.* [0-9a-f]{12} ", error)
    assert wrong.decode() not in error
    wait_until(lambda: re.search(rf"refused.* [0-9a-f]{{12}} from {key_file}", worker.log), 10)
    assert descendants(worker.pid) == before
    assert homes(cluster.probes([worker]), [worker]) == [0]


def test_the_key_is_in_no_log_command_line_or_environment(worker, job, key_file):
    key = key_file.read_bytes().strip()
    assert key.decode() not in worker.log
    for pid in descendants(os.getpid()):
        for name in ("cmdline", "environ"):
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                assert key not in Path(f"/proc/{pid}/{name}").read_bytes()


@pytest.mark.slow
def test_a_handshake_that_is_silent_or_trickles_is_closed_after_ten_seconds(worker, job):
    with dial(worker) as silent, dial(worker) as trickling:
        begun = time.monotonic()
        trickling.settimeout(0.2)
        for byte in client_hello():
            with contextlib.suppress(TimeoutError):
                try:
                    trickling.send(bytes([byte]))
                    trickling.recv(1)
                except ConnectionError:
                    pass
                break
            job.numbers.call_one().get(timeout=SLACK_S)
        read_until_closed(silent)
        assert 9 < time.monotonic() - begun < 10 + SLACK_S


def test_a_flood_costs_bounded_memory_and_keeps_out_nobody_with_the_key(cluster, worker, job):
    def flood():
        held = []
        while not over.is_set() or len(counted) < 3000:
            held.append(dial(worker))
            held[-1].send(openings[len(counted) % len(openings)])
            counted.append(len(os.listdir(f"/proc/{worker.pid}/fd")))
            if len(held) > 600:
                held.pop(0).close()
        for connection in held:
            connection.close()

    openings = [b"", client_hello()[:-1], b"\x16\x03\x01\x3f\xff" + bytes(15_000), b"garbage"]
    memory_kib, over, counted = int(status(worker.pid, "VmHWM")), threading.Event(), []
    flooder = threading.Thread(target=flood)
    begun = time.monotonic()
    flooder.start()
    try:
        while len(counted) < 1000 and flooder.is_alive():
            job.numbers.call_one().get(timeout=SLACK_S)
        assert homes(cluster.probes([worker]), [worker]) == [0]
    finally:
        over.set()
        flooder.join()
    assert len(counted) >= 3000 and 200 < max(counted) < 256 + 64
    assert int(status(worker.pid, "VmHWM")) - memory_kib < 64 << 10
    assert len(worker.log.splitlines()) <= 2 + (time.monotonic() - begun) / 5
