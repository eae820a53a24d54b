"""The command that starts a proc."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from monarch import _native
from monarch._base import cpu_threads, proc_variables
from monarch._base.paths import PACKAGE_FOLDER
from monarch._native import Extent, Point

HOST_PROGRAM = os.path.join(os.path.dirname(_native.__file__), "monarch-host")
_BOOTSTRAP_PROGRAM = f"{PACKAGE_FOLDER}_bootstrap.py"

# Each key of `proc_bind`, and what it sets. Of two that set the same, the later wins.
_BINDINGS = {
    "cpus": "cpus",
    "physcpubind": "cpus",
    "cpunodebind": "cpu_nodes",
    "membind": "memory_nodes",
}


@dataclass
class BootstrapCommand:
    """`env` is added to the environment that the proc would have had."""

    program: str
    arg0: str | None
    args: list[str]
    env: dict[str, str]

    def with_env(self, env: Mapping[str, str]) -> "BootstrapCommand":
        return replace(self, args=list(self.args), env={**self.env, **env})


def default_bootstrap_cmd() -> BootstrapCommand:
    return BootstrapCommand(sys.executable, None, [_BOOTSTRAP_PROGRAM], {})


def check_preload(preload: Sequence[str]) -> None:
    if isinstance(preload, str) or not all(_is_module_name(name) for name in preload):
        raise ValueError(f'preload takes a list of module names such as ["torch"], not {preload!r}')


def plan(
    extent: Extent,
    per_host: int,
    environment: dict[str, str] | None,
    python: str | None,
    command: BootstrapCommand | Callable[[Point], BootstrapCommand] | None,
    proc_bind: Sequence[Mapping[str, str]] | None,
    preload: Sequence[str],
    extra: Mapping[str, str],
    shares_cores: bool,
) -> list[_native.Command]:
    """The commands that the procs of `extent` take in turn.

    They are forked from a template, unless something has to be in place before Python starts.
    Without an `environment` they are for workers, which have their own, and their own interpreter.
    """
    if proc_bind is not None and len(proc_bind) != per_host:
        raise ValueError(f"proc_bind has {len(proc_bind)} entries for {per_host} procs on a host")
    folder = os.environ.get(proc_variables.WORKER_VARIABLE)  # each worker adds its own
    path = (
        os.path.abspath(entry) for entry in sys.path if isinstance(entry, str) and entry != folder
    )
    variables = {
        **(environment or {}),
        **extra,
        proc_variables.PATH_VARIABLE: "\n".join([sys.executable, *path]),
    }
    is_template = command is None and proc_bind is None
    if is_template:
        variables[proc_variables.PRELOAD_VARIABLE] = "\n".join(preload)
    default = replace(default_bootstrap_cmd(), program=python or sys.executable)
    commands = []
    for rank in range(extent.nelements if callable(command) else len(proc_bind or [{}])):
        own = command(Point(rank, extent)) if callable(command) else command or default
        if not isinstance(own, BootstrapCommand):
            raise TypeError(f"bootstrap_command must give a BootstrapCommand, not {own!r}")
        if environment is None:
            own = _left_to_the_worker(own)
        directory = b"" if environment is None else working_directory()
        binding = proc_bind[rank % per_host] if proc_bind else {}
        sharing = {}
        # A template that imports nothing serves meshes of any size, and leaves this to its procs.
        if shares_cores and (preload or not is_template):
            count = _procs_on_the_same_cores(binding, proc_bind) if proc_bind else per_host
            if environment is not None and is_template:
                count = min(
                    count, max(cpu_threads.cores(), 2)
                )  # all larger meshes use one template
            sharing = {proc_variables.SHARING_VARIABLE: str(count)} if count > 1 else {}
        commands.append(
            to_native(own, variables | sharing | own.env, directory, binding, is_template)
        )
    return commands


def _procs_on_the_same_cores(
    binding: Mapping[str, str], proc_bind: Sequence[Mapping[str, str]]
) -> int:
    def cores_of(each: Mapping[str, str]) -> dict[str, str]:
        return {key: value for key, value in each.items() if key != "membind"}

    return sum(cores_of(each) == cores_of(binding) for each in proc_bind)


def _left_to_the_worker(command: BootstrapCommand) -> BootstrapCommand:
    args = list(command.args)
    if args[:1] == [_BOOTSTRAP_PROGRAM]:
        args[0] = ""
    program = "" if command.program == sys.executable else command.program
    return replace(command, program=program, args=args)


def _is_module_name(name: object) -> bool:
    return isinstance(name, str) and all(part.isidentifier() for part in name.split("."))


def to_native(
    command: BootstrapCommand,
    environment: dict[str, str],
    directory: bytes,
    binding: Mapping[str, str],
    is_template: bool,
) -> _native.Command:
    for name, value in environment.items():
        if not isinstance(value, str) or not name or "=" in name:
            raise ValueError(
                f"{name!r}: {value!r} is not an environment variable with a string value"
            )
    for key, value in binding.items():
        if key not in _BINDINGS or not isinstance(value, str):
            raise ValueError(
                f"proc_bind takes strings under {list(_BINDINGS)}, not {key!r}: {value!r}"
            )
    return _native.Command(
        _bytes(command.program),
        [_bytes(word) for word in [command.arg0 or command.program, *command.args]],
        [_bytes(f"{name}={value}") for name, value in sorted(environment.items())],
        directory,
        is_template,
        **{field: binding[key] for key, field in _BINDINGS.items() if key in binding},
    )


def working_directory() -> bytes:
    try:
        return os.getcwdb()
    except FileNotFoundError:
        raise FileNotFoundError("procs start in the working directory, which was deleted") from None


def _bytes(text: str) -> bytes:
    encoded = os.fsencode(text)
    if b"\0" in encoded:
        raise ValueError(f"{text!r} holds a null character, which a command cannot")
    return encoded
