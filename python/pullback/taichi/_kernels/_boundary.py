"""The ways in which a launch may strip a derivative, or be given a stripped value, other than as a number."""

from __future__ import annotations

from typing import Any

import numpy as np

from pullback import _core
from pullback.taichi._base import _external_arrays, _state
from pullback.taichi._fields._constants import leaves
from pullback.taichi._kernels._instances import Instance
from pullback.taichi._tracking import _suspicion
from pullback.taichi._tracking._tracked import value_of


def find_suspect(suspicion: _suspicion.Suspicion, instance: Instance, templates: list[Any]) -> str | None:
    """The error for what is compiled into a kernel, if that may be made from a stripped value."""
    reasons = (suspicion.judge(leaf) for leaf in leaves(templates) if isinstance(leaf, float | np.floating))
    return next(filter(None, reasons), None) or instance.captured.find_suspect(suspicion)


def watch_loans(runtime: _core.Runtime, instance: Instance, arrays: list[Any], fields: list[_core.Field]) -> None:
    """Python sees what a kernel stores in another library's array, without its derivative."""
    loans = [
        (arrays[place], field, is_varied or (place in instance.written and runtime.has_cuts))
        for place, field, is_varied in zip(instance.fields, fields, instance.code.varies, strict=True)
        if isinstance(place, int) and isinstance(arrays[place], _external_arrays.Loan)
    ]
    for loan, field, _ in loans:
        owner = loan.values if loan.tensor is None else loan.tensor
        if (loan.is_computed or not loan.has_gradient) and (
            reason := _suspicion.judge_array(runtime, owner, loan.values)
        ):
            runtime.cut_array(field, reason)
    for loan, field, is_varied in loans:
        if is_varied and not loan.has_gradient and loan.values.dtype.kind == "f":
            if loan.tensor is not None and _state.context().lender.is_cut():
                continue
            owner = loan.values if loan.tensor is None else loan.tensor
            _suspicion.note_stripping(runtime, f"what a kernel stored in {field.name}", array=owner)


def cut_outputs(runtime: _core.Runtime, program: _core.Program, numbers: list[Any] | None, reason: str) -> Any:
    """After a launch of code that has a suspect compiled in. Gives its results."""
    for field in program.written_floats:
        runtime.cut_array(field, reason)
    return numbers and [
        each if isinstance(each, int) else runtime.cut_number(value_of(each), reason) for each in numbers
    ]
