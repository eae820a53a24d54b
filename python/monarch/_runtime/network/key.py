"""This module loads or makes the secret key that a controller and its workers share."""

import hashlib
import os
import shlex
import stat
import tempfile
from dataclasses import dataclass, field

from monarch import _native

_DEFAULT_FILE = "~/.monarch/key"
_CHARACTERS_MIN = 16
_BYTES_MAX = 64 << 10
# Group-read is allowed, because Kubernetes gives a Secret to a pod's user that way.
_FORBIDDEN_MODES = stat.S_IWGRP | stat.S_IROTH | stat.S_IWOTH
_ADVICE = "`openssl rand -hex 32` prints a good key"


@dataclass(frozen=True)
class Key:
    """A key is derived from a text, and secures every link between hosts."""

    secret: bytes = field(repr=False)  # 32 bytes
    fingerprint: str  # public
    origin: str  # where the user would find it


def load(private_key: bytes | str | os.PathLike[str] | None) -> Key:
    """Returns the key with this text (bytes), or in this file, or else in `MONARCH_KEY_FILE`.

    Only the last is made if it is missing. Raises `OSError` for a file that cannot be used, and
    `ValueError` for a text that is no key.
    """
    if isinstance(private_key, bytes):
        return derive(_text(private_key, "private_key"), "private_key")
    if private_key is None:
        path = default_path()
        if not os.path.lexists(path):
            _create(path)
    elif isinstance(private_key, str | os.PathLike):
        name = os.fsdecode(private_key)
        path = _absolute(name)
        is_path = not isinstance(private_key, str) or name.startswith(("/", "~", "."))
        if not (is_path or os.path.exists(path)):
            # The usual message would quote the name, which may be the key itself.
            raise ValueError(
                "a private_key that is a str names a file, and there is no such file: "
                "give a key's text as bytes"
            )
    else:
        raise TypeError(f"private_key takes bytes or a path, not {type(private_key).__name__}")
    return derive(_read(path), path)


def default_path() -> str:
    return _absolute(os.environ.get("MONARCH_KEY_FILE") or _DEFAULT_FILE)


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


def derive(text: bytes, origin: str) -> Key:
    secret = hashlib.sha256(b"monarch key\0" + text).digest()
    fingerprint = hashlib.sha256(b"monarch fingerprint\0" + secret).hexdigest()[:12]
    return Key(secret, fingerprint, origin)


def native_key(key: Key) -> _native.Key:
    return _native.Key(key.secret, key.fingerprint, os.fsencode(key.origin))


def _create(path: str) -> None:
    """Makes a key file. Of several processes that do so at once, none sees a partial file."""
    folder = os.path.dirname(path)
    try:
        os.makedirs(folder, mode=0o700, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=folder, prefix=".key") as draft:
            print(os.urandom(32).hex(), file=draft, flush=True)
            os.fsync(draft.fileno())
            os.link(draft.name, path)
    except OSError as error:
        if not os.path.lexists(path):  # on NFS, even the winner's link may report a failure
            raise OSError(
                error.errno,
                f"cannot make the key file {path}: {error.strerror}. "
                "Set MONARCH_KEY_FILE to another path",
            ) from None


def _read(path: str) -> bytes:
    try:
        with open(path, "rb", opener=_open_without_waiting) as file:
            mode = stat.S_IMODE(os.fstat(file.fileno()).st_mode)
            content = file.read(_BYTES_MAX + 1)
    except OSError as error:
        raise OSError(error.errno, f"cannot read the key file {path}: {error.strerror}") from None
    text = _text(content, f"the key file {path}")
    if mode & _FORBIDDEN_MODES:
        raise PermissionError(
            f"other users can read or change the key file {path} (mode {mode:04o}). "
            f"Run `chmod 600 {shlex.quote(path)}`, or mount a Secret with defaultMode 0400"
        )
    return text


def _open_without_waiting(path: str, flags: int) -> int:
    """Opens a file so that a named pipe without a writer reads as empty, and does not hang."""
    descriptor = os.open(path, flags | os.O_NONBLOCK)
    os.set_blocking(descriptor, True)
    return descriptor


def _text(content: bytes, what: str) -> bytes:
    """Returns `content` without what an editor may change: a byte order mark and white space."""
    if len(content) > _BYTES_MAX:
        raise ValueError(f"{what} is over {_BYTES_MAX >> 10} KiB, too large for a key; {_ADVICE}")
    try:
        text = " ".join(content.decode("utf-8-sig").split())
    except UnicodeDecodeError:
        text = None
    if text is None or not text.isprintable():
        raise ValueError(f"{what} is not plain UTF-8 text. Save it as that; {_ADVICE}")
    if len(text) < _CHARACTERS_MIN:
        cause = f"is shorter than {_CHARACTERS_MIN} characters" if text else "is empty"
        raise ValueError(f"{what} {cause}; {_ADVICE}")
    return text.encode()
