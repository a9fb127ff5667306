"""Solves whose equation is a kernel."""

from __future__ import annotations

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from pullback import _core
from pullback.taichi._base import _state
from pullback.taichi._base._errors import TaichiTypeError
from pullback.taichi._base._external_arrays import Lender
from pullback.taichi._fields._field import Field, MatrixField, ScalarField
from pullback.taichi._fields._ndarray import Ndarray
from pullback.taichi._fields._storage import Storage
from pullback.taichi._tracking import _sites
from pullback.taichi._tracking._suspicion import suspicion_of
from pullback.taichi.linalg import _calls

_Function = Callable[[Any, Any], object]


class _Workspace:
    """The fields that the user's function is called with. Solves share them, so that it is translated once."""

    def __init__(self, solvers: _core.Solvers, model: Field) -> None:
        self.core = solvers.make_workspace(_calls.view_of(model))
        self.arguments = [self._like(model, core) for core in (self.core.operand, self.core.result)]
        self.is_busy = False

    def apply(self, function: _Function) -> None:
        context = _state.context()
        outer, context.in_operator = context.in_operator, True
        try:
            function(*self.arguments)
        finally:
            context.in_operator = outer

    @staticmethod
    def _like(model: Field, core: _core.Field) -> Field:
        storage = Storage(model.dtype, model._storage.element_shape, core.name, needs_grad=True)
        storage.adopt(core, model.shape, model._storage.offset)
        storage.node = model._storage.node
        if isinstance(model, Ndarray):
            return type(model)(storage)
        return (MatrixField if storage.element_shape else ScalarField)(storage)


# A workspace lives as long as any field that it has held the solution for.
_workspaces: weakref.WeakValueDictionary[tuple[object, int], _Workspace] = weakref.WeakValueDictionary()
_users: weakref.WeakKeyDictionary[Storage, set[_Workspace]] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def _workspace_for(solvers: _core.Solvers, x: Field) -> Iterator[_Workspace]:
    storage = x._storage
    form = solvers, type(x), x.dtype, x.shape, storage.offset, storage.element_shape
    # The function may make a solve of its own.
    for depth in itertools.count():
        workspace = _workspaces.get((form, depth)) or _workspaces.setdefault((form, depth), _Workspace(solvers, x))
        if not workspace.is_busy:
            break
    _users.setdefault(storage.whole, set()).add(workspace)
    if storage.context.runtime.wants_gradients and storage.lacks_gradient:
        storage.add_gradient()
    workspace.is_busy = True
    try:
        yield workspace
    finally:
        workspace.is_busy = False


def _require_floats(caller: str, name: str, field: object) -> None:
    if not isinstance(field, Field):
        raise TypeError(f"{caller}: {name} is of type {type(field).__name__} but must be a field or a ti.ndarray")
    _calls.float_type(f"{caller}: the dtype of {name}", field.dtype)


def _require_alike(caller: str, names: str, first: Field, second: Field) -> None:
    shapes = [(field.shape, field._storage.element_shape) for field in (first, second)]
    if shapes[0] != shapes[1]:
        sizes = " and ".join(f"{shape} of {element}" if element else str(shape) for shape, element in shapes)
        raise _core.InvalidArgument(f"{caller}: {names} have shapes {sizes} but must agree")


class LinearOperator:
    """A matrix that is known only by its products. `matvec_kernel(x, Ax)` stores the product with `x` in `Ax`."""

    def __init__(self, matvec_kernel: _Function) -> None:
        if not callable(matvec_kernel):
            raise TypeError(f"matvec_kernel is {matvec_kernel!r} but must be a kernel, or a function that calls some")
        self._matvec = matvec_kernel

    def matvec(self, x: Field, Ax: Field) -> None:
        if x.shape != Ax.shape:
            raise _core.InvalidArgument(f"matvec: x and Ax have shapes {x.shape} and {Ax.shape} but must agree")
        self._matvec(x, Ax)


