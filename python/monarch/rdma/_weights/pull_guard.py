"""This module keeps a model from being used while a pull may change its weights."""

import threading
from typing import Any

from torch import nn

from monarch._torch.modules import buffer_dict, parameter_dict
from monarch.rdma._weights.background import BackgroundCall
from monarch.rdma._weights.targets import PullTarget

_CANCEL_POLL_S = 0.1

_lock = threading.Lock()
_guards: list["PullGuard"] = []  # oldest first


class PullGuard:
    """A guard makes a pull's model refuse to run, and keeps pulls into it in their order."""

    def __init__(
        self, target: PullTarget, call: BackgroundCall, store: str, min_version: int
    ) -> None:
        self.min_version = min_version
        self.is_wanted = call.is_wanted
        self._call = call
        self._store = store
        self._addresses = {*target.addresses()} - {0}
        self._is_released = threading.Event()
        with _lock:
            self._earlier = [c for c in _guards if c.is_wanted() and c._addresses & self._addresses]
            for other in self._earlier:
                if other._store != store or other.min_version > min_version:
                    raise RuntimeError(
                        f"an earlier pull into these tensors, of version {other.min_version} or "
                        "later, has not ended: wait for its future, or cancel() it"
                    )
            _guards.append(self)
        users = [
            m for m in target.modules if m is target.model or parameter_dict(m) or buffer_dict(m)
        ]

        # This is a function and not a method, so that `deepcopy` of the model leaves it alone.
        def refuse_forward(*arguments: Any) -> None:
            self._refuse_use()

        # TorchScript's modules override this method to raise, although their calls do run hooks.
        register = nn.Module.register_forward_pre_hook
        self._hooks = [register(m, refuse_forward, prepend=True) for m in users]

    def await_earlier_pulls(self) -> None:
        while self._earlier and self.is_wanted():
            if self._earlier[-1]._is_released.wait(_CANCEL_POLL_S):
                self._earlier.pop()

    def begin_loading(self) -> None:
        """Marks the point from which the pull cannot be cancelled."""
        self._call.pass_point_of_no_return()

    def release(self) -> None:
        for hook in self._hooks:
            hook.remove()
        with _lock:
            _guards.remove(self)
        self._is_released.set()

    def _refuse_use(self) -> None:
        is_load_hook = any(guard._call.thread is threading.current_thread() for guard in _guards)
        if self.is_wanted() and not (self._is_released.is_set() or is_load_hook):
            raise RuntimeError(
                "a pull into this model has not ended, and could change its weights at any time. "
                "Wait for its future or cancel() it, or pull into a second model"
            )
