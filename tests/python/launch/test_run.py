"""These tests use `monarch run` on one machine. test_run_torchrun.py compares it with torchrun."""

import contextlib
import json
import os
import re
import signal
import socket
import sys
import time
from pathlib import Path

import pytest
from click.testing import CliRunner
from hosts import SLACK_S
from launching import PROBE, SAVER, WAITER, Site, comparable, until

from monarch._launch import node, script
from monarch.cli import main


@pytest.fixture
def site(tmp_path):
    with contextlib.closing(Site(tmp_path)) as site:
        yield site


@pytest.fixture
def parse(monkeypatch, tmp_path):
    """The options that a command line gives, or else its error."""
    monkeypatch.chdir(tmp_path)

    def parse(line, **env):
        parsed = []
        monkeypatch.setattr(node, "run_node", parsed.append)
        result = CliRunner().invoke(main, ["run", *line.split()], env=env, catch_exceptions=False)
        return parsed[0] if parsed else result.output

    return parse


@pytest.mark.parametrize(
    "flag", ["--nproc-per-node=3", "--nproc_per_node 3", "--nproc-per_node=3", "--nproc 3"]
)
def test_a_flag_has_all_of_torchruns_spellings(parse, flag):
    options = parse(f"{flag} -r3 -m package --nproc_per_node 7 -h -- x")
    assert (options.nproc_per_node, options.is_module, options.logging.redirects) == (
        "3",
        True,
        {None: 3},
    )
    assert options.arguments == ["--nproc_per_node", "7", "-h", "--", "x"]


