"""This module makes restarted ranks run the code that the run began with, despite later edits.

It is also the program that such a rank runs: `-m` this module, the file with the original sources,
and then what would have followed `python`.
"""

import os
import pickle
import runpy
import sys
import time

from monarch._base import pinned_sources
from monarch._base.source_snapshot import SourceSnapshot
from monarch._launch.console import say
from monarch._launch.script import SOURCE_BYTES_MAX, first_folder
from monarch._torchrun.errors import LaunchError
from monarch._torchrun.options import LaunchOptions

_DIGESTS_MAX = 2000  # so that they fit in a message


class OriginalCode:
    """This is a snapshot of the user's source files, taken when the launcher starts."""

    def __init__(self, options: LaunchOptions, scratch: str) -> None:
        self._file = os.path.join(scratch, "original-code")
        self._can_be_restored = options.is_python and "PYTHON_EXEC" not in os.environ
        self._snapshot = SourceSnapshot()
        self._began = time.time()
        if options.max_restarts or options.rendezvous.nodes_max > 1:  # node 0 counts the restarts
            self._read_files(options)

    def _read_files(self, options: LaunchOptions) -> None:
        named = [] if options.is_module else [options.program]
        if self._can_be_restored:
            folder = first_folder(options.is_module, options.program)
            self._snapshot = SourceSnapshot.of([folder, *sys.path[1:]])
        else:  # only its command says what it runs
            named += [word for word in options.arguments if word.endswith(".py")]
        for path in filter(os.path.isfile, map(os.path.abspath, named)):
            if os.path.getsize(path) > SOURCE_BYTES_MAX:
                continue
            if source := pinned_sources.read(path):
                self._snapshot.sources[path] = source

    def digests(self) -> dict[str, str]:
        """Returns each file's digest by path, to compare with those of a node that joins later."""
        sources = self._snapshot.sources
        return {
            path: pinned_sources.digest(sources[path])[:12] for path in list(sources)[:_DIGESTS_MAX]
        }

    def interpreter_arguments(self) -> list[str]:
        """Returns what goes before the script in the next round: nothing, if no file changed."""
        edited = self._snapshot.edited()
        if edited.sources:
            self._announce(*edited.sources)
        elif not (self._snapshot.sources and self._can_be_restored and self._has_new_packages()):
            return []
        with open(self._file, "wb") as file:
            pickle.dump((edited.sources, edited.paths, self._began), file)
        return ["-m", __name__, self._file]

    def _has_new_packages(self) -> bool:
        """Tells whether any package was installed since the start, used by the ranks or not."""
        folders = (each for each in sys.path if not pinned_sources.is_users(each + os.sep))
        return any(os.stat(each).st_mtime > self._began for each in filter(os.path.isdir, folders))

    def _announce(self, first: str, *others: str) -> None:
        files = f"{first} and {len(others)} more have" if others else f"{first} has"
        if not self._can_be_restored:
            raise LaunchError(
                f"{files} changed since the run began, and with --no-python or PYTHON_EXEC the "
                "ranks cannot run it as it was: start a new run"
            )
        say(f"{files} changed, but the ranks run the code that the run began with")


def _run_rank(sources_file: str, first: str, *rest: str) -> None:
    with open(sources_file, "rb") as file:
        sources, paths, began = pickle.load(file)
    pinned_sources.pin(sources, paths)
    pinned_sources.refuse_installed_since(began)
    is_module = first == "-m"
    sys.argv = [*rest] if is_module else [first, *rest]
    sys.path[0] = first_folder(is_module, first)
    if is_module:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        pinned_sources.run_script(first)


if __name__ == "__main__":
    _run_rank(*sys.argv[1:])
