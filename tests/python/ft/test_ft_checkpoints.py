"""A checkpoint covers the loss of everything, and a bad one loses no earlier one."""

import json
import resource
import shutil
import sys
from pathlib import Path

import cloudpickle
import pytest
import replicas
import torch.distributed.checkpoint as dcp
from hosts import TESTS_PATH
from replicas import BATCH, alone, assert_all_equal, once, run, trainer

from monarch import ft

cloudpickle.register_pickle_by_value(sys.modules[__name__])


def steps_in(folder):
    return sorted(int(path.name[5:]) for path in folder.glob("step-*"))


def awaiting_saves(folder, every):
    """An `at` that waits for each write, so that none is put off."""

    def at(point, replica, step):
        if point == "top" and step.index and step.index % every == 0:
            while not (folder / f"step-{step.index:08}").exists():
                replicas.time.sleep(0.005)
            replicas.time.sleep(0.1)

    return at


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    run(trainer(7, awaiting_saves(folder, 2)), 2, checkpoint_dir=folder, checkpoint_every=2)
    return folder


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "a folder")


@pytest.mark.slow
def test_the_last_step_is_saved_in_torch_s_format_and_old_ones_go(saved):
    assert steps_in(saved) == [4, 6, 7]
    assert json.loads((saved / "step-00000007/monarch.json").read_text())["samples"] == 7 * BATCH
    state = {"model": replicas.build(seed=5).state_dict()}
    with pytest.warns(UserWarning, match="single process"):
        dcp.load(state, checkpoint_id=saved / "step-00000007")
    assert_all_equal([state["model"]], alone(7))


@pytest.mark.slow
def test_a_script_resumes_exactly_with_other_replicas_and_layouts(folder):
    for total, count, how, per_host in [
        (9, 1, "fsdp tp", {"data": 2, "tensor": 2}),
        (11, 2, "tp", {"tensor": 2}),
        (13, 3, "", None),
        (13, 2, "", None),
    ]:
        result = run(trainer(total, how=how), count, per_host=per_host, checkpoint_dir=folder)
        assert_all_equal(result.values, alone(total))
        assert {record.step for record in result.records} <= {total - 2, total - 1}


def test_a_checkpoint_of_format_1_opens(tmp_path):
    stored = Path(__file__).parents[1] / "stored" / "checkpoint-format-1"
    result = run(trainer(9), 2, checkpoint_dir=shutil.copytree(stored, tmp_path / "copy"))
    assert result.records[0].step == 7
    assert_all_equal(result.values, alone(9))


def test_the_loss_of_every_replica_goes_back_to_the_last_checkpoint(tmp_path):
    def at(*where):
        awaiting_saves(tmp_path, 4)(*where)
        once(tmp_path, "top", None, 7)(*where)

    result = run(trainer(10, at), 2, checkpoint_dir=tmp_path, checkpoint_every=4)
    assert [failure.lost_steps for failure in result.failures] == [0, 3]
    assert_all_equal(result.values, alone(10))
    replicas.assert_counted_once(result)


def test_a_killed_save_s_leftovers_go_at_the_next_save(tmp_path):
    def at(point, replica, step):
        if point == "top" and step.index == 1:
            (partial := tmp_path / f".partial-{'0' * 32}").mkdir()
            (partial / "__0_0.distcp").touch()

    run(trainer(2, at), 1, checkpoint_dir=tmp_path)
    assert steps_in(tmp_path) == [2] and not list(tmp_path.glob(".partial*"))


def test_their_loss_before_the_first_checkpoint_is_an_error(tmp_path):
    with pytest.raises(ft.TrainingError, match="lost at step 3, before the first checkpoint"):
        run(trainer(10, once(tmp_path, "top", None, 3)), 2, checkpoint_dir=tmp_path)


@pytest.mark.slow
def test_a_script_that_was_killed_goes_on_when_it_is_run_again(tmp_path, start_job, wait_until):
    job = start_job(f"""
        import sys
        sys.path[:0] = {TESTS_PATH.split(":")!r}
        from replicas import run, trainer

        run(trainer(10**6, pause_s=0.05), 2, checkpoint_dir={str(tmp_path)!r}, checkpoint_every=1)
    """)
    wait_until(lambda: len(steps_in(tmp_path)) > 1)
    with pytest.raises(ft.TrainingError, match="another run is using"):
        run(trainer(1), 1, checkpoint_dir=tmp_path)
    job.process.kill()
    wait_until(lambda: not job.pids())
    total = steps_in(tmp_path)[-1] + 2
    result = run(trainer(total), 3, checkpoint_dir=tmp_path)
    assert {record.step for record in result.records} == {total - 2, total - 1}
    assert_all_equal(result.values, alone(total))
    assert not list(tmp_path.glob(".partial*"))


@pytest.mark.slow
@pytest.mark.parametrize("file", ["__0_0.distcp", ".metadata", "objects.pickle", "monarch.json"])
def test_a_torn_checkpoint_is_passed_over_and_kept(folder, file):
    torn = folder / "step-00000007" / file
    torn.write_bytes(torn.read_bytes()[:-20])
    result = run(trainer(8), 1, checkpoint_dir=folder)
    assert result.records[0].step == 6
    assert_all_equal(result.values, alone(8))
    assert len(list(folder.glob("damaged-step-00000007-*"))) == 1


def test_with_only_torn_checkpoints_the_run_does_not_start_again(folder):
    for file in folder.glob("step-*/__0_0.distcp"):
        file.unlink()
    with pytest.raises(ft.TrainingError, match="every checkpoint is damaged"):
        run(trainer(8), 1, checkpoint_dir=folder)
    assert steps_in(folder) == [4, 6, 7]


def test_a_full_disk_loses_neither_a_checkpoint_nor_the_result(folder):
    def fill(point, replica, step):
        limit = resource.RLIM_INFINITY if point == "end" else 2000
        if point in ("bottom", "end"):
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))

    with pytest.raises(ft.TrainingError, match="the last step, 12, could not be saved") as caught:
        run(trainer(12, fill), 1, checkpoint_dir=folder, checkpoint_every=2, keep=1)
    assert {failure.kind for failure in caught.value.result.failures} == {"checkpoint"}
    assert_all_equal(caught.value.result.values, alone(12))
    assert steps_in(folder) == [4, 6, 7] and not list(folder.glob(".partial*"))


@pytest.mark.parametrize(
    ("train", "words"),
    [
        (trainer(9, seed=1), "was trained with seed=0, not 1"),
        (trainer(5), "is past total=5"),
        (trainer(9, extra=replicas.nn.Linear(1, 1)), r"but steps\(\) was given"),
    ],
)
def test_a_script_that_does_not_match_its_checkpoint_is_refused(folder, train, words):
    with pytest.raises(ft.TrainingError, match=words):
        run(train, 1, checkpoint_dir=folder)
    assert steps_in(folder) == [4, 6, 7]


def test_a_scheduler_that_a_checkpoint_would_lack_is_refused(tmp_path):
    def train(replica):
        state = replicas.with_optimizer(replicas.build())
        next(replica.steps(2, 4, **state | {"scheduler": None}))

    with pytest.raises(ft.TrainingError, match="has a scheduler that steps"):
        run(train, 1, checkpoint_dir=tmp_path)


def test_a_newer_format_is_refused_and_left_alone(folder):
    (folder / "step-00000007/monarch.json").write_text('{"format": 3}')
    with pytest.raises(ft.TrainingError, match="has the format 3"):
        run(trainer(9), 1, checkpoint_dir=folder)
    assert steps_in(folder) == [4, 6, 7]
