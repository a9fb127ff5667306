"""One call of a differentiable function, as a function of its arrays alone."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from pullback import _core
from pullback.jax import _values
from pullback.jax._past import past_of
from pullback.jax._values import Spec, Values
from pullback.taichi._base import _state
from pullback.taichi._pure._arrays import array_of
from pullback.taichi._pure._derivatives import Arrays
from pullback.taichi._pure._isolation import run_isolated

_Result = TypeVar("_Result")

_ERA = Spec((), np.dtype(np.uint32))


@dataclasses.dataclass(eq=False, repr=False)
class Call:
    """Its last result is the era of the fields, which its derivatives need."""

    function: Callable[..., Any]
    memory_limit: int | None
    argument_tree: Any
    # With None in the places of the inputs.
    constants: list[Any]
    inputs: list[Spec]
    # The positions of the inputs that seed `ti.random`.
    keys: list[int]
    # Unknown until they are declared or the function has run.
    result_tree: Any = None
    _results: list[Spec] | None = None

    @staticmethod
    def of(function: Callable[..., Any], arguments: Any, memory_limit: int | None) -> tuple[Call, list[jax.Array]]:
        """Also gives the inputs."""
        leaves, tree = jax.tree.flatten(arguments)
        call = Call(function, memory_limit, tree, [], [], [])
        operands: list[Any] = []
        for leaf in leaves:
            if not _values.is_array(leaf):
                call.constants.append(leaf)
                continue
            operand = _values.to_operand(f"an argument of {call}", leaf)
            # There are no empty ndarrays.
            call.constants.append(np.empty(operand.shape, operand.dtype) if operand.size == 0 else None)
            if operand.size != 0:
                call.keys += [len(operands)] if _values.is_key(leaf) else []
                call.inputs.append(Spec.of(operand))
                operands.append(operand)
        return call, operands

    def __repr__(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)

    def declare(self, results: Any) -> None:
        leaves, tree = jax.tree.flatten(results)
        if not all(hasattr(leaf, "shape") and hasattr(leaf, "dtype") for leaf in leaves):
            raise TypeError(f"result_shapes of {self} gives {results!r} but must give jax.ShapeDtypeStruct or arrays")
        self.result_tree, self._results = tree, [Spec.of(leaf) for leaf in leaves]

    @property
    def results(self) -> list[Spec]:
        if self._results is None:
            self._find_results()
        assert self._results is not None
        return [*self._results, _ERA]

    def _find_results(self) -> None:
        ones = [np.ones(*spec) for spec in self.inputs]

        def attempt(skips_kernels: bool) -> None:
            with np.errstate(all="ignore"):
                self.isolate(ones, lambda: self.apply([*map(array_of, ones)]), muted=True, skips_kernels=skips_kernels)

        try:
            return attempt(skips_kernels=True)
        except Exception:
            pass  # It may have needed something from a kernel.
        try:
            attempt(skips_kernels=False)
        except Exception as error:
            error.add_note(
                f"{self} was called on arrays of ones, to find the shapes of its results. If that is the cause, "
                "declare them with differentiable(result_shapes=...)"
            )
            raise

    def isolate(
        self, inputs: Sequence[Values], program: Callable[[], _Result], era: int | None = None, **options: bool
    ) -> _Result:
        """Runs `program` on the fields of that era, with the random numbers that go with the inputs."""
        keys = b"".join(inputs[position].tobytes() for position in self.keys)
        draws = int.from_bytes(hashlib.blake2b(keys, digest_size=8).digest(), "little")
        context = _state.context()
        past = past_of(context)

        def run() -> _Result:
            if era is not None:
                past.return_to(era)
            outer = context.infer_grad, _state.current.in_jax_function
            context.infer_grad, _state.current.in_jax_function = context.infer_grad is not False, True
            try:
                return program()
            finally:
                context.infer_grad, _state.current.in_jax_function = outer

        with context.runtime, past.unwatched():
            return run_isolated(run, (self.function, *self.constants), draws=draws, **options)

    def apply(self, inputs: Arrays) -> Arrays:
        """Calls the function. It must be isolated."""
        given = (array if array.shape else array[None] for array in inputs)
        args, kwargs = jax.tree.unflatten(
            self.argument_tree, [next(given) if leaf is None else leaf for leaf in self.constants]
        )
        leaves, tree = jax.tree.flatten(self.function(*args, **kwargs))
        outputs = [_values.to_result(self._label(position), leaf) for position, leaf in enumerate(leaves)]
        self._require_shapes(tree, [Spec.of(output) for output in outputs])
        return outputs

    def _label(self, position: int) -> str:
        return f"result {position} of {self}"

    def _require_shapes(self, tree: Any, found: list[Spec]) -> None:
        if self._results is None:
            self.result_tree, self._results = tree, found
        forms = ([(spec.shape, spec.is_float) for spec in specs] for specs in (found, self._results))
        if tree != self.result_tree or next(forms) != next(forms):
            shown = jax.tree.unflatten(tree, map(str, found))
            expected = jax.tree.unflatten(self.result_tree, map(str, self._results))
            raise _core.InvalidArgument(
                f"{self} returned {shown} where JAX expects {expected}. The shapes must agree with result_shapes, if "
                "that is given, and cannot depend on what is in an array"
            )

    def values_of(self, outputs: Arrays) -> list[Values]:
        return [_values.to_values(self._label(k), output, self.results[k]) for k, output in enumerate(outputs)]

    def compute(self, inputs: Sequence[Values], era: int | None = None, **options: bool) -> list[Values]:
        return self.isolate(inputs, lambda: self.values_of(self.apply([*map(array_of, inputs)])), era, **options)

    def run(self, operands: Sequence[Values]) -> list[Values]:
        context = _state.context()
        with context.runtime:
            return [*self.compute(operands), np.array(past_of(context).era, _ERA.dtype)]
