"""A pytest plugin that notes each test as it starts and ends, so that a crash or a hang loses nothing.

It appends lines of JSON to the file in JOURNAL. If CHOSEN_TESTS is set, only the tests in that file's list run.
"""

import json
import os
import re
from pathlib import Path

import pytest


def note(test: str, outcome: str, text: str = "") -> None:
    with open(os.environ["JOURNAL"], "a") as journal:
        print(json.dumps([test, outcome, text[-4000:]]), file=journal)


def note_trouble(report: pytest.CollectReport | pytest.TestReport) -> None:
    if report.skipped:
        reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else "expected to fail"
        note(report.nodeid, "skipped", reason.removeprefix("Skipped: "))
    # These are too large to carry.
    elif missing := re.search(r"No module named '(torch|jax|matplotlib|ml_dtypes)'", report.longreprtext):
        note(report.nodeid, "skipped", f"{missing[1]} is not installed")
    else:
        note(report.nodeid, "failed", report.longreprtext)


def pytest_collectreport(report: pytest.CollectReport) -> None:
    if not report.passed:
        note_trouble(report)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    if path := os.environ.get("CHOSEN_TESTS"):
        chosen = set(json.loads(Path(path).read_text()))
        items[:] = [item for item in items if item.nodeid in chosen]
    for item in items:
        note(item.nodeid, "not run")


def pytest_runtest_logstart(nodeid: str) -> None:
    note(nodeid, "running")


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if not report.passed:
        note_trouble(report)
    elif report.when == "call":
        note(report.nodeid, "passed")
