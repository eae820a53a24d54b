"""`monarch demo` plans, learns, recovers, and refuses bad input with its cause."""

import io
import math
import os
import random
import re
import socket
import subprocess
import sys

import pytest
from click.testing import CliRunner

from monarch.actor import Actor, endpoint
from monarch.cli import main
from monarch.demo import text
from monarch.demo.display import Display
from monarch.demo.placement import placement
from monarch.demo.text import Corpus, python_documentation, read_text

PROSE = "Déjà vu: the quick brown fox\njumps over the lazy dog.\n" * 120


def run_demo(*arguments, status=0):
    """Returns the demo's output, or its errors if it is to fail."""
    pytest.importorskip("torch")
    command = [sys.executable, "-m", "monarch", "demo", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == status, result.stderr
    assert "Traceback" not in result.stderr
    return result.stderr if status else result.stdout


def error_of(*arguments):
    result = CliRunner().invoke(main, ["demo", *map(str, arguments)])
    assert isinstance(result.exception, SystemExit) and result.exit_code != 0
    return result.output


@pytest.fixture
def no_controller(monkeypatch):
    """Fails a test that gets as far as the code that starts processes."""
    monkeypatch.setitem(sys.modules, "monarch.demo.controller", None)


@pytest.fixture
def key_file(tmp_path, monkeypatch):
    monkeypatch.setenv("MONARCH_KEY_FILE", str(tmp_path / "key"))
    return tmp_path / "key"


@pytest.fixture
def start_worker(key_file):
    """Gives the address of a new worker, which must still be running after the test."""
    workers = []

    def start():
        command = [sys.executable, "-m", "monarch", "worker", "--address", "tcp://127.0.0.1:0"]
        workers.append(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
        return re.search(r"listening on (\S+)", workers[-1].stderr.readline())[1]

    yield start
    statuses = [worker.poll() for worker in workers]
    for worker in workers:
        worker.terminate()
        worker.communicate()
    assert statuses == [None] * len(workers)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_model_clearly_beats_character_frequencies():
    output = run_demo("--steps", 150, "--cpu")
    held_out, frequencies = re.search(r"Held-out loss (\S+), against (\S+)", output).groups()
    assert float(held_out) < 0.7 * float(frequencies)
    steps = [int(step) for step in re.findall(r"step +(\d+) +training loss .* held-out", output)]
    assert len(steps) == 10 and steps[-1] == 150
    assert re.search(r"The plan:\s+Strategy\((shard|tensor|pipeline)=2", output)
    assert "100%" in output
    assert re.search(r"(?s)killing a trainer.*recovered from memory.*\*.*\^ killed at step", output)
    assert "weights are identical" in output
    assert len(output.partition("The model writes:")[2]) > 400


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_time_limit_ends_a_run_on_a_users_file(tmp_path):
    (tmp_path / "fox.txt").write_text(PROSE, encoding="utf-8")
    output = run_demo(tmp_path / "fox.txt", "--steps", 10**9, "--seconds", 1, "--trainers", 1)
    assert f"Training on {len(Corpus(PROSE).training):,} characters" in output
    assert "Held-out loss" in output


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_it_trains_on_workers_and_leaves_them_running(start_worker):
    workers = "--worker", start_worker(), "--worker", start_worker()
    output = run_demo(*workers, "--trainers", 4, "--steps", 5, "--cpu")
    assert "Trainers: 4." in output and "weights are identical" in output


@pytest.mark.parametrize(
    ("hosts", "trainers", "gpus", "per_host", "spares", "device"),
    [
        (1, 2, 0, 2, 0, "cpu"),
        (1, 2, 1, 2, 0, "cuda:0"),
        (2, 4, 8, 2, 0, "auto"),
        (3, 2, 1, 1, 1, "auto"),
    ],
)
def test_trainers_get_equal_shares_of_hosts_and_any_gpu(
    hosts, trainers, gpus, per_host, spares, device
):
    options = placement(hosts, trainers, gpus)
    assert options["per_host"] == {"trainers": per_host}
    assert (options["spares"], options["device"]) == (spares, device)


@pytest.mark.slow
def test_procs_that_share_a_gpu_are_different_hosts_to_nccl(spawn_procs):
    class Probe(Actor):
        @endpoint
        def host_id(self):
            return os.environ["NCCL_HOSTID"]

    procs = spawn_procs({"trainers": 2}, preload=placement(1, 2, 1)["preload"])
    assert len(set(procs.spawn("probe", Probe).host_id.call().get().values())) == 2


@pytest.mark.parametrize("trainers", [1, 3])
def test_trainers_that_do_not_split_evenly_are_refused(no_controller, key_file, trainers):
    message = error_of("--worker", "ipc://@a", "--worker", "ipc://@b", "--trainers", trainers)
    assert f"--trainers {trainers} cannot be split evenly over 2 workers" in message


def test_a_bad_address_is_refused(no_controller, key_file):
    pytest.importorskip("torch")
    assert "bad address '127.0.0.1'" in error_of("--worker", "127.0.0.1")


def test_an_absent_worker_is_named(key_file, monkeypatch):
    monkeypatch.setenv("HYPERACTOR_MESH_ATTACH_CONFIG_TIMEOUT", "200ms")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unused.getsockname()[1]}"
        [line] = run_demo("--worker", address, status=1).splitlines()
    assert address in line and "nothing listens there" in line


@pytest.mark.parametrize(
    ("key", "mode", "cause"),
    [("k" * 32, 0o600, "another key"), ("k" * 32, 0o644, "chmod 600"), ("", 0o600, "is empty")],
)
def test_an_unusable_key_is_named(start_worker, key_file, key, mode, cause):
    address = start_worker()
    key_file.write_text(key)
    key_file.chmod(mode)
    [line] = run_demo("--worker", address, status=1).splitlines()
    assert str(key_file) in line and cause in line


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        pytest.param(b"", "is empty", id="empty"),
        pytest.param(b"\xef\xbb\xbf" + b" \r\n" * 5000, "is empty", id="blank"),
        pytest.param(b"To be", "too short", id="short"),
        pytest.param(random.Random(0).randbytes(9000), "not UTF-8", id="binary"),
        pytest.param(bytes(9000), "not UTF-8", id="zeros"),
        pytest.param(PROSE.encode("utf-16"), "not UTF-8", id="utf-16"),
        pytest.param(PROSE.encode("cp1252"), "not UTF-8", id="cp1252"),
    ],
)
def test_a_bad_text_is_refused_with_its_name_and_the_cause(tmp_path, no_controller, content, cause):
    (tmp_path / "bad.txt").write_bytes(content)
    message = error_of(tmp_path / "bad.txt")
    assert "bad.txt" in message and cause in message


