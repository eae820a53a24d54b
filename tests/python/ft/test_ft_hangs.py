"""A checkpoint's writer that hangs or loses its group, and a hang after the loop, end no run."""

import os
import time

import pytest
from replicas import alone, assert_all_equal, once, run, trainer

from monarch._training.checkpoint import dcp
from monarch.ft._rank import checkpoints

pytestmark = pytest.mark.slow


def saved_steps(folder):
    return sorted(int(each.name.removeprefix("step-")) for each in folder.glob("step-*"))


def run_past_start_ups(train, replicas, **options):
    """Has time-outs that end a hang soon, and allows for start-ups that they cut short."""
    return run(train, replicas, progress_timeout=2, startup_timeout=4, max_restarts=50, **options)


def test_another_replica_saves_when_a_writer_hangs(tmp_path):
    def hang_in_storage(point, replica, step):
        if point == "start" and replica.index == 1:
            os.fsync = lambda descriptor: time.sleep(1000)

    train = trainer(12, hang_in_storage)
    result = run_past_start_ups(train, 2, checkpoint_dir=tmp_path, checkpoint_every=2)
    (failure,) = [each for each in result.failures if each.kind == "checkpoint"]
    assert "step 2 was not saved: replica 1 made no progress" in failure.cause
    assert result.replicas == [0, 1] and saved_steps(tmp_path)[-1] == 12
    assert_all_equal(result.values, alone(12))


@pytest.mark.parametrize("hung_rank", [0, 1])
def test_a_write_without_a_copy_that_hangs_costs_no_member_and_never_counts(tmp_path, hung_rank):
    folder, resumed = tmp_path / "run", tmp_path / "resumed"

    def hang_until_the_state_has_changed(point, replica, step):
        def save(*arguments):
            dcp.save = whole
            own = whole(*arguments)
            with arguments[3].in_storage():
                while not resumed.exists():
                    time.sleep(0.01)
            return own

        if point == "start":
            checkpoints.Checkpoints._copy_state = lambda self: None
            if (replica.index, replica.rank) == (1, hung_rank):
                whole, dcp.save = dcp.save, save
        if point == "top" and step.index == 6:
            resumed.touch()

    train = trainer(12, hang_until_the_state_has_changed, "fsdp")
    options = {"checkpoint_dir": folder, "checkpoint_every": 4, "keep": 10}
    result = run(train, 2, per_host={"gpus": 2}, progress_timeout=10, startup_timeout=15, **options)
    (failure,) = result.failures
    assert failure.kind == "checkpoint" and "step 4 was not saved" in failure.cause
    assert 4 not in saved_steps(folder) and saved_steps(folder)[-1] == 12
    assert_all_equal(result.values, alone(12))


def test_a_writer_that_fails_on_one_rank_alone_is_reported_and_saves_the_next(tmp_path):
    def fail_first_write(point, replica, step):
        def write_step(*arguments):
            checkpoints.write_step = whole
            raise MemoryError("on one rank")

        if point == "start" and replica.rank == 1:
            whole, checkpoints.write_step = checkpoints.write_step, write_step

    train = trainer(6, fail_first_write, "fsdp")
    result = run(train, 1, per_host={"gpus": 2}, checkpoint_dir=tmp_path, checkpoint_every=4)
    (failure,) = result.failures
    assert "step 4 was not saved" in failure.cause and "on one rank" in failure.cause
    assert saved_steps(tmp_path) == [6]


def test_a_replica_that_hangs_after_its_loop_is_left_behind(tmp_path):
    result = run_past_start_ups(trainer(4, once(tmp_path, "end", 1, fault="hang")), 2)
    failure = result.failures[-1]
    assert (failure.kind, failure.replica) == ("stalled", 1) and "after its loop" in failure.cause
    assert_all_equal(result.values, alone(4))
