"""This module builds the commands with which a host's agent starts procs."""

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

# This maps the keys of `proc_bind` to fields of `Command`. Of two for one field, the later wins.
_BINDINGS = {
    "cpus": "cpus",
    "physcpubind": "cpus",
    "cpunodebind": "cpu_nodes",
    "membind": "memory_nodes",
}


@dataclass
class BootstrapCommand:
    """This command starts a proc. `env` is added to the environment that it would have had."""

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


def commands_for(
    extent: Extent,
    per_host: int,
    *,
    environment: dict[str, str] | None,
    python: str | None,
    command: BootstrapCommand | Callable[[Point], BootstrapCommand] | None,
    proc_bind: Sequence[Mapping[str, str]] | None,
    preload: Sequence[str],
    extra_variables: Mapping[str, str],
    shares_cores: bool,
) -> list[_native.Command]:
    """Returns the commands that the procs of `extent` take in turn.

    Procs are forked from a template, unless something has to be in place before Python starts.
    Without an `environment` the commands are for workers, which have their own, and their own
    interpreter.
    """
    if proc_bind is not None and len(proc_bind) != per_host:
        raise ValueError(f"proc_bind has {len(proc_bind)} entries for {per_host} procs on a host")
    is_local = environment is not None
    is_template = command is None and proc_bind is None
    variables = {**(environment or {}), **extra_variables}
    variables[proc_variables.PATH_VARIABLE] = "\n".join([sys.executable, *_import_path()])
    if is_template:
        variables[proc_variables.PRELOAD_VARIABLE] = "\n".join(preload)
    default = replace(default_bootstrap_cmd(), program=python or sys.executable)

    commands = []
    for rank in range(extent.nelements if callable(command) else len(proc_bind or [{}])):
        chosen = command(Point(rank, extent)) if callable(command) else command or default
        if not isinstance(chosen, BootstrapCommand):
            raise TypeError(f"bootstrap_command must give a BootstrapCommand, not {chosen!r}")
        if not is_local:
            chosen = _without_local_paths(chosen)
        directory = working_directory() if is_local else b""
        binding = proc_bind[rank % per_host] if proc_bind else {}
        own_variables = dict(variables)
        # A template that imports nothing serves meshes of any size, and leaves this to its procs.
        if shares_cores and (preload or not is_template):
            sharing = _procs_on_the_same_cores(binding, proc_bind) if proc_bind else per_host
            if is_local and is_template:  # so that all larger meshes use one template
                sharing = min(sharing, max(cpu_threads.cores(), 2))
            if sharing > 1:
                own_variables[proc_variables.SHARING_VARIABLE] = str(sharing)
        own_variables |= chosen.env
        commands.append(to_native(chosen, own_variables, directory, binding, is_template))
    return commands


def _import_path() -> list[str]:
    workers_folder = os.environ.get(proc_variables.WORKER_VARIABLE)  # each worker adds its own
    entries = (entry for entry in sys.path if isinstance(entry, str) and entry != workers_folder)
    return [os.path.abspath(entry) for entry in entries]


def _procs_on_the_same_cores(
    binding: Mapping[str, str], proc_bind: Sequence[Mapping[str, str]]
) -> int:
    def cores_of(entry: Mapping[str, str]) -> dict[str, str]:
        return {key: value for key, value in entry.items() if key != "membind"}

    return sum(cores_of(each) == cores_of(binding) for each in proc_bind)


def _without_local_paths(command: BootstrapCommand) -> BootstrapCommand:
    """Blanks the paths of our interpreter and our program, so that a worker fills in its own."""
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
        _encode(command.program),
        [_encode(word) for word in [command.arg0 or command.program, *command.args]],
        [_encode(f"{name}={value}") for name, value in sorted(environment.items())],
        directory,
        is_template,
        **{field: binding[key] for key, field in _BINDINGS.items() if key in binding},
    )


def working_directory() -> bytes:
    try:
        return os.getcwdb()
    except FileNotFoundError:
        raise FileNotFoundError("procs start in the working directory, which was deleted") from None


def _encode(text: str) -> bytes:
    encoded = os.fsencode(text)
    if b"\0" in encoded:
        raise ValueError(f"{text!r} holds a null character, which a command cannot")
    return encoded
