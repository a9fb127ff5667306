"""A simulation's loss as a function of its parameters, for optimisers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from pullback import _core
from pullback.taichi._fields._field import Field
from pullback.taichi._kernels import _copy_kernel
from pullback.taichi._pure._arrays import array_of, copy_of
from pullback.taichi._pure._derivatives import Arrays, pull_back, push_forward
from pullback.taichi._pure._isolation import run_isolated

_Values = npt.NDArray[Any]
_Vector = npt.NDArray[np.float64]


def _require_variable(argument: str, field: object) -> Field:
    if not isinstance(field, Field) or field._plane is not _core.Plane.primal:
        raise TypeError(f"{argument} is {field!r} but must be a field or a ti.ndarray, not an element or a gradient")
    if field._storage.sparse is not None:
        raise _core.InvalidArgument(
            f"{argument} is {field!r}, which is sparse, but must be dense, since a vector cannot say which cells are "
            "active; let compute copy a dense field into it"
        )
    field._storage.suggest_name(argument)
    field._storage.use().require_plane(_core.Plane.gradient)
    return field


def _real_array(argument: str, values: Any) -> _Values:
    array = values._copy_out() if isinstance(values, Field) else np.asarray(values)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{argument} holds {array.dtype} but must hold real numbers")
    return array


class _Loss:
    """Takes and gives an array for each parameter."""

    def __init__(self, compute: Callable[[], object], loss: Field, params: Any, memory_limit: float | None) -> None:
        from pullback.taichi.ad import _byte_count

        if not callable(compute):
            raise TypeError(f"compute is {compute!r} but must be a function that launches the kernels")
        self._compute, self._loss = compute, _require_variable("loss", loss)
        if (count := math.prod(loss._array_shape(True))) != 1:
            raise _core.InvalidArgument(f"the loss, {loss!r}, has {count} numbers but must be one")
        fields = params if isinstance(params, list | tuple) else [params]
        self.params = [_require_variable("a parameter", field) for field in fields]
        parts = [(field._storage.whole, field._storage.component) for field in (loss, *self.params)]
        if not self.params or any(parts.count(part) + (part[1] >= 0 and (part[0], -1) in parts) > 1 for part in parts):
            raise _core.InvalidArgument(f"params is {params!r} but must name fields, each once, and not the loss")
        self._memory_limit = _byte_count(memory_limit)
        self._value = math.nan

    def _arrays(self, values: Sequence[_Values]) -> Arrays:
        pairs = zip(self.params, values, strict=True)
        return [array_of(each.astype(field.dtype._numpy).reshape(field._array_shape(True))) for field, each in pairs]

    def _values(self, arrays: Arrays) -> list[_Values]:
        pairs = zip(self.params, arrays, strict=True)
        return [array._copy_out().reshape(field._array_shape(False)) for field, array in pairs]

    def _apply(self, point: Arrays) -> Arrays:
        for field, array in zip(self.params, point, strict=True):
            _copy_kernel.copy(field, array)
        self._loss.fill(0)
        self._compute()
        self._value = self._loss._copy_out().item()
        return [copy_of(self._loss)]

    def _gradient(self, point: Arrays) -> Arrays:
        one = array_of(np.ones(self._loss._array_shape(True)))
        return pull_back(self._apply, point, {0: one}, range(len(point)), self._memory_limit)

    def value_and_gradient(self, point: Sequence[_Values]) -> tuple[float, list[_Values]]:
        gradient = run_isolated(lambda: self._values(self._gradient(self._arrays(point))), self._compute)
        return self._value, gradient

    def hessian_product(self, point: Sequence[_Values], vector: Sequence[_Values]) -> list[_Values]:
        def product() -> list[_Values]:
            tangents = dict(enumerate(self._arrays(vector)))
            return self._values(push_forward(self._gradient, self._arrays(point), tangents, range(len(point))))

        return run_isolated(product, self._compute)


def hvp(
    compute: Callable[[], object],
    loss: Field,
    params: Field | Sequence[Field],
    vector: Any,
    *,
    memory_limit: float | None = None,
) -> Any:
    """The Hessian of `loss` by the values that `params` hold now, times `vector`.

    compute: launches the kernels that work out `loss`, which starts at zero. Fields and gradients end as they began.
    params: a field, or a list of them.
    vector: an array or a field with the shape of `params.to_numpy()`, or a list of them. The result is a NumPy array,
        or a list, likewise.
    memory_limit: as for `Tape`.
    """
    function, is_list = _Loss(compute, loss, params, memory_limit), isinstance(params, list | tuple)
    if is_list and not (isinstance(vector, list | tuple) and len(vector) == len(function.params)):
        raise _core.InvalidArgument(
            f"vector must be a list with an array for each of the {len(function.params)} params"
        )
    parts = [_real_array("vector", part) for part in (vector if is_list else [vector])]
    for field, part in zip(function.params, parts, strict=True):
        field._require_shape("hvp: the vector", part.shape)
    product = function.hessian_product([field._copy_out() for field in function.params], parts)
    return product if is_list else product[0]


class Objective:
    """A simulation's loss as a function of one float64 vector, with the derivatives that SciPy's optimisers take:

        result = scipy.optimize.minimize(it.fun, it.x0, jac=it.jac, hessp=it.hessp, method="Newton-CG")
        it.assign(result.x)

    compute: launches the kernels that work out `loss`, which starts at zero. Each evaluation leaves the fields, their
        gradients and `ti.random` as it found them.
    params: a field, or a list of them. The vector has their numbers in order, each as `to_numpy().ravel()`.
    memory_limit: as for `Tape`.
    """

    def __init__(
        self,
        compute: Callable[[], object],
        loss: Field,
        params: Field | Sequence[Field],
        *,
        memory_limit: float | None = None,
    ) -> None:
        self._function = _Loss(compute, loss, params, memory_limit)
        self._runtime = loss._storage.context.runtime
        self._ends = np.cumsum([math.prod(field._array_shape(True)) for field in self._function.params])
        # Of the last run: its point, what has yet to be asked for, and a watch on the fields since.
        self._point = b""
        self._unclaimed: dict[str, Any] = {}
        self._moment: _core.Moment | None = None

    def _split(self, argument: str, vector: npt.ArrayLike) -> list[_Values]:
        array = _real_array(argument, vector).astype(np.float64)
        if array.shape != (self._ends[-1],):
            raise _core.InvalidArgument(f"{argument} has shape {array.shape} but params needs ({self._ends[-1]},)")
        return np.split(array, self._ends[:-1])

    @staticmethod
    def _join(parts: Sequence[_Values]) -> _Vector:
        return np.concatenate([part.ravel() for part in parts], dtype=np.float64)

    def _claim(self, what: str, x: npt.ArrayLike) -> Any:
        parts = self._split("x", x)
        point = self._join(parts).tobytes()
        if what not in self._unclaimed or point != self._point or self._moment is None or self._moment.has_passed:
            value, gradient = self._function.value_and_gradient(parts)
            self._point, self._unclaimed = point, {"value": value, "gradient": self._join(gradient)}
            self._moment = _core.Moment(self._runtime, 0)
        return self._unclaimed.pop(what)

    @property
    def x0(self) -> _Vector:
        """What the parameters hold now."""
        return self._join([field._copy_out() for field in self._function.params])

    def fun(self, x: npt.ArrayLike) -> float:
        """The loss. It shares one run with a call of `jac` at the same point just before or after."""
        return float(self._claim("value", x))

    def jac(self, x: npt.ArrayLike) -> _Vector:
        """The gradient."""
        gradient: _Vector = self._claim("gradient", x)
        return gradient

    def hessp(self, x: npt.ArrayLike, p: npt.ArrayLike) -> _Vector:
        """The Hessian at `x` times `p`."""
        return self._join(self._function.hessian_product(self._split("x", x), self._split("p", p)))

    def assign(self, x: npt.ArrayLike) -> None:
        """Writes the vector to the parameters."""
        for field, part in zip(self._function.params, self._split("x", x), strict=True):
            field.from_numpy(part.reshape(field._array_shape(False)))
