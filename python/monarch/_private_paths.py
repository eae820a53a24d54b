"""This module provides those of PyTorch Monarch's private import paths that programs use."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

_HYPERACTOR = "monarch._rust_bindings.monarch_hyperactor"

# This maps each such path to modules of ours, and to the names that it takes from each.
_PATHS = {
    "monarch._src.actor.actor_mesh": {
        "monarch.actor": "ActorMesh Channel Port PortReceiver current_rank",
        "monarch._runtime.context": "_context",
    },
    "monarch._src.actor.bootstrap": {"monarch.actor": "attach_to_workers run_worker_loop_forever"},
    "monarch._src.actor.endpoint": {"monarch.actor._definition": "EndpointProperty"},
    "monarch._src.actor.shape": {"monarch": "Extent"},
    "monarch._src.job.job": {"monarch.job": "JobState JobTrait LoginJob ProcessState SSHJob"},
    "monarch._src.job.process": {"monarch.job": "ProcessJob"},
    "monarch._src.spmd.host_mesh": {"monarch.spmd": "host_mesh_from_store"},
    "monarch.fetch": {"monarch.tensor_engine": "call_on_shard_and_fetch fetch_shard inspect"},
    "monarch.mesh_controller": {
        "monarch.tensor_engine": "RemoteException",
        "monarch.tensor_engine._controller.mesh": "spawn_tensor_engine",
    },
    f"{_HYPERACTOR}.channel": {"monarch.config": "ChannelTransport"},
    f"{_HYPERACTOR}.config": {"monarch.config": "configure"},
    f"{_HYPERACTOR}.host_mesh": {"monarch.actor": "BootstrapCommand"},
    f"{_HYPERACTOR}.shape": {"monarch._native": "Shape Slice"},
    f"{_HYPERACTOR}.supervision": {"monarch.actor": "MeshFailure SupervisionError"},
}


class _Importer:
    """This is the finder and the loader of those paths and of their parent packages."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not name.startswith("monarch."):
            return None
        is_package = any(known.startswith(name + ".") for known in _PATHS)
        if not is_package and name not in _PATHS:
            return None
        return ModuleSpec(name, self, is_package=is_package)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        for source, names in _PATHS.get(module.__name__, {}).items():
            for name in names.split():
                setattr(module, name, getattr(import_module(source), name))


def install() -> None:
    sys.meta_path.append(_Importer())
