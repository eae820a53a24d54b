"""The job's key is loaded or made safely, and a bad one is refused."""

import errno
import os
import re
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from monarch._runtime.network.key import load

TEXT = "0123456789abcdef" * 4


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("MONARCH_KEY_FILE", raising=False)


@pytest.fixture
def save(tmp_path):
    def write(content, mode=0o600):
        path = tmp_path / "saved"
        path.write_bytes(content)
        path.chmod(mode)
        return path

    return write


def test_a_key_depends_on_its_text_and_does_not_show_it():
    key, other = load(TEXT.encode()), load(TEXT[1:].encode())
    assert len(key.secret) == 32 and re.fullmatch("[0-9a-f]{12}", key.fingerprint)
    assert key.secret != other.secret and key.fingerprint != other.fingerprint
    assert key.fingerprint not in key.secret.hex()
    assert repr(key) == f"Key(fingerprint='{key.fingerprint}', origin='private_key')"


def test_all_who_race_to_make_the_default_file_get_one_key(tmp_path):
    barrier = threading.Barrier(16)

    def race(_):
        barrier.wait()
        return load(None)

    with ThreadPoolExecutor(16) as pool:
        (key,) = set(pool.map(race, range(16)))
    (path,) = (tmp_path / ".monarch").iterdir()
    assert key.origin == str(path) and path.name == "key"
    assert re.fullmatch("[0-9a-f]{64}\n", path.read_text())
    assert [stat.S_IMODE(p.stat().st_mode) for p in (path.parent, path)] == [0o700, 0o600]


def test_a_link_that_is_made_but_reports_failure_counts(monkeypatch):
    def link_as_on_nfs(source, target, link=os.link):
        link(source, target)
        raise OSError(errno.EIO, "the reply was lost")

    monkeypatch.setattr(os, "link", link_as_on_nfs)
    assert load(None) == load(None)


def test_the_variable_names_a_file_to_make_but_an_argument_does_not(tmp_path, monkeypatch):
    path = tmp_path / "new" / "key"
    with pytest.raises(FileNotFoundError, match=re.escape(str(path))):
        load(path)
    monkeypatch.setenv("MONARCH_KEY_FILE", "~/new/key")
    assert load(None) == load(path) == load(str(path))
    monkeypatch.setenv("MONARCH_KEY_FILE", str(path / "key"))
    with pytest.raises(OSError, match=r"cannot make the key file.*MONARCH_KEY_FILE"):
        load(None)


@pytest.mark.parametrize("form", ["{}", "{}\n", "\ufeff{}\r\n", "\n {} \t\n\n"])
def test_an_editor_does_not_change_the_key(save, form):
    assert load(save(form.format(TEXT).encode())).secret == load(TEXT.encode()).secret


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b" \n", "is empty"),
        (b"x" * 15 + b"\n", "shorter than 16"),
        (b"x" * 65537, "over 64 KiB"),
        (TEXT.encode("utf-16"), "not plain UTF-8"),
        (TEXT.encode("utf-16-le"), "not plain UTF-8"),
    ],
    ids=["empty", "short", "huge", "utf-16", "utf-16-le"],
)
def test_what_is_no_key_is_refused_with_the_cause(save, content, cause):
    with pytest.raises(ValueError, match=f"private_key .*{cause}"):
        load(content)
    with pytest.raises(ValueError, match=f"saved .*{cause}"):
        load(save(content))


def test_special_files_are_refused_without_hanging(tmp_path):
    with pytest.raises(ValueError, match="over 64 KiB"):
        load("/dev/zero")
    with pytest.raises(IsADirectoryError, match="key file"):
        load(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="is empty"):
        load(tmp_path / "pipe")


def test_a_key_of_the_wrong_type_is_not_quoted():
    for key, error in [(TEXT, ValueError), ([TEXT], TypeError)]:
        with pytest.raises(error, match="bytes") as caught:
            load(key)
        assert TEXT not in str(caught.value)


@pytest.mark.parametrize("mode", [0o644, 0o602, 0o660])
def test_a_file_that_is_open_to_others_is_refused(save, mode):
    path = save(TEXT.encode(), mode)
    with pytest.raises(PermissionError, match=re.escape(f"chmod 600 {path}")):
        load(path)


@pytest.mark.parametrize("mode", [0o400, 0o440])
def test_a_mounted_secret_is_accepted(save, tmp_path, mode):
    (tmp_path / "link").symlink_to(save(TEXT.encode(), mode))
    assert load(tmp_path / "link").secret == load(TEXT.encode()).secret
