"""This module lists torch's global settings that change what an operator computes.

It calls their native accessors, and not the properties of `torch.backends`, since issuing an
operator on distributed tensors may have to read them all.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

_C: Any = torch._C


class Setting(NamedTuple):
    """A setting is one global switch of torch, with its accessors."""

    get: Callable[[], Any]
    set: Callable[[Any], Any]
    default: Any
    #: The name of an older setting that covers this one. Torch raises where the two disagree.
    older: str = ""


def _flag(name: str, default: Any) -> Setting:
    return Setting(getattr(_C, f"_get_{name}"), getattr(_C, f"_set_{name}"), default)


def _precision(backend: str, operator: str, default: str, older: str = "") -> Setting:
    get = functools.partial(_C._get_fp32_precision_getter, backend, operator)
    set_ = functools.partial(_C._set_fp32_precision_setter, backend, operator)
    return Setting(get, set_, default, older)


def _reduction(dtype: str) -> Setting:
    flag = _flag(f"cublas_allow_{dtype}_reduced_precision_reduction", (True, True))
    return flag._replace(set=lambda both: flag.set(*both))


SETTINGS = [
    Setting(torch.get_default_dtype, torch.set_default_dtype, torch.float32),
    Setting(torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode, 0),
    *(_precision(on, "matmul", "none", "float32_matmul_precision") for on in ("cuda", "mkldnn")),
    *(_precision("cuda", each, "tf32", "cudnn_allow_tf32") for each in ("conv", "rnn")),
    *(_precision("mkldnn", each, "none") for each in ("conv", "rnn")),
    *(_flag(f"{each}_enabled", True) for each in ("cudnn", "mkldnn")),
    *(_flag(f"{each}_deterministic", False) for each in ("cudnn", "mkldnn")),
    _flag("cudnn_benchmark", False),
    _flag("cublas_allow_fp16_accumulation", False),
    *map(_reduction, ("fp16", "bf16")),
]


def older_setting(name: str) -> Setting:
    """Returns the setting that another one names in `older`."""
    return _flag(name, None)


def attention_settings() -> list[Any]:
    """Returns the settings that decide which kernel `scaled_dot_product_attention` uses."""
    kernels = "flash", "mem_efficient", "math", "cudnn", "overrideable"
    return [
        *(getattr(_C, f"_get_{kernel}_sdp_enabled")() for kernel in kernels),
        *_C._get_sdp_priority_order(),
        _C._get_math_sdp_allow_fp16_bf16_reduction(),
    ]
