"""However a job ends, nothing of it is left. `start_job` checks that no process is."""

import contextlib
import fcntl
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time

import pytest

from monarch import testing
from monarch.actor import Actor, SupervisionError, current_rank, endpoint
from monarch.config import configured

FAMILY = """
    import os, subprocess, sys, time
    import monarch.actor
    from monarch.actor import *

    STUBBORN = "import signal, time; signal.signal(15, signal.SIG_IGN); time.sleep(3600)"

    class Parent(Actor):
        @endpoint
        def breed(self):
            children = [
                subprocess.Popen(["sleep", "3600"]),
                subprocess.Popen([sys.executable, "-c", STUBBORN], start_new_session=True),
            ]
            daemon = subprocess.check_output("setsid sleep 3600 >&- & echo $!", shell=True)
            return os.getpid(), os.getppid(), int(daemon), *(child.pid for child in children)

        @endpoint
        def keep(self, data):
            self.data = data
            time.sleep(3600)

    monarch.actor.unhandled_fault_hook = lambda failure: print("told", failure.crashed_ranks)
    parents = this_host().spawn_procs({"gpus": 2}).spawn("parents", Parent)
    for family in parents.breed.call().get().values():
        print(*family)
    parents.keep.broadcast(bytes(1_000_000))
    if os.fork() == 0:  # a child with copies of the controller's sockets
        time.sleep(6)
        os._exit(0)
    print("ready")
    time.sleep(3600)
"""


def is_alive(pid):
    with contextlib.suppress(OSError), open(f"/proc/{pid}/stat") as stat:
        return stat.read().rpartition(")")[2].split()[0] != "Z"
    return False


def parent_of(pid):
    with open(f"/proc/{pid}/stat") as stat:
        return int(stat.read().rpartition(")")[2].split()[1])


def leftovers():
    with open("/proc/net/unix") as sockets:
        names = {line.split()[-1] for line in sockets if "@monarch" in line}
    return names | set(os.listdir("/dev/shm"))


class Holder(Actor):
    @endpoint
    def lock(self, folder):
        self.file = open(f"{folder}/{current_rank().rank}", "w")  # noqa: SIM115
        fcntl.flock(self.file, fcntl.LOCK_EX)
        subprocess.Popen(["sleep", "3600"], pass_fds=[self.file.fileno()])
        return os.getpid()

    @endpoint
    def run(self, function, *args):
        return function(*args)


def test_when_stop_returns_the_locks_are_free_and_the_pids_are_reaped(spawn_procs, tmp_path):
    procs = spawn_procs({"gpus": 2})
    pids = procs.spawn("holders", Holder).lock.call(str(tmp_path)).get().values()
    procs.stop().get()
    for rank, pid in enumerate(pids):
        assert not os.path.exists(f"/proc/{pid}")
        with open(tmp_path / str(rank)) as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["proc", "agent", "guardian", "both", "controller", "group"])
def test_killing_any_process_leaves_no_descendant(start_job, wait_until, victim):
    before = leftovers()
    job = start_job(FAMILY)
    wait_until(lambda: "ready" in job.stdout)
    first, second = ([int(pid) for pid in line.split()] for line in job.stdout.splitlines()[:2])
    agent = first.pop(1)
    second.remove(agent)
    targets = {
        "proc": [first[0]],
        "agent": [agent],
        "guardian": [parent_of(agent)],
        "both": [parent_of(agent), agent],
        "controller": [job.process.pid],
        "group": [-job.process.pid],
    }
    for pid in targets[victim]:
        os.kill(pid, signal.SIGKILL)
    doomed = {"proc": first, "guardian": []}.get(victim, [agent, *first, *second])
    wait_until(lambda: not any(map(is_alive, doomed)), timeout=5.5)
    if victim == "proc":
        assert all(map(is_alive, second))
    if victim in ("proc", "agent", "both"):
        wait_until(lambda: "told [0]" in job.stdout)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(job.process.pid, signal.SIGTERM)
    wait_until(lambda: not job.pids() and leftovers() <= before)


