"""Reads the user's script, to tell whether its ranks can be forked after `import torch`."""

import ast
import os
import re
import sys
from dataclasses import dataclass
from importlib.machinery import PathFinder

from monarch._torchrun.options import Options

LOCAL_RANK_MACRO = "${local_rank}"
SOURCE_BYTES_MAX = 4 << 20  # a larger script starts fresh
# These load `torch._dynamo` at first use, which takes as long as `import torch`. It reads its
# settings then, so it is left to the ranks of a script that may set some.
_NEEDS_DYNAMO = re.compile(rb"\boptim\b|torch\.compile|DistributedDataParallel|\bfsdp\b")
_SETS_TORCH_VARIABLES = re.compile(rb"TORCH|TRITON|dotenv")
_MAY_FOLLOW_TORCH = {"torch", "numpy", "monarch", *sys.stdlib_module_names}


@dataclass(frozen=True)
class Preload:
    folder: str  # what Python puts first in sys.path
    modules: list[str]


def first_folder(is_module: bool, program: str) -> str:
    """What Python puts first in `sys.path`."""
    return os.getcwd() if is_module else os.path.dirname(os.path.realpath(program))


def preload_for(options: Options) -> Preload | None:
    """None if the ranks have to start fresh."""
    differ = options.virtual_local_rank or any(LOCAL_RANK_MACRO in a for a in options.arguments)
    # Kineto's daemon mode starts native threads when torch is loaded.
    is_unusual = {"PYTHON_EXEC", "KINETO_USE_DAEMON", "PYTHONSAFEPATH"} & os.environ.keys()
    if differ or is_unusual or not (options.may_fork and options.is_python):
        return None
    try:
        folder = first_folder(options.is_module, options.program)
        if options.is_module:
            files = _files_run_for(options.program, [folder, *sys.path[1:]])
        else:
            files = [options.program]
        sources = [_read(file) for file in files]
        bodies = [_statements(source) for source in sources]
        imported = _leading_imports(next(filter(None, bodies), []))
        own = {name: _files_run_for(name, [folder]) for name in imported}
        tops = [name.partition(".")[0] for name in imported]
        # Any other module may prepare for torch, as by setting OMP_NUM_THREADS.
        if "torch" not in tops or any(
            own[name] or top not in _MAY_FOLLOW_TORCH
            for name, top in zip(imported[: tops.index("torch") + 1], tops, strict=False)
        ):
            return None
        text = b"".join(sources + [_read(file) for each in own.values() for file in each])
    except (OSError, SyntaxError, ValueError, RecursionError):  # for Python itself to report
        return None
    with_dynamo = _NEEDS_DYNAMO.search(text) and not _SETS_TORCH_VARIABLES.search(text)
    return Preload(folder, ["torch", "torch._dynamo"] if with_dynamo else ["torch"])


def _read(path: str) -> bytes:
    if not os.path.isfile(path) or os.path.getsize(path) > SOURCE_BYTES_MAX:
        raise ValueError(path)
    with open(path, "rb") as file:
        return file.read()


def _statements(source: bytes) -> list[ast.stmt]:
    module = ast.parse(source)
    return module.body[ast.get_docstring(module) is not None :]


def _leading_imports(body: list[ast.stmt]) -> list[str]:
    """A relative import is an empty name."""
    names: list[str] = []
    for statement in body:
        if isinstance(statement, ast.Import):
            names += [alias.name for alias in statement.names]
        elif isinstance(statement, ast.ImportFrom):
            names.append("" if statement.level else statement.module or "")
        else:
            break
    return names


def _files_run_for(module: str, path: list[str]) -> list[str]:
    """Those of its packages, then its own, then a package's `__main__`. Nothing is imported."""
    files = []
    for name in [*module.split("."), "__main__"]:
        if not (name and (spec := PathFinder.find_spec(name, path))):
            break
        if spec.origin:
            files.append(spec.origin)
        # A namespace package's own list looks its parent up in sys.modules.
        path = [os.path.join(entry, name) for entry in path]
    return files
