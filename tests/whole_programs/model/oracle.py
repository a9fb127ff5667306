"""What a program must give."""

import functools
from dataclasses import dataclass
from types import CodeType
from typing import Any

from ..program import LIBRARY, SHAPES, Arrays, Program
from .arrays import Tensor
from .modules import BUILTINS
from .numbers import ACTIVE, FROM_INPUT, STRIPPED, UNMARKED, Number, marks_of
from .run import Fault, Run


@dataclass
class Expected:
    allowed: set[str]
    # Both are None if the program must be refused.
    values: Arrays | None = None
    slope: float | None = None
    curvature: float | None = None


@functools.cache
def _library() -> dict[str, Any]:
    names = {"__builtins__": BUILTINS, "__name__": "library"}
    exec(compile(LIBRARY.read_text(), LIBRARY, "exec"), names)
    return names


def _literals(constant: Any) -> set[float]:
    if isinstance(constant, CodeType | tuple):
        return set().union(*map(_literals, getattr(constant, "co_consts", constant)))
    return {constant} if isinstance(constant, float) else set()


def _execute(run: Run, values: Arrays) -> float:
    Run.now, names = run, _library()
    names["reset"]({name: values[name] for name in SHAPES})
    theta = Tensor((Number(value, frozenset([ACTIVE])) for value in values["theta"].tolist()), is_leaf=True)
    for name in run.program.inputs:
        array = theta if name == "theta" else names[name]
        array.cells = [Number(value, frozenset([FROM_INPUT, ACTIVE])) for value in values[name].tolist()]
    run.has_started = True
    names["program"](theta)
    return float(names["loss"].cells[0])


def expect(program: Program, code: CodeType, step: float = 1e-6) -> Expected:
    names = _library()
    names.pop("helper", None)
    exec(code, names)
    values, direction = program.data()
    base = Run(program, _literals(code))
    if program.memory_limit:
        base.allowed.add("memory limit")
    try:
        _execute(base, values)
    except (Fault, ZeroDivisionError):
        return Expected(base.allowed | {"bad index or division"})
    if UNMARKED in marks_of(names["loss"].cells[0]):
        base.allowed.add("needs_grad left out")
    if STRIPPED in marks_of(names["loss"].cells[0]):
        base.allowed.add("stripped value reaches the loss")
    results = {name: names[name].values() for name in SHAPES}

    def loss_at(distance: float) -> float:
        moved = {name: values[name] + distance * along for name, along in direction.items()}
        return _execute(Run(program, base.literals, base), values | moved)

    expected = Expected(base.allowed, results, (loss_at(step) - loss_at(-step)) / (2 * step))
    if program.nesting:
        wide = 100 * step
        expected.curvature = (loss_at(wide) - 2 * loss_at(0) + loss_at(-wide)) / wide**2
    return expected
