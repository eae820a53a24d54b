"""Every proc runs this program. It is started by its path, so that it is found from anywhere.

It sets `sys.path`, which decides where the package comes from, and hands over to `_proc/main.py`.
"""

import gc
import os
import sys

# These repeat `_base/proc_variables.py`, which cannot be imported before `sys.path` is set.
_PATH_VARIABLE = "MONARCH_PROC_PATH"
_WORKER_VARIABLE = "MONARCH_PROC_WORKER_DIR"


def _set_import_path() -> None:
    """Adds the owner's `sys.path` if it has the same interpreter, and a worker's folder."""
    this_folder = os.path.dirname(os.path.realpath(__file__))
    own_path = [entry for entry in sys.path if entry != this_folder]
    interpreter, *owners_path = os.environ.pop(_PATH_VARIABLE, "").split("\n")
    if interpreter != sys.executable:
        owners_path = []
    sys.path[:] = [entry for entry in own_path if entry not in owners_path] + owners_path
    workers_folder = os.environ.get(_WORKER_VARIABLE)
    if workers_folder and workers_folder not in sys.path:
        sys.path.append(workers_folder)


def _main() -> None:
    gc.disable()  # imports make many objects and little garbage; `main` enables it again
    environment = dict(os.environ)
    _set_import_path()

    from monarch._proc.main import main

    main(environment)


if __name__ == "__main__":
    _main()
