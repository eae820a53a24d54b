"""A script reaches a worker at every form of address, whenever and however it was started."""

import concurrent.futures
import os
import signal
import socket
import time

import pytest
from hosts import (
    PREAMBLE,
    SLACK_S,
    Probe,
    ancestors,
    free_port,
    homes,
    is_alive,
    listeners,
    peers,
    run_on,
)

from monarch.actor import Channel, attach_to_workers
from monarch.config import configured

WORKER_LOOP = """
from monarch.actor import run_worker_loop_forever
try:
    run_worker_loop_forever(ca="trust_all_connections", address="tcp://127.0.0.1:0")
finally:
    print("unwound")
"""


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


needs_ipv6 = pytest.mark.skipif(not has_ipv6(), reason="this machine has no [::1]")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bound", "dialled"),
    [
        ("tcp://127.0.0.1:0", "{printed}"),
        ("127.0.0.1:0", "127.0.0.1:{port}"),
        ("tcp://localhost:0", "{printed}"),
        ("tcp://0.0.0.0:0", "tcp://127.0.0.1:{port}"),
        ("service7@tcp://127.0.0.1:0", "service7@{printed}"),
        ("ipc://{folder}/socket", "{printed}"),
        ("ipc://@monarch-test-{pid}", "{printed}"),
        pytest.param("tcp://[::1]:0", "{printed}", marks=needs_ipv6),
        pytest.param("tcp://[::]:0", "tcp://127.0.0.1:{port}", marks=needs_ipv6),
    ],
)
def test_each_form_of_address_leads_to_its_worker(cluster, tmp_path_factory, bound, dialled):
    worker = cluster.worker(bound.format(folder=tmp_path_factory.mktemp("s"), pid=os.getpid()))
    address = dialled.format(printed=worker.address, port=worker.address.rpartition(":")[2])
    assert homes(cluster.probes([address]), [worker]) == [0]


def test_a_worker_serves_on_an_inherited_socket(cluster):
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        worker = cluster.worker(f"tcp://127.0.0.1:fd{bound.fileno()}", pass_fds=[bound.fileno()])
        assert worker.port == bound.getsockname()[1]
    probes = cluster.probes([worker])
    assert homes(probes, [worker]) == [0]
    assert listeners(*run_on(probes, os.getpid)) == []


def test_the_left_of_an_alias_is_dialled_and_the_right_is_bound(cluster):
    port = free_port()
    relay = cluster.relay(f"tcp://127.0.0.1:{port}")
    alias = f"{relay.address}@tcp://127.0.0.1:{port}"
    worker = cluster.worker(alias)
    assert worker.address == relay.address
    assert homes(cluster.probes([alias]), [worker]) == [0]
    assert listeners(worker.pid) == [("127.0.0.1", port)]
    assert relay.connections == 1


def test_a_worker_is_dialled_where_the_script_says_and_never_at_its_own_name(cluster):
    with socket.create_server(("127.0.0.9", 0)) as decoy:
        ports = [free_port(), free_port()]
        name = f"tcp://127.0.0.9:{decoy.getsockname()[1]}"
        workers = [cluster.worker(f"{name}@tcp://127.0.0.1:{port}") for port in ports]
        assert [worker.address for worker in workers] == [name, name]
        relays = [cluster.relay(f"tcp://127.0.0.1:{port}") for port in ports]
        probes = cluster.probes(relays)
        assert homes(probes, workers) == [0, 1]
        before, far = relays[1].bytes_forwarded, probes.slice(hosts=1)
        assert run_on(probes.slice(hosts=0), lambda: run_on(far, len, bytes(1 << 20))) == [
            [1 << 20]
        ]
        assert relays[1].bytes_forwarded - before > 1 << 20
        decoy.setblocking(False)
        with pytest.raises(BlockingIOError):
            decoy.accept()


