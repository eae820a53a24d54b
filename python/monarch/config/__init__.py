"""This package has the process-wide settings.

An override beats the environment, which beats the default.
"""

from monarch._settings.enums import ChannelTransport, Encoding
from monarch._settings.store import (
    clear_runtime_config,
    configure,
    configured,
    get_global_config,
    get_runtime_config,
)
from monarch.config._parametrize import parametrize_config, parametrize_config_pointwise

__all__ = [
    "ChannelTransport",
    "Encoding",
    "clear_runtime_config",
    "configure",
    "configured",
    "get_global_config",
    "get_runtime_config",
    "parametrize_config",
    "parametrize_config_pointwise",
]
