"""This module is the launcher's side of the fork template in `_programs/sitecustomize.py`."""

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
    """This is a child process that has imported torch, and forks ranks and stores on request."""

    def __init__(
        self,
        children: Children,
        command: list[str],
        environment: dict[str, str],
        preload: Preload,
        on_loaded: Callable[[], None],
    ) -> None:
        """`on_loaded` is called when the template has done its imports, or has given up."""
        self._children = children
        self._on_loaded = on_loaded
        self._socket, their_socket = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._socket.settimeout(_FORK_TIMEOUT_S)
        self._should_check_files = False
        self.is_loading = True
        path = environment.get("PYTHONPATH")
        with their_socket:
            lines = [str(their_socket.fileno()), " ".join(preload.modules), preload.folder]
            variables = {
                "MONARCH_RUN_TEMPLATE": "\n".join(lines),
                "PYTHONPATH": os.pathsep.join([PROGRAMS, path]) if path else PROGRAMS,
            }
            self.child = children.start(
                command, env=environment | variables, pass_fds=[their_socket.fileno()]
            )
        asyncio.get_running_loop().add_reader(self._socket, self._finish_loading)

    def begin_round(self) -> None:
        """Makes the template end at the next request if a file that it imported has changed.

        It checks once a round, so that the ranks of a node all run the same code.
        """
        self._should_check_files = True

    def fork_rank(self, variables: dict[str, str], outputs: Sequence[str | None]) -> Child | None:
        """Returns None if the template has ended."""
        return self._fork(variables, outputs, [])

    def fork_store(self, listener: socket.socket) -> Child | None:
        """Returns None if the template has ended."""
        return self._fork({}, [], [listener.fileno()])

    def _finish_loading(self) -> None:
        asyncio.get_running_loop().remove_reader(self._socket)
        self._socket.recv(32)
        self.is_loading = False
        self._on_loaded()

    def _fork(
        self, variables: dict[str, str], outputs: Sequence[str | None], descriptors: list[int]
    ) -> Child | None:
        request = json.dumps([self._should_check_files, variables, outputs]).encode()
        self._should_check_files = False
        try:
            socket.send_fds(self._socket, [request], descriptors)
            return self._children.adopt(int(self._socket.recv(32)))
        except (OSError, ValueError):
            self._socket.close()
            self.child.kill_group()
            return None
