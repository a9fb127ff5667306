"""Checks a range of seeds."""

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


def campaign(seeds: range, device: str, most_shrunk: int) -> Iterator[tuple[Program, Verdict]]:
    """Each program with its verdict. The first few that fail are shrunk."""
    for infer_grad in INFER_GRAD:
        subject = Subject(device, infer_grad)
        programs = [generate(seed) for seed in seeds if infer_grad_of(seed) is infer_grad]
        # `differentiable` gives gradients to fields that had none, so half of the others run before it.
        for program in sorted(programs, key=lambda each: each.mode == "differentiable" or each.seed % 2):
            verdict = check(program, subject)
            if verdict.is_failure and most_shrunk > 0:
                most_shrunk -= 1
                yield _shrunk(program, verdict, subject)
            else:
                yield program, verdict
