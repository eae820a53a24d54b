"""Checks that the Python package keeps the layers of docs/architecture.md.

Imports inside functions count. Those under `TYPE_CHECKING` never run, so they may form a cycle
between the modules of one folder, but they must keep all other rules.

It also checks that only the package `_torch` uses torch's private API.
"""

import ast
import graphlib
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

#: A package may import only from those that come before it.
LAYERS = [
    "_native",
    "_base",
    "_torch",
    "_settings",
    "config",
    "tools",
    "_runtime",
    "actor",
    "testing",
    "_inspection",
    "_proc",
    "_bootstrap",
    "_torchrun",
    "rdma",
    "distributed",
    "_groups",
    "_training",
    "spmd",
    "tensor_engine",
    "builtins",
    "ft",
    "parallel",
    "job",
    "_launch",
    "demo",
    "cli",
    "_private_paths",
    "__main__",
    "__init__",
]
FILES_MAX = 20
#: `_torch` uses private attributes of these names, but in these folders they name something else.
NOT_TORCHS = {"_base": "_launch", "_parameters": "actor", "_replace": ".", "_values": "actor"}

#: The parts of a module's name after `monarch`. That of a package ends with `__init__`.
Module = tuple[str, ...]


@dataclass(frozen=True)
class Import:
    importer: Module
    imported: Module
    #: The name that is taken from the imported module, or "" for the module itself.
    name: str
    line: int
    is_for_types: bool

    def complaint(self, text: str) -> str:
        return f"{'/'.join(self.importer)}.py:{self.line}: {text}"


def find_imports(package: Path) -> Iterator[Import]:
    modules = {path.relative_to(package).with_suffix("").parts for path in package.rglob("*.py")}
    modules.add(("_native",))

    def resolve(parts: Module) -> Module | None:
        return next((each for each in (parts, (*parts, "__init__")) if each in modules), None)

    for importer in sorted(modules - {("_native",)}):
        tree = ast.parse(package.joinpath(*importer).with_suffix(".py").read_text())
        for node, is_for_types in _import_statements(tree, False):
            for parts in _dotted_names(node, importer):
                if module := resolve(parts):
                    yield Import(importer, module, "", node.lineno, is_for_types)
                elif module := resolve(parts[:-1]):
                    yield Import(importer, module, parts[-1], node.lineno, is_for_types)


def _import_statements(
    node: ast.AST, is_for_types: bool
) -> Iterator[tuple[ast.Import | ast.ImportFrom, bool]]:
    if isinstance(node, ast.Import | ast.ImportFrom):
        yield node, is_for_types
    is_guard = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
    guarded = node.body if isinstance(node, ast.If) and is_guard else []
    for child in ast.iter_child_nodes(node):
        yield from _import_statements(child, is_for_types or child in guarded)


def _dotted_names(node: ast.Import | ast.ImportFrom, importer: Module) -> Iterator[Module]:
    """Gives those within `monarch`, without that first part."""
    prefix: list[str] = []
    if isinstance(node, ast.ImportFrom):
        prefix = ["monarch", *importer[: -node.level]] if node.level else []
        prefix += node.module.split(".") if node.module else []
    for alias in node.names:
        first, *rest = *prefix, *alias.name.split(".")
        if first == "monarch":
            yield tuple(rest)


def upward_imports(imports: list[Import]) -> Iterator[str]:
    for each in imports:
        source, target = each.importer[0], each.imported[0]
        if unknown := {source, target}.difference(LAYERS):
            yield each.complaint(f"{min(unknown)} is not in the list of layers")
        elif LAYERS.index(target) > LAYERS.index(source):
            yield each.complaint(f"{source} imports {target}, which is a higher layer")


def private_imports(imports: list[Import]) -> Iterator[str]:
    """A name with a leading underscore is private to the package or the module that holds it."""
    for each in imports:
        parts = (*each.imported, each.name)
        for place, part in enumerate(parts):
            is_private = part.startswith("_") and not part.startswith("__")
            if is_private and each.importer[:place] != parts[:place]:
                yield each.complaint(f"{'.'.join(parts[: place + 1])} is private")
                break


