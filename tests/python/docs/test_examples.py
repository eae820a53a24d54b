"""The scripts in examples/ do what they say."""

import re
from pathlib import Path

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