@pytest.mark.slow
@needs_ipv6
def test_calls_between_hosts_and_a_gloo_group_work_on_ipv6_alone(cluster):
    pytest.importorskip("torch")

    def sum_ranks(tell_port, port):
        import torch
        import torch.distributed as dist

        if tell_port:
            listener = socket.create_server(("::1", 0), family=socket.AF_INET6)
            tell_port.send(port := listener.getsockname()[1])
            store = dist.TCPStore("::1", port, 2, True, master_listen_fd=listener.detach())
        else:
            store = dist.TCPStore("::1", port, 2)
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname="::1")]
        group = dist.ProcessGroupGloo(store, 0 if tell_port else 1, 2, options)
        total = torch.tensor([group.rank() + 1])
        group.allreduce([total]).wait()
        return total.item(), {host for host, _ in listeners(os.getpid())}

    workers = cluster.workers(2, "tcp://[::1]:0")
    probes = cluster.probes(workers)
    first, second = probes.slice(hosts=0), probes.slice(hosts=1)
    assert run_on(first, lambda: run_on(second, len, bytes(8 << 20))) == [[8 << 20]]
    assert ("::1", workers[1].port) in peers(workers[0].pid)
    assert {host for worker in workers for host, _ in peers(worker.pid)} == {"::1"}
    second.run.broadcast(lambda: __import__("torch") and None)
    port, receiver = Channel.open()
    sums = [first.run.call_one(sum_ranks, port, None)]
    sums.append(second.run.call_one(sum_ranks, None, receiver.recv().get()))
    assert [each.get() for each in sums] == [(3, {"::1"})] * 2


def test_a_worker_on_a_thread_serves_its_own_process_at_an_inproc_address(start_job):
    job = start_job(
        PREAMBLE
        + """
        import threading

        thread = threading.Thread(target=run_worker_loop_forever, kwargs={"address": "inproc://3"})
        thread.start()
        hosts = attach_to_workers(workers=["inproc://3"])
        print(hosts.spawn_procs().spawn("probe", Probe).run.call_one(abs, -7).get())
        hosts.shutdown().get()
        thread.join()
        """
    )
    assert (job.wait(), job.stdout) == (0, "7\n"), job.stderr


def test_a_socket_file_goes_with_its_worker(cluster, tmp_path_factory):
    path = tmp_path_factory.mktemp("s") / "socket"
    worker = cluster.worker(f"ipc://{path}")
    hosts = cluster.attach([worker])
    assert hosts.initialized.get() and path.is_socket()
    hosts.shutdown().get()
    assert worker.wait() == 0 and not path.exists()


def test_addresses_can_be_futures_and_work_waits_for_them(cluster, spawn_procs):
    workers = cluster.workers(3)
    from_a_call = spawn_procs().spawn("probe", Probe).run.call_one(str, workers[0].address)
    later = concurrent.futures.Future()
    hosts = cluster.attach([from_a_call, later, workers[2]])
    probes = hosts.spawn_procs().spawn("probes", Probe)
    early = probes.note.call(1)
    assert hosts.sizes == {"hosts": 3} and not hosts.initialized.done()
    later.set_result(workers[1].address)
    early.get()
    assert homes(probes, workers) == [0, 1, 2]


def test_a_future_that_fails_is_the_cause_of_the_failed_attach(cluster):
    address = concurrent.futures.Future()
    hosts = cluster.attach([address])
    address.set_exception(LookupError("no such node"))
    with pytest.raises(Exception, match=r"attach failed.*no such node"):
        hosts.initialized.get(timeout=20)


@pytest.mark.slow
def test_a_worker_may_start_after_the_attach_and_later_than_the_liveness_timeout(cluster):
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        early = cluster.worker()
        hosts = cluster.attach([early, f"tcp://127.0.0.1:{bound.getsockname()[1]}"], liveness_s=2)
        probes = hosts.spawn_procs().spawn("probes", Probe)
        assert homes(probes.slice(hosts=0), [early]) == [0]
        with pytest.raises(TimeoutError):
            hosts.initialized.get(timeout=2.5)
        late = cluster.worker(f"tcp://127.0.0.1:fd{bound.fileno()}", pass_fds=[bound.fileno()])
    assert hosts.initialized.get() is True
    assert homes(probes, [early, late]) == [0, 1]


def test_an_attach_times_out_with_the_address_and_the_setting(cluster, faults):
    worker = cluster.worker()
    with socket.socket() as deaf, configured(mesh_attach_config_timeout="1s"):
        deaf.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{deaf.getsockname()[1]}"
        hosts = cluster.attach([worker, address])
        start = time.monotonic()
        call = hosts.spawn_procs().spawn("probes", Probe).numbers.call()
        error = str(hosts.initialized.exception())
        assert 0.8 < time.monotonic() - start < 1 + SLACK_S
    assert "attach failed" in error and address in error and "mesh_attach_config_timeout" in error
    assert address in str(call.exception())
    assert faults.get(timeout=20).crashed_ranks == [1]


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"workers": []}, ValueError),
        ({"workers": "tcp://127.0.0.1:1"}, TypeError),
        ({"workers": [26600]}, TypeError),
        ({"workers": ["tcp://127.0.0.1:0"]}, ValueError),
        ({"workers": ["tcp://*:1"]}, NotImplementedError),
        ({"workers": ["ipc://@unused"], "ca": b"a certificate"}, NotImplementedError),
    ],
)
def test_bad_arguments_are_refused_at_the_call(arguments, error):
    with pytest.raises(error):
        attach_to_workers(**arguments)


