import re
import subprocess
import sys

from .support import ROOT, entry_points

CALLS = 200


def test_whatever_a_first_phase_accepts_runs_and_matches_the_reference():
    # In a process of its own, so that a crash is a failure like any other.
    command = [sys.executable, "-m", "tests.command.hostile_calls", "0", str(CALLS)]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, run.stdout + run.stderr
    outcomes = re.findall(r"^(\w+): (\d+) ran, (\d+) refused", run.stdout, re.MULTILINE)
    assert [name for name, _, _ in outcomes] == entry_points()
    assert all(min(int(ran), int(refused)) > CALLS / 10 for _, ran, refused in outcomes), run.stdout
