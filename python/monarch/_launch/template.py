"""The launcher's side of the template that is in `_programs/sitecustomize.py`."""

import asyncio
import json
import os
import socket
from collections.abc import Callable, Sequence

from monarch._launch.children import Child, Children
from monarch._launch.script import Preload

PROGRAMS = os.path.join(os.path.dirname(os.path.abspath(__file__)), "_programs")
_FORK_TIMEOUT_S = 30  # past it, the template is killed and the ranks start fresh


class Template:
    def __init__(
        self,
        children: Children,
        command: list[str],
        environment: dict[str, str],
        preload: Preload,
        on_settled: Callable[[], None],
    ) -> None:
        """`on_settled` is called when it has done its imports, or has turned out to be unfit."""
        self._children, self._on_settled = children, on_settled
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._socket.settimeout(_FORK_TIMEOUT_S)
        self.is_loading = True
        path = environment.get("PYTHONPATH")
        with theirs:
            orders = [str(theirs.fileno()), " ".join(preload.modules), preload.folder]
            variables = {
                "MONARCH_RUN_TEMPLATE": "\n".join(orders),
                "PYTHONPATH": os.pathsep.join([PROGRAMS, path]) if path else PROGRAMS,
            }
            self.child = children.start(
                command, env=environment | variables, pass_fds=[theirs.fileno()]
            )
        asyncio.get_running_loop().add_reader(self._socket, self._settle)

    def _settle(self) -> None:
        asyncio.get_running_loop().remove_reader(self._socket)
        self._socket.recv(32)
        self.is_loading = False
        self._on_settled()

    def fork_rank(self, variables: dict[str, str], outputs: Sequence[str | None]) -> Child | None:
        return self._fork(json.dumps([variables, outputs]).encode(), [])

    def fork_store(self, listener: socket.socket) -> Child | None:
        return self._fork(b"store", [listener.fileno()])

    def _fork(self, request: bytes, descriptors: list[int]) -> Child | None:
        """None if the template has ended."""
        try:
            socket.send_fds(self._socket, [request], descriptors)
            return self._children.adopt(int(self._socket.recv(32)))
        except (OSError, ValueError):
            self._socket.close()
            self.child.kill_group()
            return None