def test_a_worker_whose_port_is_taken_says_so(cluster):
    first = cluster.worker()
    second = cluster.worker(first.address)
    assert second.wait() == 1
    assert first.address in second.log and "in use" in second.log and "Traceback" not in second.log


def test_the_worker_loop_serves_until_a_shutdown_and_then_unwinds(cluster):
    worker = cluster.worker(source=WORKER_LOOP)
    hosts = cluster.attach([worker], ca="trust_all_connections")
    assert homes(hosts.spawn_procs().spawn("probe", Probe), [worker]) == [0]
    hosts.shutdown().get()
    assert worker.wait() == 0 and "unwound" in worker.log


@pytest.mark.slow
@pytest.mark.parametrize("source", [None, WORKER_LOOP], ids=["command", "loop"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=str)
def test_a_signal_ends_a_worker_and_its_procs(cluster, wait_until, faults, source, number):
    worker = cluster.worker(source=source)
    [pid] = run_on(cluster.probes([worker], liveness_s=3), os.getpid)
    line = ancestors(pid)
    worker.process.send_signal(number)
    worker.wait()
    wait_until(lambda: not any(map(is_alive, [pid, *line[: line.index(worker.pid)]])), timeout=10)
    assert worker.address in faults.get(timeout=20).report()


def test_hosts_from_config_gives_two_workers_that_end_with_the_script(start_job):
    job = start_job(
        PREAMBLE
        + """
        hosts = hosts_from_config("any")
        probes = hosts.spawn_procs().spawn("probes", Probe)
        print(hosts.sizes, len(set(probes.run.call(lambda: this_host()).get().values())))
        os._exit(0)
        """
    )
    assert (job.wait(), job.stdout) == (0, "{'hosts': 2} 2\n"), job.stderr


def test_a_transport_is_chosen_once_and_before_anything_else(cluster, run_script):
    done = run_script(
        PREAMBLE
        + f"""
        def refuses(function, argument):
            try:
                function(argument)
            except RuntimeError:
                return True

        enable_transport("tcp")
        enable_transport(ChannelTransport.TcpWithHostname)
        assert refuses(enable_transport, "ipc")
        hosts = attach_to_workers(workers=["{cluster.worker().address}"])
        assert hosts.spawn_procs().spawn("probe", Probe).run.call_one(abs, -7).get() == 7
        enable_transport("tcp")
        assert refuses(attach, "ipc://@unused")
        """
    )
    assert done.returncode == 0, done.stderr
    late = run_script("from monarch.actor import *; this_host(); enable_transport('tcp')")
    assert "RuntimeError: call enable_transport before" in late.stderr


def test_attach_sends_everything_both_ways_through_one_connection(cluster, start_job, wait_until):
    workers = cluster.workers(3)
    tunnel = cluster.relay(workers[0])
    job = start_job(
        PREAMBLE
        + f"""
        import time

        attach("{tunnel.address}")
        hosts = attach_to_workers(workers={[worker.address for worker in workers]})
        remote = hosts.spawn_procs().spawn("remote", Probe)
        local = this_host().spawn_procs().spawn("local", Probe)
        pid = local.run.call_one(os.getpid).get()
        ask = lambda: local.run.call_one(lambda _: os.getpid(), bytes(1 << 20)).get()
        assert remote.run.call(ask).get().values() == [pid] * 3
        print(pid, *remote.run.call(os.getpid).get().values())
        while not os.path.exists("go"):
            time.sleep(0.01)
        assert remote.run.call(ask).get().values() == [pid] * 3
        hosts.shutdown().get(timeout={1 + SLACK_S})
        """
    )
    wait_until(lambda: job.stdout.endswith("\n") or job.process.poll() is not None)
    assert job.process.poll() is None, job.stderr
    try:
        local, *remote = map(int, job.stdout.split())
        assert job.process.pid in ancestors(local)
        assert all(w.pid in ancestors(pid) for w, pid in zip(workers, remote, strict=True))
        assert [f"tcp://{host}:{port}" for host, port in peers(*job.pids())] == [tunnel.address]
        assert listeners(*job.pids()) == []
        assert tunnel.connections == 1 and tunnel.bytes_forwarded > 3 << 20
        tunnel.reset()
    finally:
        (job.folder / "go").touch()
    assert (job.wait(), job.stderr) == (0, "")
    assert [worker.wait() for worker in workers] == [0, 0, 0]
