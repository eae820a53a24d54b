"""Each way to install the package gives one that works away from the checkout."""

import os
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
pytestmark = pytest.mark.timeout(1800)  # a test may download torch and compile the runtime

OTHER_TORCH = "2.14.1"  # beside the pinned one; a CUDA build, with many libraries of its own

SEND_A_TENSOR = """
import {first}
import {second}
import torch
from monarch.actor import Actor, endpoint, this_host

class Doubler(Actor):
    @endpoint
    def double(self, tensor):
        return torch.__version__, 2 * tensor

doubler = this_host().spawn_procs().spawn("doubler", Doubler)
for size in (3, 1_000_000):  # in the message, and in shared memory
    version, doubled = doubler.double.call_one(torch.arange(size)).get()
    assert version == torch.__version__ and torch.equal(doubled, 2 * torch.arange(size))
print(version.partition("+")[0])
"""

SLOW_START = """
import time
from monarch.actor import this_host

start = time.monotonic()
this_host().spawn_procs({"workers": 8}, bootstrap=lambda: time.sleep(3)).initialized.get()
print(time.monotonic() - start)
"""


def run(*command: str | Path, cwd: Path, **variables: str) -> str:
    """Runs as a user would: without the development tools, or any loader or Python variable."""
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("LD_", "PYTHON", "VIRTUAL_ENV", "MONARCH_"))
    }
    path = [entry for entry in os.get_exec_path() if not Path(entry).is_relative_to(ROOT)]
    environment |= {"PATH": os.pathsep.join(path), **variables}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@dataclass
class Venv:
    home: Path

    def __post_init__(self) -> None:
        self.create()

    def create(self) -> None:
        run(sys.executable, "-m", "venv", "venv", cwd=self.home)

    def run(self, program: str, *arguments: str | Path, **variables: str) -> str:
        return run(self.home / "venv/bin" / program, *arguments, cwd=self.home, **variables)

    def pip(self, *arguments: str | Path) -> str:
        # pip builds in random directories. With these, ccache sees the same relative paths.
        ccache = {"CCACHE_BASEDIR": "/", "SKBUILD_BUILD_DIR": "build/wheel"}
        # pip reuses the wheel that it built from a URL. That must not outlast this run.
        cache = str(self.home.parent / "pip-cache")
        return self.run("pip", *arguments, PIP_CACHE_DIR=cache, **ccache)

    def add_to_path(self, directory: Path) -> None:
        site_packages = self.run("python", "-c", "import site; print(site.getsitepackages()[0])")
        Path(site_packages.strip(), "shared.pth").write_text(f"{directory}\n")

    def run_script(self, source: str) -> str:
        (self.home / "script.py").write_text(source)
        return self.run("python", "script.py")


class UvEnvironment(Venv):
    def create(self) -> None:
        (self.home / "tools").mkdir()
        self.tools = Venv(self.home / "tools")
        self.tools.pip("install", "uv")
        self.uv("venv", "--python", sys.executable, self.home / "venv")

    def pip(self, *arguments: str | Path) -> str:
        return self.uv("pip", *arguments, "--python", self.home / "venv")

    def uv(self, *arguments: str | Path) -> str:
        return self.tools.run("uv", *arguments, UV_CACHE_DIR=str(self.home / "uv-cache"))


class CondaEnvironment(Venv):
    """It has an interpreter and a C++ library of its own."""

    def create(self) -> None:
        micromamba = shutil.which("micromamba") or pytest.skip("needs micromamba")
        python = f"python={sys.version_info.major}.{sys.version_info.minor}"
        options = ["--yes", "--override-channels", "--channel", "conda-forge"]
        command = [micromamba, "create", *options, "--prefix", self.home / "venv", python, "pip"]
        run(*command, cwd=self.home, MAMBA_REGISTER_ENVS="false")


@pytest.fixture
def venv(tmp_path: Path) -> Venv:
    return Venv(tmp_path)


def pinned_torch() -> str:
    pins = (ROOT / "requirements-dev.txt").read_text()
    (version,) = re.findall(r"^torch==(\S+)", pins, re.MULTILINE)
    return version


def install_torch(home: Path, version: str) -> Iterator[Path]:
    """Yields a directory with torch and what it needs. None of that is a dependency of ours."""
    Venv(home).run("pip", "install", "--no-compile", "--target", "packages", f"torch=={version}")
    yield home / "packages"
    shutil.rmtree(home)  # gigabytes, which pytest would keep


