"""The main thread of a proc."""

import atexit
import faulthandler
import importlib
import os
import pickle
import sys
import time
from typing import Any

from monarch._base import cpu_threads
from monarch._native import Runtime
from monarch._proc import multiprocessing_support
from monarch._runtime import main_thread, output, preemption
from monarch._runtime import process as _process
from monarch._runtime.callbacks import completed
from monarch._runtime.code import workspace
from monarch._runtime.errors import ActorError
from monarch._settings import store

# An actor's thread ends moments after its last message, unless the actor was abandoned.
_THREAD_TIMEOUT_S = 1.0


def run(control: int) -> None:
    """Returns when the proc has been stopped and the interpreter can exit."""
    runtime, encoded = Runtime.join(control)
    faulthandler.enable(runtime.crash_descriptor())
    setup: _process.Setup = pickle.loads(encoded)
    setup.environment = setup.environment or cpu_threads.users_environment()  # on a worker
    cpu_threads.share_cores(setup.sharing_cores)
    store.adopt(setup.config)
    output.prepare_proc_streams()
    multiprocessing_support.prepare(os.fsdecode(runtime.scratch_directory()))

    if "SLURM_JOB_ID" in os.environ:
        preemption.catch_signals()
    main_thread.prepare()
    sys.breakpointhook = _break
    process = _process.Process(runtime, setup)
    process.start()
    root = process.root
    root.bootstrapped(_bootstrap(process))
    main_thread.serve(runtime.closed(), _exit_around_running_code)

    deadline = time.monotonic() + (0 if runtime.any_abandoned() else _THREAD_TIMEOUT_S)
    for thread in list(root.actor_threads):
        thread.join(max(0, deadline - time.monotonic()))
    if root.actor_threads:
        _exit_around_running_code()


def _break(*args: Any, **kwargs: Any) -> Any:
    if os.environ.get("PYTHONBREAKPOINT"):  # another debugger, or with 0, none
        return sys.__breakpointhook__(*args, **kwargs)
    from monarch._inspection.proc.debugger import pause

    return pause(sys._getframe(1))


def _bootstrap(process: _process.Process) -> ActorError | None:
    setup = process.setup
    try:
        code = None
        if setup.code:  # most procs start sooner without these imports
            from monarch._proc.pinned_code import ProcCode

            code = ProcCode(setup.code, process)
        workspace.catch_up(setup.copies)
        for name in setup.preload:  # unless a template has
            importlib.import_module(name)
        if code:
            code.finish_starting()
        if setup.bootstrap:
            completed(setup.bootstrap.open()())
    except Exception as error:
        return ActorError(error, f"The bootstrap of {setup.name} failed.")
    return None


def _exit_around_running_code() -> None:
    """Finalising the interpreter under a running actor could crash it, or wait for ever."""
    try:
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(0)
