"""Hints that steer Taichi's GPU code. They change no result, so programs may keep them."""

from __future__ import annotations

from typing import Any


def block_local(*args: Any) -> None:
    """Asks for a GPU's shared memory. A CPU's caches do that job unasked."""


def cache_read_only(*args: Any) -> None:
    """Asks for a GPU's read-only cache. A CPU's caches do that job unasked."""


def assume_in_range(val: Any, base: Any, low: Any, high: Any) -> Any:
    """Gives `val`. Pullback bounds indices by itself, and takes no promise on trust."""
    return val
