"""Numbers that go into or come out of a call that is not differentiated."""

from __future__ import annotations

import collections
from typing import Any

import numpy as np

from pullback import _core
from pullback.taichi._base._external_arrays import is_tensor
from pullback.taichi._fields._constants import leaves, map_leaves
from pullback.taichi._fields._field import Field
from pullback.taichi._tracking import _sites
from pullback.taichi._tracking._suspicion import judge_array, note_stripped
from pullback.taichi._tracking._tracked import is_live, value_of


def find_derivative(runtime: _core.Runtime, name: str, arguments: object) -> str | None:
    """The error for arguments that have, or may have had, a derivative that no partner can reach."""
    for leaf in leaves(arguments):
        if is_live(leaf):
            return (
                f"the loss depends on a number with a derivative that was passed to {name}, whose custom gradient "
                "cannot reach it. Store the number in a field before the call, or pass ti.ad.constant(number).\n"
                + _sites.show()
            )
        if runtime.suspicion is not None and isinstance(leaf, float | np.floating | np.ndarray):
            is_array = isinstance(leaf, np.ndarray)
            if reason := judge_array(runtime, leaf, leaf, name) if is_array else runtime.suspicion.judge(leaf, name):
                return str(reason)
    return None


def cut_result(runtime: _core.Runtime, result: Any) -> Any:
    """Of a call under `no_grad`: a constant."""
    if any(map(is_live, leaves(result))):
        result = map_leaves(value_of, result)
    for leaf in leaves(result) if runtime.suspicion is not None else ():
        runtime.suspicion.clear(leaf)
    return result


def lose_stored(runtime: _core.Runtime, name: str, text: str, holder: Any) -> None:
    """Of the global or attribute `text`, in which Python has left something that a call with a partner read."""
    if isinstance(holder, Field) and holder._plane is _core.Plane.primal and holder._storage.lacks_gradient:
        reason = (
            f"the loss depends on {text}, which {name} computes from values with a gradient, but {text} was created "
            "without needs_grad, so the custom gradient finds none there. Give it needs_grad=True to let the gradient "
            f"through, or needs_grad=False to stop it there.\n{_sites.show()}"
        )
        runtime.cut_array(holder._storage.core, reason)
    latest = holder[-1] if isinstance(holder, list | collections.deque) and holder else holder
    for leaf in leaves(latest):
        if isinstance(leaf, float | np.floating | np.ndarray) or is_tensor(leaf):
            note_stripped(runtime, f"what {name} stored in {text}", leaf)


def lose_result(runtime: _core.Runtime, name: str, result: Any) -> Any:
    """Of a call with a partner: the loss must not depend on its floats, or on its arrays."""
    for leaf in leaves(result):
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind == "f":
            note_stripped(runtime, f"what {name} returned", leaf)
    floats = {id(leaf) for leaf in leaves(result) if isinstance(leaf, float | np.floating) or is_live(leaf)}
    if not floats:
        return result
    reason = (
        f"the loss depends on a number that {name} returned, to which its custom gradient cannot give a derivative. "
        f"Leave the result in a field, or use ti.ad.constant(number).\n{_sites.show()}"
    )
    return map_leaves(lambda leaf: runtime.cut_number(value_of(leaf), reason) if id(leaf) in floats else leaf, result)
