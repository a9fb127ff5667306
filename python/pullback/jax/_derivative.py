"""The derivatives of a call, of any order. Each runs the function again, as XLA may drop or repeat calls."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from pullback import _core
from pullback.jax._call import Call
from pullback.jax._values import Spec, Values, to_values
from pullback.taichi._pure._arrays import array_of
from pullback.taichi._pure._derivatives import Arrays, Function, pull_back, push_forward

# How far sums in another order may move a result without a closer look, relative to its largest number.
_DOUBLE_TOLERANCE, _SINGLE_TOLERANCE = 1e-9, 1e-4
# How much further apart two runs may be than another two, which differ only in the order of their sums.
_NOISE_RATIO = 1e4


@dataclasses.dataclass(frozen=True, repr=False)
class Derivative:
    """Of `inner`. Its inputs are those of `inner`, and then the tangents or cotangents in which it is linear.

    Its operands end with all the results of the original call, to show whether the function does the same again.
    """

    inner: Call | Derivative
    is_reverse: bool
    # Positions among the inputs and among the results of `inner`; in reverse, the other way round.
    given: tuple[int, ...]
    wanted: tuple[int, ...]

    def __repr__(self) -> str:
        return f"{'vjp' if self.is_reverse else 'jvp'}({self.inner})"

    @property
    def call(self) -> Call:
        return self.inner if isinstance(self.inner, Call) else self.inner.call

    @property
    def inputs(self) -> list[Spec]:
        source = self.inner.results if self.is_reverse else self.inner.inputs
        return self.inner.inputs + [source[position] for position in self.given]

    @property
    def results(self) -> list[Spec]:
        target = self.inner.inputs if self.is_reverse else self.inner.results
        return [target[position] for position in self.wanted]

    def _apply(self, original: Function, inputs: Arrays) -> Arrays:
        inner, count = self.inner, len(self.inner.inputs)
        function: Function = original if isinstance(inner, Call) else lambda arrays: inner._apply(original, arrays)
        seeds = dict(zip(self.given, inputs[count:], strict=True))
        if self.is_reverse:
            return pull_back(function, inputs[:count], seeds, self.wanted, self.call.memory_limit)
        return push_forward(function, inputs[:count], seeds, self.wanted)

    def run(self, operands: Sequence[Values]) -> list[Values]:
        call, inputs = self.call, operands[: len(self.inputs)]
        *recorded, era = operands[len(inputs) :]
        repeated: list[Values] = []

        def original(arrays: Arrays) -> Arrays:
            outputs = call.apply(arrays)
            repeated[:] = call.values_of(outputs)
            return outputs

        def differentiate() -> list[Values]:
            outputs = self._apply(original, [*map(array_of, inputs)])
            return [to_values(repr(self), *pair) for pair in zip(outputs, self.results, strict=True)]

        results = call.isolate(inputs, differentiate, int(era), muted=True)
        # A tangent that is not finite spoils the values too.
        if all(np.isfinite(seed).all() for seed in inputs[len(call.inputs) :]):
            _require_same(call, inputs[: len(call.inputs)], int(era), recorded, repeated)
        return results


def _distance(a: Values, b: Values) -> float:
    """Infinite where only one has a NaN."""
    differs = (a != b) & ((a == a) | (b == b))
    gaps = np.abs(a[differs].astype(np.float64) - b[differs])
    return float(np.nan_to_num(gaps, nan=np.inf, posinf=np.inf).max(initial=0))


def _is_close(a: Values, b: Values) -> bool:
    tolerance = _DOUBLE_TOLERANCE if a.dtype == np.float64 else _SINGLE_TOLERANCE
    return np.array_equal(a, b) or _distance(a, b) <= tolerance * float(np.abs(a[np.isfinite(a)]).max(initial=0))


def _require_same(
    call: Call, inputs: Sequence[Values], era: int, recorded: list[Values], repeated: list[Values]
) -> None:
    doubtful = [k for k, pair in enumerate(zip(recorded, repeated, strict=True)) if not _is_close(*pair)]
    if not doubtful:
        return
    # The order of atomic additions can move a result that is a small difference, or a chaotic one, by any amount.
    first, second = (call.compute(inputs, era, deterministic=True, muted=True) for _ in range(2))
    for k in doubtful:
        noise = _distance(first[k], repeated[k])
        if _distance(first[k], second[k]) != 0 or _distance(recorded[k], repeated[k]) > _NOISE_RATIO * noise:
            raise _core.GradientError(
                f"{call} was called again for its derivative, and result {k} differs from the first time, so it "
                "depends on something that has changed: a Python variable, NumPy's random numbers, or a field whose "
                "old values could not be kept. Pass that as an argument"
            )
