"""Taichi's log, which programs write to and redirect. Pullback's own warnings go through Python's `warnings`."""

import sys
from collections.abc import Callable

from pullback._core import Error

TRACE, DEBUG, INFO, WARN, ERROR, CRITICAL = "trace", "debug", "info", "warn", "error", "critical"
supported_log_levels = [TRACE, DEBUG, INFO, WARN, ERROR, CRITICAL]
_least = supported_log_levels.index(INFO)


def _rank(level: str) -> int:
    if level not in supported_log_levels:
        raise ValueError(f"level is {level!r} but must be one of {', '.join(supported_log_levels)}")
    return supported_log_levels.index(level)


def set_logging_level(level: str) -> None:
    """Hides the program's messages below this level."""
    global _least
    _least = _rank(level)


def is_logging_effective(level: str) -> bool:
    return _rank(level) >= _least


def _get_logging(level: str) -> Callable[..., None]:
    def log(message: str, *args: object, **kwargs: object) -> None:
        text = message.format(*args, **kwargs) if args or kwargs else message
        if level == ERROR:
            raise Error(text)
        if is_logging_effective(level):
            print(f"[{level}] {text}", file=sys.stderr)

    return log


trace, debug, info, warn, error, critical = map(_get_logging, supported_log_levels)
