"""Installs the servers that tests need from conda-forge."""

import os
import shutil
import subprocess

import pytest


def install(prefix, program, *packages):
    """Returns the path of the program, after installing the packages if it is missing."""
    if not (path := prefix / "bin" / program).exists():
        micromamba = shutil.which("micromamba") or pytest.skip("needs micromamba")
        options = ["--yes", "--override-channels", "--channel", "conda-forge", "--prefix", prefix]
        environment = os.environ | {"MAMBA_REGISTER_ENVS": "false"}
        subprocess.run([micromamba, "create", *options, *packages], env=environment, check=True)
    return path
