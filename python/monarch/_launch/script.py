"""This module reads the user's script, to tell whether its ranks can be forked after torch."""

import ast
import os
import re
import sys
from dataclasses import dataclass
from importlib.machinery import PathFinder

from monarch._torch.dynamo import DYNAMO_MODULE
from monarch._torchrun.options import LaunchOptions

LOCAL_RANK_MACRO = "${local_rank}"
SOURCE_BYTES_MAX = 4 << 20  # a larger script starts fresh
# These load `torch._dynamo` at first use, which takes as long as `import torch`. It reads its
# settings then, so it is left to the ranks of a script that may set some.
_NEEDS_DYNAMO = re.compile(rb"\boptim\b|torch\.compile|DistributedDataParallel|\bfsdp\b")
_SETS_TORCH_VARIABLES = re.compile(rb"TORCH|TRITON|dotenv")
_MAY_FOLLOW_TORCH = {"torch", "numpy", "monarch", *sys.stdlib_module_names}


@dataclass(frozen=True)
class Preload:
    """This says which modules the template imports before it forks."""

    folder: str  # what Python puts first in sys.path
    modules: list[str]


def first_folder(is_module: bool, program: str) -> str:
    """Returns the folder that Python puts first in `sys.path` for this program."""
    return os.getcwd() if is_module else os.path.dirname(os.path.realpath(program))


def preload_for(options: LaunchOptions) -> Preload | None:
    """Returns what a template may import for the ranks, or None if they have to start fresh."""
    if not _allows_forking(options):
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
        users_files = {name: _files_run_for(name, [folder]) for name in imported}
        if not _begins_with_torch(imported, users_files):
            return None
        sources += [_read(file) for files in users_files.values() for file in files]
    except (OSError, SyntaxError, ValueError, RecursionError):  # Python itself will report it
        return None
    text = b"".join(sources)
    with_dynamo = _NEEDS_DYNAMO.search(text) and not _SETS_TORCH_VARIABLES.search(text)
    return Preload(folder, ["torch", DYNAMO_MODULE] if with_dynamo else ["torch"])


def _allows_forking(options: LaunchOptions) -> bool:
    has_macro = any(LOCAL_RANK_MACRO in argument for argument in options.arguments)
    ranks_differ = options.virtual_local_rank or has_macro
    # Kineto's daemon mode starts native threads when torch is loaded.
    is_unusual = {"PYTHON_EXEC", "KINETO_USE_DAEMON", "PYTHONSAFEPATH"} & os.environ.keys()
    return options.may_fork and options.is_python and not ranks_differ and not is_unusual


def _begins_with_torch(imported: list[str], users_files: dict[str, list[str]]) -> bool:
    """Tells whether torch is imported before any module that might prepare for it.

    Such a module may, for example, set OMP_NUM_THREADS.
    """
    for name in imported:
        package = name.partition(".")[0]
        if users_files[name] or package not in _MAY_FOLLOW_TORCH:
            return False
        if package == "torch":
            return True
    return False


def _read(path: str) -> bytes:
    if not os.path.isfile(path) or os.path.getsize(path) > SOURCE_BYTES_MAX:
        raise ValueError(path)
    with open(path, "rb") as file:
        return file.read()


def _statements(source: bytes) -> list[ast.stmt]:
    """Parses a file, and leaves out its docstring."""
    module = ast.parse(source)
    return module.body if ast.get_docstring(module) is None else module.body[1:]


def _leading_imports(body: list[ast.stmt]) -> list[str]:
    """Names the modules imported before any other statement. A relative import has no name."""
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
    """Lists the files that `python -m` would run, without importing any.

    They are those of the module's packages, then its own, and then a package's `__main__`.
    """
    files = []
    for name in [*module.split("."), "__main__"]:
        if not (name and (spec := PathFinder.find_spec(name, path))):
            break
        if spec.origin:
            files.append(spec.origin)
        # A namespace package's own list looks its parent up in sys.modules.
        path = [os.path.join(entry, name) for entry in path]
    return files
