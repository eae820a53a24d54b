"""This module starts ranks and torch's store: forked if there is a template, and else fresh."""

import contextlib
import os
import socket
import subprocess
import sys
from collections.abc import Callable

from monarch._launch.children import Child, Children
from monarch._launch.original_code import OriginalCode
from monarch._launch.script import LOCAL_RANK_MACRO, preload_for
from monarch._launch.template import PROGRAMS, Template
from monarch._torchrun import env
from monarch._torchrun.errors import LaunchError
from monarch._torchrun.options import LaunchOptions


class Starter:
    """The starter makes this node's processes. It calls `on_ready` when its template has loaded."""

    def __init__(
        self,
        options: LaunchOptions,
        rank_count: int,
        children: Children,
        code: OriginalCode,
        on_ready: Callable[[], None],
    ) -> None:
        self._options = options
        self._children = children
        self._environment = env.for_node(options, rank_count)
        self._template = None
        self._code = code
        #: The interpreter gets these if files have been edited, and then runs their originals.
        self._restore_arguments: list[str] = []
        if preload := preload_for(options):
            self._template = Template(
                children, self._command(0), self._environment, preload, on_ready
            )

    @property
    def is_ready(self) -> bool:
        return not (self._template and self._template.is_loading)

    @property
    def template(self) -> Child | None:
        return self._template.child if self._template else None

    def begin_round(self) -> None:
        self._restore_arguments = self._code.interpreter_arguments()
        if self._template:
            self._template.begin_round()

    def start_rank(
        self, local_rank: int, variables: dict[str, str], outputs: list[str | None]
    ) -> Child:
        template = None if self._restore_arguments else self._template
        if template and (child := template.fork_rank(variables, outputs)):
            return child
        command = self._command(local_rank)
        with contextlib.ExitStack() as files:
            stdout, stderr = (
                files.enter_context(open(path, "ab")) if path else None for path in outputs
            )
            try:
                return self._children.start(
                    command, env=self._environment | variables, stdout=stdout, stderr=stderr
                )
            except OSError as error:
                raise LaunchError(f"cannot run {command[0]}: {error.strerror}") from None

    def start_store(self, listener: socket.socket) -> Child:
        if self._template and (child := self._template.fork_store(listener)):
            return child
        return self._children.start(
            [sys.executable, os.path.join(PROGRAMS, "store.py"), str(listener.fileno())],
            env=self._environment,
            stdin=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
        )

    def _command(self, local_rank: int) -> list[str]:
        options = self._options
        command = []
        if options.is_python:
            command += [os.environ.get("PYTHON_EXEC", sys.executable), "-u"]
        command += self._restore_arguments
        if options.is_module:
            command.append("-m")
        arguments = [each.replace(LOCAL_RANK_MACRO, str(local_rank)) for each in options.arguments]
        return [*command, options.program, *arguments]