def _solve(name: str, method: _core.Method, A: Any, b: Field, x: Field, tol: float, maxiter: int, quiet: bool) -> bool:
    if not isinstance(A, LinearOperator):
        raise TypeError(f"{name}: A is of type {type(A).__name__} but must be a ti.linalg.LinearOperator")
    _require_floats(name, "b", b)
    _require_floats(name, "x", x)
    if b.dtype is not x.dtype:
        raise TaichiTypeError(f"{name}: b holds {b.dtype} and x holds {x.dtype}, but they must agree")
    _require_alike(name, "b and x", b, x)
    limits = _calls.tolerance(f"{name}: tol", tol), _calls.iteration_limit(f"{name}: maxiter", maxiter)
    with _calls.turn() as solvers, _workspace_for(solvers, x) as workspace:
        product = functools.partial(workspace.apply, A._matvec)
        views = _calls.view_of(b), _calls.view_of(x)
        outcome = solvers.solve_linear(name, workspace.core, product, *views, method, *limits)
    if not quiet:
        verdict = "converged" if outcome.converged else "failed to converge"
        print(f">>> {name} {verdict} in {outcome.iterations} iterations: Residual = {outcome.residual:e}")
    return outcome.converged


def MatrixFreeCG(
    A: LinearOperator, b: Field, x: Field, tol: float = 1e-6, maxiter: int = 5000, quiet: bool = True
) -> bool:
    """Solves A x = b by conjugate gradients, for a symmetric and positive definite A. Gives whether it converged.

    x: holds the first guess, and gets the solution, with its derivatives by `b` and by all that A's kernel reads.
    tol: the norm of the residual at which to stop.

    One that does not converge warns, and inside a tape or forward mode raises `pullback.GradientError`.
    """
    return _solve("MatrixFreeCG", _core.Method.cg, A, b, x, tol, maxiter, quiet)


def MatrixFreeBICGSTAB(
    A: LinearOperator, b: Field, x: Field, tol: float = 1e-6, maxiter: int = 5000, quiet: bool = True
) -> bool:
    """As `MatrixFreeCG`, by stabilised biconjugate gradients, for an A that need not be symmetric."""
    return _solve("MatrixFreeBICGSTAB", _core.Method.bicgstab, A, b, x, tol, maxiter, quiet)


def _outside_modes(solver: Callable[[], object]) -> None:
    context = _state.context()
    # Whatever it reads in Python has no derivative.
    cure = "Read it before or after the call, or use ti.ad.constant"
    suspicion_of(context.runtime).note("what the solver of custom_root has read", cure, _sites.caller(), None)
    outer, context.lender = context.lender, Lender(context.runtime)
    wanted, context.runtime.wants_gradients = context.runtime.wants_gradients, False
    try:
        solver()
    finally:
        context.lender, context.runtime.wants_gradients = outer, wanted


def custom_root(
    residual: _Function, x: Field, solver: Callable[[], object] | None = None, tol: float = 1e-6, maxiter: int = 5000
) -> bool:
    """Gives `x` the derivatives of a solution of residual(x) = 0, however it was found. Gives whether it is one.

    residual: `residual(x, r)` stores in `r` as many numbers as `x` has. It is a kernel, or a function that calls some.
    solver: a function that leaves the solution in `x`. It may do anything, and no tape or forward mode sees it.
        Without it, `x` must hold the solution already.
    tol: the largest norm that the residual may have. Beyond it, the call warns or raises as `MatrixFreeCG` does.
    maxiter: as there, for the linear solves that give the derivatives.
    """
    for name, function in ("residual", residual), ("solver", solver or residual):
        if not callable(function):
            raise TypeError(f"custom_root: {name} is {function!r} but must be a kernel or a function")
    _require_floats("custom_root", "x", x)
    limits = _calls.tolerance("custom_root: tol", tol), _calls.iteration_limit("custom_root: maxiter", maxiter)
    with _calls.turn() as solvers, _workspace_for(solvers, x) as workspace:
        if solver is not None and _state.context().runtime.tracks:
            solver = functools.partial(_outside_modes, solver)
        function = functools.partial(workspace.apply, residual)
        return solvers.solve_root(workspace.core, function, _calls.view_of(x), solver, *limits).converged
