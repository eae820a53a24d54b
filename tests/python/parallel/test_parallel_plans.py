"""Plans follow the cluster, explain themselves, and change when a proc slows down."""

import dataclasses
import json
import logging
import os
import sys
import time

import pytest
import torch
from click.testing import CliRunner
from hosts import Probe, run_on
from models import (
    CASES,
    GPT,
    TOKENS,
    Case,
    adamw,
    assert_same_steps,
    assert_same_weights,
    even,
    planning_job,
    token_loss,
)

from monarch.cli import main
from monarch.parallel import Cluster, Link, Plan, Strategy, plan


def two_hosts(bandwidth):
    devices = [dataclasses.replace(each, host=n // 2) for n, each in enumerate(even(4).devices)]
    return Cluster(devices, Link(2e10), Link(bandwidth))


@pytest.fixture(scope="module")
def usual():
    return plan(on=two_hosts(2e10), **planning_job())


def test_a_throttled_link_gets_a_cut_between_stages(usual):
    assert usual.strategy.pipeline == 1
    throttled = plan(on=two_hosts(2e7), **planning_job())
    assert throttled.strategy.pipeline > 1 and throttled.sent_bytes < usual.sent_bytes
    reasons = {each.strategy.data: each.reason for each in throttled.runners_up}
    assert "summing gradients between copies" in reasons[4]


def test_a_slow_proc_gets_fewer_samples_or_fewer_blocks(usual):
    slow = two_hosts(2e10).slowed([1, 1, 1, 4])
    assert usual.rows == [4, 4, 4, 4] and plan(on=slow, **planning_job()).rows == [5, 5, 5, 1]
    pipelined = plan(
        on=even(2).slowed([3, 1]), **planning_job() | {"strategy": Strategy(pipeline=2)}
    )
    assert [sum("layers" in b.name for b in each.blocks) for each in pipelined.stages] == [1, 3]


def test_a_lower_cap_changes_the_plan_until_nothing_fits(usual):
    capped = plan(on=two_hosts(2e10), **planning_job(), memory_per_proc=int(usual.memory / 2.5))
    assert capped.memory <= usual.memory / 2.5 and capped.seconds > usual.seconds
    assert any(not each.fits and "where a proc has" in each.reason for each in capped.runners_up)
    with pytest.raises(
        ValueError, match=r"each proc lacks up to .* of optimizer state.* 13 such procs"
    ):
        plan(on=two_hosts(2e10), **planning_job(), memory_per_proc="4 MB")


def test_planning_leaves_the_callers_random_numbers_alone():
    torch.manual_seed(3)
    state = torch.get_rng_state()
    plan(GPT, even(1), sample=TOKENS)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_saved_plan_is_the_same_however_an_editor_saves_it(usual, tmp_path):
    usual.save(path := tmp_path / "plan.json")
    text = path.read_text()
    for data in (
        text.encode(),
        text.replace("\n", "\r\n").encode("utf-8-sig"),
        text.encode("utf-16"),
    ):
        path.write_bytes(data)
        assert Plan.load(path) == usual


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 3}, "has the format 3"),
        ({"rows": [4, 4]}, "rows needs a number for each of 4"),
        ({"stages": []}, "needs so many stages"),
        ({"sent_bytes": "many"}, "is not a plan: sent_bytes must be a number, not 'many'"),
        ({"breakdown": {"compute": None}}, "breakdown.compute must be a number, not None"),
        ({"strategy": {"data": 0}}, "data must be a whole number"),
    ],
)
def test_a_damaged_plan_says_what_is_wrong(usual, tmp_path, change, message):
    usual.save(path := tmp_path / "plan.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ValueError, match=message):
        Plan.load(path)


@pytest.mark.slow
def test_an_edited_plan_is_followed_and_another_models_is_refused(four_procs, tmp_path):
    case, strategy = CASES["gpt"], Strategy(shard=2, pipeline=2, micro_batches=2)
    options = {"sample": case.batches(1)[0], "optimizer": adamw, "loss": token_loss}
    plan(GPT, even(4), strategy=strategy, **options).save(path := tmp_path / "plan.json")
    fields = json.loads(path.read_text())
    first, second = (stage["blocks"] for stage in fields["stages"])
    first[:], second[:] = first[:1], first[1:] + second
    second[2] |= {"recompute": True, "reshard": True}
    path.write_text(json.dumps(fields | {"rows": [10, 1]}))
    with case.start(four_procs, Plan.load(path)) as trainer:
        assert len(trainer.plan.stages[0].blocks) == 1
        assert_same_steps(trainer, case.alone(), case.batches(3))
    with pytest.raises(ValueError, match=r"another model: they differ in \['layers.3'\]"):
        Case(lambda: GPT(layers=3), case.batch, case.options).start(four_procs, Plan.load(path))


@pytest.mark.slow
def test_the_command_plans_saves_and_shows(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", [*sys.path])
    script, saved = tmp_path / "my job.py", str(tmp_path / "plan.json")
    script.write_text(
        "from models import planning_job as job\n"
        "from monarch.parallel import Strategy\n"
        "def staged():\n"
        "    return job() | {'strategy': Strategy.auto(tensor=2, pipeline=2, micro_batches=4)}\n"
    )

    def run(*args):
        return CliRunner().invoke(main, ["plan", *args])

    made = run(f"{script}:staged", "--cluster", "2 x 4 x h100", "-o", saved)
    assert made.exit_code == 0, made.output
    assert run(saved).output == made.output
    for line in (
        "8 x H100",
        "stage 0   ff..BBfBBfBB.BB",
        "stage 1   .fBBfBBfBBfBB..",
        "(4-5)",
        "as 3 matrices",
        "% slower",
    ):
        assert line in made.output
    assert "2 x CPU" in run(f"{script}:job", "--procs", "2").output
    for args, message in [
        ((f"{script}:job", "--cluster", "8xH100", "--memory", "1MiB"), "no plan fits"),
        ((f"{script}:job", "--cluster", "8 TPUs"), "as in 128x8xH100"),
        ((f"{script}:other", "--procs", "2"), "has no function 'other'"),
        ((str(script),), "name a function too"),
        ((str(tmp_path / "none.json"),), "No such file"),
    ]:
        failed = run(*args)
        assert failed.exit_code and message in failed.output


@pytest.mark.slow
def test_the_command_plans_a_model_from_its_configuration(tmp_path):
    sizes = {"num_hidden_layers": 4, "head_dim": 128, "dtype": "bfloat16"}
    (config := tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_moe"} | sizes))

    def run(source, *args):
        return CliRunner().invoke(main, ["plan", str(source), *args])

    batch = "--batch", "16", "--length", "2048"
    made = run(config, "--cluster", "8xMI300X", *batch)
    assert made.exit_code == 0 and "8 x MI300X" in made.output, made.output
    assert "no plan fits" in run(tmp_path, "--cluster", "1xA100", "--memory", "9GB", *batch).output
    assert "needs --batch and --length" in run(config, "--cluster", "8xH100").output
    config.write_text("{}")
    assert "no model's configuration" in run(config, "--cluster", "8xH100", *batch).output


def sleep_per_row(module, args):
    time.sleep(float(os.environ.get("SECONDS_A_ROW", 0.004)) * len(args[0]))


def slow_gpt():
    model = GPT(layers=1)
    model.norm.register_forward_pre_hook(sleep_per_row)
    return model


def set_delay(seconds):
    os.environ["SECONDS_A_ROW"] = str(seconds)


@pytest.mark.slow
@pytest.mark.parametrize("replan", [True, False])
def test_a_proc_that_slows_in_mid_run_is_noticed_and_changes_no_loss(spawn_procs, caplog, replan):
    procs = spawn_procs({"ranks": 2}, preload=["torch", "monarch.parallel"])
    case = Case(slow_gpt, CASES["gpt"].batch, CASES["gpt"].options)
    alone = Case(lambda: GPT(layers=1), case.batch, case.options).alone()
    batch = case.batches(1, rows=12)
    with case.start(procs, Strategy(data=2), rows=12, replan=replan) as trainer:
        assert_same_steps(trainer, alone, batch * 5)
        assert trainer.plan.rows == [6, 6]
        run_on(procs.slice(ranks=1).spawn("probe", Probe), set_delay, 0.03)
        with caplog.at_level(logging.WARNING, "monarch.parallel"):
            assert_same_steps(trainer, alone, batch * 7)
            assert trainer.stats().get().stragglers == {}
            assert_same_steps(trainer, alone, batch * 3)
        assert [*trainer.stats().get().stragglers] == [1] and "rank 1 takes" in caplog.text
        assert trainer.plan.rows[1] < 4 if replan else trainer.plan.rows == [6, 6]
        assert_same_weights(trainer, alone, tolerance=1e-4)