@pytest.mark.slow
@pytest.mark.parametrize(
    "moment",
    [
        "this_host().spawn_procs({'gpus': 4}, lambda: time.sleep(3600)).initialized.get()",
        "while True: this_host().spawn_procs({'gpus': 2}).stop().get()",
        "sleepers.sleep.call().get()",
        "import asyncio; asyncio.run(asyncio.wait_for(sleepers.sleep.call(), 3600))",
        "while True: sleepers.sleep.broadcast(bytes(100_000_000))",
        "sleepers.sleep.broadcast(); procs.stop().get()",
    ],
)
def test_ctrl_c_gives_one_traceback_and_the_usual_status(start_job, wait_until, moment):
    job = start_job(f"""
        import time
        from monarch import configure
        from monarch.actor import *

        class Sleeper(Actor):
            @endpoint
            def sleep(self, data=None):
                time.sleep(3600)

        configure(send_queue_bytes=200_000_000)
        procs = this_host().spawn_procs({{"gpus": 2}})
        sleepers = procs.spawn("sleepers", Sleeper)
        sleepers.initialized.get()
        print("ready")
        {moment}
    """)
    wait_until(lambda: "ready" in job.stdout)
    time.sleep(0.3)  # any moment must do; this one is well inside the wait
    os.killpg(job.process.pid, signal.SIGINT)
    assert job.process.wait(9) == -signal.SIGINT
    chains_its_cancellation = "asyncio" in moment and sys.version_info >= (3, 11)
    assert job.stderr.count("Traceback") == 1 + chains_its_cancellation, job.stderr
    assert job.stderr.endswith("KeyboardInterrupt\n")


def test_ctrl_c_during_exit_ends_the_wait(start_job, wait_until):
    job = start_job("""
        import atexit, time
        from monarch import configure
        from monarch.actor import *

        class Sleeper(Actor):
            def __init__(self):
                time.sleep(3600)

        configure(stop_actor_timeout="1h")
        this_host().spawn_procs().spawn("sleeper", Sleeper).initialized.get()
        atexit.register(print, "exiting")
    """)
    wait_until(lambda: "exiting" in job.stdout)
    time.sleep(0.3)
    os.killpg(job.process.pid, signal.SIGINT)
    assert (job.wait(), job.stderr) == (-signal.SIGINT, "")


def test_a_killed_user_of_multiprocessing_leaves_no_semaphore_or_socket(start_job, request):
    folder = tempfile.mkdtemp()  # a socket's path must be short
    request.addfinalizer(lambda: shutil.rmtree(folder))
    job = start_job(f"""
        import multiprocessing, os, time
        import monarch.actor, monarch.testing
        from monarch.actor import *

        class User(Actor):
            @endpoint
            def start(self):
                self.lock = multiprocessing.Lock()
                multiprocessing.Process(target=time.sleep, args=[3600]).start()
                return "/dev/shm/sem." + self.lock._semlock.name[1:]

        os.environ["TMPDIR"] = {folder!r}
        monarch.actor.unhandled_fault_hook = lambda failure: None
        procs = this_host().spawn_procs()
        semaphore = procs.spawn("user", User).start.call_one().get()
        assert os.path.exists(semaphore) and os.listdir(os.environ["TMPDIR"])
        monarch.testing.kill(procs)
        procs.stop().get()
        assert not os.path.exists(semaphore)
    """)
    assert job.wait() == 0, job.stderr
    assert os.listdir(folder) == []


@pytest.mark.slow
def test_a_suspended_controller_loses_nothing(start_job, wait_until):
    job = start_job("""
        import os, signal
        from monarch.actor import *

        class Worker(Actor):
            @endpoint
            def pid(self):
                return os.getpid()

        workers = this_host().spawn_procs({"gpus": 2}).spawn("workers", Worker)
        pids = workers.pid.call().get().values()
        pending = workers.pid.call()
        print("ready")
        os.killpg(0, signal.SIGSTOP)
        assert pending.get().values() == workers.pid.call().get().values() == pids
    """)
    os.waitid(os.P_PID, job.process.pid, os.WSTOPPED)
    time.sleep(2.5)  # longer than an orphan's grace
    os.killpg(job.process.pid, signal.SIGCONT)
    assert (job.wait(), job.stderr) == (0, "")


def block_exit():
    import threading

    threading.Thread(target=time.sleep, args=[3600], daemon=False).start()


@pytest.mark.slow
@pytest.mark.parametrize("state", ["sleeping", "frozen", "holding the GIL", "cannot exit", "dead"])
def test_a_stop_completes_whatever_state_a_rank_is_in(spawn_procs, faults, state):
    procs = spawn_procs({"gpus": 2})
    holders = procs.spawn("holders", Holder)
    pids = holders.run.call(os.getpid).get().values()
    odd = holders.slice(gpus=1)
    {
        "sleeping": lambda: odd.run.broadcast(time.sleep, 3600),
        "frozen": lambda: testing.freeze(odd),
        "holding the GIL": lambda: testing.hold_gil(odd, 3600),
        "cannot exit": lambda: odd.run.call_one(block_exit).get(),
        "dead": lambda: testing.kill(odd),
    }[state]()
    pending = odd.run.call_one(time.sleep, 0.01)
    short = dict.fromkeys(
        ["stop_actor_timeout", "cleanup_timeout", "process_exit_timeout"], "200ms"
    )
    with configured(**short):
        procs.stop().get()
    assert not any(map(is_alive, pids))
    assert isinstance(pending.exception(timeout=0), SupervisionError | None)
    if state == "dead":
        faults.get()
    assert faults.empty()


