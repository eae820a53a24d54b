"""This module encodes, writes, reads and locks the files of saved jobs."""

import contextlib
import fcntl
import os
import pickle
import re
import stat
import threading
import zlib
from collections.abc import Iterator
from typing import Any

from monarch._base.stored_pickles import load_stored

FORMAT_VERSION = 1
_BYTES_MAX = 64 << 20
# A file has the job pickled by reference, and then perhaps by value, for readers that cannot import
# its class. The trailer comes last, so that the file is still a valid pickle. It has the format's
# version, the length of the first pickle, and a CRC.
_TRAILER = re.compile(rb"\nmonarch-job (\d+) (\d+) ([0-9a-f]{8})\n\Z")
_TRAILER_BYTES_MAX = 64

# Each entry is a thread, and the folder and name of a file whose lock it has.
_holders: set[tuple[int, str, str]] = set()


class DamagedJobError(ValueError):
    """A saved job cannot be read. Its allocation may still be running."""


def encode(job: object) -> bytes:
    import cloudpickle

    by_value: bytes = cloudpickle.dumps(job, 5)
    try:
        body = pickle.dumps(job, 5)
    except (pickle.PicklingError, AttributeError):  # its class is a local one
        body = by_value
    first_length = len(body)
    if b"cloudpickle" in by_value and body is not by_value:
        body += by_value
    return body + b"\nmonarch-job %d %d %08x\n" % (FORMAT_VERSION, first_length, zlib.crc32(body))


def decode(data: bytes, origin: str) -> Any:
    def damaged(cause: str) -> DamagedJobError:
        return DamagedJobError(
            f"{origin} {cause}. If its job still runs, end that with the scheduler's own command. "
            "Then remove the file"
        )

    trailer = _TRAILER.search(data, max(len(data) - _TRAILER_BYTES_MAX, 0))
    if not trailer:
        raise damaged("is cut short, or is not a job that monarch-cpp saved")
    if (version := int(trailer[1])) > FORMAT_VERSION:
        raise DamagedJobError(f"{origin} has format {version}, which needs a newer monarch-cpp")
    body = data[: trailer.start()]
    first_length = int(trailer[2])
    if zlib.crc32(body) != int(trailer[3], 16):
        raise damaged("has changed since it was saved")
    try:
        try:
            return load_stored(body)
        except Exception:  # its class cannot be imported here
            return load_stored(body[first_length:] or body)
    except Exception as error:
        raise damaged(f"cannot be loaded here ({error!r})") from error


def read(path: str) -> Any:
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
        status = os.fstat(file.fileno())
        if status.st_uid not in (os.geteuid(), 0) or status.st_mode & stat.S_IWOTH:
            raise PermissionError(
                f"{path} belongs to another user, or others can change it. It is not loaded, "
                "because loading a job runs its code"
            )
        return decode(file.read(_BYTES_MAX) or b"", path)


def write(path: str, data: bytes) -> None:
    """Writes a file atomically, readable by this user alone. It follows a symbolic link."""
    path = os.path.realpath(path)
    folder = os.path.dirname(path)
    os.makedirs(folder, exist_ok=True)
    draft = os.path.join(folder, f".draft-{os.urandom(8).hex()}")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    finally:
        remove(draft)


def remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


@contextlib.contextmanager
def locked(path: str) -> Iterator[None]:
    """Locks a job's file, so that two scripts do not each start a job and save it there."""
    folder, name = os.path.split(os.path.realpath(path))
    os.makedirs(folder, exist_ok=True)
    holder = threading.get_ident(), folder, name
    if holder in _holders:
        yield
        return
    descriptor = os.open(os.path.join(folder, f".{name}.lock"), os.O_RDWR | os.O_CREAT, 0o600)
    try:
        _holders.add(holder)
        with contextlib.suppress(OSError):  # Lustre may be mounted without locks
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        _holders.discard(holder)
        os.close(descriptor)


def aside_path(path: str, apply_id: str) -> str:
    """Returns the file that a running job is moved to when another job takes `path`."""
    return f"{os.path.realpath(path)}.{apply_id[:8]}"


def files_set_aside(path: str) -> list[str]:
    """Lists the files of the jobs that have been moved out of `path`."""
    folder, name = os.path.split(os.path.realpath(path))
    names = os.listdir(folder) if os.path.isdir(folder) else []
    pattern = re.compile(re.escape(name) + r"\.[0-9a-f]{8}")
    return [os.path.join(folder, each) for each in sorted(names) if pattern.fullmatch(each)]
