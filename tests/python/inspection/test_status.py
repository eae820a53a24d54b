"""`monarch status`, `stacks` and `logs` name the culprit of a job on two hosts."""

import json
import os
import re
import signal
import subprocess
import sys

import pytest
from hosts import PATIENCE_S

RING = """
    class Peer(Actor):
        @endpoint
        {a}def ask(self, other, itself):
            {w}other.answer.call_one(itself){g}

        @endpoint
        {a}def answer(self, first):
            {w}first.ping.call_one(){g}

        @{kind}
        {a}def ping(self):
            pass

    peers = hosts.spawn_procs(name="ring").spawn("peers", Peer)
    first, second = peers.slice(hosts=0), peers.slice(hosts=1)
    peers.ping.call().get()
    print("ready")
    first.ask.call_one(second, first).get()
"""


@pytest.mark.slow
@pytest.mark.parametrize("a, w, g", [("", "", ".get()"), ("async ", "await ", "")])
def test_a_cycle_of_calls_is_named_as_a_deadlock(start_inspected, a, w, g):
    target = start_inspected(RING.format(a=a, w=w, g=g, kind="endpoint"))
    problem = target.problem("deadlock")
    assert sorted(problem["culprits"]) == [["ring", 0], ["ring", 1]]
    assert problem["text"].endswith(
        "peers[0].ask waits for peers[1].answer; "
        "peers[1].answer waits for peers[0].ping, which is queued behind peers[0].ask"
    )
    text = target.run("status")
    assert "1 queued (ping)" in text and "waits for peers[0].ask, called" in text
    stacks = target.run("stacks")
    assert f"{w}first.ping.call_one(){g}" in stacks and not re.search(
        r"/monarch/(actor|_\w+)/", stacks
    )


def test_a_long_wait_and_a_call_that_nobody_waits_for_are_no_deadlock(start_inspected, wait_until):
    target = start_inspected("""
        class Peer(Actor):
            @endpoint
            def work(self, itself):
                self.later = itself.work.call_one(None)
                time.sleep(1000)

            @endpoint
            def ask(self, other):
                other.work.call_one(other).get()

        peers = hosts.spawn_procs().spawn("peers", Peer)
        peers.slice(hosts=0).ask.broadcast(peers.slice(hosts=1))
        stay()
    """)
    wait_until(lambda: any(w["age"] > 1.5 for p in target.status()["procs"] for w in p["waits"]))
    assert target.status()["problems"] == []


@pytest.mark.slow
def test_a_held_gil_is_named_and_its_stack_is_shown(start_inspected, wait_until):
    target = start_inspected("""
        def hold():
            ctypes.PyDLL(None).sleep(1000)

        class Trainer(Actor):
            @endpoint
            def step(self):
                hold() if current_rank().rank == 2 else time.sleep(1000)

        trainers = hosts.spawn_procs({"gpus": 2}, name="pool").spawn("trainers", Trainer)
        trainers.initialized.get()
        trainers.step.broadcast()
        print("ready")
        hold()
    """)

    def held():
        return [p for p in target.status()["problems"] if p["kind"] == "gil"]

    wait_until(lambda: [p["culprits"] for p in held()] == [[["controller", 0]], [["pool", 2]]])
    assert "holding the GIL in trainers.step" in held()[1]["text"]
    stacks = target.run("stacks")
    assert re.search(
        r"pool\[2\]: actor trainers \(the GIL is held\)\n.*in step\n.*\n.*in hold\n", stacks
    )
    assert "pool[0-1,3]: actor trainers\n" in stacks and "controller: " in stacks
    assert "pool[0" not in target.run("stacks", "--mesh=trainers", "--rank=2-3")


