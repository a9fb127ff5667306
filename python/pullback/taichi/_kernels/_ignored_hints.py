"""Hints that steer Taichi's GPU code or its log. They change no result, so programs may keep them."""

from __future__ import annotations

from typing import Any

TRACE, DEBUG, INFO, WARN, ERROR, CRITICAL = _LEVELS = "trace", "debug", "info", "warn", "error", "critical"


def block_local(*args: Any) -> None:
    """Asks for a GPU's shared memory. A CPU's caches do that job unasked."""


def cache_read_only(*args: Any) -> None:
    """Asks for a GPU's read-only cache. A CPU's caches do that job unasked."""


def assume_in_range(val: Any, base: Any, low: Any, high: Any) -> Any:
    """Gives `val`. Pullback bounds indices by itself, and takes no promise on trust."""
    return val


def set_logging_level(level: str) -> None:
    """Pullback has no log to quieten: its warnings go through Python's `warnings`."""
    if level not in _LEVELS:
        raise ValueError(f"level is {level!r} but must be one of {', '.join(_LEVELS)}")
