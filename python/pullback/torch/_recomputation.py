"""Activation checkpointing, which calls a differentiable function again in the backward pass.

The second run must draw the random numbers of the first, and give its results. PyTorch offers nothing to match the two
by, but it restores the inputs and its own generator, so those are the key.
"""

from __future__ import annotations

import collections
import dataclasses
import math
import sys
import weakref
from collections.abc import Callable, Hashable
from types import CodeType
from typing import Any

import torch
from torch import Tensor

from pullback import _core
from pullback.taichi._base import _state
from pullback.taichi._base._torch_autograd import in_backward
from pullback.torch._segments import tensors_in

# Of the keys that are remembered, and of the runs with one key.
_MAX_RUNS = 2**14
# Sums that threads add in any order differ in their last bits, and a simulation amplifies that.
_TOLERANCE = 1e-3

# For each tensor, the sum of its numbers and that of their sizes.
_Summary = tuple[tuple[float, float], ...]


@dataclasses.dataclass
class _Run:
    # The count of launches with random numbers at its start, if it had any.
    draws: int | None
    results: _Summary
    was_repeated: bool = False


_runs: weakref.WeakKeyDictionary[_state.Context, collections.OrderedDict[Hashable, list[_Run]]]
_runs = weakref.WeakKeyDictionary()


def in_checkpoint(boundary: CodeType) -> bool:
    """Whether checkpointing is among the callers, nearer than any that runs `boundary`."""
    frame = sys._getframe(2)
    while frame.f_back is not None and frame.f_code is not boundary:
        if frame.f_globals.get("__name__") == "torch.utils.checkpoint":
            return True
        frame = frame.f_back
    return False


def _summarise(value: object) -> _Summary:
    def sums(tensor: Tensor) -> tuple[float, float]:
        numbers = tensor.detach().double().nan_to_num(0, 0, 0)
        total, size = torch.stack([numbers.sum(), numbers.abs().sum()]).tolist()
        return total, size

    return tuple(sums(it) for it in tensors_in(value) if it.layout is torch.strided and it.is_floating_point())


def _agree(first: _Summary, second: _Summary) -> bool:
    return len(first) == len(second) and all(
        math.isclose(a, b, abs_tol=_TOLERANCE * ours[1])
        for ours, theirs in zip(first, second, strict=True)
        for a, b in zip(ours, theirs, strict=True)
    )


def _run_first(runtime: _core.Runtime, run: Callable[[], Any], runs: list[_Run]) -> Any:
    start = _core.count_draws(runtime)
    result = run()
    has_drawn = _core.count_draws(runtime) != start
    runs[:] = [each for each in runs[-_MAX_RUNS:] if not each.was_repeated]
    runs.append(_Run(start if has_drawn else None, _summarise(result)))
    if has_drawn:
        # So that the next call with these inputs has another key.
        torch.rand((), device="cpu")
    return result


def _run_again(runtime: _core.Runtime, run: Callable[[], Any], runs: list[_Run]) -> Any:
    starts = {each.draws for each in runs if each.draws is not None}
    if len(starts) > 1:
        raise _unknown_draws()
    is_known, present = bool(starts), _core.count_draws(runtime)
    start = starts.pop() if is_known else present
    _core.set_draws(runtime, start)
    try:
        result = run()
    finally:
        # PyTorch ends the run with an exception as soon as it has what it needs.
        has_drawn = _core.count_draws(runtime) != start
        _core.set_draws(runtime, present)
        if is_known:
            runs[-1].was_repeated = True
        elif has_drawn:
            raise _unknown_draws()
    if has_drawn:
        torch.rand((), device="cpu")
    results = _summarise(result) if runs else ()
    if found := next((each for each in reversed(runs) if _agree(each.results, results)), None):
        found.was_repeated = True
    elif runs:
        raise _core.GradientError(
            "activation checkpointing called a differentiable function again and got other results, since it reads "
            "fields that have changed meanwhile; set them inside the function, or pass them as tensors"
        )
    return result


def _unknown_draws() -> Exception:
    return _core.GradientError(
        "a differentiable function draws random numbers in a backward pass, and cannot tell which it drew in the "
        "forward pass; use torch.utils.checkpoint with preserve_rng_state=True, or pass the numbers as a tensor"
    )


def run_without_draws(context: _state.Context, run: Callable[[], Any]) -> Any:
    """For a call in a backward pass that some other kind of checkpointing may have made."""
    return _run_again(context.runtime, run, [])


def run_repeatably(context: _state.Context, run: Callable[[], Any], arguments: object) -> Any:
    """For a call under checkpointing."""
    table = _runs.setdefault(context, collections.OrderedDict())
    key = hash(torch.get_rng_state().numpy().tobytes()), _summarise(arguments)
    if in_backward():
        return _run_again(context.runtime, run, table.get(key, []))
    runs = table[key] = table.pop(key, [])
    if len(table) > _MAX_RUNS:
        table.popitem(last=False)
    return _run_first(context.runtime, run, runs)
