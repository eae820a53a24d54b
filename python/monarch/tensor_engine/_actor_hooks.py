"""This module plugs distributed tensors into the actor API, which does not import them."""

from collections.abc import Sequence
from typing import Any

from monarch._runtime import hooks
from monarch.actor import ProcMesh
from monarch.tensor_engine._controller import endpoint_calls
from monarch.tensor_engine._controller.engine import close_engines_on
from monarch.tensor_engine._controller.mesh import Activation, DeviceMesh
from monarch.tensor_engine._controller.remote import Propagate


class _HandleMethods:
    """These are the bodies of the methods of `Endpoint` and `ProcMesh` that make tensors."""

    def rref(self, call: hooks.Call, propagate: Propagate) -> Any:
        return endpoint_calls.rref(call, propagate)

    def activate(self, procs: ProcMesh) -> Activation:
        return DeviceMesh.of(procs).activate()

    def rank_tensor(self, procs: ProcMesh, dim: str | Sequence[str]) -> Any:
        return DeviceMesh.of(procs).rank(dim)

    def rank_tensors(self, procs: ProcMesh) -> dict[str, Any]:
        return DeviceMesh.of(procs).ranks


def register_with_actor_layer() -> None:
    hooks.before_procs_stop.append(close_engines_on)
    hooks.call_interceptor.register(endpoint_calls.TensorCallInterceptor())
    hooks.handle_methods.register(_HandleMethods())
