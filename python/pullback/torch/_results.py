"""What a differentiable function returns. To its caller, only a tensor can carry a derivative."""

from __future__ import annotations

import ast
import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from pullback import _core
from pullback.taichi._base import _state
from pullback.taichi._base._torch_autograd import in_dual_level
from pullback.taichi._fields._constants import leaves, map_leaves
from pullback.taichi._kernels._copy_kernel import for_torch
from pullback.taichi._tracking import _sites
from pullback.taichi._tracking._suspicion import Suspicion
from pullback.taichi._tracking._tracked import Tracked, is_live, value_of
from pullback.taichi._tracking._ufuncs import TrackedArray
from pullback.taichi._values._matrix import Matrix
from pullback.taichi._values._structs import Struct
from pullback.taichi.linalg._vectors import Solution
from pullback.torch._numbers import has_history, is_plain, refuse_gradient


def _to_tensor(value: Any) -> Tensor:
    """Of a tracked number, or of a vector, a matrix or an array with one."""
    if isinstance(value, Matrix | TrackedArray):
        entries = torch.stack([_to_tensor(each) for each in leaves(value)])
        return entries.reshape(value.shape if isinstance(value, TrackedArray) else value._shape)
    return torch.as_tensor(for_torch(value), dtype=torch.float64, device="cpu")


def _map_result(function: Callable[[Any], Any], value: Any) -> Any:
    """Through containers and records. One in which nothing changes is kept."""
    members: dict[Any, Any]
    if isinstance(value, Struct):
        members = value.to_dict()
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        members = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    elif isinstance(value, tuple | list | dict):
        members = value if isinstance(value, dict) else dict(enumerate(value))
    else:
        return function(value)
    results = {key: _map_result(function, member) for key, member in members.items()}
    if all(results[key] is member for key, member in members.items()):
        return value
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(results.values())
    if isinstance(value, Struct):
        return results
    twin = copy.copy(value)
    store: Any = twin.__setitem__ if isinstance(twin, list | dict) else functools.partial(object.__setattr__, twin)
    for key, member in results.items():
        store(key, member)
    return twin


def _with_history(value: Any) -> Any:
    if isinstance(value, Solution):
        return value.to_torch()
    if not isinstance(value, Tracked | Matrix | TrackedArray) or not any(map(is_live, leaves(value))):
        return value
    return _to_tensor(value) if _state.context().lender.differentiates_copies else map_leaves(value_of, value)


def _returned_expressions(function: Any, position: int, count: int) -> Iterator[tuple[_sites.Source, ast.AST]]:
    """For one of the `count` parts of its result."""
    code = getattr(inspect.unwrap(getattr(function, "func", function)), "__code__", None)
    if found := code and _sites.definition_of(code):
        for node in _sites.results_of(*found):
            yield found[0], node.elts[position] if isinstance(node, ast.Tuple) and len(node.elts) == count else node


def _zero_from(function: Any) -> Tensor:
    """It depends on the call's arguments, since `torch.autograd.grad` visits only what leads to its inputs."""
    inputs = (
        each for each in leaves([getattr(function, name, ()) for name in ("args", "keywords")]) if has_history(each)
    )
    start = torch.zeros((), device="cpu", requires_grad=True)
    return sum((each.reshape(-1)[:0].sum().real.cpu() for each in inputs), start)


def _guard(suspicion: Suspicion, function: Any, result: Any) -> Any:
    """A tensor that was made from a stripped value gets a history, which refuses any gradient."""
    parts = result if type(result) is tuple else (result,)

    def refusing(position: int, leaf: Any) -> Any:
        if not (isinstance(leaf, Tensor) and is_plain(leaf)) or suspicion.is_known(leaf):
            return leaf
        expressions = _returned_expressions(function, position, len(parts))
        if suspicion.evidence.is_tainted(leaf) or any(suspicion.evidence.spread.reaches(*each) for each in expressions):
            zero = _zero_from(function)
            with torch._C.DisableTorchFunction():
                leaf = leaf + zero.to(leaf)
            refuse_gradient(leaf, suspicion.accuse("a tensor that a differentiable function returned, and"))
        return leaf

    guarded = [_map_result(functools.partial(refusing, k), part) for k, part in enumerate(parts)]
    return tuple(guarded) if parts is result else guarded[0]


def result_of(runtime: _core.Runtime, function: Callable[[], Any]) -> Any:
    """The function's result, with a tensor for each number, vector or matrix that has a derivative."""
    result = function()
    if inspect.isgenerator(result) or inspect.iscoroutine(result) or inspect.isasyncgen(result):
        raise TypeError(
            f"the body of {result.__name__} would run after the differentiable call has ended, without gradients; "
            "return a list, rather than a generator or a coroutine"
        )
    result = _map_result(_with_history, result)
    if runtime.suspicion is not None and (torch.is_grad_enabled() or in_dual_level()):
        result = _guard(runtime.suspicion, function, result)
    return result
