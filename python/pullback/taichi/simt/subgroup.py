"""Taichi's operations for Vulkan's subgroups. Libraries may name them, but a kernel cannot call them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from pullback.taichi._base import _errors

__all__: list[str] = []

_NAMES = frozenset(
    """
    all_equal all_true any_true barrier broadcast broadcast_first elect group_size invocation_id memory_barrier shuffle
    shuffle_down shuffle_up shuffle_xor
    """.split()
).union(f"{kind}_{op}" for kind in ("reduce", "inclusive", "exclusive") for op in "add mul min max and or xor".split())


def __getattr__(name: str) -> Callable[..., NoReturn]:
    if name not in _NAMES:
        raise _errors.missing_attribute("ti.simt.subgroup", name, _NAMES)

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        _errors.unsupported(f"Vulkan's subgroups (ti.simt.subgroup.{name})", "use ti.simt.warp")

    return refuse