GROUP = """
    import torch, torch.distributed as dist
    from monarch.spmd import setup_torch_elastic_env

    class Trainer(Actor):
        @endpoint
        def join(self, backend):
            import monarch.distributed
            dist.init_process_group(backend)
            if dist.get_rank() in (0, 3):  # which Gloo counts among its collectives
                for _ in range(2):
                    verb = dist.send if dist.get_rank() else dist.recv
                    verb(torch.ones(1), 3 - dist.get_rank())

        @endpoint
        def train(self, absent, slow):
            for step in range(10**6):
                rank = dist.get_rank()
                time.sleep(1000 if (rank, step) == (absent, 3) else 0.1 if rank == slow else 0.005)
                dist.all_reduce(torch.ones(8))

    procs = hosts.spawn_procs({{"gpus": 2}}, name="pool", preload=["torch"])
    setup_torch_elastic_env(procs)
    trainers = procs.spawn("trainers", Trainer)
    trainers.join.call({backend!r}).get()
    trainers.train.broadcast({absent}, {slow})
    stay()
"""


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["monarch", "gloo"])
def test_a_rank_that_is_missing_from_an_all_reduce_is_named(start_inspected, backend):
    problem = start_inspected(GROUP.format(backend=backend, absent=3, slow=None)).problem(
        "collective"
    )
    assert problem["culprits"] == [["pool", 3]]
    assert "for rank 3 of a group of 4" in problem["text"] and "trainers.train" in problem["text"]
    assert ("all_reduce (sum) of 8 float32" in problem["text"]) == (backend == "monarch")


@pytest.mark.slow
def test_a_rank_that_keeps_a_group_waiting_is_named_as_slow(start_inspected):
    target = start_inspected(GROUP.format(backend="monarch", absent=None, slow=1))
    assert target.problem("slow")["culprits"] == [["pool", 1]]


@pytest.mark.slow
def test_like_ranks_share_a_line_and_a_slow_endpoint_is_named(start_inspected):
    target = start_inspected("""
        class Loader(Actor):
            @endpoint
            def load(self):
                time.sleep(0.4 if current_rank().rank == 5 else 0)

            @endpoint
            def hang(self):
                time.sleep(1000 * (current_rank().rank == 9))

        loaders = hosts.spawn_procs({"cores": 8}, name="pool").spawn("loaders", Loader)
        for _ in range(3):
            loaders.load.call().get()
        hanging = loaders.hang.stream()
        [next(hanging).get() for _ in range(15)]
        stay()
    """)
    assert target.problem("slow")["culprits"] == [["pool", 5]]
    text = target.run("status")
    assert re.search(r"hosts 1-2 .*\n  pool\[0-8,10-15\]: running.*\n    loaders: idle\n", text)
    assert re.search(r"host 2 .*\n  pool\[9\]: running, pid \d+.*\n    loaders: hang for", text)


PRINTERS = """
    class Printer(Actor):
        @endpoint
        def say(self, text):
            print(f"{text} from {current_rank().rank}")
            return os.getpid()

        @endpoint
        def hang(self):
            time.sleep(1000)

    import monarch.actor
    monarch.actor.unhandled_fault_hook = print
    pool = hosts.spawn_procs({"gpus": 2}, name="pool", restart=Restart()).spawn("printers", Printer)
    other = this_host().spawn_procs(name="other").spawn("lone", Printer)
    for text in "first", "second \\x1b]0;title\\x07":
        pool.say.call(text).get(), other.say.call(text).get()
    pool.slice(hosts=0, gpus=1).hang.broadcast()
    print("ready", flush=True)
    for line in sys.stdin:
        other.say.call(line.strip()).get()
"""


def pid_of(target, mesh, rank):
    return next(
        p["pid"] for p in target.status()["procs"] if (p["mesh"], p["rank"]) == (mesh, rank)
    )


def test_a_suspended_proc_and_controller_and_a_restart_are_shown(start_inspected, wait_until):
    target = start_inspected(PRINTERS)
    os.kill(pid_of(target, "pool", 3), signal.SIGKILL)
    wait_until(lambda: "pool[3]: running, restarted 1 time" in target.run("status"))
    assert re.search(
        r"Recent failures:\n.* ago: pool\[3\] was killed by SIGKILL", target.run("status")
    )
    for pid in target.pid, pid_of(target, "pool", 1):
        os.kill(pid, signal.SIGSTOP)
    text = wait_until(lambda: (text := target.run("status")).count("by a signal") == 2 and text)
    assert re.search(r"! pool\[1\] .* by a signal.* in printers.hang", text)
    assert "pool[0,2]: running" in text


