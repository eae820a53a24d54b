"""A checkpoint's place is a local `Path`, or a `UrlPath` in any storage that fsspec can reach."""

import contextlib
import os
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from monarch._base.errors import UsageError


@dataclass(frozen=True, order=True)
class UrlPath:
    """A `UrlPath` has the methods of a `Path` that checkpoints need. Its errors are `OSError`s."""

    protocol: str
    path: str

    def __str__(self) -> str:
        return f"{self.protocol}://{self.path}"

    def __truediv__(self, name: str) -> "UrlPath":
        return UrlPath(self.protocol, posixpath.normpath(posixpath.join(self.path, name)))

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> "UrlPath":
        return self / ".."

    def exists(self) -> bool:
        with contextlib.suppress(FileNotFoundError), self._storage() as storage:
            storage.info(str(self))
            return True
        return False

    def iterdir(self) -> list["UrlPath"]:
        """Lists nothing if there is no such folder, since a bucket has no empty ones."""
        with contextlib.suppress(FileNotFoundError), self._storage() as storage:
            listed = (each.rstrip("/") for each in storage.ls(str(self), detail=False))
            own = storage._strip_protocol(str(self))
            return [self / posixpath.basename(each) for each in listed if each != own]
        return []

    @contextlib.contextmanager
    def open(self, mode: str) -> Iterator[IO[bytes]]:
        with self._storage() as storage:
            if "w" in mode and "s3" not in storage.protocol:  # s3fs would make a missing bucket
                storage.makedirs(str(self.parent), exist_ok=True)
            with storage.open(str(self), mode) as stream:
                yield stream

    def read_bytes(self) -> bytes:
        with self.open("rb") as stream:
            return stream.read()

    def write_bytes(self, data: bytes) -> None:
        with self.open("wb") as stream:
            stream.write(data)

    def unlink(self) -> None:
        with contextlib.suppress(FileNotFoundError), self._storage() as storage:
            storage.rm_file(str(self))

    def remove_if_empty(self) -> None:
        with contextlib.suppress(OSError), self._storage() as storage:
            storage.rmdir(str(self))

    @contextlib.contextmanager
    def _storage(self) -> Iterator[Any]:
        import fsspec

        try:
            # Other processes write here too.
            yield fsspec.filesystem(self.protocol, use_listings_cache=False)
        except (FileNotFoundError, UsageError):
            raise
        except NotADirectoryError:
            raise FileNotFoundError(str(self)) from None
        except Exception as error:  # each client has its own classes
            raise OSError(f"{self}: {error}") from error


Location = Path | UrlPath


@contextlib.contextmanager
def naming_file(file: Location) -> Iterator[None]:
    """Adds the file to an error that has none, such as that of a write to a full disk."""
    try:
        yield
    except OSError as error:
        if error.errno and error.filename is None:
            error.filename = str(file)
        raise


def location_of(given: "str | os.PathLike[str] | UrlPath") -> Location:
    """Returns the absolute form of a folder or a URL that the user has given for checkpoints."""
    if isinstance(given, UrlPath):
        return given
    text = os.fsdecode(given)
    url = re.fullmatch(r"([A-Za-z][A-Za-z0-9+.-]*)://(.+)", text)
    if not url:
        return local_path(text)
    protocol, path = url[1].lower(), posixpath.normpath(url[2])
    if protocol == "file":
        return local_path(path)
    if protocol == "memory":
        raise UsageError(f"{text} would be in one process's memory, and end with it")
    import fsspec

    try:
        fsspec.get_filesystem_class(protocol)
    except (ImportError, ValueError) as error:
        raise UsageError(f"{text} cannot be reached: {error}") from None
    return UrlPath(protocol, path)


def local_path(path: str | os.PathLike[str]) -> Path:
    """Returns the absolute form of a path that the user has given. A URL is refused."""
    text = os.fsdecode(path)
    # A `Path` has made one slash out of a URL's two.
    if "://" in text or re.match(r"[A-Za-z][A-Za-z0-9+.:-]*:/", text):
        raise UsageError(
            f"{text} is a URL, but this needs a folder of the file system. Only checkpoints can be "
            'at a URL, which is then a string such as "s3://bucket/run"'
        )
    return Path(os.path.abspath(os.path.expanduser(text)))
