"""The derivatives of a function from arrays to arrays. Each is such a function too, so they can be taken again."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from pullback.taichi._fields._field import Field
from pullback.taichi._fields._ndarray import FlatNdarray
from pullback.taichi._kernels._kernel import Kernel
from pullback.taichi._kernels._loops import grouped
from pullback.taichi._pure._arrays import copy_of
from pullback.taichi._values._annotations import NdarrayType
from pullback.taichi._values._dtypes import f64
from pullback.taichi._values._intrinsics import cast

Arrays = Sequence[FlatNdarray]
Function = Callable[[Arrays], Arrays]

if TYPE_CHECKING:
    _Array = Any
else:
    _Array = NdarrayType()


@Kernel
def _add_products(total: _Array, a: _Array, b: _Array) -> None:
    for index in grouped(a):
        total[None] += cast(a[index], f64) * cast(b[index], f64)


@Kernel
def _move(moved: _Array, start: _Array, distance: _Array, direction: _Array) -> None:
    for index in grouped(start):
        moved[index] = start[index] + cast(distance[None], start.dtype) * direction[index]


def _variable(like: Field | None = None) -> FlatNdarray:
    array = FlatNdarray.zeros((), f64) if like is None else FlatNdarray.zeros(like.shape, like.dtype)
    array._storage.add_gradient()
    return array


def push_forward(
    function: Function, inputs: Arrays, tangents: Mapping[int, FlatNdarray], wanted: Sequence[int]
) -> Arrays:
    """The tangents of the `wanted` outputs, given those of some inputs. Both go by position."""
    from pullback.taichi.ad import FwdMode

    distance, sink, moved = _variable(), _variable(), list(inputs)
    # A step of length zero, rather than a seed, lets an outer mode differentiate by the tangents too.
    with FwdMode(sink, distance):
        for position, tangent in tangents.items():
            moved[position] = _variable(inputs[position])
            _move(moved[position], inputs[position], distance, tangent)
        outputs = function(moved)
        chosen = [copy_of(outputs[position]) for position in wanted]
        # Only what reaches the mode's loss is checked for cut chains.
        for output in chosen:
            _add_products(sink, output, output)
    return [copy_of(output.dual) for output in chosen]


def pull_back(
    function: Function,
    inputs: Arrays,
    cotangents: Mapping[int, FlatNdarray],
    wanted: Sequence[int],
    memory_limit: int | None,
) -> Arrays:
    """The cotangents of the `wanted` inputs, given those of some outputs. Both go by position."""
    from pullback.taichi.ad import Tape

    loss = _variable()
    for position in wanted:
        inputs[position]._storage.add_gradient()
    with Tape(loss, retain_grad=False, memory_limit=memory_limit):
        # A tape would take what Python writes to an input itself for its value on entry.
        outputs = function([copy_of(array) if position in wanted else array for position, array in enumerate(inputs)])
        for position, cotangent in cotangents.items():
            _add_products(loss, outputs[position], cotangent)
    return [copy_of(inputs[position].grad) for position in wanted]