def test_a_huge_text_is_refused(tmp_path, no_controller):
    (tmp_path / "huge.txt").write_bytes(b"a" * (text.CHARACTERS_MAX + 1))
    assert "too large" in error_of(tmp_path / "huge.txt")


def test_a_path_that_cannot_be_read_is_refused(tmp_path, no_controller):
    assert re.search(r"cannot read .*gone\.txt.*No such file", error_of(tmp_path / "gone.txt"))
    assert "Is a directory" in error_of(tmp_path)


@pytest.mark.parametrize("option", ["--steps", "--seconds", "--trainers"])
def test_an_option_of_zero_is_refused(no_controller, option):
    assert option in error_of(option, 0)


def test_missing_torch_is_named(no_controller, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert "pip install torch" in error_of()


def test_no_subcommand_prints_help_and_fails():
    result = CliRunner().invoke(main, [])
    assert result.exit_code == 1 and "demo" in result.output


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_bom_and_line_endings_change_nothing(tmp_path, encoding, newline):
    (tmp_path / "fox.txt").write_text(PROSE, encoding=encoding, newline=newline)
    assert read_text(tmp_path / "fox.txt") == PROSE


def test_decomposed_accents_read_as_composed_ones(tmp_path):
    (tmp_path / "text").write_text("cafe\u0301 " * 1000, encoding="utf-8")
    assert read_text(tmp_path / "text") == "caf\u00e9 " * 1000


def test_held_out_text_is_not_trained_on():
    distinct = "".join(map(chr, range(0x4E00, 0x4E00 + text.CHARACTERS_MIN)))
    corpus = Corpus(distinct)
    assert corpus.held_out and sorted(corpus.training + corpus.held_out) == list(distinct)
    assert len(corpus.alphabet) == text.ALPHABET_MAX
    assert corpus.decode(corpus.encode(distinct[0] + distinct[-1])) == distinct[0] + text.UNKNOWN


def test_the_default_text_repeats_no_paragraph():
    paragraphs = python_documentation().split("\n\n")
    assert len(set(paragraphs)) == len(paragraphs) > 1000


def test_the_frequency_loss_of_four_equally_common_characters_is_log_four():
    assert Corpus("abcd" * 2000).frequency_loss() == pytest.approx(math.log(4), abs=1e-3)


@pytest.mark.parametrize(("encoding", "accent"), [("utf-8", "é"), ("ascii", "?")])
def test_generated_text_is_printed_as_text(monkeypatch, encoding, accent):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding=encoding))
    monkeypatch.setenv("TERM", "dumb")
    Display(Corpus(PROSE), 1, "CPU").show_summary("[/bold] :smile: é \x1b[2J\x9b\x07")
    sys.stdout.seek(0)
    output = sys.stdout.read()
    assert f"[/bold] :smile: {accent} " in output
    assert not set("\x1b\x9b\x07") & set(output)
