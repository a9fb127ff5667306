"""Functions that launch kernels, as JAX functions."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, overload

import jax

from pullback.jax._call import Call
from pullback.jax._primitive import evaluate
from pullback.taichi._base import _state
from pullback.taichi.ad import _byte_count

_Function = Callable[..., Any]


@overload
def differentiable(
    function: _Function, /, *, result_shapes: Any = None, memory_limit: float | None = None
) -> _Function: ...
@overload
def differentiable(
    *, result_shapes: Any = None, memory_limit: float | None = None
) -> Callable[[_Function], _Function]: ...
def differentiable(
    function: _Function | None = None, /, *, result_shapes: Any = None, memory_limit: float | None = None
) -> Any:
    """Makes a function that launches `pullback.taichi` kernels one that JAX can differentiate, compile and map.

    It gets each array as a `ti.ndarray`, to pass to kernels or to `field.from_jax`, and each array of no axes as a
    number. It returns fields, ndarrays and numbers. All may be in pytrees, and nothing needs `needs_grad`. Each call
    leaves the fields as it found them, and a derivative calls the function again.

    result_shapes: a pytree of `jax.ShapeDtypeStruct` or arrays like the results, or a function of the arguments that
        gives one. The default is to find out by calling the function without running its kernels.
    memory_limit: as for `ti.ad.Tape`.
    """
    limit = _byte_count(memory_limit)
    if function is None:
        return functools.partial(differentiable, result_shapes=result_shapes, memory_limit=memory_limit)
    if not callable(function):
        raise TypeError(f"differentiable takes a function but got {function!r}")

    @functools.wraps(function)
    def simulation(*args: Any, **kwargs: Any) -> Any:
        if _state.current.in_jax_function:
            return function(*args, **kwargs)
        call, operands = Call.of(function, (args, kwargs), limit)
        if result_shapes is not None:
            call.declare(result_shapes(*args, **kwargs) if callable(result_shapes) else result_shapes)
        *results, _ = evaluate(call, operands)
        return jax.tree.unflatten(call.result_tree, results)

    return simulation
