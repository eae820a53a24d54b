"""This program is the fork template of `monarch run`.

The launcher runs the ranks' own command with this folder first in PYTHONPATH, so Python imports
this file before it opens the script. The template stays inside that import. Each fork returns from
it, and the interpreter then runs the script as it always does. So `__main__`, `sys.argv`,
tracebacks and exit statuses need no imitation.

A rank must not find Monarch imported, so this file loads what it needs by path.
"""

import os
import sys
from types import ModuleType

TYPE_CHECKING = False  # this saves the import of `typing`
if TYPE_CHECKING:
    from monarch._base import fork

# `_launch/template.py` sets it to three lines: the socket, the modules and the script's folder.
_VARIABLE = "MONARCH_RUN_TEMPLATE"
_HERE = os.path.dirname(__file__)
_REQUEST_BYTES_MAX = 1 << 17


def _load(*path: str) -> ModuleType:
    """Runs a file near this one as a module, without adding that to `sys.modules`."""
    from importlib.machinery import SourceFileLoader

    file = os.path.normpath(os.path.join(_HERE, *path))
    module = ModuleType(os.path.basename(file).removesuffix(".py"))
    SourceFileLoader(module.__name__, file).exec_module(module)
    return module


def _restore_site() -> None:
    """Takes this folder out of the paths, and runs the `sitecustomize` that it has hidden."""
    import site

    _, separator, rest = os.environ.pop("PYTHONPATH").partition(os.pathsep)
    if separator:
        os.environ["PYTHONPATH"] = rest
    sys.path.remove(_HERE)
    this_module = sys.modules.pop(__name__)
    site.execsitecustomize()
    if site.ENABLE_USER_SITE:
        site.execusercustomize()
    sys.modules.setdefault(__name__, this_module)  # the import that is under way looks for it


def _preload(modules: list[str], folder: str) -> None:
    sys.path.insert(0, folder)
    for module in modules:
        __import__(module)
    sys.path.remove(folder)


def _serve(descriptor: int, state: "fork.TemplateState") -> None:
    """Serves fork requests, and returns only in a rank.

    A request with a socket is for torch's store. Any other is for a rank.
    """
    import json
    import socket

    with socket.socket(fileno=descriptor) as control:
        control.send(b"ready")
        while True:
            request, listeners, *_ = socket.recv_fds(control, _REQUEST_BYTES_MAX, 1)
            if not request:
                os._exit(0)
            checks_files, variables, outputs = json.loads(request)
            if checks_files and state.has_changed_files():
                os._exit(0)  # the launcher then starts fresh processes
            if _fork(control.fileno()):
                break
            for listener in listeners:
                os.close(listener)
    state.reset_after_fork()
    if listeners:
        _load("store.py").serve(*listeners)
    _become_rank(variables, outputs)


def _fork(control: int) -> bool:
    """Returns True in the new process. It forks twice, so that the launcher adopts that.

    The launcher signals process groups, so it is sent the pid only when the process has its own.
    """
    reader, writer = os.pipe()
    if middle := os.fork():
        os.close(writer)
        os.waitpid(middle, 0)
        os.write(control, b"%d" % int(os.read(reader, 32)))
        os.close(reader)
        return False
    if os.fork():
        os._exit(0)
    os.setsid()
    os.write(writer, b"%d" % os.getpid())
    os.close(reader)
    os.close(writer)
    return True


def _become_rank(variables: dict[str, str], outputs: list[str | None]) -> None:
    os.environ.update(variables)
    for standard, path in enumerate(outputs, start=1):
        if path:
            fork.redirect(standard, os.open(path, os.O_WRONLY | os.O_APPEND))
    _replace_main_module()
    # Python's own `random` reseeds itself after a fork. No module of the user's has been preloaded,
    # so there is no seed to keep.
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    sys.modules["torch"].default_generator.seed()


def _replace_main_module() -> None:
    """Gives the script a `__main__` that is not frozen, so that its globals are collected."""
    frozen = sys.modules["__main__"]
    main = ModuleType("__main__")
    vars(main).update(vars(frozen))
    sys.modules.update({name: main for name, each in sys.modules.items() if each is frozen})


def _unfreeze_for_finalizers() -> None:
    """Lets frozen objects be collected at exit, if they may keep one with a finalizer alive.

    Such an object may be a file that is not flushed yet. To collect everything takes a fifth of a
    second, so it is not done otherwise.
    """
    import gc

    unfrozen = gc.get_objects()
    types = {id(type(each)): type(each) for each in unfrozen}  # a metaclass may forbid hashing
    if any(hasattr(each, "__del__") for each in types.values()):
        gc.unfreeze()


def _main() -> None:
    import atexit
    import gc

    descriptor, modules, folder = os.environ.pop(_VARIABLE).split("\n", 2)
    _restore_site()
    gc.disable()  # imports make many objects and little garbage
    atexit.register(_unfreeze_for_finalizers)  # before torch's, so that it runs after them
    state = fork.TemplateState()
    try:
        with state.preloading(modules.split()):
            _preload(modules.split(), folder)
    except Exception:  # the ranks then start fresh, and show the error as their own
        os._exit(1)
    if not fork.can_fork():
        os._exit(1)
    _serve(int(descriptor), state)
    gc.enable()


if _VARIABLE in os.environ:
    try:
        if not TYPE_CHECKING:
            fork = _load("..", "..", "_base", "fork.py")
        _main()
    except BaseException:  # `site` would go on, and run the script in the template
        sys.excepthook(*sys.exc_info())
        os._exit(1)
