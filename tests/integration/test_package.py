"""Each way to install the package gives one that works away from the checkout."""

import os
import re
import subprocess
import sys
import tarfile
import zipfile
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
pytestmark = pytest.mark.timeout(1800)  # a test may download torch and compile the runtime

FIRST_ACTOR = """
from monarch.actor import Actor, current_rank, endpoint, this_host

class Greeter(Actor):
    @endpoint
    def greet(self, name: str) -> str:
        return f"{current_rank().rank}:{name}"

greeters = this_host().spawn_procs({"workers": 2}).spawn("greeters", Greeter)
print(*greeters.greet.call("world").get().values())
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
        (site_packages,) = self.home.glob("venv/lib/python*/site-packages")
        (site_packages / "shared.pth").write_text(f"{directory}\n")


@pytest.fixture
def venv(tmp_path: Path) -> Venv:
    return Venv(tmp_path)


@pytest.fixture(scope="session")
def torch_directory(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """Holds the pinned torch and what it needs. None of that is a dependency of ours."""
    (pin,) = re.findall(r"^torch==\S+", (ROOT / "requirements-dev.txt").read_text(), re.MULTILINE)
    venv = Venv(tmp_path_factory.mktemp("torch"))
    venv.run("pip", "install", "--no-compile", "--target", "packages", pin)
    return venv.home / "packages"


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


def test_the_wheel_runs_actors_without_torch(venv: Venv, wheel: Path) -> None:
    venv.pip("install", wheel)
    assert not re.search(r"^(torch|numpy)==", venv.pip("freeze"), re.MULTILINE)
    (venv.home / "first_actor.py").write_text(FIRST_ACTOR)
    assert venv.run("python", "first_actor.py") == "0:world 1:world\n"
    assert wheel.name.split("-")[1] in venv.run("monarch", "--version")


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
