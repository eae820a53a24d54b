"""These tests drive `monarch debug` and `monarch top` through a real terminal."""

import contextlib
import os
import re
import sys

import pexpect
import pytest
from hosts import PATIENCE_S

from monarch._inspection.views.selector import parse

PROMPT = "monarch_dbg> "
PAUSING = """
    class Trainer(Actor):
        @endpoint
        {a}def step(self, fails):
            value = current_rank().rank * 10
            breakpoint()
            value += 1
            if fails and value == 11:
                raise KeyError("the cause")
            return value

    trainers = hosts.spawn_procs({{"gpus": 2}}).spawn("trainers", Trainer)
    try:
        print(trainers.step.call({fails}).get().values())
    except ActorError as error:
        print("got", type(error.exception).__name__)
    stay()
"""


@pytest.fixture
def terminal():
    with contextlib.ExitStack() as stack:

        def start(command, **variables):
            env = os.environ | {"TERM": "xterm"} | variables
            options = {"env": env, "encoding": "utf-8", "dimensions": (40, 160)}
            child = pexpect.spawn(command[0], command[1:], timeout=PATIENCE_S, **options)
            child.delaybeforesend = None
            return stack.enter_context(child)

        yield start


def tell(child, line, prompt=PROMPT):
    child.sendline(line)
    child.expect_exact(prompt)
    return child.before


def connect(terminal, wait_until, command, count):
    child = terminal(command)
    child.expect_exact(PROMPT)
    wait_until(lambda: tell(child, "list").count("trainers") == count)
    return child


@pytest.mark.parametrize("a", ["", "async "])
def test_ranks_on_two_hosts_are_listed_stepped_changed_and_resumed(
    start_inspected, terminal, wait_until, a
):
    source = PAUSING.format(a=a, fails=False)
    target = start_inspected(source, "monarch debug --job", MONARCH_DEBUG_SERVER_PORT="0")
    child = connect(terminal, wait_until, target.command("debug"), 4)
    assert re.search(r"trainers +3 +hosts=1, gpus=1 +\S+ +step +\d+", tell(child, "l"))
    assert target.problem("paused")["culprits"] == [["anon", rank] for rank in range(4)]
    tell(child, "attach trainers 2", "(Pdb) ")
    assert "20" in tell(child, "p value", "(Pdb) ")
    assert "breakpoint()" in tell(child, "list", "(Pdb) ")
    tell(child, "!value = 700", "(Pdb) ")
    assert "->" in tell(child, "next", "(Pdb) ")
    tell(child, "detach")
    said = tell(child, "cast trainers ranks(hosts=(0,1), gpus=1) p value * 2")
    assert re.findall(r"\[trainers (\d)\] (\d+)", said) == [("1", "20"), ("3", "60")]
    assert "no such rank" in tell(child, "attach trainers 9")
    assert "no dimension 'x'" in tell(child, "cast trainers ranks(x=0) n")
    tell(child, "attach trainers 0", "(Pdb) ")
    child.sendline("return")
    while child.expect_exact(["No longer paused: trainers 0", "(Pdb) "]):
        child.sendline("next")
    child.expect_exact(PROMPT)
    tell(child, "continue")
    target.wait_for_output("[1, 11, 701, 31]")
    assert "No rank is paused" in tell(child, "list")


def test_a_local_job_needs_no_key_and_an_error_is_examined_first(
    start_inspected, terminal, wait_until, tmp_path
):
    missing = str(tmp_path / "key")
    target = start_inspected(
        PAUSING.format(a="", fails=True), "monarch debug", local=True, MONARCH_KEY_FILE=missing
    )
    first = connect(terminal, wait_until, target.command("debug"), 2)
    child = connect(terminal, wait_until, target.command("debug"), 2)
    tell(first, "list", "has taken over")
    tell(child, "c")
    wait_until(lambda: tell(child, "list").count("trainers") == 1)
    assert "Post-mortem: KeyError" in tell(child, "a trainers 1", "(Pdb) ")
    assert "11" in tell(child, "p value", "(Pdb) ") and "got" not in target.job.stdout
    tell(child, "c")
    target.wait_for_output("got KeyError")
    assert not os.path.exists(missing) and "--port" not in target.job.stderr


@pytest.mark.slow
def test_the_port_needs_the_key_and_a_pause_outlasts_the_liveness_timeout(
    start_inspected, terminal, wait_until, key_file, tmp_path
):
    variables = {"MONARCH_DEBUG_SERVER_PORT": "0", "MONARCH_DEBUG_SERVER_HOST": "127.0.0.1"}
    source = PAUSING.format(a="", fails=False)
    target = start_inspected(source, "--port", MONARCH_LIVENESS_TIMEOUT="2s", **variables)
    port = re.search(r"--port (\d+)", target.job.stderr)[1]
    command = [sys.executable, "-m", "monarch", "debug", "--host=127.0.0.1", f"--port={port}"]
    (wrong := tmp_path / "wrong").write_text("w" * 32)
    wrong.chmod(0o600)
    terminal([*command, f"--key-file={wrong}"]).expect_exact("has another key")
    child = connect(terminal, wait_until, [*command, f"--key-file={key_file}"], 4)
    tell(child, "cast trainers ranks(0) import time; time.sleep(3)")
    tell(child, "c")
    target.wait_for_output("[1, 11, 21, 31]")


@pytest.mark.parametrize(
    "text, ranks",
    [
        ("5", [5]),
        ("0, 2", [0, 2]),
        ("2:8:2", [2, 4, 6]),
        (":2", [0, 1]),
        ("::4", [0, 4]),
        ("hosts=1, gpus=(1,3)", [5, 7]),
        ("gpus=3:", [3, 7]),
    ],
)
def test_rank_selectors(text, ranks):
    picks = parse(text)
    assert [r for r in range(8) if picks(r, {"hosts": r // 4, "gpus": r % 4})] == ranks


@pytest.mark.parametrize("text", ["", "-1", "a", "1:2:0", "gpus=", "1, gpus=2", "1.5"])
def test_a_bad_selector_is_explained(text):
    with pytest.raises(ValueError, match="is none of"):
        parse(text)


@pytest.mark.slow
def test_top_shows_rates_and_a_new_problem_and_restores_the_terminal(start_inspected, terminal):
    target = start_inspected("""
        class Pinger(Actor):
            @endpoint
            def ping(self):
                if current_rank().rank == 1 and os.path.exists(FOLDER + "/hold"):
                    ctypes.PyDLL(None).sleep(1000)

        FOLDER = os.getcwd()
        pingers = hosts.spawn_procs(name="[red]pool").spawn("pingers", Pinger)
        print("ready")
        while True:
            pingers.ping.call().get()
            time.sleep(0.01)
    """)
    child = terminal(target.command("top", "--interval=0.2"))
    child.expect(r"\[red\]pool\[.*pingers +[1-9]\d+\.\d +\d+ [µm]s")
    (target.job.folder / "hold").touch()
    child.expect(r"pool\[1\] [^\n]*holding the GIL in pingers.ping")
    child.send("q")
    child.expect(pexpect.EOF)
    assert child.getecho() and child.wait() == 0
    assert "needs a terminal" in target.run("top", status=1)
