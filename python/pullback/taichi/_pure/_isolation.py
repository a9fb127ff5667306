"""Running a program so that it leaves fields, gradients and random numbers as it found them."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from pullback import _core
from pullback.taichi._base import _state

_Result = TypeVar("_Result")


def run_isolated(
    program: Callable[[], _Result],
    *,
    draws: int | None = None,
    deterministic: bool = False,
    muted: bool = False,
    skips_kernels: bool = False,
) -> _Result:
    """The options are those of the core's `Isolation`. Other threads wait until the end."""
    results = []
    _core.isolate(
        _state.context().runtime, lambda: results.append(program()), draws, deterministic, muted, skips_kernels
    )
    return results[0]
