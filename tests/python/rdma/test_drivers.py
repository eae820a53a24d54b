"""The device layer keeps its promises on fakes of both GPU drivers."""

import os
import re
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import fake_gpu
import pytest
from fake_gpu import DRIVERS, ROOT, VENDORS
from hosts import PATIENCE_S

PROMISES = re.findall(r"^PROMISE\((\w+)\)", (DRIVERS / "promises.cpp").read_text(), re.MULTILINE)


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    folder = tmp_path_factory.mktemp("promises")
    sources = [DRIVERS / "promises.cpp", *sorted((ROOT / "cpp/monarch/device").glob("*.cc"))]
    with ThreadPoolExecutor() as pool:
        outputs = [folder / f"{source.stem}.o" for source in sources]
        objects = list(pool.map(fake_gpu.compile_object, sources, outputs))
    subprocess.run([*fake_gpu.compiler(), *objects, "-ldl", "-o", folder / "promises"], check=True)
    return folder / "promises"


@pytest.fixture(scope="module", params=VENDORS)
def driver(request, tmp_path_factory):
    return request.param, fake_gpu.build(request.param, tmp_path_factory.mktemp("driver"))


@pytest.mark.slow
@pytest.mark.parametrize("promise", PROMISES)
def test_the_layer_keeps(promise, program, driver, tmp_path):
    (tmp_path / "libcuda.so.1").touch()  # hides the real one, if this host has it
    search_path = filter(None, [str(tmp_path), os.environ.get("LD_LIBRARY_PATH")])
    result = subprocess.run(
        [program, promise, *driver],
        env=os.environ | {"LD_LIBRARY_PATH": ":".join(search_path)},
        capture_output=True,
        text=True,
        timeout=PATIENCE_S,
    )
    assert result.returncode == 0, result.stderr


def test_fake_memory_is_reached_only_through_the_driver(driver, run_script):
    result = run_script(
        f"""
        import ctypes, resource
        from fake_gpu import FakeGpu

        gpu = FakeGpu({str(driver[1])!r})
        address, stream = gpu.allocate(4), gpu.new_stream()
        gpu.write(address, b"abcd")
        gpu.hold(stream)
        gpu.queue_write(address + 1, b"XY", stream)
        print(gpu.read(address, 4).decode())
        gpu.release(stream)
        print(gpu.read(address, 4).decode(), gpu.counters()["copies"], flush=True)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(address, 4)
        """,
        PYTHONPATH=os.path.dirname(fake_gpu.__file__),
    )
    assert result.stdout == "abcd\naXYd 0\n", result.stderr
    assert result.returncode == -signal.SIGSEGV
