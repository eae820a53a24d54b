"""Commands, shells and tunnels work on other hosts."""

import contextlib
import hashlib
import os
import signal
import socket
import threading

import pytest
from hosts import PATIENCE_S, free_port, is_alive

from monarch.actor import ActorError, this_host, this_proc
from monarch.job import PortForwarder, exec_command


@pytest.fixture(scope="module")
def workers(shared_cluster):
    return shared_cluster.workers(2)


@pytest.fixture(scope="module")
def hosts(shared_cluster, workers):
    return shared_cluster.attach(workers)


def sh(hosts, text, **options):
    return exec_command(hosts, ["sh", "-c", text], **options).get(PATIENCE_S)


def test_each_point_runs_and_the_highest_status_is_given(hosts, tmp_path):
    text = 'echo $MONARCH_RANK_hosts $MONARCH_SIZE_gpus "$WORD"; pwd >&2; exit $MONARCH_RANK_gpus'
    options = {"env": {"WORD": "$a b"}, "workdir": tmp_path, "output_dir": tmp_path / "out"}
    assert sh(hosts, text, per_host={"gpus": 3}, **options) == 2
    assert len(list((tmp_path / "out").iterdir())) == 6
    assert (tmp_path / "out/hosts_1_gpus_2/stdout.txt").read_text() == "1 3 $a b\n"
    assert (tmp_path / "out/hosts_1_gpus_2/stderr.txt").read_text() == f"{tmp_path}\n"


@pytest.mark.parametrize(
    ("where", "points"),
    [({"rank": 3}, ["11"]), ({"point": {"gpus": 1}}, ["01", "11"])],
)
def test_a_rank_or_a_point_keeps_its_coordinates(hosts, workers, capsys, where, points):
    text = "echo $MONARCH_RANK_hosts$MONARCH_RANK_gpus $PWD"
    assert sh(hosts, text, per_host={"gpus": 2}, **where) == 0
    shown = sorted(line.partition("] ")[2] for line in capsys.readouterr().out.splitlines())
    assert shown == [f"{point} {workers[int(point[0])].folder}" for point in points]


def test_output_arrives_while_the_command_runs_and_unchanged(hosts, tmp_path, wait_until):
    (tmp_path / "in").write_bytes(data := os.urandom(3 << 20))
    os.mkfifo(tmp_path / "go")
    command = ["sh", "-c", "cat in; cat go"]
    running = exec_command(hosts, command, workdir=tmp_path, output_dir=tmp_path, rank=1)
    out = tmp_path / "stdout.txt"
    wait_until(lambda: out.exists() and out.stat().st_size == len(data))
    assert not running.done()
    (tmp_path / "go").write_text("")
    assert (running.get(PATIENCE_S), out.read_bytes()) == (0, data)


def test_python_files_and_modules_run_with_the_hosts_interpreter(tmp_path):
    (tmp_path / "tool.py").write_text("import sys; sys.exit(int(sys.argv[1]))")
    assert exec_command(this_host(), [tmp_path / "tool.py", "5"]).get(PATIENCE_S) == 5
    assert exec_command(this_host(), ["-m", "tool", "6"], workdir=tmp_path).get(PATIENCE_S) == 6


def test_statuses_are_a_shells(hosts, capsys):
    assert sh(hosts, "kill -9 $$", rank=0) == 137
    assert exec_command(hosts, ["no such program"], rank=0).get(PATIENCE_S) == 127
    assert "no such program on" in capsys.readouterr().err


def test_what_a_command_leaves_running_is_ended(hosts, tmp_path):
    assert sh(hosts, "sleep 600 & echo $!", rank=0, output_dir=tmp_path) == 0
    assert not is_alive(int((tmp_path / "stdout.txt").read_text()))


def test_a_command_gets_its_workers_preemption_signal(cluster, tmp_path, wait_until, faults):
    worker = cluster.worker()
    text = "trap 'touch saved; exit' USR1; touch ready; sleep 600 & wait"
    exec_command(cluster.attach([worker]), ["sh", "-c", text], workdir=tmp_path)
    wait_until((tmp_path / "ready").exists)
    worker.process.send_signal(signal.SIGUSR1)
    worker.wait()
    assert (tmp_path / "saved").exists()


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"cmd": "ls -l"}, TypeError, "list of words"),
        ({"cmd": []}, ValueError, "empty"),
        ({"env": {"N": 1}}, ValueError, "string value"),
        ({"rank": 2}, ValueError, "rank 2 lies outside"),
        ({"point": {"gpus": 0}}, ValueError, "gpus=0 lies outside"),
        ({"point": {"hosts": 0}, "rank": 0}, ValueError, "either"),
    ],
)
def test_bad_arguments_are_refused_at_once(hosts, options, error, cause):
    with pytest.raises(error, match=cause):
        exec_command(hosts, **{"cmd": ["true"]} | options)


def test_importing_jobs_loads_none_of_the_extras(run_script):
    result = run_script("""
        import sys, monarch.job
        print({"asyncio", "subprocess", "click", "kubernetes", "termios"} & set(sys.modules))
    """)
    assert result.stdout == "set()\n", result.stderr


@contextlib.contextmanager
def digest_server(name):
    """Answers one client, once that has finished sending."""

    def serve():
        with contextlib.suppress(OSError), listener.accept()[0] as client:
            client.sendall(name + hashlib.sha256(client.makefile("rb").read()).digest())

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}"
        listener.shutdown(socket.SHUT_RDWR)


def test_tunnels_join_matching_ranks_until_the_forwarder_stops(hosts, spawn_procs):
    near, far = spawn_procs({"ends": 2}), hosts.spawn_procs()
    forwarder = this_proc().spawn("forwarder", PortForwarder)
    data = os.urandom(2 << 20)
    with digest_server(b"0") as first, digest_server(b"1") as second:
        forwarding = forwarder.forward.call_one(near, 0, far, lambda at: [first, second][at.rank])
        ports = forwarding.get(PATIENCE_S).values()
        for rank, port in enumerate(ports):
            with socket.create_connection(("127.0.0.1", port), PATIENCE_S) as client:
                client.sendall(data)
                client.shutdown(socket.SHUT_WR)
                assert client.makefile("rb").read() == b"%d" % rank + hashlib.sha256(data).digest()
        with socket.create_connection(("127.0.0.1", ports[0]), PATIENCE_S) as idle:
            forwarder.stop().get(PATIENCE_S)
            with contextlib.suppress(ConnectionResetError):
                assert idle.recv(1) == b""
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", ports[0]))
    far.stop().get(PATIENCE_S)


def test_a_tunnel_that_cannot_work_says_why(spawn_procs):
    forwarder, here = this_proc().spawn("forwarder", PortForwarder), this_proc()
    nowhere = f"127.0.0.1:{free_port()}"
    with pytest.raises(ActorError, match="differ in shape"):
        forwarder.forward.call_one(spawn_procs({"ends": 2}), 0, here, nowhere).get(PATIENCE_S)
    [port] = forwarder.forward.call_one(here, 0, here, nowhere).get(PATIENCE_S).values()
    with pytest.raises(ActorError, match="already in use"):
        forwarder.forward.call_one(here, port, here, nowhere).get(PATIENCE_S)
    with socket.create_connection(("127.0.0.1", port), PATIENCE_S) as client:
        assert client.recv(1) == b""
    forwarder.stop().get(PATIENCE_S)
