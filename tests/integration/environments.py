"""Runs files of tests/python in an environment that has another release of one package."""

import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def python_with(name, pin, *left_out):
    """The environment has the other development pins, apart from those that begin as `left_out`."""
    pins = (ROOT / "requirements-dev.txt").read_text().splitlines()
    replaced = pin.partition("==")[0] + "=="
    others = [each for each in pins if not each.startswith((replaced, *left_out))]
    requirements = ROOT / f"build/requirements-{name}.txt"
    requirements.parent.mkdir(exist_ok=True)
    requirements.write_text("\n".join([pin, *others, ""]))
    make_venv = ["scripts/make_venv.sh", f"build/{name}", requirements, "--editable"]
    subprocess.run(make_venv, cwd=ROOT, check=True)
    return ROOT / f"build/{name}/bin/python"


def assert_tests_pass(python, name):
    environment = os.environ | {"PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}"}
    command = [python, "-m", "pytest", "--quiet", "--tb=short", f"tests/python/{name}"]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