def test_variables_stand_in_for_flags(parse):
    variables = {"PET_NNODES": "4", "PET_NODE_RANK": "2", "MONARCH_PREEMPTION_GRACE": "7s"}
    options = parse("--node_rank 3 --master_addr ::1 script.py", **variables)
    rendezvous = options.rendezvous
    assert (rendezvous.nodes_max, rendezvous.node_rank, rendezvous.endpoint) == (
        4,
        3,
        "[::1]:29500",
    )
    assert options.grace_s == 7
    assert parse("script.py", TORCH_ELASTIC_SHUTDOWN_TIMEOUT="9").grace_s == 9


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        ("--numa_binding node", "--numa-binding is not supported"),
        ("--logs-specs x", "--logs-specs is not supported"),
        ("--run-path", "--run-path is not supported"),
        ("--event-log-handler console", "--event-log-handler is not supported"),
        ("--rdzv-backend etcd", "--rdzv-backend etcd is not supported"),
        ("--rdzv-conf store_type=file", "--rdzv-conf store_type is not supported"),
        ("--rdzv-conf join_timeout=soon", "join_timeout cannot be 'soon'"),
        ("--nproc-per-node 0", "--nproc-per-node takes a number"),
        ("--nnodes 3:2", "--nnodes 3:2"),
        ("--nnodes 2 --node-rank 2", "--node-rank 2 must be below"),
        ("--nnodes 2 --master-port 0", "cannot find port 0"),
        ("--rdzv-endpoint a:b", "'a:b' is not HOST"),
        ("--tee 4", "--tee takes 0, 1, 2 or 3"),
        ("--signals-to-handle SIGKILL", "'SIGKILL' is no signal"),
        ("-m --no-python", "cannot go with --no-python"),
        ("--job --nnodes 2", "--nnodes cannot go with --job"),
        ("--job", "no job is saved in .monarch/job_state.pkl"),
        ("--what", "--what"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(parse, flags, error):
    assert error in parse(f"{flags} script.py")


@pytest.mark.parametrize(
    ("line", "source", "modules"),
    [
        ("script.py", '"""Doc."""\nimport os\nfrom torch.nn import Linear\nimport own', "torch"),
        ("script.py", "import torch\ntorch.optim.SGD", "torch torch._dynamo"),
        ("script.py", "import torch\ntorch.optim\nenviron['TORCHDYNAMO_DISABLE'] = '1'", "torch"),
        ("-m package.module", "import torch", "torch"),
        ("script.py", "import os\nos.environ['A'] = ''\nimport torch", ""),
        ("script.py", "import own\nimport torch", ""),
        ("script.py", "import torchvision", ""),
        ("script.py", "import installed\nimport torch", ""),
        ("script.py", "import numpy\nimport torch\nimport installed", "torch"),
        ("script.py", "import torch\n(", ""),
        ("-m busy.module", "import torch", ""),
        ("--no-fork script.py", "import torch", ""),
        ("--virtual-local-rank script.py", "import torch", ""),
        ("script.py ${local_rank}", "import torch", ""),
    ],
)
def test_ranks_are_forked_only_if_nothing_comes_before_torch(site, parse, line, source, modules):
    for name in "script.py", "package/module.py", "busy/module.py":
        site.write(source, name)
    for name in "own.py", "busy/__init__.py":
        site.write("print()", name)
    preload = script.preload_for(parse(line))
    assert (preload.modules if preload else []) == modules.split()


@pytest.mark.slow
def test_a_forked_rank_sees_what_a_fresh_one_does(site):
    site.write(PROBE, "folder/script.py")
    site.write("import os\nos.environ['CUSTOMIZED'] = 'yes'", "extra/sitecustomize.py")

    def reports(flags):
        options = {"input": "typed", "PYTHONPATH": "extra"}
        launch = site.start(f"{flags} --nproc-per-node 2 folder/script.py", "a b", "$x", **options)
        return comparable([json.loads(line) for line in launch.lines()])

    forked = reports("")
    assert forked == reports("--no-fork")
    assert (forked[0]["stdin"], forked[0]["threads"]) == ("typed", 1)
    assert forked[1]["environment"]["CUSTOMIZED"] == "yes"


@pytest.mark.slow
def test_forked_ranks_restart_together_and_form_a_new_group(site):
    site.write("""
        import os, sys
        import torch
        import torch.distributed as dist

        with open("/proc/self/environ") as inherited:
            assert "MONARCH_RUN_TEMPLATE" in inherited.read()
        dist.init_process_group("gloo")
        dist.all_reduce(total := torch.ones(1))
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            if dist.get_rank() == 1:
                os.kill(os.getpid(), 9)
            dist.barrier()
        dist.destroy_process_group()
        os.write(1, b"%d\\n" % total.item())
    """)
    launch = site.start("--nproc-per-node 2 --max-restarts 1 script.py", GLOO_SOCKET_IFNAME="lo")
    assert launch.lines() == ["2", "2"]
    assert re.search(r"rank 1 \(.*\) died: SIGKILL\n(.*\n)*.*restart 1 of 1", launch.stderr)


@pytest.mark.slow
def test_a_forked_rank_flushes_its_files_at_exit_and_its_recorded_error_is_shown(site):
    site.write("""
        import torch
        from torch.distributed.elastic.multiprocessing.errors import record

        unflushed = open("result", "w")
        unflushed.write("kept")
        torch.optim.lr_scheduler.StepLR.keeps = lambda: "this module's globals"
        record(lambda: 1 / 0)()
    """)
    launch = site.start("script.py")
    assert launch.wait() == 1
    assert launch.stderr.endswith("status 1\n  ZeroDivisionError: division by zero\n")
    assert (site.folder / "result").read_text() == "kept"


def test_each_rank_can_have_one_gpu_as_its_first(site):
    flags = "--nproc-per-node 2 --virtual-local-rank --no-python sh -c"
    program = "echo $RANK $LOCAL_RANK $CUDA_VISIBLE_DEVICES"
    assert site.start(flags, program, CUDA_VISIBLE_DEVICES="5,3").lines() == ["0 0 5", "1 0 3"]
    assert site.start(flags, program, CUDA_VISIBLE_DEVICES="5").wait() == 1


def test_without_gpus_auto_counts_the_cores(site):
    launch = site.start("--nproc-per-node auto --no-python echo rank")
    assert launch.lines() == ["rank"] * len(os.sched_getaffinity(0))


def test_a_torch_that_a_fork_would_break_is_imported_by_each_rank(site):
    source = """
        import os, sys, threading
        if sys.argv[0] != "script.py":  # the store
            threading.Event().wait()
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        os.write(1, os.environ.get("RANK", "template").encode() + b"\\n")
    """
    site.write(source, "site/torch.py")
    site.write("import torch")
    launch = site.start("--nproc-per-node 2 script.py", PYTHONPATH="site")
    assert launch.lines() == ["0", "1", "template"]


FAKE_TORCH = """
import sys, threading, types
if sys.argv[0].endswith("store.py"):
    threading.Event().wait()
class TCPStore:
    def __init__(self, *arguments, **options): pass
sys.modules["torch.distributed"] = types.SimpleNamespace(TCPStore=TCPStore)
cuda = types.SimpleNamespace(is_initialized=lambda: False)
default_generator = types.SimpleNamespace(seed=lambda: None)
"""


def test_forked_ranks_have_authkeys_of_their_own(site):
    site.write(FAKE_TORCH, "site/torch.py")
    site.write("""
        import torch
        import multiprocessing, os
        assert "MONARCH_RUN_TEMPLATE" in open("/proc/self/environ").read()
        os.write(1, multiprocessing.current_process().authkey.hex().encode() + b"\\n")
    """)
    assert len(set(site.start("--nproc-per-node 2 script.py", PYTHONPATH="site").lines())) == 2


def test_ranks_start_fresh_once_an_installed_file_of_the_template_has_changed(site):
    site.write(FAKE_TORCH + "import helper.version", "site-packages/torch.py")
    site.write("NUMBER = 1", "site-packages/helper/version.py")
    site.write("""
        import torch
        import os
        is_forked = "MONARCH_RUN_TEMPLATE" in open("/proc/self/environ").read()
        print(torch.helper.version.NUMBER, is_forked)
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            open(torch.helper.version.__file__, "w").write("NUMBER = 22")
            os._exit(1)
    """)
    variables = {"PYTHONPATH": "site-packages", "PYTHONDONTWRITEBYTECODE": "1"}
    assert site.start("--max-restarts 1 script.py", **variables).lines() == ["1 True", "22 False"]


def test_a_failed_rank_is_named_and_stops_the_others(site):
    site.write("import os, time\nos._exit(3) if os.environ['RANK'] == '1' else time.sleep(1000)")
    launch = site.start("--nproc-per-node 3 --max-restarts 2 script.py")
    assert launch.wait() == 1
    assert len(re.findall(r"rank 1 \(\S+, pid \d+\) exited with status 3", launch.stderr)) == 3
    assert launch.stderr.endswith("gave up: --max-restarts is 2\n")
    assert not list((site.folder / "tmp").iterdir())


def test_a_missing_program_and_a_taken_port_are_named(site):
    missing = site.start("--no-python ./missing")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        late = site.start(f"--master-port {port} --no-python true")
        assert (missing.wait(), late.wait()) == (1, 1)
    assert "cannot run ./missing: No such file" in missing.stderr
    assert f"cannot listen on port {port}: Address already in use" in late.stderr


def test_teed_output_is_in_files_and_on_the_console(site):
    flags = "--nproc-per-node 3 --log-dir logs -t 1 -r 2:2 --local-ranks-filter 0,2 --role w"
    program = r"printf 'one $%s\n\377\nend' $0; echo oops$0 >&2"
    flags += " --duplicate-stdout-filters one --no-python sh -c"
    launch = site.start(flags, program, "${local_rank}")
    assert launch.lines() == [
        f"[w{r}]:{line}" for r in "02" for line in ("end", f"one ${r}", "\udcff")
    ]
    assert launch.stderr == "oops0\n"
    (attempt,) = site.folder.glob("logs/*/attempt_0")
    assert (attempt / "1/stdout.log").read_bytes() == b"one $1\n\xff\nend"
    assert (attempt / "2/stderr.log").read_text() == "oops2\n"
    assert sorted((attempt / "filtered_stdout.log").read_text().split("\n")) == [
        *("", "[w0]:one $0", "[w2]:one $2")
    ]


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_every_rank_saves_on_a_signal_and_one_that_overruns_is_named(site, number):
    site.write(SAVER)
    variables = {"OVERRUNS": "2", "MONARCH_PREEMPTION_GRACE": "2s"}
    launch = site.start("--nproc-per-node 3 --max-restarts 1 script.py", **variables)
    pids = site.await_ranks(3)
    launch.process.send_signal(number)
    assert launch.wait() == 1
    assert site.saved() == [f"saved0.{number.name}", f"saved1.{number.name}"]
    assert re.findall(r"rank (\d) \(\S+, pid (\d+)\) was killed", launch.stderr) == [
        ("2", str(pids[2]))
    ]


def test_a_script_under_a_wrapper_gets_its_grace_too(site):
    site.write(SAVER)
    launch = site.start("--no-python sh -c", '"$0" script.py; exit', sys.executable)
    site.await_ranks(1)
    launch.process.terminate()
    assert (launch.wait(), site.saved()) == (1, ["saved0.SIGTERM"])


@pytest.mark.parametrize("moment", ["importing", "running", "twice"])
def test_ctrl_c_ends_it_at_once(site, moment):
    ignores_sigint = "import signal\nsignal.signal(2, signal.SIG_IGN)\n" * (moment == "twice")
    site.write("import time\nopen('importing', 'w').close()\ntime.sleep(1000)", "site/torch.py")
    site.write("import torch" if moment == "importing" else ignores_sigint + WAITER)
    launch = site.start("script.py", PYTHONPATH="site")
    until((site.folder / "importing").exists) if moment == "importing" else site.await_ranks(1)
    if ignores_sigint:
        os.killpg(launch.process.pid, signal.SIGINT)
        until(lambda: "got SIGINT" in launch.stderr)
    began = time.monotonic()
    os.killpg(launch.process.pid, signal.SIGINT)
    assert launch.wait() == -signal.SIGINT
    assert time.monotonic() - began < 0.5 + SLACK_S
    assert launch.stderr.count("Traceback") == (moment == "running")


@pytest.mark.parametrize("victim", ["rank", "outer", "inner", "both"])
def test_nothing_outlives_a_kill(site, victim):
    site.write(
        "import signal, subprocess\n"
        "signal.signal(signal.SIGTERM, signal.SIG_IGN)\n"
        "subprocess.Popen(['sleep', '1000'])\n"
        f"subprocess.Popen(['sleep', '1000'], start_new_session={victim != 'both'})\n" + WAITER
    )
    launch = site.start("script.py")
    (rank,), outer = site.await_ranks(1), launch.process.pid
    inner = int(Path(f"/proc/{rank}/stat").read_text().rpartition(")")[2].split()[1])
    victims = {"rank": [rank], "outer": [outer], "inner": [inner], "both": [outer, inner]}[victim]
    for number in signal.SIGSTOP, signal.SIGKILL:
        for pid in victims:
            os.kill(pid, number)
    assert launch.wait() != 0
    until(lambda: not launch.pids(), 5)
    assert victim == "both" or not list((site.folder / "tmp").iterdir())


def test_the_stores_port_is_held_on_loopback_before_any_rank_starts(site):
    site.write("""
        import errno, os, socket
        place = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        try:
            socket.create_server(place)
        except OSError as error:
            print(place[0], errno.errorcode[error.errno])
        socket.create_server(("127.0.0.2", place[1]))
    """)
    assert site.start("script.py").lines() == ["127.0.0.1 EADDRINUSE"]
