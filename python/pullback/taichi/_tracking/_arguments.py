"""The arguments of a call with a custom gradient, as its partner must find them."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from pullback.taichi._base._external_arrays import is_tensor
from pullback.taichi._tracking._tracked import value_of


def _is_vector(value: object) -> bool:
    """Or a matrix or a struct, which copy themselves."""
    return type(value).__module__ in ("pullback.taichi._values._matrix", "pullback.taichi._values._structs")


def _is_constant_tensor(value: Any) -> bool:
    return is_tensor(value) and not value.requires_grad


def _can_change(value: object) -> bool:
    return isinstance(value, np.ndarray | list | dict | tuple) or _is_vector(value) or _is_constant_tensor(value)


def _copy(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.copy("K")
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map(_copy, value))
    if isinstance(value, list | dict):
        twin = copy.copy(value)
        for key in value if isinstance(value, dict) else range(len(value)):
            twin[key] = _copy(value[key])
        return twin
    return value.clone() if _is_constant_tensor(value) else copy.copy(value) if _is_vector(value) else value


def _same(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if isinstance(a, np.ndarray):
        return isinstance(b, np.ndarray) and a.shape == b.shape and a.tobytes() == b.tobytes()
    if type(a) is not type(b):
        return False
    if isinstance(a, dict):
        return list(a) == list(b) and _same(list(a.values()), list(b.values()))
    if isinstance(a, list | tuple) or _is_vector(a):
        return len(a) == len(b) and all(map(_same, a, b))
    if _is_constant_tensor(a):
        return bool(a.equal(b))
    return isinstance(value_of(a), int | float) and bool(a == b)


class _History:
    """Of one object. Calls that find it unchanged share one copy."""

    def __init__(self, original: Any) -> None:
        self.original = original
        self.latest = _copy(original)
        # Whether it had not changed since then when the first partner was called.
        self.is_current: bool | None = None


_histories: weakref.WeakValueDictionary[int, _History] = weakref.WeakValueDictionary()


def keep(argument: Any) -> Callable[[], Any]:
    """A partner gets the object itself unless that has changed since, so that what it writes there is seen."""
    if not _can_change(argument):
        return lambda: argument
    history = _histories.get(id(argument))
    if history is None:
        history = _histories[id(argument)] = _History(argument)
    elif not _same(history.latest, argument):
        history.latest = _copy(argument)
    history.is_current, kept = None, history.latest

    def recall() -> Any:
        if history.is_current is None:
            history.is_current = _same(history.latest, history.original)
        return history.original if history.is_current and kept is history.latest else kept

    return recall
