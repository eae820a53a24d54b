"""These remote functions log on the procs of the active mesh, in order with tensor operations."""

import logging
from typing import Any

from monarch.tensor_engine import remote

_logger = logging.getLogger(__name__)


def _log(*args: Any, level: int = logging.WARNING, **kwargs: Any) -> None:
    _logger.log(level, *args, **kwargs)


def _set_level(level: int) -> None:
    _logger.setLevel(level)


log_remote = remote(_log, propagate="inspect")
set_logging_level_remote = remote(_set_level, propagate="inspect")
