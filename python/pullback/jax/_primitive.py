"""One JAX primitive evaluates a call or any of its derivatives. Its rules only build more derivatives."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from pullback import _core
from pullback.jax._call import Call
from pullback.jax._derivative import Derivative
from pullback.jax._values import Spec, Values

_Evaluation = Call | Derivative

_primitive = Primitive("pullback")
_primitive.multiple_results = True


def evaluate(evaluation: _Evaluation, operands: Sequence[Any]) -> list[jax.Array]:
    return list(_primitive.bind(*operands, evaluation=evaluation))  # type: ignore[no-untyped-call]


def _run_eagerly(*operands: Any, evaluation: _Evaluation) -> list[jax.Array]:
    return [jnp.asarray(result) for result in evaluation.run([np.asarray(operand) for operand in operands])]


@functools.cache
def _effects() -> Any:
    """Those of a debugging callback, which every transformation allows and `jax.effects_barrier` waits for."""
    return jax.make_jaxpr(lambda: jax.debug.callback(lambda: None))().effects


def _find_types(*operands: Any, evaluation: _Evaluation) -> tuple[list[jax.core.ShapedArray], Any]:
    if any(operand.manual_axis_type.varying for operand in operands):
        raise _core.Unsupported(f"{evaluation} can be called inside jax.shard_map only with check_vma=False")
    return [jax.core.ShapedArray(*spec) for spec in evaluation.results], _effects()


def _wait_for_calls() -> None:
    """Before a thread uses fields, the calls that it has dispatched must be over. Their errors are their results'."""
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        jax.effects_barrier()  # type: ignore[no-untyped-call]


def _is_wide(spec: Spec) -> bool:
    return spec.dtype.itemsize == 8


def _run_in_callback(*operands: jax.Array, evaluation: _Evaluation) -> list[jax.Array]:
    """64-bit numbers travel as pairs of words, since XLA's threads do not see `with jax.enable_x64()`."""
    _core.call_before_turns(_wait_for_calls)
    inputs, results = [Spec.of(operand) for operand in operands], evaluation.results

    def callback(*arrays: jax.Array) -> list[Values]:
        values = [
            np.asarray(array).view(spec.dtype).reshape(spec.shape) for array, spec in zip(arrays, inputs, strict=True)
        ]
        return [
            result[..., None].view(np.uint32) if _is_wide(spec) else result
            for result, spec in zip(evaluation.run(values), results, strict=True)
        ]

    def convert(arrays: Sequence[jax.Array], specs: list[Spec], dtype: Any = None) -> list[jax.Array]:
        pairs = zip(arrays, specs, strict=True)
        return [jax.lax.bitcast_convert_type(it, dtype or spec.dtype) if _is_wide(spec) else it for it, spec in pairs]

    packed = [Spec((*spec.shape, 2), np.dtype(np.uint32)) if _is_wide(spec) else spec for spec in results]
    shapes = [jax.ShapeDtypeStruct(*spec) for spec in packed]  # type: ignore[no-untyped-call]
    return convert(jax.pure_callback(callback, shapes, *convert(operands, inputs, np.uint32)), results)


def _differentiate(
    operands: Sequence[Any], tangents: Sequence[Any], *, evaluation: _Evaluation
) -> tuple[list[jax.Array], list[Any]]:
    results, count = evaluate(evaluation, operands), len(evaluation.inputs)
    given = tuple(k for k, spec in enumerate(evaluation.inputs) if spec.is_float and type(tangents[k]) is not ad.Zero)
    wanted = tuple(k for k, spec in enumerate(evaluation.results) if spec.is_float)
    found = {}
    if given and wanted:
        originals = results if isinstance(evaluation, Call) else operands[count:]
        derivative = Derivative(evaluation, False, given, wanted)
        seeds = [tangents[k] for k in given]
        found = dict(zip(wanted, evaluate(derivative, [*operands[:count], *seeds, *originals]), strict=True))
    return results, [found.get(k, ad.Zero(jax.typeof(it).to_tangent_aval())) for k, it in enumerate(results)]


def _transpose(cotangents: Sequence[Any], *operands: Any, evaluation: _Evaluation) -> list[Any]:
    unknown = [k for k, operand in enumerate(operands) if isinstance(operand, ad.UndefinedPrimal)]
    if isinstance(evaluation, Call) or unknown[0] < len(evaluation.inner.inputs):
        raise _core.Unsupported(f"{evaluation} is not known to be linear, so it cannot be transposed; use jax.vjp")
    count = len(evaluation.inner.inputs)
    seeds = {k: seed for k, seed in zip(evaluation.wanted, cotangents, strict=True) if type(seed) is not ad.Zero}
    found = {}
    if seeds:
        wanted = tuple(evaluation.given[k - count] for k in unknown)
        transposed = Derivative(evaluation.inner, not evaluation.is_reverse, tuple(seeds), wanted)
        results = evaluate(transposed, [*operands[:count], *seeds.values(), *operands[len(evaluation.inputs) :]])
        found = dict(zip(unknown, results, strict=True))
    return [found.get(k) for k in range(len(operands))]


def _map(operands: Sequence[Any], axes: Sequence[int | None], *, evaluation: _Evaluation) -> tuple[Any, list[int]]:
    """One after another, since all use the same fields."""
    mapped = {k: jnp.moveaxis(operands[k], axis, 0) for k, axis in enumerate(axes) if axis is not None}
    results = jax.lax.map(lambda row: evaluate(evaluation, [row.get(k, it) for k, it in enumerate(operands)]), mapped)
    return results, [0] * len(results)


_primitive.def_impl(_run_eagerly)  # type: ignore[no-untyped-call]
_primitive.def_effectful_abstract_eval(_find_types)  # type: ignore[no-untyped-call]
mlir.register_lowering(_primitive, mlir.lower_fun(_run_in_callback, multiple_results=True))
ad.primitive_jvps[_primitive] = _differentiate
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _map
