"""The program that a proc runs. It is started by its path, so that it is found from anywhere."""

import gc
import os
import sys

# Set by `monarch._runtime.command`. Each holds one item on a line.
PATH_VARIABLE = "MONARCH_PROC_PATH"  # the owner's interpreter, then its sys.path
PRELOAD_VARIABLE = "MONARCH_PROC_PRELOAD"  # present if this is a template
CODE_VARIABLE = "MONARCH_PROC_CODE"  # the only versions of the user's modules that it may preload
SHARING_VARIABLE = "MONARCH_PROC_SHARING"  # how many procs share the cores that it may use
WORKER_VARIABLE = "MONARCH_PROC_WORKER_DIR"  # present on a worker, whose folder is importable
WORKSPACE_VARIABLE = "MONARCH_PROC_WORKSPACE"  # the project, then its synced folders to import from


def main() -> None:
    gc.disable()  # imports make many objects and little garbage
    environment = dict(os.environ)
    own_path = [entry for entry in sys.path if entry != os.path.dirname(os.path.realpath(__file__))]
    interpreter, *owners_path = os.environ.pop(PATH_VARIABLE, "").split("\n")
    if interpreter != sys.executable:
        owners_path = []
    sys.path[:] = [entry for entry in own_path if entry not in owners_path] + owners_path
    if (folder := os.environ.get(WORKER_VARIABLE)) and folder not in sys.path:
        sys.path.append(folder)
    preload = os.environ.pop(PRELOAD_VARIABLE, None)

    from monarch import _native
    from monarch._base import cpu_threads
    from monarch._proc import main as _main
    from monarch._proc import template
    from monarch._runtime.code import workspace

    if os.environ.pop(_native.CONTROL_VARIABLE, None) is None:
        sys.exit("this program is started by spawn_procs, not by hand")
    if WORKSPACE_VARIABLE in os.environ:  # after our own imports, which it must not displace
        workspace.adopt()
    cpu_threads.share_cores(int(os.environ.pop(SHARING_VARIABLE, 1)))
    code = os.environ.pop(CODE_VARIABLE, None)
    control = _native.CONTROL_FD
    if preload is not None:
        control = template.serve(preload.split(), code, environment)
    gc.enable()
    _main.run(control)


if __name__ == "__main__":
    main()