@pytest.mark.slow
def test_a_host_that_does_not_answer_hides_no_other(start_inspected, two_workers):
    target = start_inspected(PRINTERS)
    two_workers[1].freeze()
    try:
        status = target.status()
    finally:
        two_workers[1].resume()
    assert status["problems"][0]["text"] == f"host 2 ({two_workers[1].address}): no answer"
    assert [p["rank"] for p in status["procs"] if p["mesh"] == "pool"] == [0, 1]


def test_logs_are_picked_by_mesh_and_rank_and_followed(start_inspected, wait_until):
    target = start_inspected(PRINTERS)
    wait_until(lambda: len(target.run("logs").splitlines()) == 10)
    assert target.run("logs", "--mesh=printers", "--rank=2").splitlines() == [
        "[pool 2] first from 2",
        "[pool 2] second \\x1b]0;title\\x07 from 2",
    ]
    assert "no proc mesh or actor is named 'x'" in target.run("logs", "--mesh=x", status=1)
    command = target.command("logs", "--mesh=other", "-f", "-n1")
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as follower:
        assert "second" in follower.stdout.readline()
        target.job.process.stdin.write(b"third\n")
        target.job.process.stdin.flush()
        assert follower.stdout.readline() == "[other 0] third from 0\n"
        target.job.process.kill()
        assert follower.wait(PATIENCE_S) == 0


def test_several_jobs_are_listed_and_an_unknown_one_is_refused(start_inspected):
    first, second = (start_inspected("hosts.spawn_procs(); stay()", local=True) for _ in range(2))
    listing = subprocess.check_output([sys.executable, "-m", "monarch", "status", "--json"])
    assert {first.pid, second.pid} <= {job["pid"] for job in json.loads(listing)["jobs"]}
    first.pid = 1
    assert f"--job {second.pid}" in first.run("stacks", status=1)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_another_user_can_read_nothing(start_inspected):
    target = start_inspected("hosts.spawn_procs(); stay()", local=True)
    source = f"""if True:
        import os, re, socket
        from monarch._inspection.client import job_client
        runtime = job_client.Runtime.start_inspector(os.fsencode(job_client.HOST_PROGRAM))
        folders = [f"/proc/{{pid}}/fd" for pid in {target.job.pids()}]
        links = [os.readlink(each.path) for folder in folders for each in os.scandir(folder)]
        table = re.findall(r"(\\d+) @monarch-(\\d+)$", open("/proc/net/unix").read(), re.M)
        [number] = {{int(name) for inode, name in table if f"socket:[{{inode}}]" in links}}
        os.setuid(65534)
        try:
            job_client.JobClient(runtime, number).identify()
        except job_client.JobEnded:
            with socket.socket(socket.AF_UNIX) as line:
                line.connect(f"\\0monarch-{{number}}")
                print("refused", line.recv(100), flush=True)
        os._exit(0)
    """
    found = subprocess.check_output([sys.executable, "-c", source], text=True, timeout=PATIENCE_S)
    assert found == "refused b''\n"
    assert target.status()["job"]["pid"] == target.pid


@pytest.mark.slow
def test_stacks_do_not_harm_a_proc_whose_threads_are_all_running(start_inspected):
    target = start_inspected(
        """
        import threading

        def recurse(depth):
            return depth and recurse(depth - 1)

        def spin():
            sys.setswitchinterval(0.3)
            while True:
                recurse(600)

        def start():
            for _ in range(3):
                threading.Timer(0.5, spin).start()

        hosts.spawn_procs(bootstrap=start).initialized.get()
        stay()
        """,
        local=True,
    )
    pid = pid_of(target, "anon", 0)
    assert any(["in recurse" in target.run("stacks") for _ in range(12)])  # noqa: C419 - all of them
    assert pid_of(target, "anon", 0) == pid


def test_a_follower_gets_the_last_lines(start_inspected):
    source = """
        procs = hosts.spawn_procs(bootstrap=lambda: print("ready"))
        input()
        hosts.spawn_procs(bootstrap=lambda: print("last words")).initialized.get()
    """
    target = start_inspected(source, local=True)
    with subprocess.Popen(target.command("logs", "-f"), stdout=subprocess.PIPE) as follower:
        assert b"ready" in follower.stdout.readline()
        target.job.process.stdin.write(b"\n")
        target.job.process.stdin.flush()
        assert b"last words" in follower.stdout.read()
