"""This module holds what the two fork templates share.

A template is a process that imports heavy modules once, and then forks processes that must not
differ from freshly started ones. `_proc/template.py` forks procs for the host agent, and
`_launch/_programs/sitecustomize.py` forks the ranks of `monarch run`. The latter loads this file by
its path, so it may import only the standard library.
"""

import contextlib
import gc
import importlib
import os
import sys
import threading
from collections.abc import Iterator, Sequence

_NVML_CHECK_VARIABLE = "PYTORCH_NVML_BASED_CUDA_CHECK"
#: The time of a file's last change, its size and its inode, or None if it is missing.
_FileStamp = tuple[int, int, int] | None


class TemplateState:
    """This is what a template must know about its imports in order to fork from them."""

    def __init__(self) -> None:
        self._default_authkey = _authkey()
        self._stamps: dict[str, _FileStamp] = {}

    @contextlib.contextmanager
    def preloading(self, modules: Sequence[str]) -> Iterator[None]:
        """Surrounds the imports of `modules`, and prepares for forks when they are done."""
        if modules:  # so that a key which one of them sets can be told from the random default
            importlib.import_module("multiprocessing")
            self._default_authkey = _authkey()
        # Many modules call `torch.cuda.is_available()` on import, which would initialise CUDA.
        was_set = _NVML_CHECK_VARIABLE in os.environ
        os.environ.setdefault(_NVML_CHECK_VARIABLE, "1")
        yield
        if not was_set:
            os.environ.pop(_NVML_CHECK_VARIABLE, None)
        sys.stdout.flush()  # or every fork would write what is buffered
        self._stamps = {path: _stamp(path) for path in imported_files().values()}
        gc.freeze()  # the collector would otherwise copy every page that the forks share

    def has_changed_files(self) -> bool:
        """Tells whether a fresh process would import other code than this template has."""
        return any(_stamp(path) != stamp for path, stamp in self._stamps.items())

    def reset_after_fork(self) -> None:
        """Renews, in a fork, what the standard library sets up once for each process."""
        importlib.invalidate_caches()
        vars(threading.main_thread())["_native_id"] = threading.get_native_id()
        if self._default_authkey is not None and _authkey() == self._default_authkey:
            sys.modules["multiprocessing"].current_process().authkey = os.urandom(32)


def can_fork() -> bool:
    """Returns False if this process has a thread or a GPU context, which a fork would lose."""
    return threading.active_count() == 1 and not _has_initialised_a_gpu()


def imported_files() -> dict[str, str]:
    """Returns the file of each imported module that has one, by the module's name."""
    # This avoids getattr, because some modules answer any name, or warn.
    files = {
        name: getattr(module, "__dict__", {}).get("__file__")
        for name, module in list(sys.modules.items())
    }
    return {name: file for name, file in files.items() if isinstance(file, str)}


def redirect(standard: int, descriptor: int) -> None:
    """Makes `descriptor` the standard stream of that number, and closes the original."""
    os.dup2(descriptor, standard)
    os.close(descriptor)


def _authkey() -> bytes | None:
    multiprocessing = sys.modules.get("multiprocessing")
    return bytes(multiprocessing.current_process().authkey) if multiprocessing else None


def _stamp(path: str) -> _FileStamp:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ctime_ns, status.st_size, status.st_ino


def _has_initialised_a_gpu() -> bool:
    """Asks the driver too, since any library can start it, and torch knows only of its own use."""
    import ctypes

    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        return True
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0)
