"""This module describes which folders `sync_workspace` copies to the hosts."""

import os
import posixpath
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

__all__ = ["Workspace"]

_Path = str | os.PathLike[str]


class Workspace:
    """A workspace is a set of local folders, each with its place under a host's `$WORKSPACE_DIR`.

    If `dirs` is a list, each folder keeps its own name. `exclude` takes shell patterns, for a
    file's or folder's name, or for its path inside one of `dirs`.
    """

    def __init__(
        self,
        dirs: Mapping[str, str] | Mapping[Path, str] | Iterable[_Path] | None = None,
        env: None = None,
        *,
        exclude: Iterable[str] = (),
    ) -> None:
        if env is not None:
            raise NotImplementedError("an environment cannot be synced: install it on each host")
        for name, value in ("dirs", dirs), ("exclude", exclude):
            if isinstance(value, str | os.PathLike):
                raise TypeError(f"{name} takes a list, such as [{os.fspath(value)!r}]")
        self.env = None
        self.exclude = [re.sub(r"^\.?/+", "", pattern) for pattern in exclude]
        self.dirs: dict[Path, str] = {}
        for given in dirs or ():
            local = Path(os.path.abspath(os.path.expanduser(given)))
            place = dirs[given] if isinstance(dirs, Mapping) else local.name  # type: ignore[index]
            place = _checked(os.fspath(place))
            if place in self.dirs.values():
                raise ValueError(f"two folders would be copied to {place!r}: give each its own")
            self.dirs[local] = place
            # A pattern may also begin with the folder's own name or path.
            outside = re.compile(f"^({re.escape(str(local)[1:])}|{re.escape(local.name)})/")
            self.exclude += [
                outside.sub("", each)
                for each in self.exclude
                if outside.match(each) and not (local / each).exists()
            ]

    def __repr__(self) -> str:
        return f"Workspace(dirs={self.dirs}, exclude={self.exclude})"


def _checked(place: str) -> str:
    normal = posixpath.normpath(place)
    if normal.partition("/")[0] in ("", "..") or "\n" in normal or "\0" in normal:
        raise ValueError(f"{place!r} is not a relative path inside $WORKSPACE_DIR, on one line")
    return "" if normal == "." else normal
