"""A save replaces a checkpoint in place, atomically, and touches no file of the user's."""

import itertools
import os
import shutil
from pathlib import Path

import pytest

from monarch._training.checkpoint.manifest import Manifest, Writer, file_checksum
from monarch._training.checkpoint.staging import CheckpointPath

STORED = Path(__file__).parents[1] / "stored"
NAMES = ["objects.pickle", "__0_0.distcp", "__1_0.distcp"]

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def save_files(path, step, names):
    destination = CheckpointPath(path)
    with destination.stage(0) as partial:
        for name in names:
            (partial / name).write_text(str(step))
        files = {name: file_checksum(partial / name) for name in names}
        destination.commit(partial, Manifest(Writer.PARALLEL, step, 0, {}, files=files))


def is_killed_while_saving(moment, *arguments):
    """Saves in a child, which dies at that one of its calls that change the file system."""
    child = os.fork()
    if child:
        return bool(os.waitpid(child, 0)[1])
    try:
        calls = itertools.count()
        for name in "replace", "unlink", "rmdir", "fsync":
            real = getattr(os, name)
            setattr(
                os, name, lambda *a, real=real: os._exit(1) if next(calls) == moment else real(*a)
            )
        save_files(*arguments)
    finally:
        os._exit(0)


def step_of_whole(path):
    manifest = Manifest.read(path)
    found = {name: file_checksum(manifest.locate(path, name)) for name in manifest.files}
    assert found == manifest.files
    return manifest.step


@pytest.mark.slow
def test_a_kill_at_any_moment_of_a_save_leaves_a_whole_checkpoint_and_the_users_files(tmp_path):
    path = tmp_path / "saved"
    save_files(path, 1, NAMES)
    mine = [path / "mine.distcp", path / ".partial-mine", tmp_path / f".partial-{'a' * 32}"]
    for folder in mine:
        folder.mkdir()
        (folder / "objects.pickle").touch()
    found, inode = set(), path.stat().st_ino
    with CheckpointPath(path).stage(0) as live:
        for moment in itertools.count():
            was_killed = is_killed_while_saving(moment, path, 2, NAMES[:2])
            found.add(step_of_whole(path))
            save_files(path, 1, NAMES)
            ours = (path / name for name in ("monarch.json", *NAMES))
            assert {*path.iterdir()} == {*mine[:2], live, *ours}
            if not was_killed:
                break
    assert found == {1, 2}
    assert path.stat().st_ino == inode  # as a mount point's must stay
    assert all((folder / "objects.pickle").exists() for folder in mine)


@pytest.mark.slow
def test_a_kill_while_a_checkpoint_of_format_1_is_replaced_leaves_one_whole(tmp_path):
    found = set()
    for moment in itertools.count():
        path = shutil.copytree(STORED / "trainer-format-1", tmp_path / str(moment))
        was_killed = is_killed_while_saving(moment, path, 3, NAMES)
        found.add(step_of_whole(path))
        save_files(path, 4, NAMES)
        assert {each.name for each in path.iterdir()} == {"monarch.json", *NAMES}
        if not was_killed:
            break
    assert found == {2, 3}
