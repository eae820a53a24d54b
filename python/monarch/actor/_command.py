"""The command that starts a proc."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from monarch import _bootstrap, _native
from monarch._native import Extent, Point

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
    return BootstrapCommand(sys.executable, None, [_bootstrap.__file__], {})


def plan(
    extent: Extent,
    environment: dict[str, str],
    command: BootstrapCommand | Callable[[Point], BootstrapCommand] | None,
    proc_bind: Sequence[Mapping[str, str]] | None,
    preload: Sequence[str],
) -> list[_native.Command]:
    """One command for all the procs of `extent`, or one for each.

    They are forked from a template, unless something has to be in place before Python starts.
    """
    if isinstance(preload, str) or not all(_is_module_name(name) for name in preload):
        raise ValueError(f'preload takes a list of module names such as ["torch"], not {preload!r}')
    if proc_bind is not None and len(proc_bind) != extent.nelements:
        raise ValueError(f"proc_bind has {len(proc_bind)} entries for {extent.nelements} procs")
    path = (os.path.abspath(entry) for entry in sys.path if isinstance(entry, str))
    environment = environment | {_bootstrap.PATH_VARIABLE: "\n".join([sys.executable, *path])}
    if command is None and proc_bind is None:
        environment[_bootstrap.PRELOAD_VARIABLE] = "\n".join(preload)
        return [_encode(default_bootstrap_cmd(), environment, {}, is_template=True)]
    commands = []
    for rank in range(extent.nelements):
        own = (
            command(Point(rank, extent))
            if callable(command)
            else command or default_bootstrap_cmd()
        )
        if not isinstance(own, BootstrapCommand):
            raise TypeError(f"bootstrap_command must give a BootstrapCommand, not {own!r}")
        binding = proc_bind[rank] if proc_bind else {}
        commands.append(_encode(own, environment | own.env, binding, is_template=False))
    return commands


def _is_module_name(name: object) -> bool:
    return isinstance(name, str) and all(part.isidentifier() for part in name.split("."))


def _encode(
    command: BootstrapCommand,
    environment: dict[str, str],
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
        _directory(),
        is_template,
        **{field: binding[key] for key, field in _BINDINGS.items() if key in binding},
    )


def _directory() -> bytes:
    try:
        return os.getcwdb()
    except FileNotFoundError:
        raise FileNotFoundError("procs start in the working directory, which was deleted") from None


def _bytes(text: str) -> bytes:
    encoded = os.fsencode(text)
    if b"\0" in encoded:
        raise ValueError(f"{text!r} holds a null character, which a command cannot")
    return encoded
