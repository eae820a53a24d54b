"""This module reads and applies torch's global settings that change what an operator computes.

The procs follow the script's settings.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

_C: Any = torch._C


class _Setting(NamedTuple):
    """A setting is one global switch of torch, with its accessors."""

    get: Callable[[], Any]
    set: Callable[[Any], Any]
    default: Any
    #: The name of an older setting that covers this one. Torch raises where the two disagree.
    older: str = ""


def _flag(name: str, default: Any) -> _Setting:
    return _Setting(getattr(_C, f"_get_{name}"), getattr(_C, f"_set_{name}"), default)


def _precision(backend: str, operator: str, default: str, older: str = "") -> _Setting:
    get = functools.partial(_C._get_fp32_precision_getter, backend, operator)
    set_ = functools.partial(_C._set_fp32_precision_setter, backend, operator)
    return _Setting(get, set_, default, older)


def _reduction(dtype: str) -> _Setting:
    flag = _flag(f"cublas_allow_{dtype}_reduced_precision_reduction", (True, True))
    return flag._replace(set=lambda both: flag.set(*both))


_SETTINGS = [
    _Setting(torch.get_default_dtype, torch.set_default_dtype, torch.float32),
    _Setting(torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode, 0),
    *(_precision(on, "matmul", "none", "float32_matmul_precision") for on in ("cuda", "mkldnn")),
    *(_precision("cuda", each, "tf32", "cudnn_allow_tf32") for each in ("conv", "rnn")),
    *(_precision("mkldnn", each, "none") for each in ("conv", "rnn")),
    *(_flag(f"{each}_enabled", True) for each in ("cudnn", "mkldnn")),
    *(_flag(f"{each}_deterministic", False) for each in ("cudnn", "mkldnn")),
    _flag("cudnn_benchmark", False),
    _flag("cublas_allow_fp16_accumulation", False),
    *map(_reduction, ("fp16", "bf16")),
]
_GETTERS = [each.get for each in _SETTINGS]

Values = list[Any]
DEFAULTS: Values = [each.default for each in _SETTINGS]


class SettingsDelta(NamedTuple):
    """These are the settings that the script has changed.

    Only they are sent, so that a proc keeps whatever else it has set for itself.
    """

    older: dict[str, Any]  # by name
    by_number: dict[int, Any]  # by position in `_SETTINGS`

    def followed_by(self, later: "SettingsDelta") -> "SettingsDelta":
        return SettingsDelta(self.older | later.older, self.by_number | later.by_number)


def current() -> Values:
    return [get() for get in _GETTERS]


def changes(before: Values, now: Values) -> SettingsDelta:
    by_number = {number: value for number, value in enumerate(now) if value != before[number]}
    older = {}
    for number in by_number:
        if name := _SETTINGS[number].older:
            with contextlib.suppress(RuntimeError):  # the script uses only the newer form
                older[name] = _flag(name, None).get()
    # Applying an older setting overwrites all that it covers, so those are sent too.
    for number, setting in enumerate(_SETTINGS):
        if setting.older in older:
            by_number[number] = now[number]
    return SettingsDelta(older, by_number)


def apply(worker: object, changes: SettingsDelta) -> None:
    """Runs on a worker, as a command."""
    for name, value in changes.older.items():
        _flag(name, None).set(value)
    for number, value in changes.by_number.items():
        _SETTINGS[number].set(value)


def of_the_controller() -> Values:
    """Returns the settings that decide which operators the script issues."""
    kernels = "flash", "mem_efficient", "math", "cudnn", "overrideable"
    return [
        *(getattr(_C, f"_get_{kernel}_sdp_enabled")() for kernel in kernels),
        *_C._get_sdp_priority_order(),
        _C._get_math_sdp_allow_fp16_bf16_reduction(),
        torch.backends.mha.get_fastpath_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_anomaly_enabled(),
    ]
