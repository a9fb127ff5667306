"""Checks a range of seeds."""

import dataclasses
import itertools
import random
from collections.abc import Iterator

from .check import Verdict, check
from .generate import INFER_GRAD, generate, infer_grad_of
from .program import Program
from .shrink import shrink
from .subject import Subject


def _shrunk(program: Program, verdict: Verdict, subject: Subject) -> tuple[Program, Verdict]:
    def still_fails(candidate: Program) -> bool:
        nonlocal verdict
        new = check(candidate, subject)
        is_same = (new.outcome, new.kind) == (verdict.outcome, verdict.kind)
        verdict = new if is_same else verdict
        return is_same

    return shrink(program, still_fails), verdict


def _nested(program: Program) -> Program | None:
    """Its tensor becomes a constant, since an inner mode cannot leave a derivative there."""
    inputs = tuple(name for name in program.inputs if name != "theta")
    if program.mode != "tape":
        return None
    pairs = list(itertools.product(["tape", "forward"], repeat=2))
    return dataclasses.replace(program, inputs=inputs, nesting=random.Random(program.seed).choice(pairs))


def campaign(seeds: range, device: str, most_shrunk: int, second: bool = False) -> Iterator[tuple[Program, Verdict]]:
    """Each program with its verdict. The first few that fail are shrunk."""
    for infer_grad in INFER_GRAD:
        subject = Subject(device, infer_grad)
        programs = [generate(seed) for seed in seeds if infer_grad_of(seed) is infer_grad]
        if second:
            programs = list(filter(None, map(_nested, programs)))
        # `differentiable` gives gradients to fields that had none, so half of the others run before it.
        for program in sorted(programs, key=lambda each: each.mode == "differentiable" or each.seed % 2):
            verdict = check(program, subject)
            if verdict.is_failure and most_shrunk > 0:
                most_shrunk -= 1
                yield _shrunk(program, verdict, subject)
            else:
                yield program, verdict
