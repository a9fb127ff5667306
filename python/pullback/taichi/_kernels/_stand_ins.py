"""What the body of a kernel sees of its array arguments: declarations, with no memory behind them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from pullback import _core
from pullback._core import InvalidArgument, Plane
from pullback.taichi._base import _lengths, _state
from pullback.taichi._base._errors import unsupported
from pullback.taichi._fields._field import Field, OfMatrices, flatten_indices
from pullback.taichi._fields._storage import Storage
from pullback.taichi._kernels._array_arguments import Form
from pullback.taichi._values import _dtypes, _intrinsics, _references, _scalars

# A short inner axis mostly holds coordinates or features, and code that knows its length can be several times as fast.
# In a small array the cost of the call hides that, unless the axis is as short as a point's.
_SHORT_AXIS = 64
_POINT_AXIS = 4
_SMALL_ARRAY = 4096


class _Declared:
    """Takes the place of the core's field."""

    def __init__(self, name: str, form: Form, shape: tuple[int, ...]) -> None:
        self.name, self.has_gradient = name, form.has_gradient
        self.needs_dual = False
        whole = shape + form.element_shape if form.is_flat else shape
        self.nesting = list(range(len(whole)))[:: 1 if form.order == "C" else -1]
        components = 1 if form.is_flat else math.prod(form.element_shape)
        is_borrowed = bool(form.owner) and not form.exclusive
        self.declaration = _core.Declaration(
            name, form.dtype._core, whole, self.nesting, components, form.has_gradient, is_borrowed
        )

    def require_plane(self, plane: Plane) -> None:
        if plane is not Plane.primal and not self.has_gradient:
            raise InvalidArgument(f"{self.name} has no gradient; create it with needs_grad=True")
        self.needs_dual |= plane is Plane.dual


class _DeclaredStorage(Storage):
    def __init__(self, name: str, form: Form, core: _Declared, lengths: tuple[Any, ...]) -> None:
        super().__init__(_dtypes.f16 if form.is_widened else form.dtype, form.element_shape, name)
        self._core, self._lengths, self.offset = cast(_core.Field, core), lengths, (0,) * form.rank

    @property
    def lengths(self) -> tuple[int, ...]:
        return self._lengths

    @property
    def shape(self) -> tuple[int, ...] | None:
        """For plain Python, which may do anything with it."""
        return tuple(map(_lengths.fix, self._lengths))

    @shape.setter
    def shape(self, shape: tuple[int, ...] | None) -> None:
        self._lengths = shape or ()


class _StandIn(Field):
    """An array argument in a kernel. Of borrowed memory the core sees scalars, and an element's axes as more axes."""

    def __init__(self, storage: Storage, form: Form) -> None:
        super().__init__(storage, form.plane)
        self._form = form

    @property
    def element_shape(self) -> tuple[int, ...]:
        return self._form.element_shape

    def _derivative(self, plane: Plane) -> Field:
        if self._form.owner and not self._form.has_gradient:
            cure = "requires_grad=True" if self._form.owner == "tensor" else "ti.ndarray(..., needs_grad=True)"
            raise TypeError(f"{self!r} is a {self._form.owner}, which has no gradient; use {cure}")
        if self._plane is not Plane.primal:
            unsupported("the derivative of a derivative")
        return type(self)(self._storage, self._form._replace(plane=plane))

    def _reference(self, key: Any) -> Any:
        indices = flatten_indices(key)
        if self._form.clamps and len(indices) == self._form.rank:
            pairs = zip(indices, self._storage.lengths, strict=True)
            indices = [_intrinsics.min(_intrinsics.max(index, 0), length - 1) for index, length in pairs]
        return super()._reference(indices)

    def _component(self, indices: list[_core.Value], component: int) -> _references.Element:
        if self._form.is_flat:
            if len(indices) != self._form.rank:
                raise IndexError(f"{self!r} has {self._form.rank} axes but got {len(indices)} indices")
            within = np.unravel_index(component, self._storage.element_shape)
            indices, component = [*indices, *map(_scalars.lower, within)], 0
        element = super()._component(indices, component)
        if self._form.constant:
            element = _references.Constant(element.place, element.indices, element.type)
        element.refusal = (
            "" if self._form.writable else f"{self!r} is a read-only {self._form.owner}; pass a writable one"
        )
        return element


class _MatrixStandIn(_StandIn, OfMatrices):
    """One whose elements are vectors or matrices."""


def _slots_of(forms: Sequence[Form]) -> list[range]:
    starts = itertools.accumulate((form.rank for form in forms), initial=0)
    return [range(*ends) for ends in itertools.pairwise(starts)]


def short_inner_axes(forms: Sequence[Form], lengths: Sequence[int]) -> list[int]:
    """Their positions in `lengths`, which has those of all the arrays."""
    found = []
    for form, slots in zip(forms, _slots_of(forms), strict=True):
        longest = _SHORT_AXIS if math.prod(lengths[slot] for slot in slots) > _SMALL_ARRAY else _POINT_AXIS
        # In Fortran's order, the first axis is inner in memory and the others are in a loop over the array.
        inner = slots if form.order == "F" else slots[1:]
        found += [slot for slot in inner if lengths[slot] <= longest]
    return found


class StandIns:
    """Those of one translation. The lengths that `formulas` has not fixed are symbols."""

    def __init__(
        self, names: Sequence[str], forms: Sequence[Form], owners: Sequence[int], formulas: _lengths.Formulas
    ) -> None:
        self._formulas, self._owners = formulas, owners
        self._slots = _slots_of(forms)
        self._declared = {
            k: _Declared(names[k], forms[k], tuple(formulas.lengths[slot] for slot in self._slots[k]))
            for k in set(owners)
        }
        # The position of the array that each declaration stands for.
        self.positions = {cast(_core.Field, declared): k for k, declared in self._declared.items()}
        self.fields: list[Field] = []
        for name, form, owner, slots in zip(names, forms, owners, self._slots, strict=True):
            lengths = [formulas.lengths[k] if k in formulas.fixed else _lengths.Symbol(formulas, k) for k in slots]
            storage = _DeclaredStorage(name, form, self._declared[owner], tuple(lengths))
            self.fields.append((_MatrixStandIn if form.element_shape else _StandIn)(storage, form))

    def needs_dual(self, core: _core.Field) -> bool:
        return core in self.positions and self._declared[self.positions[core]].needs_dual

    def open_axes(self, build: _state.Build) -> None:
        """Tells the builder which lengths the translation has left open."""
        for core, position in self.positions.items():
            if core not in build.buffers:
                continue
            aliases = [slots for slots, owner in zip(self._slots, self._owners, strict=True) if owner == position]
            by_axis = enumerate(zip(*aliases, strict=False))
            axes = [axis for axis, slots in by_axis if self._formulas.fixed.isdisjoint(slots)]
            build.builder.open_axes(build.buffers[core], axes, self._declared[position].nesting)
