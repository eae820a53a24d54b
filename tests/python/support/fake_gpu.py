"""Builds and drives the fake GPU drivers of tests/drivers."""

import ctypes
import os
import shlex
import shutil
import subprocess
import sysconfig
import unittest
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

ROOT = Path(__file__).parents[3]
DRIVERS = ROOT / "tests" / "drivers"
LIBRARIES = {"cuda": "libcuda.so.1", "hip": "libamdhip64.so.6"}
VENDORS = tuple(LIBRARIES)


def missing(message):
    """Pytest takes `SkipTest` for a skip."""
    return (FileNotFoundError if os.environ.get("CI") else unittest.SkipTest)(message)


def header_flags(vendor):
    """The flags with which tests/drivers/vendor.h finds the vendor's own headers."""
    if vendor == "cuda":
        folder = Path(sysconfig.get_path("purelib"), "nvidia", "cu13", "include")
        if not (folder / "cuda.h").exists():
            raise missing(f"no cuda.h in {folder}: install requirements-dev.txt")
        return ["-isystem", folder]
    folder = Path(os.environ.get("ROCM_PATH", "/usr"), "include")
    if not (folder / "hip" / "hip_runtime_api.h").exists():
        raise missing(f"no HIP in {folder}: install libamdhip64-dev, or set ROCM_PATH")
    # As -isystem, /usr/include would come before the C++ library's headers, and break them.
    search = [] if folder == Path("/usr/include") else ["-isystem", folder]
    return ["-D__HIP_PLATFORM_AMD__", *search]


def compiler():
    """The start of a command that compiles C++ of this project."""
    command = shlex.split(os.environ.get("CXX", "c++"))
    if shutil.which("ccache") and "ccache" not in command[0]:
        command.insert(0, "ccache")
    warnings = ["-Wall", "-Wextra", "-Wno-missing-field-initializers"]
    if os.environ.get("CI"):
        warnings.append("-Werror")
    return [*command, "-std=c++20", "-pthread", "-fPIC", *warnings, f"-I{ROOT / 'cpp'}"]


def compile_object(source, output, *flags):
    """A step of its own, because ccache keeps nothing of a command that links."""
    subprocess.run([*compiler(), *flags, "-c", source, "-o", output], check=True)
    return output


def build(vendor, folder):
    """Returns the path of the fake driver of "cuda" or "hip".

    Without the vendor's headers, it skips the calling test, or fails it in CI.
    """
    name = LIBRARIES[vendor]
    path = Path(folder, name)
    code = compile_object(DRIVERS / "fake_driver.cpp", f"{path}.o", *header_flags(vendor))
    subprocess.run([*compiler(), "-shared", f"-Wl,-soname,{name}", code, "-o", path], check=True)
    return path


class Counters(ctypes.Structure):
    """Of this process. `pinned_bytes` and `events` count what is live."""

    _fields_ = tuple(
        (name, c_int64) for name in ("ipc_opens", "ipc_closes", "copies", "pinned_bytes", "events")
    )


class FakeGpu:
    """Loads a fake driver into this process for good, where the runtime then finds it.

    It has two GPUs. Addresses and streams are integers; stream 0 is the default stream of `gpu`.
    tests/drivers/fake_driver.h is the contract.
    """

    def __init__(self, path):
        self._library = ctypes.CDLL(str(path))

    def _call(self, name, *arguments, result=None):
        function = self._library[f"fake_{name}"]
        function.restype = result
        return function(*arguments)

    def allocate(self, size, gpu=0, shareable=True):
        return self._call(
            "allocate", c_int(gpu), c_size_t(size), c_bool(shareable), result=c_void_p
        )

    def free(self, address):
        self._call("free", c_void_p(address))

    def read(self, address, size):
        data = ctypes.create_string_buffer(size)
        self._call("read", data, c_void_p(address), c_size_t(size))
        return data.raw

    def write(self, address, data):
        self._call("write", c_void_p(address), c_char_p(data), c_size_t(len(data)))

    def new_stream(self, gpu=0):
        return self._call("new_stream", c_int(gpu), result=c_void_p)

    def hold(self, stream=0, gpu=0):
        self._call("hold", c_int(gpu), c_void_p(stream))

    def queue_write(self, address, data, stream=0, gpu=0):
        """Writes when `stream`, which must be held, is released."""
        write = c_void_p(address), c_char_p(data), c_size_t(len(data))
        self._call("queue_write", c_int(gpu), c_void_p(stream), *write)

    def release(self, stream=0, gpu=0):
        self._call("release", c_int(gpu), c_void_p(stream))

    def set_faulted(self, faulted):
        self._call("set_faulted", c_bool(faulted))

    def set_isolated(self, isolated):
        self._call("set_isolated", c_bool(isolated))

    def counters(self):
        counters = Counters()
        self._call("counters", ctypes.byref(counters))
        return {name: getattr(counters, name) for name, _ in Counters._fields_}