def cycles(imports: list[Import]) -> Iterator[str]:
    """Looks in each folder for a cycle among its modules and its subfolders."""
    graphs: dict[Module, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for each in imports:
        if each.is_for_types and each.importer[:-1] == each.imported[:-1]:
            continue
        for depth, (source, target) in enumerate(zip(each.importer, each.imported, strict=False)):
            if source != target:
                graphs[each.importer[:depth]][source].add(target)
                break
    for folder, graph in sorted(graphs.items()):
        try:
            graphlib.TopologicalSorter(graph).prepare()
        except graphlib.CycleError as error:
            yield f"{'/'.join(folder) or '.'}: a cycle: {' -> '.join(reversed(error.args[1]))}"


def crowded_folders(package: Path) -> Iterator[str]:
    for folder in sorted({path.parent for path in package.rglob("*.py")}):
        if (count := len([*folder.glob("*.py")])) > FILES_MAX:
            yield f"{folder.relative_to(package)}: {count} files, but at most {FILES_MAX} may be"


def _is_private(name: str) -> bool:
    return name.isidentifier() and name.startswith("_") and not name.startswith("__")


def _private_attributes(tree: ast.AST) -> Iterator[tuple[str, int]]:
    """Gives the private attributes that the code names, also in strings, each with its line.

    Those of `self`, `cls` and `super()` do not count, since a subclass may use its base's.
    """
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and _is_private(node.attr):
            if ast.unparse(node.value) not in ("self", "cls", "super()"):
                yield node.attr, node.lineno
        elif isinstance(node, ast.Constant) and _is_private(str(node.value)):
            yield str(node.value), node.lineno


def _torch_paths(tree: ast.AST) -> Iterator[tuple[str, int]]:
    """Gives the whole path of each name that is imported from torch, or reached from such a one."""
    imported: dict[str, str] = {}
    for node, _ in _import_statements(tree, False):
        if isinstance(node, ast.ImportFrom) and node.level:
            continue
        for alias in node.names:
            path = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
            if path.partition(".")[0] != "torch":
                continue
            yield path, node.lineno
            if isinstance(node, ast.Import) and not alias.asname:
                imported["torch"] = "torch"
            else:
                imported[alias.asname or alias.name] = path
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            root, *rest = ast.unparse(node).split(".")
            if root in imported:
                yield ".".join([imported[root], *rest]), node.lineno


def private_torch_api(package: Path) -> Iterator[str]:
    """Looks for torch's private names outside `_torch`.

    The type of an object is not known here. So a private attribute counts as torch's if `_torch`
    uses one of that name, unless `NOT_TORCHS` says otherwise.
    """
    trees = {
        path.relative_to(package): ast.parse(path.read_text())
        for path in sorted(package.rglob("*.py"))
    }
    inside = [trees.pop(path) for path in [*trees] if path.parts[0] == "_torch"]
    known = {name for tree in inside for name, _ in _private_attributes(tree)}
    for path, tree in trees.items():
        torchs = known - {
            name for name, folder in NOT_TORCHS.items() if Path(folder) in path.parents
        }
        found = {(line, name) for name, line in _private_attributes(tree) if name in torchs}
        for dotted, line in _torch_paths(tree):
            found.update((line, part) for part in dotted.split(".") if _is_private(part))
        for line, name in sorted(found):
            yield f"{path}:{line}: {name} is private to torch, so only _torch may use it"


def check(package: Path) -> list[str]:
    imports = [*find_imports(package)]
    rules = upward_imports, private_imports, cycles
    found = [complaint for rule in rules for complaint in rule(imports)]
    return [*dict.fromkeys(found), *crowded_folders(package), *private_torch_api(package)]


if __name__ == "__main__":
    complaints = check(Path(__file__).resolve().parents[1] / "python/monarch")
    sys.exit("\n".join(complaints) or None)
