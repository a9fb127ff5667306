"""Judges what Pullback gives for a program against what the model expects."""

import linecache
import math
import re
from dataclasses import dataclass
from types import CodeType

import numpy as np

import pullback

from .model.oracle import expect
from .model.run import Undecided
from .program import Program
from .subject import Subject

# How to know each kind of error and of warning that the model may allow.
ERRORS = {
    "needs_grad left out": (pullback.GradientError, "was created without needs_grad"),
    "stripped value reaches the loss": (pullback.GradientError, "lost its derivative|no room for a gradient"),
    "plain value after a stripping": (pullback.GradientError, "lost its derivative"),
    "crossing with PyTorch": (
        (pullback.Error, TypeError),
        "PyTorch|[Tt]ensor|lost its derivative|no room for a gradient",
    ),
    "state of a partner lost": (pullback.GradientError, "partner|custom gradient"),
    "index off its axis": (pullback.GradientError, "a nested tape has not saved"),
    "race": (pullback.DataRace, ""),
    "bad index or division": ((pullback.OutOfRange, pullback.DivisionByZero), ""),
    "memory limit": (pullback.OutOfMemory, "memory_limit"),
}
WARNINGS = {"index off its axis": "axis", "captured number changed": "Taichi would"}


@dataclass(frozen=True)
class Verdict:
    outcome: str  # "right", "refused", "skipped", "false alarm" or "wrong"
    kind: str = ""
    detail: str = ""

    @property
    def is_failure(self) -> bool:
        return self.outcome in ("false alarm", "wrong")


def check(program: Program, subject: Subject) -> Verdict:
    code = program.compile()
    try:
        return _judge(program, code, subject)
    except Undecided as reason:
        return Verdict("skipped", str(reason))
    finally:
        linecache.cache.pop(code.co_filename, None)


def _agree(a: float, b: float, tolerance: float = 1e-6) -> bool:
    return math.isclose(a, b, rel_tol=tolerance, abs_tol=tolerance)


def _judge(program: Program, code: CodeType, subject: Subject) -> Verdict:
    expected, found = expect(program, code), subject.run(program, code)
    if found.error is not None:
        for kind, (error_type, words) in ERRORS.items():
            if kind in expected.allowed and isinstance(found.error, error_type) and re.search(words, str(found.error)):
                return Verdict("refused", kind)
        return Verdict("false alarm", type(found.error).__name__, str(found.error))
    if expected.values is None:
        return Verdict("wrong", "bad index or division", "there was no error")
    for name, values in expected.values.items():
        # What a partner writes stays.
        if name != "scratch" and not np.allclose(found.values[name], values, rtol=1e-8, atol=1e-8):
            return Verdict("wrong", "value", f"{name} is {found.values[name]} but should be {values}")
    if program.nesting:
        if not _agree(found.slope, expected.curvature, 1e-3):
            if not _agree(expected.curvature, expect(program, code, step=2e-6).curvature, 1e-4):
                return Verdict("skipped", "too curved")
            return Verdict("wrong", "second derivative", f"it is {found.slope} but should be {expected.curvature}")
    elif not _agree(found.slope, expected.slope):
        if not _agree(expected.slope, expect(program, code, step=2e-6).slope):
            return Verdict("skipped", "too curved")
        return Verdict("wrong", "gradient", f"the slope is {found.slope} but should be {expected.slope}")
    for warning in found.warnings:
        if not any(kind in expected.allowed and words in warning for kind, words in WARNINGS.items()):
            return Verdict("false alarm", "warning", warning)
    return Verdict("right")
