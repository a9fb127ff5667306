"""A table whose entries end with the objects that they are about."""

from __future__ import annotations

import gc
import sys
import weakref
from collections.abc import Hashable, Iterable
from typing import Any, Generic, TypeVar

_Value = TypeVar("_Value")


class _Tether:
    """Is watched in place of an object that has no weak references, such as a `SimpleNamespace`."""

    def __init__(self, value: object) -> None:
        self.value = value


_tethers: dict[int, _Tether] = {}


def _cut_tethers() -> None:
    """Drops those whose object nothing else refers to."""
    unshared = _Tether(object())
    for key, tether in _tethers.copy().items():
        if sys.getrefcount(tether.value) == sys.getrefcount(unshared.value):
            _tethers.pop(key, None)


def _before_collection(phase: str, details: dict[str, int]) -> None:
    if phase == "start" and details["generation"] == 2:
        _cut_tethers()


def _watchable(owner: object) -> object:
    if type(owner).__weakrefoffset__ != 0:
        return owner
    if _before_collection not in gc.callbacks:
        gc.callbacks.append(_before_collection)
    _cut_tethers()
    return _tethers.setdefault(id(owner), _Tether(owner))


def watch(owner: object) -> weakref.ref[Any]:
    """A weak reference that dies before the memory of `owner` is used again."""
    return weakref.ref(_watchable(owner))


class OwnedTable(Generic[_Value]):
    """An entry goes before the memory of any of its owners is used again, so a key may hold their ids.

    A value must not refer to its owners.
    """

    def __init__(self) -> None:
        self.entries: dict[Hashable, _Value] = {}
        self._watches: dict[Hashable, list[weakref.ref[Any]]] = {}

    def put(self, key: Hashable, value: _Value, owners: Iterable[object]) -> None:
        # Weak, or the table would be in a cycle and would hold its values until the next collection.
        table = weakref.ref(self)

        def end(_: object) -> None:
            if (alive := table()) is not None:
                alive.drop(key)

        watches = [weakref.ref(_watchable(owner), end) for owner in owners]
        self._watches[key] = watches
        self.entries[key] = value

    def owners(self, key: Hashable) -> list[object]:
        return [owner for watch in self._watches.get(key, ()) if (owner := watch()) is not None]

    def drop(self, key: Hashable) -> None:
        self._watches.pop(key, None)
        self.entries.pop(key, None)
