"""What every call into the core's solvers needs: its turn, and its arguments checked."""

from __future__ import annotations

import contextlib
import numbers
import operator
import weakref
from collections.abc import Iterator
from typing import Any

from pullback import _core
from pullback.taichi._base import _state
from pullback.taichi._base._errors import TaichiTypeError, unsupported
from pullback.taichi._fields._constants import constant
from pullback.taichi._fields._field import Field
from pullback.taichi._values import _dtypes

_solvers: weakref.WeakKeyDictionary[_state.Context, _core.Solvers] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def turn(*owners: _state.Context) -> Iterator[_core.Solvers]:
    """`owners` are those of the matrices and solvers that the call uses."""
    if _state.current.build is not None:
        unsupported("ti.linalg inside a kernel", "call it from Python, or use ti.solve for a small dense matrix")
    context = _state.context()
    if any(owner is not context for owner in owners):
        raise _core.Error("a sparse matrix or solver from before the last ti.init or ti.reset is gone; create it again")
    with context.runtime as runtime, context.lender.launching((), False):
        if context not in _solvers:
            _solvers[context] = _core.Solvers(runtime)
        yield _solvers[context]


def require_kept(span: _state.Span, what: str) -> None:
    if span.is_undone:
        raise _core.Error(
            f"{what} inside a JAX function, ti.ad.hvp or an Objective, whose work is undone when it returns; do that "
            "in each call, or once before them"
        )


def view_of(field: Field) -> _core.View:
    core = field._storage.use()
    core.require_plane(field._plane)
    if field._storage.sparse is not None:
        raise _core.Unsupported(f"{field!r} is sparse, but a solver's vectors must be dense; copy it to a dense field")
    return _core.View(core, field._plane, field._storage.component)


def float_type(label: str, dtype: object) -> _dtypes.DataType:
    resolved = _dtypes.resolve(dtype)
    if resolved not in (_dtypes.f32, _dtypes.f64):
        raise TaichiTypeError(f"{label} is {resolved} but must be ti.f32 or ti.f64")
    return resolved


def count(label: str, value: Any, least: int = 0, most: int = 2**31 - 2) -> int:
    """A float that is whole will do, as in `maxiter=1e4`."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if not hasattr(value, "__index__"):
        raise TypeError(f"{label} is {value!r} but must be an integer")
    if not least <= operator.index(value) <= most:
        raise _core.InvalidArgument(f"{label} is {value} but must be from {least} to {most}")
    return operator.index(value)


def iteration_limit(label: str, value: Any) -> int:
    return count(label, value, most=2**63 - 1)


def tolerance(label: str, value: Any) -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{label} is {value!r} but must be a number")
    # It may be worked out from the right-hand side, but the solution does not depend on it.
    plain = float(constant(value))
    if not plain >= 0:
        raise _core.InvalidArgument(f"{label} is {value} but must be zero or more")
    return plain
