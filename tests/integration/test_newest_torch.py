"""Collectives and training pass their tests on the newest torch, which pip gives by default."""

import subprocess
from pathlib import Path

import environments
import pytest

ROOT = Path(__file__).resolve().parents[2]
TESTS = ROOT / "tests/python"
NEWEST_TORCH = "2.14.1"
PATTERNS = [
    "torch_api/test_*.py",
    "checkpoint/test_*.py",
    "data/test_*.py",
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
    return environments.python_with("newest-torch", f"torch=={NEWEST_TORCH}", "nvidia-")


def test_the_environment_has_the_newest_torch_and_this_checkout(python: Path) -> None:
    script = "import torch, monarch; print(torch.__version__.partition('+')[0], monarch.__file__)"
    found = subprocess.run([python, "-c", script], capture_output=True, text=True, check=True)
    assert found.stdout.split() == [NEWEST_TORCH, str(ROOT / "python/monarch/__init__.py")]


@pytest.mark.parametrize("name", FILES)
def test_its_tests_pass_on_the_newest_torch(python: Path, name: str) -> None:
    environments.assert_tests_pass(python, name)
