"""Links between hosts resume, share their bandwidth, and take a detour if they must."""

import random
import sys
import zlib

import pytest
from hosts import SLACK_S, Probe, homes, peers, port_of, run_on

from monarch.config import configured

OTHER_PYTHON = """
import sys, types
from monarch._runtime import worker_process
from monarch.actor import run_worker_loop_forever

version = types.SimpleNamespace(major=3, minor=99)
worker_process.sys = types.SimpleNamespace(**vars(sys) | {"version_info": version})
run_worker_loop_forever(address="tcp://127.0.0.1:0")
"""


def noise(size):
    return random.Random(0).randbytes(1_000_003) * (size // 1_000_003)


@pytest.mark.slow
def test_a_large_call_and_its_reply_resume_after_resets_and_run_once(cluster, wait_until):
    link = cluster.relay(cluster.worker(), bytes_per_s=40e6)
    probe = cluster.probes([link])
    data = noise(32_000_000)
    probe.note.broadcast(0, data)
    echo = probe.run.call_one(lambda received: received, data)
    probe.note.broadcast(1)
    for megabytes in (10, 25, 45, 70, 85):
        wait_until(lambda megabytes=megabytes: link.bytes_forwarded > megabytes * 1e6)
        link.reset()
    assert zlib.crc32(echo.get(timeout=30)) == zlib.crc32(data)
    assert probe.numbers.call_one().get() == [0, 1]
    assert link.connections == 6
    assert link.bytes_forwarded < 3 * len(data) * 1.25, "a message was sent again from its start"


def test_a_reset_before_each_call_costs_no_call(cluster):
    link = cluster.relay(cluster.worker())
    probe = cluster.probes([link], liveness_s=3)
    for number in range(40):
        call = probe.note.call_one(number)
        link.reset()
        call.get(timeout=20)
    assert probe.numbers.call_one().get() == list(range(40))


@pytest.mark.slow
def test_a_big_message_on_a_slow_link_delays_neither_heartbeats_nor_another_actor(cluster):
    data = noise(256_000_000)  # first, since it holds the GIL that the relay needs
    link = cluster.relay(cluster.worker(), bytes_per_s=20e6)
    procs = cluster.attach([link], liveness_s=2).spawn_procs()
    sink, other = procs.spawn("sink", Probe), procs.spawn("other", Probe)
    other.numbers.call_one().get()
    checksum = sink.run.call_one(zlib.crc32, data)
    pings = 0
    while not checksum.done():
        other.numbers.call_one().get(timeout=0.5 + SLACK_S)
        pings += 1
    assert checksum.get() == zlib.crc32(data)
    assert pings > 25 and link.connections == 1 and link.bytes_forwarded > len(data)


def test_an_oversize_call_or_reply_fails_alone_and_names_the_size_and_the_limit(cluster):
    with configured(codec_max_frame_length=1_000_000):
        probe = cluster.probes([cluster.worker()])
        for arguments in [(len, bytes(2_000_000)), (bytes, 2_000_000)]:
            with pytest.raises(Exception, match=r"(?s)200\d{4}.*1000000") as caught:
                probe.run.call_one(*arguments).get(timeout=20)
            assert "codec_max_frame_length" in str(caught.value)
        assert run_on(probe, len, bytes(900_000)) == [900_000]


@pytest.fixture
def pair(cluster):
    """The relays in front of two workers, an actor on the first, and one on the second."""
    workers = cluster.workers(2)
    links = [cluster.relay(worker) for worker in workers]
    probes = cluster.probes(links)
    return workers, links, probes.slice(hosts=0), probes.slice(hosts=1)


def test_actors_on_two_workers_talk_over_one_link_of_their_own(pair):
    workers, links, near, far = pair
    for _ in range(3):
        assert run_on(near, lambda: len(run_on(far, bytes, bytes(1 << 20))[0])) == [1 << 20]
    assert ("127.0.0.1", port_of(links[1].address)) in peers(workers[0].pid)
    assert links[0].bytes_forwarded < 1 << 20 and links[1].bytes_forwarded > 6 << 20
    assert [link.connections for link in links] == [1, 2]


@pytest.mark.slow
@pytest.mark.parametrize("obstacle", ["refused", "ignored"])
def test_workers_that_cannot_dial_each_other_talk_through_the_controller(pair, obstacle):
    _, links, near, far = pair
    for link in links:
        link.new_connections = obstacle

    def talk():
        for number in range(100):
            far.note.broadcast(number, bytes(20_000))
        return far.numbers.call_one().get(timeout=20)

    assert run_on(near, talk) == [list(range(100))]
    assert all(link.bytes_forwarded > 2_000_000 and link.connections == 1 for link in links)


@pytest.mark.slow
def test_order_holds_when_the_link_between_two_workers_breaks_for_good(pair, wait_until):
    _, links, near, far = pair

    def talk():
        for number in range(2000):
            far.note.broadcast(number, bytes(10_000))
        return far.numbers.call_one().get(timeout=30)

    links[1].bytes_per_s = 20e6
    seen = near.run.call_one(talk)
    wait_until(lambda: links[1].bytes_forwarded > 5e6)
    assert links[0].bytes_forwarded < 1e6
    links[1].new_connections = "refused"
    links[1].reset(keep=1)
    assert seen.get(timeout=40) == list(range(2000))
    assert links[0].bytes_forwarded > 5e6


def test_another_version_of_python_is_refused_with_both_named(cluster, wait_until):
    worker = cluster.worker(source=OTHER_PYTHON)
    error = str(cluster.attach([worker]).initialized.exception(timeout=10))
    ours = f"Python 3.{sys.version_info.minor}"
    assert worker.address in error and ours in error and "Python 3.99" in error
    wait_until(lambda: ours in worker.log and "Python 3.99" in worker.log, timeout=10)


def test_meshes_with_different_keys_serve_one_script_and_reach_each_other(cluster, tmp_path):
    keys = [tmp_path / "first", tmp_path / "second"]
    for key in keys:
        key.touch(mode=0o600)
        key.write_text(key.name * 8)
    workers = [cluster.worker("tcp://127.0.0.1:0", "--key-file", key) for key in keys]
    first = cluster.probes(workers[:1], private_key=keys[0])
    second = cluster.probes(workers[1:], private_key=keys[1].read_bytes())
    assert homes(first, workers) + homes(second, workers) == [0, 1]
    assert run_on(first, run_on, second, abs, -1) == run_on(second, run_on, first, abs, -1) == [[1]]
