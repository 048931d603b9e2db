"""The library's log. Warnings show by default; `set_level("info")` also shows its choices."""

import logging
import sys

from glulam.errors import unknown

__all__ = ["debug", "error", "info", "logger", "set_level", "warning"]

_LEVELS = {
    "internal_error": logging.CRITICAL,
    "error": logging.ERROR,
    "warning": logging.WARNING,
    "info": logging.INFO,
    "verbose": logging.DEBUG,
    "debug": logging.DEBUG,
}

_log = logging.getLogger("glulam")
debug, info, warning, error = _log.debug, _log.info, _log.warning, _log.error


def set_level(level: str) -> None:
    """Show messages of this level and above, TensorRT's included."""
    if level not in _LEVELS:
        raise unknown("log level", level, _LEVELS)
    _log.setLevel(_LEVELS[level])
    if not _log.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("[glulam] %(levelname)s %(message)s"))
        _log.addHandler(handler)


logger = sys.modules[__name__]  # for `from glulam.logger import logger`
