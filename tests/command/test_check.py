"""How `pullback check` runs a program. The checks themselves are tested with the aclnn libraries."""

import signal
import subprocess

from .support import PROGRAM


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
