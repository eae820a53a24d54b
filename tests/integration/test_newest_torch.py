"""Collectives and training pass their tests on the newest torch, which pip gives by default."""

import os
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
TESTS = ROOT / "tests/python"
NEWEST_TORCH = "2.14.1"
PATTERNS = [
    "torch_api/test_*.py",
    "checkpoint/test_*.py",
    "test_collectives*.py",
    "test_gpu_groups*.py",
    "test_ft_*.py",
    "test_training*.py",
    "test_parallel*.py",
    "test_weight_store*.py",
]
FILES = sorted(str(path.relative_to(TESTS)) for each in PATTERNS for path in TESTS.rglob(each))
pytestmark = pytest.mark.timeout(3600)  # the first test may download torch


@pytest.fixture(scope="module")
def python() -> Path:
    """Of an environment with the development pins, apart from torch and what that pins itself."""
    pins = (ROOT / "requirements-dev.txt").read_text().splitlines()
    others = [pin for pin in pins if not pin.startswith(("torch==", "nvidia-"))]
    requirements = ROOT / "build/requirements-newest-torch.txt"
    requirements.parent.mkdir(exist_ok=True)
    requirements.write_text("\n".join([f"torch=={NEWEST_TORCH}", *others, ""]))
    make_venv = ["scripts/make_venv.sh", "build/newest-torch", requirements, "--editable"]
    subprocess.run(make_venv, cwd=ROOT, check=True)
    return ROOT / "build/newest-torch/bin/python"


def test_the_environment_has_the_newest_torch_and_this_checkout(python: Path) -> None:
    script = "import torch, monarch; print(torch.__version__.partition('+')[0], monarch.__file__)"
    found = subprocess.run([python, "-c", script], capture_output=True, text=True, check=True)
    assert found.stdout.split() == [NEWEST_TORCH, str(ROOT / "python/monarch/__init__.py")]


@pytest.mark.parametrize("name", FILES)
def test_its_tests_pass_on_the_newest_torch(python: Path, name: str) -> None:
    environment = os.environ | {"PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}"}
    command = [python, "-m", "pytest", "--quiet", "--tb=short", f"tests/python/{name}"]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
