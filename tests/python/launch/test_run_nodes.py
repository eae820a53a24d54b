"""These tests use `monarch run` on several nodes and on a job's hosts, all on loopback."""

import contextlib
import os
import re
import signal
import sys

import pytest
from launching import SAVER, WAITER, Site, free_port, until

PLACES = """
import os
names = "RANK WORLD_SIZE LOCAL_RANK GROUP_RANK GROUP_WORLD_SIZE ROLE_RANK ROLE_WORLD_SIZE"
os.write(1, " ".join(os.environ[name] for name in names.split()).encode() + b"\\n")
"""
SUM = """
import os
import torch
import torch.distributed as dist
import monarch.distributed

dist.init_process_group("monarch")
dist.all_reduce(total := torch.ones(1))
os.write(1, f"{total.item()} {os.environ['MASTER_PORT']} {dist.group.WORLD.routes()}\\n".encode())
"""


@pytest.fixture
def site(tmp_path):
    with contextlib.closing(Site(tmp_path)) as site:
        yield site


@pytest.fixture
def port():
    return free_port()


@pytest.fixture
def static(site, port):
    def start(rank, flags="", **env):
        place = f"--nnodes 2 --node-rank {rank} --master-port {port}"
        return site.start(f"{place} {flags} script.py", **env)

    return start


def test_nodes_number_their_ranks_in_order_whichever_comes_first(site, static):
    site.write(PLACES)
    second, first = static(1, "--nproc-per-node 2 --role b"), static(0)
    assert first.lines() == ["0 3 0 0 2 0 1"]
    assert second.lines() == ["1 3 0 1 2 0 2", "2 3 1 1 2 1 2"]


def test_the_store_takes_over_the_master_port(site, static, port):
    site.write(SUM)
    first, second = static(0), static(1)
    assert first.lines() == [f"2.0 {port} ['copy', 'tls']"]
    assert second.lines() == [f"2.0 {port} ['tls', 'copy']"]


def test_a_node_with_another_key_is_refused_and_both_say_which_file(site, static, key_file):
    site.write(PLACES)
    first, stranger = static(0), static(1, MONARCH_KEY_FILE=str(site.folder / "other"))
    assert stranger.wait() == 1
    assert re.search(rf"another key than ours, \w{{12}} from {site.folder}/other", stranger.stderr)
    until(lambda: re.search(rf"another key than ours, \w{{12}} from {key_file}", first.stderr))
    assert (static(1).wait(), first.wait()) == (0, 0)


@pytest.mark.slow
def test_a_node_of_another_run_is_refused_and_the_wait_has_an_end(site, static):
    site.write(PLACES)
    first, other = static(0, "--rdzv-conf join_timeout=2"), static(1, "--rdzv-id other")
    assert (other.wait(), first.wait()) == (1, 1)
    assert "--rdzv-id is other on" in other.stderr
    assert "only 1 of 2 nodes came within 2 s" in first.stderr
    alone = static(1, "--rdzv-conf join_timeout=0.1")
    assert alone.wait() == 1
    assert "could not reach node 0 at 127.0.0.1" in alone.stderr


def test_all_nodes_restart_after_a_lost_rank_and_after_a_lost_node(site, static):
    site.write(WAITER)
    first, second = static(0, "--max-restarts 2"), static(1)
    os.kill(site.await_ranks(2)[1], signal.SIGKILL)
    site.await_ranks(2, attempt=1)
    second.process.kill()
    until(lambda: "restart 2 of 2" in first.stderr)
    replacement = static(1)
    site.await_ranks(2, attempt=2)
    site.release()
    assert (first.wait(), replacement.wait()) == (0, 0)
    assert re.search(r"rank 1 .* died: SIGKILL\n.*\n.*lost the node", first.stderr)


def test_the_others_stop_when_node_0_is_lost(site, static):
    site.write(SAVER)
    first, second = static(0), static(1)
    site.await_ranks(2)
    first.process.kill()
    assert (second.wait(), site.saved()) == (1, ["saved1.SIGTERM"])
    assert "lost node 0 at 127.0.0.1" in second.stderr


def test_a_signal_to_one_node_reaches_the_ranks_of_all(site, static):
    site.write(SAVER)
    first, second = static(0), static(1)
    site.await_ranks(2)
    second.process.send_signal(signal.SIGUSR1)
    assert (first.wait(), second.wait()) == (1, 1)
    assert site.saved() == ["saved0.SIGUSR1", "saved1.SIGUSR1"]


def test_an_elastic_run_grows_takes_a_spare_and_shrinks(site, port):
    site.write(WAITER)
    flags = f"--nnodes 1:2 --rdzv-backend c10d --rdzv-endpoint localhost:{port} --max-restarts 2"
    flags += " --rdzv-conf last_call_timeout=0 script.py"
    first = site.start(flags)
    site.await_ranks(1)
    second = site.start(flags)
    site.await_ranks(2)
    spare = site.start(flags)
    until(lambda: "waiting as a spare" in spare.stderr)
    second.process.terminate()
    site.await_ranks(2, attempt=1)
    spare.process.kill()
    site.await_ranks(1, attempt=2)
    site.release()
    assert (first.wait(), second.wait()) == (0, 1)


@pytest.fixture
def job(site):
    """Saved in the site's folder, with two hosts."""
    python = [sys.executable, "-c"]
    source = "from monarch.job import *; ProcessJob({'hosts': 2}).state()"
    started = site.start("", source, launcher=python)
    assert started.wait() == 0, started.stderr
    yield started
    assert (
        site.start("", "from monarch.job import *; job_load().kill()", launcher=python).wait() == 0
    )


@pytest.mark.slow
def test_one_terminal_runs_on_every_host_of_a_job_with_a_key_of_its_own(site, job, key_file):
    site.write(SUM + f"assert os.environ['MONARCH_KEY_FILE'] != {str(key_file)!r}")
    lines = site.start("--job --nproc-per-node 2 script.py").lines()
    assert [(line[:3], line.count("tls")) for line in lines] == [("4.0", 2)] * 4


@pytest.mark.slow
def test_a_run_on_a_job_passes_signals_on_and_leaves_only_the_job(site, job):
    idle = set(job.pids())
    site.write(SAVER)
    launch = site.start("--job --max-restarts 1 script.py")
    os.kill(site.await_ranks(2)[1], signal.SIGKILL)
    site.await_ranks(2, attempt=1)
    launch.process.send_signal(signal.SIGUSR1)
    assert launch.wait() == 1
    assert site.saved() == ["saved0.SIGTERM", "saved0.SIGUSR1", "saved1.SIGUSR1"]
    assert launch.stderr.count("died: SIGKILL") == 1
    until(lambda: set(job.pids()) <= idle)

    for file in site.folder.glob("rank*"):
        file.unlink()
    launch = site.start("--job script.py")
    site.await_ranks(2)
    launch.process.kill()
    until(lambda: set(job.pids()) <= idle, 5)
