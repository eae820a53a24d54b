"""This module tells whether code is the user's, a library's or the platform's."""

import enum
import functools
import os
import re
import sys
import types

import torch

from monarch._base.paths import PACKAGE_FOLDER

_OURS_OR_TORCHS = PACKAGE_FOLDER, f"{os.path.dirname(torch.__file__)}/"
_PYTHONS = f"{os.path.dirname(os.__file__)}/", "<frozen"
_INSTALLED = re.compile("/(site|dist)-packages/")


class CodeOrigin(enum.Enum):
    """The origin of code decides how much of its state the guards cover."""

    PLATFORM = enum.auto()  # Python, torch and this package, whose state is known
    LIBRARY = enum.auto()  # any other package that is installed
    USER = enum.auto()


@functools.lru_cache(4096)
def origin_of_file(file: str) -> CodeOrigin:
    if file.startswith(_OURS_OR_TORCHS):
        return CodeOrigin.PLATFORM
    if _INSTALLED.search(file):
        return CodeOrigin.LIBRARY
    return CodeOrigin.PLATFORM if file.startswith(_PYTHONS) else CodeOrigin.USER


@functools.lru_cache(4096)
def origin_of(value: type | types.ModuleType) -> CodeOrigin:
    name = str(value.__module__ if isinstance(value, type) else vars(value).get("__name__"))
    package = name.partition(".")[0]
    if package in sys.stdlib_module_names or package in ("torch", "monarch"):
        return CodeOrigin.PLATFORM
    file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
    return origin_of_file(file) if isinstance(file, str) else CodeOrigin.USER