@pytest.fixture(scope="session")
def torch_directory(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Path]:
    yield from install_torch(tmp_path_factory.mktemp("torch"), pinned_torch())


@pytest.fixture(scope="session")
def other_torch_directory(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Path]:
    yield from install_torch(tmp_path_factory.mktemp("torch"), OTHER_TORCH)


@pytest.fixture(scope="session")
def sdist(tmp_path_factory: pytest.TempPathFactory) -> Path:
    directory = tmp_path_factory.mktemp("sdist")
    build = "import sys, scikit_build_core.build as backend; backend.build_sdist(sys.argv[1])"
    run(sys.executable, "-c", build, directory, cwd=ROOT)
    (archive,) = directory.glob("*.tar.gz")
    return archive


@pytest.fixture(scope="session")
def wheel(tmp_path_factory: pytest.TempPathFactory, sdist: Path) -> Path:
    """Built from the sdist, as a release is."""
    venv = Venv(tmp_path_factory.mktemp("wheel"))
    venv.pip("wheel", "--no-deps", sdist)
    (archive,) = venv.home.glob("*.whl")
    return archive


def test_the_sdist_holds_sources_and_nothing_built(sdist: Path) -> None:
    with tarfile.open(sdist) as archive:
        names = {member.name.partition("/")[2] for member in archive if member.isfile()}
    sources = run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    assert names - set(sources.splitlines()) == {"PKG-INFO"}
    assert {"CMakeLists.txt", "LICENSE", "python/monarch/py.typed"} <= names
    built = re.compile(r"^(build|dist|\.venv)/|cache_*/|\.(a|o|pyc|so)$|monarch-host$|_native")
    assert [name for name in names if built.search(name)] == []


def test_the_wheel_holds_one_typed_package(wheel: Path) -> None:
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        assert "class Extent" in archive.read("monarch/_native.pyi").decode()
    assert "monarch/py.typed" in names
    assert [name for name in names if not re.match(r"monarch/|[^/]*\.dist-info/", name)] == []


@pytest.mark.parametrize("kind", [Venv, UvEnvironment, CondaEnvironment])
def test_the_wheel_runs_without_torch_and_then_with_either_version(
    request: pytest.FixtureRequest, tmp_path: Path, wheel: Path, kind: type[Venv]
) -> None:
    environment = kind(tmp_path)
    environment.pip("install", wheel)
    assert not re.search(r"^(torch|numpy)\b", environment.pip("freeze"), re.MULTILINE)
    assert wheel.name.split("-")[1] in environment.run("monarch", "--version")
    readme = (ROOT / "README.md").read_text()
    example, output = re.findall(r"```python\n([^`]*)```\n```text\n(.*?)```", readme, re.DOTALL)[0]
    assert environment.run_script(example) == output

    torches = {pinned_torch(): "torch_directory", OTHER_TORCH: "other_torch_directory"}
    for version, fixture in torches.items():
        environment.add_to_path(request.getfixturevalue(fixture))
        for first, second in (("torch", "monarch.actor"), ("monarch.actor", "torch")):
            script = SEND_A_TENSOR.format(first=first, second=second)
            assert environment.run_script(script) == f"{version}\n"


def test_slow_bootstraps_overlap(venv: Venv, wheel: Path) -> None:
    venv.pip("install", wheel)
    assert 3 <= float(venv.run_script(SLOW_START)) < 6  # any two in turn would take 6 s


@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_an_installed_package_runs_the_demo(
    request: pytest.FixtureRequest, venv: Venv, torch_directory: Path, source: str
) -> None:
    """From git, pip takes the last commit, not the working tree."""
    if source == "git":  # older versions of pip refuse this URL without a host
        url = "git+" + ROOT.as_uri().replace("file://", "file://localhost", 1)
    else:
        url = request.getfixturevalue(source).as_uri()
    venv.add_to_path(torch_directory)
    venv.pip("install", f"monarch-cpp[torch] @ {url}")
    location = venv.run("python", "-c", "import monarch; print(monarch.__file__)")
    assert Path(location.strip()).is_relative_to(venv.home)
    assert "held-out loss" in venv.run("monarch", "demo", "--steps", "5").lower()
