"""How `pullback check` runs a program. The checks themselves are tested with the aclnn libraries."""

import signal
import subprocess
from random import Random

import numpy as np
import pytest

from . import calls
from .support import BUILD, PROGRAM, entry_points


def test_a_correct_program_passes(pullback):
    assert "no fault in" in pullback("check", BUILD / "examples" / "aclnn" / "modulate_gradient")


def test_a_fault_fails_even_if_a_script_hides_it(pullback):
    script = '"$0" run aclnnModulate self=x.npy scaleOptional=scale.npy; exit 0'
    pullback.words({"x": np.float16([[[60000]]]), "scale": np.float16([[1]])})
    output = pullback("check", "sh", "-c", script, PROGRAM, status=1)
    assert "aclnnModulate" in output and output.endswith("pullback: 1 fault in sh\n")


@pytest.mark.parametrize("name", entry_points())
def test_checking_a_valid_call_finds_nothing_and_changes_nothing(pullback, name):
    call = ["run", name, *pullback.words(calls.draw(name, Random(5)))]
    pullback(*call, "-o", "plain")
    pullback("check", PROGRAM, *call, "-o", "checked", env={"PULLBACK_DUMP": "dump"})
    pullback("compare", "plain", f"dump/000001-{name}", "--rtol", 0, "--atol", 0)


def test_the_program_gets_its_own_arguments(pullback):
    for separator in ([], ["--"]):
        output = pullback("check", *separator, "sh", "-c", 'printf "<%s>" "$@"; exit 7', "-", "--help", "a b", status=7)
        assert output.startswith("<--help><a b>")


def test_a_program_that_was_not_checked_does_not_pass(pullback):
    assert "nothing was checked" in pullback("check", "true", status=2)
    assert "cannot run ./missing: No such file" in pullback("check", "./missing", status=2)
    assert "ended by a signal" in pullback("check", "sh", "-c", "kill -KILL $$", status=128 + signal.SIGKILL)


def test_ending_the_command_ends_the_program(tmp_path):
    command = [PROGRAM, "check", "sh", "-c", "echo started; exec sleep 100"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, env={"TMPDIR": tmp_path, "PATH": "/usr/bin:/bin"}
    ) as process:
        process.stdout.readline()
        process.terminate()
        assert process.wait(timeout=50) == 128 + signal.SIGTERM
    assert list(tmp_path.iterdir()) == []