@pytest.mark.slow
def test_starting_and_stopping_leaks_no_thread_descriptor_or_mapping(start_job):
    job = start_job("""
        import gc, os, time
        from monarch.actor import *

        class Echo(Actor):
            @endpoint
            async def echo(self, value):
                return value

        def usage():
            gc.collect()
            maps = open("/proc/self/maps").read().count("memfd:")
            return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task")), maps

        def cycle():
            for procs in (this_host().spawn_procs({"gpus": 2}), this_proc()):
                procs.spawn("echo", Echo).echo.call(bytes(100_000)).get()
            shutdown_context().get()

        cycle()
        first = usage()
        for _ in range(8):
            cycle()
        deadline = time.monotonic() + 10
        while any(now > then for now, then in zip(usage(), first)):
            assert time.monotonic() < deadline, (usage(), first)
    """)
    assert (job.wait(), job.stderr) == (0, "")


@pytest.mark.slow
@pytest.mark.parametrize(
    "setting",
    [
        "for fd in range(3): os.close(fd)",
        "signal.signal(signal.SIGCHLD, signal.SIG_IGN)",
        "signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())",
        "resource.setrlimit(resource.RLIMIT_NOFILE, (16, 256))",
        "os.environ.clear()",
        "os.environb[b'ODD'] = b'\\xff'; os.mkdir(b'a b\\xff'); os.chdir(b'a b\\xff')",
        "open('random.py', 'w').write('1 / 0'); sys.path.pop(0)",
    ],
)
def test_a_job_runs_in_odd_surroundings(start_job, setting):
    job = start_job(f"""
        import os, resource, signal, sys, threading
        {setting}
        from monarch.actor import *

        class Worker(Actor):
            @endpoint
            def double(self, number):
                print("doubling")
                return 2 * number

        def main():
            workers = this_host().spawn_procs({{"gpus": 4}}).spawn("workers", Worker)
            results.extend(workers.double.call(21).get().values())

        results = []
        thread = threading.Thread(target=main)
        thread.start()
        thread.join()
        sys.exit(results != [42] * 4)
    """)
    assert (job.wait(), job.stderr) == (0, "")


def test_a_forked_child_is_refused_and_disturbs_nothing(start_job):
    job = start_job("""
        import os, sys, warnings
        from monarch.actor import *

        warnings.filterwarnings("ignore", ".*multi-threaded")  # Python's own, from 3.12

        class Worker(Actor):
            @endpoint
            def ping(self):
                return "pong"

        worker = this_host().spawn_procs().spawn("worker", Worker)
        if os.fork() == 0:
            try:
                worker.ping.call_one()
            except RuntimeError as error:
                print("forkserver" in str(error))
            sys.exit()
        print(os.waitpid(0, 0)[1], worker.ping.call_one().get())
    """)
    assert (job.wait(), job.stdout.split(), job.stderr) == (0, ["True", "0", "pong"], "")


@pytest.mark.slow
@pytest.mark.parametrize("how", ["as a file", "with -m", "from elsewhere"])
def test_a_main_script_can_use_its_own_classes_and_siblings(tmp_path, how):
    (tmp_path / "sibling.py").write_text("class Box:\n    pass\n")
    (tmp_path / "main.py").write_text(
        "import collections, dataclasses, decimal, sibling\n"
        "from monarch.actor import *\n"
        "@dataclasses.dataclass\n"
        "class Local:\n"
        "    value: object\n"
        "class Maker(Actor):\n"
        "    @endpoint\n"
        "    def make(self):\n"
        "        return Local(decimal.Decimal(1)), sibling.Box()\n"
        "local, box = this_host().spawn_procs().spawn('maker', Maker).make.call_one().get()\n"
        "assert local == Local(decimal.Decimal(1)) and type(box) is sibling.Box\n"
    )
    arguments, folder = {
        "as a file": (["main.py"], tmp_path),
        "with -m": (["-m", "main"], tmp_path),
        "from elsewhere": ([tmp_path / "main.py"], "/"),
    }[how]
    subprocess.run([sys.executable, *arguments], cwd=folder, check=True)
