"""Running a program so that it leaves fields, gradients and random numbers as it found them."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from pullback import _core
from pullback.taichi._base import _state
from pullback.taichi._pure._bindings import restoring_bindings

_Result = TypeVar("_Result")


def run_isolated(
    program: Callable[[], _Result],
    users: object,
    *,
    draws: int | None = None,
    deterministic: bool = False,
    muted: bool = False,
    skips_kernels: bool = False,
) -> _Result:
    """`users` leads to the user's function and objects. The options are those of the core's `Isolation`.

    Other threads wait until the end.
    """
    context, results = _state.context(), []

    def run() -> None:
        outer, context.span = context.span, _state.Span()
        try:
            with restoring_bindings(users):
                results.append(program())
        finally:
            context.span.is_undone = True
            context.span = outer

    _core.isolate(context.runtime, run, draws, deterministic, muted, skips_kernels)
    return results[0]
