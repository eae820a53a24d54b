"""Procs that share one GPU preload this module, because NCCL refuses two ranks of a host on one.

Each proc that is forked after this import poses as a host of its own.
"""

import os
import uuid


def _pose_as_a_host() -> None:
    os.environ["NCCL_HOSTID"] = uuid.uuid4().hex


os.environ.setdefault("NCCL_IB_DISABLE", "1")
os.register_at_fork(after_in_child=_pose_as_a_host)
