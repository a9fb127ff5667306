"""The ways in which a launch may strip a derivative, or be given a stripped value, other than as a number."""

from __future__ import annotations

from typing import Any

import numpy as np

from pullback import _core
from pullback.taichi._base import _external_arrays, _state
from pullback.taichi._fields._constants import leaves
from pullback.taichi._kernels._instances import Instance
from pullback.taichi._tracking import _sites, _suspicion
from pullback.taichi._tracking._tracked import value_of


def find_suspect(suspicion: _suspicion.Suspicion, instance: Instance, templates: list[Any]) -> str | None:
    """The error for what is compiled into a kernel, if that may be made from a stripped value."""
    reasons = (suspicion.judge(leaf) for leaf in leaves(templates) if isinstance(leaf, float | np.floating))
    return next(filter(None, reasons), None) or instance.captured.find_suspect(suspicion)


def watch_loans(
    runtime: _core.Runtime, instance: Instance, given: list[Any], arrays: list[Any], fields: list[_core.Field]
) -> None:
    """Python sees what a kernel stores in another library's array, without its derivative."""
    loans = [
        (given[place], arrays[place], field, is_varied or (place in instance.written and runtime.has_cuts))
        for place, field, is_varied in zip(instance.fields, fields, instance.code.varies, strict=True)
        if isinstance(place, int) and isinstance(arrays[place], _external_arrays.Loan)
    ]
    for array, loan, field, _ in loans if runtime.suspicion is not None else ():
        has_history = loan.tensor is not None and array.requires_grad and not loan.is_computed
        if not has_history and (reason := _suspicion.judge_array(runtime, array, loan.values, field.name)):
            runtime.cut_array(field, reason)
    for array, loan, field, is_varied in loans:
        if is_varied and not loan.has_gradient and loan.values.dtype.kind == "f":
            if loan.tensor is not None and _state.context().lender.is_cut():
                continue
            _suspicion.note_stripped(runtime, f"what a kernel stored in {field.name}", array)


def taint_outputs(runtime: _core.Runtime, program: _core.Program, written: list[Any]) -> None:
    """After a launch, which may have stored a suspect in arrays where only Python can follow it."""
    if not any(map(runtime.is_cut, program.written_floats)):
        return
    # There, a tensor keeps the history of a kernel's write only if some input has one.
    may_lose_history = _state.context().lender.differentiates_copies
    for array in written:
        is_tensor = _external_arrays.is_tensor(array)
        if isinstance(array, np.ndarray) or (is_tensor and (may_lose_history or not array.requires_grad)):
            runtime.suspicion.taint(array)
            runtime.suspicion.note_place(_sites.caller())


def cut_outputs(runtime: _core.Runtime, program: _core.Program, numbers: list[Any] | None, reason: str) -> Any:
    """After a launch of code that has a suspect compiled in. Gives its results."""
    for field in program.written_floats:
        runtime.cut_array(field, reason)
    return numbers and [
        each if isinstance(each, int) else runtime.cut_number(value_of(each), reason) for each in numbers
    ]
