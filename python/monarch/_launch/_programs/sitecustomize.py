"""The template of `monarch run`: the ranks' own command, held up before it opens the script.

Each fork returns from this import, and the interpreter then runs the script as it always does. So
`__main__`, `sys.argv`, tracebacks and exit statuses need no imitation. It imports none of Monarch.
"""

import os
import sys

# Set by `monarch._launch.template`: the socket, the modules and their first folder, one on a line.
_VARIABLE = "MONARCH_RUN_TEMPLATE"
_HERE = os.path.dirname(__file__)
_ASK_NVML = "PYTORCH_NVML_BASED_CUDA_CHECK"  # or `torch.cuda.is_available()` initialises CUDA


def _step_aside() -> None:
    import site

    _, separator, rest = os.environ.pop("PYTHONPATH").partition(os.pathsep)
    if separator:
        os.environ["PYTHONPATH"] = rest
    sys.path.remove(_HERE)
    ours = sys.modules.pop(__name__)
    site.execsitecustomize()
    if site.ENABLE_USER_SITE:
        site.execusercustomize()
    sys.modules.setdefault(__name__, ours)  # the import that is under way looks for it


def _preload(modules: list[str], folder: str) -> None:
    was_set = _ASK_NVML in os.environ
    os.environ.setdefault(_ASK_NVML, "1")
    sys.path.insert(0, folder)
    for module in modules:
        __import__(module)
    sys.path.remove(folder)
    if not was_set:
        del os.environ[_ASK_NVML]


def _can_fork() -> bool:
    import ctypes
    import threading

    if threading.active_count() > 1 or sys.modules["torch"].cuda.is_initialized():
        return False
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return True
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != 0)


def _serve(descriptor: int) -> None:
    """Returns only in a rank."""
    import json
    import socket

    with socket.socket(fileno=descriptor) as control:
        control.send(b"ready")
        while True:
            request, listeners, *_ = socket.recv_fds(control, 1 << 17, 1)
            if not request:
                os._exit(0)
            if _fork(control.fileno()):
                break
            for listener in listeners:
                os.close(listener)
    if listeners:
        import runpy

        runpy.run_path(os.path.join(_HERE, "store.py"))["serve"](*listeners)
    _become_fresh(*json.loads(request))


def _fork(control: int) -> bool:
    """True in the new process. The launcher learns its pid once it has a session and is adopted."""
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


def _become_fresh(variables: dict[str, str], outputs: list[str | None]) -> None:
    import importlib
    import threading

    os.environ.update(variables)
    for standard, path in enumerate(outputs, start=1):
        if path:
            os.dup2(opened := os.open(path, os.O_WRONLY | os.O_APPEND), standard)
            os.close(opened)
    frozen, main = sys.modules["__main__"], type(sys)("__main__")
    vars(main).update(vars(frozen))
    sys.modules.update({name: main for name, each in sys.modules.items() if each is frozen})
    importlib.invalidate_caches()
    vars(threading.main_thread())["_native_id"] = threading.get_native_id()
    if multiprocessing := sys.modules.get("multiprocessing"):
        multiprocessing.current_process().authkey = os.urandom(32)
    # Python's own `random` reseeds itself after a fork.
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    sys.modules["torch"].default_generator.seed()


def _thaw_for_finalizers() -> None:
    """Frozen objects could keep the script's alive at exit, with their files unflushed.

    To collect them all takes a fifth of a second, so it is done only if there is such a risk.
    """
    import gc

    young = gc.get_objects()
    kinds = {id(type(each)): type(each) for each in young}  # a metaclass may forbid hashing
    if any(hasattr(kind, "__del__") for kind in kinds.values()):
        gc.unfreeze()


def _main() -> None:
    import atexit
    import gc

    descriptor, modules, folder = os.environ.pop(_VARIABLE).split("\n", 2)
    _step_aside()
    gc.disable()  # imports make many objects and little garbage
    atexit.register(_thaw_for_finalizers)  # before torch's, so that it runs after them
    try:
        _preload(modules.split(), folder)
    except Exception:  # the ranks then start fresh, and show it as their own
        os._exit(1)
    if not _can_fork():
        os._exit(1)
    gc.freeze()  # the collector would otherwise copy every page that the forks share
    _serve(int(descriptor))
    gc.enable()


if _VARIABLE in os.environ:
    try:
        _main()
    except BaseException:  # `site` would go on, and run the script in the template
        sys.excepthook(*sys.exc_info())
        os._exit(1)
