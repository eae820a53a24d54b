"""This module is the template: an interpreter with its imports done, which forks procs.

The host agent asks it for each fork. `_base/fork.py` has what it shares with `monarch run`'s.
"""

import contextlib
import importlib
import os
import sys
import traceback
from typing import NoReturn

from monarch import _native
from monarch._base import fork, pinned_sources
from monarch._base.proc_variables import CODE_VARIABLE
from monarch._runtime.code import workspace
from monarch._torch.dynamo import DYNAMO_MODULE

# A library loads these only when it is first used, so every proc would otherwise load them again.
_LAZY_PARTS = {"torch": [DYNAMO_MODULE, "torch.distributed.fsdp"]}


class _UnknownCode(BaseException):
    """An import needs a version of the user's code that the mesh was not started with."""


def serve(preload: list[str], code: str | None, environment: dict[str, str]) -> int:
    """Serves fork requests. It returns only in a new proc, with the descriptor of its agent.

    `code` lists fingerprints, and no other version of the user's modules is preloaded. If the
    template goes out of date, it starts itself again with `environment`.
    """
    seeds = None
    if preload or "numpy" in sys.modules:  # without these imports, the first procs start sooner
        from monarch._base.seeds import Seeds

        seeds = Seeds()
        importlib.import_module("monarch._proc.pinned_code")
    state = fork.TemplateState()
    with state.preloading(preload), seeds.watching() if seeds else contextlib.nullcontext():
        error = _import_all(preload) if code is None else _import_known(preload, code, environment)
    shadowing = _shadowing_modules()
    has_reported_error = False
    while request_count := _native.await_fork_requests():
        # The cause of an error may have been put right since it was reported.
        if has_reported_error or state.has_changed_files() or _shadowing_modules() != shadowing:
            _start_again(environment)
        for _ in range(request_count):
            control, stdout, stderr = _native.take_fork_request()
            if error:
                _native.report_fork(0, os.fsencode(error))
                has_reported_error = True
            elif _fork():
                fork.redirect(1, stdout)
                fork.redirect(2, stderr)
                os.close(_native.CONTROL_FD)
                os.setsid()
                state.reset_after_fork()
                if seeds:
                    seeds.set_after_fork()
                return control
            for descriptor in control, stdout, stderr:
                os.close(descriptor)
    os._exit(0)


def _start_again(environment: dict[str, str]) -> NoReturn:
    os.execve(sys.executable, sys.orig_argv, environment)


def _import_known(modules: list[str], code: str, environment: dict[str, str]) -> str | None:
    """Imports up to the first module that needs unknown code. The procs then import the rest."""
    known = set(code.split())
    has_run_users_code = False

    def check(name: str, path: str, source: bytes | None) -> bytes | None:
        nonlocal has_run_users_code
        if pinned_sources.fingerprint(name, source) not in known:
            raise _UnknownCode
        has_run_users_code = True
        return source

    pinned_sources.intercept(check, {})
    try:
        return _import_all(modules, code)
    except _UnknownCode:
        if has_run_users_code:  # a module is half run, and that cannot be undone
            _start_again(environment | {CODE_VARIABLE: ""})
        return None
    finally:
        pinned_sources.stop_intercepting()


def _import_all(modules: list[str], code: str | None = None) -> str | None:
    """Returns the reason why this template cannot be used, if there is one."""
    for module in modules:
        try:
            for name in [module, *_LAZY_PARTS.get(module, [])]:
                importlib.import_module(name)
        except _UnknownCode:
            raise
        except BaseException as error:
            if isinstance(error, ModuleNotFoundError) and _was_removed(error.name, code):
                raise _UnknownCode from None
            summary = traceback.format_exception_only(error)[-1].strip()
            return f"preloading {module} raised {summary}"
        if not fork.can_fork():
            return (
                f"importing {module} starts a thread or initialises a GPU, which a fork would not "
                "survive: leave it out of preload"
            )
    return None


def _was_removed(module: str | None, code: str | None) -> bool:
    """Tells whether a missing module may have existed when the mesh was started."""
    if code is None:
        return False
    return not code or pinned_sources.fingerprint(module or "", None) in code


def _shadowing_modules() -> list[str]:
    """Lists the synced files that have the name of an imported module, and so may replace it."""
    names: list[str] = []
    for folder in workspace.folders():
        with contextlib.suppress(OSError):
            names += (name for name in os.listdir(folder) if name.partition(".")[0] in sys.modules)
    return sorted(names)


def _fork() -> bool:
    """Returns True in the proc. It forks twice, so that the agent adopts the proc."""
    middle = os.fork()
    if middle != 0:
        if os.waitpid(middle, 0)[1] != 0:
            os._exit(1)
        return False
    try:
        pid = os.fork()
        if pid == 0:
            return True
        _native.report_fork(pid, b"")
    except OSError as error:
        _native.report_fork(0, f"fork failed: {error}".encode())
    os._exit(0)
