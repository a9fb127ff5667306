"""The compiled instances of a kernel: which one serves a call, and how long it is kept."""

from __future__ import annotations

import collections
import dataclasses
import warnings
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from pullback import _core
from pullback._warnings import PullbackWarning
from pullback.taichi._base import _external_arrays, _state
from pullback.taichi._base._lengths import Formulas
from pullback.taichi._base._ownership import OwnedTable
from pullback.taichi._fields._ndarray import Ndarray
from pullback.taichi._fields._storage import Storage
from pullback.taichi._kernels._captures import Captured, is_number
from pullback.taichi._values import _structs
from pullback.taichi._values._annotations import MatrixType
from pullback.taichi._values._matrix import Matrix

_RECENT_CODES = 4
# How many instances are kept that differ only in captured numbers.
_MAX_VARIANTS = 16


def template_key(label: str, value: Any, owners: list[object]) -> object:
    """Adds to `owners` the objects that the key names by their ids."""
    if is_number(value) or isinstance(value, str | range):
        return type(value), repr(value)
    if isinstance(value, (np.ndarray, Ndarray)) or _external_arrays.is_tensor(value):
        raise TypeError(f"{label} is an array, so it must be annotated with ti.types.ndarray(), not ti.template()")
    if isinstance(value, _structs.Struct):
        owners += value._methods.values()
        return template_key(label, _structs.Struct.to_dict(value), owners), *map(id, value._methods.values())
    if isinstance(value, dict):
        return type(value), *(template_key(label, item, owners) for item in value.items())
    if isinstance(value, (tuple, list, Matrix)):
        return type(value), *(template_key(label, member, owners) for member in value)
    if isinstance(value, MatrixType):
        return value
    owners.append(value)
    return id(value)


@dataclasses.dataclass(eq=False)
class Instance:
    """One translation of a kernel. It must not refer to the user's objects, or they would never be freed."""

    code: _core.Code
    # The code's fields. An integer is the position of an array among the array arguments.
    fields: list[_core.Field | int]
    # Which lengths of the arrays it serves, and the slots there of the code's settings.
    formulas: Formulas
    setting_slots: list[int]
    # The positions of the arrays that it writes.
    written: frozenset[int]
    # The places in `fields` of the arrays whose duals it names. A dual is allocated when it is first needed.
    duals: list[int]
    # The fields and ndarrays of floats that it writes and that have no gradient.
    lacking_fields: list[weakref.ref[Storage]]
    lacking_arrays: list[int]
    # Zeros with the structure of what the body returned.
    result: Any
    captured: Captured
    # For a kernel without array arguments.
    program: _core.Program | None = None
    # Its programs on particular ndarrays, by their ids.
    bound: OwnedTable[_core.Program] = dataclasses.field(default_factory=OwnedTable)
    _latest: tuple[tuple[int, ...] | None, list[Any]] = dataclasses.field(default_factory=lambda: (None, []))

    def settings_for(self, lengths: tuple[int, ...]) -> list[Any] | None:
        """None if it does not serve arrays with these lengths."""
        if lengths != self._latest[0]:
            formulas = self.formulas
            values = formulas.examples if lengths == formulas.lengths else formulas.evaluate(lengths)
            if values is None:
                return None
            self._latest = lengths, [values[slot] for slot in self.setting_slots]
        return self._latest[1]

    def retain(self, program: _core.Program, arrays: list[Any], templates: list[Any]) -> bool:
        """Keeps `program` while it is the right one for these very arguments, if that can be known."""
        if not all(isinstance(array, Ndarray) for array in arrays):
            return _state.context().lender.retain(program, arrays + templates)
        self.bound.put(tuple(map(id, arrays)), program, arrays)
        return True


class Instances:
    """Those of one kernel since the last `ti.init`.

    Instances that differ only in their lengths and in what they have captured are a *family*.
    """

    def __init__(self, context: _state.Context) -> None:
        self.registry = context.instances
        self.registry.add(self)
        self._changed_constants, self._has_warned = context.changed_constants, False
        self._families: OwnedTable[list[Instance]] = OwnedTable()
        # They hold no fields. They keep machine code loaded for the next object that is like a dropped one.
        self._recent: collections.deque[_core.Code] = collections.deque(maxlen=_RECENT_CODES)

    def family(self, key: Hashable) -> Sequence[Instance]:
        return self._families.entries.get(key, ())

    def warn_of_change(self, old: Captured) -> None:
        """Once for each kernel and each constant. `old` is of the instance that no longer serves."""
        changes = [change for change in old.changes() if change.is_constant]
        is_new = self._changed_constants.isdisjoint(change.name for change in changes)
        self._changed_constants.update(change.name for change in changes)
        if changes and is_new and not self._has_warned:
            self._has_warned = True
            message = (
                f"{changes[0].name} has changed, so kernel {old.kernel} compiles again, where Taichi would keep the "
                "old value. Pass a value that changes as an argument, or keep it in a field"
            )
            warnings.warn_explicit(message, PullbackWarning, *changes[0].position)

    def add(self, key: Hashable, instance: Instance, owners: Sequence[object]) -> None:
        """The family ends with any of `owners`."""
        everyone = {id(owner): owner for owner in (*self._families.owners(key), *owners)}
        family = [other for other in self.family(key) if other.captured.can_hold()]
        objects = instance.captured.identities.keys()
        alike = [other for other in family if other.captured.identities.keys() == objects]
        for other in [other for other in alike if not other.captured.hold()][: -(_MAX_VARIANTS - 1)]:
            family.remove(other)
        self._families.put(key, [*family, instance], everyone.values())
        self._recent.append(instance.code)

    def forget(self, field: _core.Field | None) -> None:
        """The families that use `field`, or else all."""
        for key, family in self._families.entries.copy().items():
            if field is None or any(field in instance.fields for instance in family):
                self._families.drop(key)
        if field is None:
            self._recent.clear()
