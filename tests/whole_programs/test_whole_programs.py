from collections import Counter
from dataclasses import replace

import pytest

import pullback.taichi as ti

from .campaign import campaign
from .check import check
from .generate import generate
from .program import Statement
from .shrink import shrink
from .subject import Subject

COUNT = 300


@pytest.fixture(autouse=True)
def _own_session(monkeypatch):
    monkeypatch.delenv("PULLBACK_INFER_GRAD", raising=False)
    yield
    ti.reset()


@pytest.mark.parametrize("second", [False, True], ids=["first_order", "second_order"])
def test_each_program_is_right_or_refused_with_cause(second):
    results = list(campaign(range(COUNT // 2 if second else COUNT), "cpu", 3, second))
    failures = [f"{program}{verdict}" for program, verdict in results if verdict.is_failure]
    assert not failures, "\n\n".join(failures)
    assert Counter(verdict.outcome for _, verdict in results)["right"] > len(results) * 2 / 3


def test_a_wrong_gradient_is_found_and_shrunk():
    subject = Subject("cpu", infer_grad=None)
    squash = subject.names["squash"] = ti.ad.grad_replaced(subject.names["squash"])
    ti.ad.grad_for(squash)(lambda field: None)
    body = tuple(map(Statement, ["a = x[0]", "squash(y)", "advance(z, a)", "measure(y, 0.5 * a)"]))
    program = replace(generate(0), mode="tape", inputs=("x", "w", "y", "row", "theta"), helpers=(), body=body)

    def has_wrong_gradient(candidate):
        verdict = check(candidate, subject)
        return (verdict.outcome, verdict.kind) == ("wrong", "gradient")

    assert has_wrong_gradient(program)
    assert [each.text for each in shrink(program, has_wrong_gradient).body] == ["squash(y)", "measure(y, 0.5)"]
