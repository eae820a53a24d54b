"""These environment variables tell a new proc how to start. Lists have one item on a line.

`_runtime/command.py` sets them, and `_bootstrap.py` reads them.
"""

#: The owner's interpreter, and then its `sys.path`.
PATH_VARIABLE = "MONARCH_PROC_PATH"
#: The modules to preload. It is present only in a template.
PRELOAD_VARIABLE = "MONARCH_PROC_PRELOAD"
#: The fingerprints of the only versions of the user's modules that a template may preload.
CODE_VARIABLE = "MONARCH_PROC_CODE"
#: How many procs share the cores that this one may use.
SHARING_VARIABLE = "MONARCH_PROC_SHARING"
#: The worker's folder, which its procs can import from. It is present only on a worker.
WORKER_VARIABLE = "MONARCH_PROC_WORKER_DIR"
#: The workspace's project, and then its synced folders to import from.
WORKSPACE_VARIABLE = "MONARCH_PROC_WORKSPACE"
