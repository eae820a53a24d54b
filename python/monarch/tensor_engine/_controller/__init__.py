"""This package runs in the script, and turns its torch code into instructions for the workers.

Each module imports only from those before it:

- `issue_lock`, `instruction_queue`, `engine` and `coalescing` batch instructions and send them.
- `proxy` has the base class of tensors, and `tasks` issues a Python function on them.
- `streams`, `placement`, `constants`, `fetch` and `process_groups` are built from tasks.
- `shape_inference` and `dispatch` issue torch's operators.
- `mesh`, `communication` and `tensor` have the public classes, with methods that use all of these.
- `remote`, `random` and `endpoint_calls` run users' code on the procs.
"""
