"""The warm template: an interpreter with its imports done, which forks procs for the host agent."""

import contextlib
import gc
import importlib
import importlib.util
import os
import sys
import threading
import traceback
from importlib.machinery import ModuleSpec
from typing import TYPE_CHECKING

from monarch import _bootstrap, _native
from monarch._base import pinned_sources
from monarch._runtime.code import workspace

if TYPE_CHECKING:
    from monarch._base.source_snapshot import SourceSnapshot

# What a library loads only when it is first used, and every proc would otherwise load again.
_LAZY_PARTS = {"torch": ["torch._dynamo", "torch.distributed.fsdp"]}
# Many modules call `torch.cuda.is_available()` on import. Without this, that initialises CUDA.
_ASK_NVML = "PYTORCH_NVML_BASED_CUDA_CHECK"


def serve(preload: list[str], code: str | None, environment: dict[str, str]) -> int:
    """Returns only in a new proc, with the descriptor that leads to its agent.

    With `code`, which is from `fingerprints`, it preloads no other version of the user's modules.
    """
    os.environ.setdefault(_ASK_NVML, "1")
    seeds = None
    if preload or "numpy" in sys.modules:  # without these, the first procs start sooner
        from monarch._base.seeds import Seeds

        seeds = Seeds()
        importlib.import_module("monarch._proc.pinned_code")
    with seeds.watching() if seeds else contextlib.nullcontext():
        error = _import_all(preload) if code is None else _import_known(preload, code, environment)
    if _ASK_NVML not in environment:
        os.environ.pop(_ASK_NVML, None)
    sys.stdout.flush()
    files = list(imported_files().values())
    stamps: list[object] | None = _stamps(files)
    gc.freeze()  # the collector would otherwise copy every page that the forks share
    while requests := _native.await_fork_requests():
        if _stamps(files) != stamps:
            os.execve(sys.executable, sys.orig_argv, environment)
        for _ in range(requests):
            control, out, err = _native.take_fork_request()
            if error:
                _native.report_fork(0, os.fsencode(error))
                stamps = None  # by the next request, the cause may have been put right
            elif _fork():
                _become_fresh(out, err)
                if seeds:
                    seeds.set_after_fork()
                return control
            for fd in (control, out, err):
                os.close(fd)
    os._exit(0)


class _UnknownCode(BaseException):
    pass


def fingerprints(snapshot: "SourceSnapshot") -> str:
    return " ".join(_fingerprint(name, snapshot.sources[at]) for name, at in snapshot.paths.items())


def _fingerprint(name: str, source: bytes | None) -> str:
    """Without a `source`, the start of every fingerprint of that module."""
    start = pinned_sources.digest(os.fsencode(name))[:8] + ":"
    return start if source is None else start + pinned_sources.digest(source)[:12]


def _import_known(modules: list[str], code: str, environment: dict[str, str]) -> str | None:
    """Stops at the first module that needs unknown code. The procs then import the rest."""
    known, has_run_own_code = set(code.split()), False

    def check(name: str, path: str, source: bytes | None) -> bytes | None:
        nonlocal has_run_own_code
        if _fingerprint(name, source) not in known:
            raise _UnknownCode
        has_run_own_code = True
        return source

    pinned_sources.intercept(check, {})
    try:
        return _import_all(modules, code)
    except _UnknownCode:
        if has_run_own_code:  # a module is half run, and that cannot be undone
            os.execve(sys.executable, sys.orig_argv, environment | {_bootstrap.CODE_VARIABLE: ""})
        return None
    finally:
        pinned_sources.stop_intercepting()


def top_level_spec(module: str) -> ModuleSpec | None:
    """Imports nothing."""
    try:
        return importlib.util.find_spec(module.partition(".")[0])
    except (ImportError, ValueError):
        return None


def is_installed(module: str) -> bool:
    spec = top_level_spec(module)
    return bool(
        spec and spec.origin and not (spec.has_location and pinned_sources.is_users(spec.origin))
    )


def _import_all(modules: list[str], code: str | None = None) -> str | None:
    """Returns what makes this template unfit, if anything does."""
    for module in modules:
        try:
            for name in [module, *_LAZY_PARTS.get(module, [])]:
                importlib.import_module(name)
        except _UnknownCode:
            raise
        except BaseException as error:
            if isinstance(error, ModuleNotFoundError) and _was_removed(error.name, code):
                raise _UnknownCode from None
            return (
                f"preloading {module} raised {traceback.format_exception_only(error)[-1].strip()}"
            )
        if threading.active_count() > 1 or _has_initialised_a_gpu():
            return (
                f"importing {module} starts a thread or initialises a GPU, which a fork would not "
                "survive: leave it out of preload"
            )
    return None


def _was_removed(module: str | None, code: str | None) -> bool:
    return code is not None and (not code or _fingerprint(module or "", None) in code)


def _has_initialised_a_gpu() -> bool:
    """Torch knows only of its own contexts, but any library can start the driver."""
    import ctypes

    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        return True
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0)


def imported_files() -> dict[str, str]:
    """By the name of the module."""
    # Not getattr: some modules answer any name, or warn.
    files = {
        name: getattr(module, "__dict__", {}).get("__file__")
        for name, module in list(sys.modules.items())
    }
    return {name: file for name, file in files.items() if isinstance(file, str)}


def _stamps(files: list[str]) -> list[object]:
    stamps: list[object] = [_synced_rivals()]
    for file in files:
        try:
            status = os.stat(file)
            stamps.append((status.st_ctime_ns, status.st_size, status.st_ino))
        except OSError:
            stamps.append(None)
    return stamps


def _synced_rivals() -> list[str]:
    """A newly synced module takes the place of one that was imported from elsewhere."""
    names: list[str] = []
    for folder in workspace.folders():
        with contextlib.suppress(OSError):
            names += (name for name in os.listdir(folder) if name.partition(".")[0] in sys.modules)
    return sorted(names)


def _fork() -> bool:
    """True in the proc. It is forked twice, so that the agent adopts it and sees it end."""
    middle = os.fork()
    if middle != 0:
        if os.waitpid(middle, 0)[1] != 0:
            os._exit(1)
        return False
    try:
        if (pid := os.fork()) == 0:
            return True
        _native.report_fork(pid, b"")
    except OSError as error:
        _native.report_fork(0, f"fork failed: {error}".encode())
    os._exit(0)


def _become_fresh(out: int, err: int) -> None:
    for fd, standard in ((out, 1), (err, 2)):
        os.dup2(fd, standard)
        os.close(fd)
    os.close(_native.CONTROL_FD)
    os.setsid()
    importlib.invalidate_caches()
