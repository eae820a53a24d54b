"""The scripts in examples/ do what they say."""

import json
import re
import subprocess
import sys
from pathlib import Path

import frameworks
import pytest

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[3] / "examples"


def test_the_supervised_pool_finishes_its_jobs_through_crashes(start_job):
    job = start_job((EXAMPLES / "supervised_pool.py").read_text())
    assert job.wait() == 0, job.stderr
    assert job.stdout == f"30 jobs done through 4 restarts; total {sum(n * n for n in range(30))}\n"


def test_the_parameter_server_finds_the_weights(start_job):
    job = start_job((EXAMPLES / "parameter_server.py").read_text())
    assert job.wait() == 0, job.stderr
    assert float(job.stdout.split()[-1]) < 1e-3


def test_the_recommender_learns_with_its_tables_sharded_by_row_and_by_table(start_job):
    job = start_job((EXAMPLES / "dlrm.py").read_text())
    assert job.wait() == 0, job.stderr
    assert "by row" in job.stdout and "whole, on one shard rank" in job.stdout
    assert float(job.stdout.split()[-1]) < 0.1


@pytest.mark.parametrize("name", ["data_parallel", "pipeline"])
def test_training_on_distributed_tensors_learns(run_script, name):
    result = run_script((EXAMPLES / f"tensors_{name}.py").read_text())
    first, *_, last = map(float, re.findall(r"loss (\S+)", result.stdout))
    assert (result.returncode, result.stderr) == (0, "") and last < first / 10


def test_the_custom_kernel_has_the_right_gradient(run_script):
    result = run_script((EXAMPLES / "tensors_kernel.py").read_text())
    assert float(result.stdout.split()[-1]) < 1e-5, result.stderr


def test_fine_tuning_survives_its_kill_and_goes_on_when_it_is_run_again(tmp_path):
    frameworks.save_with_tokenizer(tmp_path / "model")
    with (tmp_path / "chats.jsonl").open("w") as file:
        for number in range(30):
            turns = {"user": "w2 " * (1 + number % 3), "assistant": "w3 w4"}
            messages = [{"role": role, "content": text} for role, text in turns.items()]
            print(json.dumps({"messages": messages}), file=file)

    def run(steps):
        arguments = EXAMPLES / "fine_tune.py", "chats.jsonl", "run", "w2", str(steps), "model"
        done = subprocess.run([sys.executable, *arguments], cwd=tmp_path, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        return json.loads(re.search(rb"losses: (.*)", done.stdout)[1]), b"SIGKILL" in done.stderr

    (first, second), was_killed = run(20)
    [third], was_killed_again = run(30)
    assert first > second > third and was_killed and not was_killed_again
