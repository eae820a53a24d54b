"""This is the main thread of a proc, from its first import of the package until it exits."""

import atexit
import faulthandler
import gc
import importlib
import os
import pickle
import sys
import time
from typing import Any

import monarch.actor  # noqa: F401 - a template imports it once for all its procs
from monarch import _native
from monarch._base import cpu_threads, proc_variables
from monarch._proc import multiprocessing_support, template
from monarch._runtime import main_thread, output, preemption
from monarch._runtime.callbacks import run_to_completion
from monarch._runtime.code import workspace
from monarch._runtime.errors import ActorError
from monarch._runtime.execution.root import RootRunner
from monarch._runtime.proc_setup import ProcSetup
from monarch._runtime.process import Process
from monarch._settings import store

# An actor's thread ends moments after its last message, unless the actor was abandoned.
_THREAD_TIMEOUT_S = 1.0


def main(environment: dict[str, str]) -> None:
    """Runs a proc, or first a template that forks it. `environment` is what the program got."""
    if os.environ.pop(_native.CONTROL_VARIABLE, None) is None:
        sys.exit("this program is started by spawn_procs, not by hand")
    # This comes after our own imports, which the workspace's modules must not displace.
    if proc_variables.WORKSPACE_VARIABLE in os.environ:
        workspace.add_to_import_path()
    cpu_threads.share_cores(int(os.environ.pop(proc_variables.SHARING_VARIABLE, 1)))
    preload = os.environ.pop(proc_variables.PRELOAD_VARIABLE, None)
    code = os.environ.pop(proc_variables.CODE_VARIABLE, None)
    control = _native.CONTROL_FD
    if preload is not None:
        control = template.serve(preload.split(), code, environment)
    gc.enable()
    _run_proc(control)


def _run_proc(control: int) -> None:
    """Returns when the proc has been stopped and the interpreter can exit."""
    runtime, pickled_setup = _native.Runtime.join(control)
    faulthandler.enable(runtime.crash_descriptor())
    setup: ProcSetup = pickle.loads(pickled_setup)
    if not setup.environment:  # a proc on a worker passes on the worker's environment
        setup.environment = cpu_threads.users_environment()
    cpu_threads.share_cores(setup.sharing_cores)
    store.inherit(setup.config)
    output.prepare_proc_streams()
    multiprocessing_support.prepare(os.fsdecode(runtime.scratch_directory()))
    if "SLURM_JOB_ID" in os.environ:
        preemption.catch_signals()
    main_thread.prepare()
    sys.breakpointhook = _breakpoint_hook

    proc = Process(runtime, setup)
    root = RootRunner(proc)
    root.start()
    proc.startup.finish(_bootstrap(proc))
    main_thread.serve(runtime.closed(), _exit_without_finalizing)

    deadline = time.monotonic() + (0 if runtime.any_abandoned() else _THREAD_TIMEOUT_S)
    for thread in list(root.actor_threads):
        thread.join(max(0, deadline - time.monotonic()))
    if root.actor_threads:
        _exit_without_finalizing()


def _breakpoint_hook(*args: Any, **kwargs: Any) -> Any:
    if os.environ.get("PYTHONBREAKPOINT"):  # it names another debugger, or with 0, none
        return sys.__breakpointhook__(*args, **kwargs)
    from monarch._inspection.proc.debugger import pause

    return pause(sys._getframe(1))


def _bootstrap(proc: Process) -> ActorError | None:
    """Loads the user's code and calls their `bootstrap`. Returns the error, if there is one."""
    setup = proc.setup
    try:
        pinned_code = None
        if setup.code:  # most procs start sooner without these imports
            from monarch._proc.pinned_code import PinnedCode

            pinned_code = PinnedCode(setup.code, proc)
        workspace.catch_up(setup.syncs)
        for module in setup.preload:  # a template may have imported it already
            importlib.import_module(module)
        if pinned_code:
            pinned_code.finish_starting()
        if setup.bootstrap:
            bootstrap = setup.bootstrap.open()
            run_to_completion(bootstrap())
    except Exception as error:
        return ActorError(error, f"The bootstrap of {setup.name} failed.")
    return None


def _exit_without_finalizing() -> None:
    """Finalising the interpreter under a running actor could crash it, or wait for ever."""
    try:
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(0)
