"""A trainer names a full disk, gives up on storage that hangs, and goes on through both."""

import os
import resource
import sys
import threading

import cloudpickle
import pytest
from fitting import alone_after, start, steps_in
from models import PRELOAD, assert_same_weights

from monarch import ft
from monarch._groups import groups
from monarch._training.checkpoint import dcp
from monarch._training.checkpoint.export import export
from monarch.actor import Actor, ActorError, context, endpoint
from monarch.config import configure, configured
from monarch.parallel import Strategy

cloudpickle.register_pickle_by_value(sys.modules[__name__])

pytestmark = pytest.mark.slow


class Storage(Actor):
    """This actor has a rank's next files of tensors be links to another file."""

    @endpoint
    def redirect(self, target, times):
        save, name = dcp.save, f"__{context().actor_instance.rank.rank}_0.distcp"
        remaining = [None] * times

        def save_through_link(folder, *arguments):
            remaining.pop()
            if not remaining:
                dcp.save = save
            (folder / name).symlink_to(target)
            return save(folder, *arguments)

        dcp.save = save_through_link

    @endpoint
    def end_writers_group(self):
        [writers] = [each for each in groups._open_groups if "checkpoints" in each]
        writers.abort()

    @endpoint
    def set_stall_timeout(self, duration):
        configure(checkpoint_stall_timeout=duration)

    @endpoint
    def count_writers(self):
        return sum(each.name == "monarch-checkpoint" for each in threading.enumerate())


@pytest.fixture(scope="module")
def procs(spawn_for_module):
    with configured(checkpoint_stall_timeout="2s"):
        return spawn_for_module({"ranks": 2}, preload=PRELOAD)


@pytest.fixture(scope="module")
def storage(procs):
    return procs.spawn("storage", Storage)


def test_a_full_disk_is_named_and_costs_no_later_checkpoint(procs, storage, tmp_path, capfd):
    options = {"strategy": Strategy(shard=2), "checkpoint_dir": tmp_path / "run"}
    with start(procs, 2, checkpoint_every=2, **options) as trainer:
        storage.slice(ranks=1).redirect.call_one("/dev/full", 1).get()
        trainer.fit(4, progress=False).get()
        assert steps_in(tmp_path / "run") == [4]

        storage.slice(ranks=1).redirect.call_one("/dev/full", 2).get()
        with pytest.raises(ActorError, match=r"No space left on device: .*__1_0.distcp"):
            trainer.save(tmp_path / "saved").get()
        with pytest.raises(ft.TrainingError, match=r"5, could not be saved.*No space left"):
            trainer.fit(5, progress=False).get()
    assert steps_in(tmp_path / "run") == [4, 5]
    assert not [*tmp_path.rglob(".partial-*")]
    [line] = [each for each in capfd.readouterr().err.splitlines() if "step 2 was not" in each]
    assert "No space left on device" in line


@pytest.mark.parametrize("rank", [0, 1])
def test_a_write_that_hangs_is_given_up(procs, storage, tmp_path, capfd, wait_until, rank):
    os.mkfifo(tmp_path / "stale")  # whose opening waits for a reader
    options = {"strategy": Strategy(shard=2), "checkpoint_dir": tmp_path / "run"}
    storage.slice(ranks=rank).redirect.call_one(tmp_path / "stale", 1).get()
    with start(procs, 2, checkpoint_every=2, **options) as trainer:
        trainer.fit(6, progress=False).get()
    assert steps_in(tmp_path / "run") == [4, 6]
    [line] = [each for each in capfd.readouterr().err.splitlines() if "step 2 was not" in each]
    assert f"its storage has not answered rank {rank} for 2 s" in line

    (tmp_path / "stale").read_bytes()
    wait_until(lambda: not any(storage.count_writers.call().get().values()))
    assert steps_in(tmp_path / "run") == [4, 6]
    assert not [*tmp_path.rglob(".partial-*")]
    with start(procs, 2, **options) as trainer:
        assert_same_weights(trainer, alone_after(6)[0])


def test_training_waits_only_once_for_storage_that_keeps_hanging(
    procs, storage, tmp_path, capfd, wait_until
):
    os.mkfifo(tmp_path / "stale")
    storage.slice(ranks=1).redirect.call_one(tmp_path / "stale", 2).get()
    options = {"strategy": Strategy(shard=2), "checkpoint_dir": tmp_path / "run"}
    with start(procs, 2, checkpoint_every=1, **options) as trainer:
        trainer.step().get()
        wait_until(lambda: "step 1 was not saved" in capfd.readouterr().err)
        storage.set_stall_timeout.call("1h").get()
        for _ in range(5):
            trainer.step().get()
        storage.set_stall_timeout.call("2s").get()
        assert steps_in(tmp_path / "run") == []
        reader = os.open(tmp_path / "stale", os.O_RDONLY)
        while storage.slice(ranks=1).count_writers.call_one().get():
            os.read(reader, 2**20)
        os.close(reader)
    assert steps_in(tmp_path / "run") == [6]


def test_writers_that_have_lost_their_group_form_another(procs, storage, tmp_path):
    with start(procs, 2, strategy=Strategy(shard=2), checkpoint_dir=tmp_path) as trainer:
        trainer.fit(1, progress=False).get()
        storage.slice(ranks=1).end_writers_group.call_one().get()
        trainer.fit(2, progress=False).get()
        assert steps_in(tmp_path) == [1, 2]


def test_an_export_names_a_file_that_cannot_grow_and_leaves_nothing(procs, tmp_path):
    with start(procs, 2) as trainer:
        trainer.save(tmp_path / "saved").get()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"cannot write .*model: .*File too large"):
            export(tmp_path / "saved", tmp_path / "model")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [each.name for each in tmp_path.iterdir()] == ["saved"]
