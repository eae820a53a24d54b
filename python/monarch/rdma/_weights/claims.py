"""While a pull is under way, nothing else may use its model."""

import threading
from typing import Any

from torch import nn

from monarch.rdma._weights.jobs import Job
from monarch.rdma._weights.owners import Target

_CANCEL_POLL_S = 0.1

_lock = threading.Lock()
_claims: list["Claim"] = []  # oldest first


class Claim:
    """One pull's hold on its target. Pulls into the same tensors take their turns in order."""

    def __init__(self, target: Target, job: Job, store: str, min_version: int) -> None:
        self.min_version, self.is_wanted = min_version, job.is_wanted
        self._job, self._store = job, store
        self._addresses = {*target.addresses()} - {0}
        self._is_released = threading.Event()
        with _lock:
            self._earlier = [c for c in _claims if c.is_wanted() and c._addresses & self._addresses]
            for other in self._earlier:
                if other._store != store or other.min_version > min_version:
                    raise RuntimeError(
                        f"an earlier pull into these tensors, of version {other.min_version} or "
                        "later, has not ended: wait for its future, or cancel() it"
                    )
            _claims.append(self)
        users = [m for m in target.modules if m is target.model or m._parameters or m._buffers]

        def refuse_forward(*arguments: Any) -> None:  # a function, which `deepcopy` leaves alone
            self._refuse_use()

        # Not a module's own method, which TorchScript's refuse, although their calls run hooks.
        register = nn.Module.register_forward_pre_hook
        self._hooks = [register(m, refuse_forward, prepend=True) for m in users]

    def await_earlier_pulls(self) -> None:
        while self._earlier and self.is_wanted():
            if self._earlier[-1]._is_released.wait(_CANCEL_POLL_S):
                self._earlier.pop()

    def begin_loading(self) -> None:
        """From here on, the pull cannot be cancelled."""
        self._job.pass_point_of_no_return()

    def release(self) -> None:
        for hook in self._hooks:
            hook.remove()
        with _lock:
            _claims.remove(self)
        self._is_released.set()

    def _refuse_use(self) -> None:
        is_load_hook = any(claim._job.thread is threading.current_thread() for claim in _claims)
        if self.is_wanted() and not (self._is_released.is_set() or is_load_hook):
            raise RuntimeError(
                "a pull into this model has not ended, and could change its weights at any time. "
                "Wait for its future or cancel() it, or pull into a second model"
            )
