"""This module opens the pickles in users' checkpoints and saved jobs.

A pickle names each class and function by the module that defined it, which is mostly a private one.
So a name that has moved, and that a stored file can hold, needs a line in one of these tables.
"""

import io
import pickle
from typing import Any

# Each line has a former module, where its names are to be found, and those names. A user's state
# can hold anything public, and anything that a public object is pickled with.
_MOVED = [
    ("actor._arrays", "_runtime.serialization.arrays", "_rebuild"),
    ("actor._channel", "actor", "Channel Port PortReceiver"),
    ("actor._class_versions", "_runtime.serialization.class_versions", "_fill"),
    ("actor._command", "actor", "BootstrapCommand default_bootstrap_cmd"),
    ("actor._context", "actor", "Context context current_actor_name current_rank current_size"),
    ("actor._context", "_runtime.instance", "ActorRecord"),
    ("actor._errors", "actor", "ActorError MeshFailure SupervisionError"),
    ("actor._errors", "_runtime.errors", "_rebuild_actor_error"),
    ("actor._faults", "_runtime.controller.faults", "exit_on_fault"),
    ("actor._future", "actor", "Future"),
    ("actor._ids", "_runtime.ids", "ActorId ProcId Uid"),
    ("actor._meter", "_runtime.telemetry.meter", "Meter _instrument get_meter"),
    ("actor._overlaps", "_runtime.serialization.overlaps", "_load _window"),
    ("actor._pickling", "_runtime.serialization.pickling", "_load_code"),
    ("actor._preemption", "actor", "Preempted delay_preemption"),
    ("actor._process", "actor", "shutdown_context"),
    ("actor._root", "actor", "get_or_spawn_controller"),
    ("actor._spans", "actor", "span traced"),
    ("actor._tensors", "_runtime.serialization.tensors", "_rebuild _set_attributes"),
    ("actor._workspace", "_runtime.code.workspace", "Synced"),
    ("config._enums", "config", "ChannelTransport Encoding"),
    ("config._store", "config", "clear_runtime_config configure configured"),
    ("config._store", "config", "get_global_config get_runtime_config"),
    ("distributed._group", "distributed", "ProcessGroupMonarch"),
    ("ft._replica", "ft", "Replica"),
    ("ft._run", "ft", "Run run start"),
    ("ft._step", "ft", "Part Step"),
    ("job._contexts", "job", "load_current_job set_current_job"),
    ("job._exec", "job", "exec_command"),
    ("job._shell", "job", "shell"),
    ("parallel._conductor", "parallel", "Stats"),
    ("parallel._in_place", "parallel", "split"),
    ("parallel._trainer", "parallel", "Trainer parallelize plan"),
    ("tensor_engine._autograd", "tensor_engine", "grad_function"),
    ("tensor_engine._communication", "tensor_engine", "reduce reduce_ slice_mesh to_mesh"),
    ("tensor_engine._engine", "tensor_engine", "coalescing"),
    ("tensor_engine._fetch", "tensor_engine", "fetch_shard inspect"),
    ("tensor_engine._groups", "tensor_engine", "RemoteProcessGroup"),
    ("tensor_engine._issuing", "tensor_engine", "replicate"),
    ("tensor_engine._mesh", "tensor_engine", "DeviceMesh get_active_mesh"),
    ("tensor_engine._parcel", "tensor_engine", "OpaqueRef"),
    ("tensor_engine._remote", "tensor_engine", "call_on_shard_and_fetch remote"),
    ("tensor_engine._remote", "tensor_engine._controller.remote", "Remote"),
    ("tensor_engine._replay", "tensor_engine", "replayed"),
    ("tensor_engine._streams", "tensor_engine", "Stream get_active_stream"),
    ("tensor_engine._tensor", "tensor_engine", "Tensor"),
]

# These have changed their own names too.
_RENAMED = {
    "actor._overlaps.Block": "_runtime.serialization.overlaps.OverlapRegion",
    "actor._overlaps.Place": "_runtime.serialization.overlaps.SharedView",
    "actor._workspace.Copy": "_runtime.proc_setup.WorkspaceSync",
    "job._processes.Mark": "job._processes.ProcessIdentity",
}

#: This maps each former full name to the present one.
NEW_NAMES = {
    f"monarch.{old_module}.{name}": f"monarch.{new_module}.{name}"
    for old_module, new_module, names in _MOVED
    for name in names.split()
} | {f"monarch.{old}": f"monarch.{new}" for old, new in _RENAMED.items()}


class StoredUnpickler(pickle.Unpickler):
    """This unpickler also finds the package's functions and classes under their former names."""

    def find_class(self, module: str, name: str) -> Any:
        outermost, dot, rest = name.partition(".")  # a method's name begins with its class's
        if new_name := NEW_NAMES.get(f"{module}.{outermost}"):
            module, _, outermost = new_name.rpartition(".")
        return super().find_class(module, outermost + dot + rest)


def load_stored(data: bytes) -> Any:
    return StoredUnpickler(io.BytesIO(data)).load()
