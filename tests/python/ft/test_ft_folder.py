"""Of all that is in a checkpoint_dir, a run removes, moves and counts only what a run wrote."""

import os
import shutil
import uuid
from pathlib import Path

import pytest

from monarch import ft
from monarch._training.checkpoint.directory import CheckpointDirectory
from monarch._training.checkpoint.manifest import SKELETON, Manifest, Writer, file_checksum
from monarch._training.checkpoint.paths import local_path


@pytest.fixture
def folder(tmp_path):
    return claimed(tmp_path / "run")


def claimed(path, keep=2):
    directory = CheckpointDirectory(path, uuid.uuid4().hex, keep)
    directory.claim()
    return directory


def save(folder, step):
    names = "__0_0.distcp", ".metadata", SKELETON
    with folder.stage(step) as partial:
        for name in names:
            (partial / name).write_text(f"step {step}")
        checksums = {name: file_checksum(partial / name) for name in names}
        folder.commit(partial, Manifest(Writer.FT, step, 0, {}, files=checksums))


def put(file):
    file.parent.mkdir(exist_ok=True)
    file.write_text("the user's")
    return file


def steps_in(folder):
    return [Manifest.read(each).step for each in folder.newest_first()]


def test_the_user_s_files_stay_and_do_not_count(folder):
    names = [
        "step-5/model.safetensors",
        "step-00000900/model.safetensors",
        "step-00000901/__0_0.distcp",
        "step-00000902/monarch.json",
        "step-00000903",
        ".partial-download/part",
        f".partial-{uuid.uuid4().hex}/part",
        ".run-notes",
        f".run-{uuid.uuid4().hex}",
    ]
    own = [put(folder.path / name) for name in names]
    folder.claim()
    for step in 10, 20, 30:
        save(folder, step)
    assert steps_in(folder) == [30, 20]
    assert all(file.read_text() == "the user's" for file in own)
    assert not (folder.path / "step-00000010").exists()


@pytest.mark.parametrize("taken_by", ["an export", "an empty folder", "a file", "a broken link"])
def test_a_checkpoint_whose_name_is_taken_gets_another(folder, taken_by):
    taken = folder.path / "step-00000010"
    {
        "an export": lambda: put(taken / "model.safetensors"),
        "an empty folder": taken.mkdir,
        "a file": lambda: put(taken),
        "a broken link": lambda: taken.symlink_to("nowhere"),
    }[taken_by]()
    before = taken.lstat()
    save(folder, 10)
    save(folder, 10)  # as after the death of a writer that had just finished
    assert steps_in(folder) == [10]
    save(claimed(folder.path, keep=1), 20)
    assert steps_in(folder) == [20]
    assert (taken.lstat().st_ino, taken.lstat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)


def test_the_user_s_files_outlast_the_checkpoint_that_they_are_in(folder):
    for step in 10, 20:
        save(folder, step)
    own = [
        put(folder.path / "step-00000010/model.safetensors"),
        put(folder.path / "step-00000010/__0_0.distcp"),
        put(folder.path / "step-00000020/config.json"),
    ]
    os.utime(own[1], (2**32, 2**32))  # the clock of files is coarse
    folder.set_aside(folder.path / "step-00000020")
    for step in 30, 40:
        save(folder, step)
    assert steps_in(folder) == [40, 30]
    assert sorted(folder.path.glob("step-000000[12]0/*")) == sorted(own)


def test_links_and_copies_can_be_resumed_from_but_are_left_alone(folder, tmp_path):
    other = claimed(tmp_path / "other")
    save(other, 5)
    (link := folder.path / "step-00000005").symlink_to(other.path / "step-00000005")
    (folder.path / f".partial-{uuid.uuid4().hex}").symlink_to(link)
    save(folder, 10)
    shutil.copytree(folder.path / "step-00000010", folder.path / "step-99999999")
    folder.claim()
    folder.set_aside(link)
    for step in 20, 30, 40:
        save(folder, step)
    assert steps_in(folder) == [40, 30, 10, 5]
    assert len(list(link.iterdir())) == 4


@pytest.mark.parametrize(
    "url", ["nothing://bucket/run", Path("gs://bucket"), "simplecache::s3://b"]
)
def test_a_url_that_cannot_be_used_is_refused(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=r"is a URL|cannot be reached"):
        ft.run(print, 1, checkpoint_dir=url)
    assert not list(tmp_path.iterdir())
    assert local_path("12:30/run") == tmp_path / "12:30/run"
