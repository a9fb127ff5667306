"""Kernels whose text is not in a plain file."""

import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest
from support import run_python

import pullback
import pullback.taichi as ti

# The first `scale` is a decoy with the same name and first line.
SESSION = """\
import pullback.taichi as ti
ti.init()
@ti.func
def scale(a):
    return 2 * a

@ti.func
def scale(a):
    return 3 * a

class Model:
    offset = 100
    @ti.kernel
    def apply(self, n: int) -> int:
        return scale(n) + self.offset

def plain(n: int) -> int:
    return n + 1

late = ti.kernel(plain)
print("result", Model().apply(5) * late(1))
"""


def start_python(*arguments, home, **streams):
    environment = {"PYTHONPATH": str(Path(pullback.__file__).parents[1]), "HOME": str(home), "TERM": "dumb"}
    return subprocess.Popen([sys.executable, *arguments], env=os.environ | environment, **streams)


def test_the_command_line(tmp_path):
    done = run_python("-c", SESSION, folder=tmp_path)
    assert done.stdout == "result 230\n", done.stderr


@pytest.mark.parametrize("flag", ["-", "-i"])
def test_a_file_on_standard_input(tmp_path, flag):
    (tmp_path / "typed").write_text(SESSION)
    with open(tmp_path / "typed") as typed:
        python = start_python(flag, home=tmp_path, stdin=typed, stdout=subprocess.PIPE)
    assert b"result 230" in python.communicate()[0]


def test_a_pipe_needs_the_module(tmp_path):
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    refusal, _ = start_python("-", home=tmp_path, **streams).communicate(SESSION.encode())
    assert b"pipe the program into `python -m pullback.taichi -`" in refusal
    python = start_python("-m", "pullback.taichi", "-", home=tmp_path, **streams)
    assert python.communicate(SESSION.replace("\n", "\r\n").encode("utf-8-sig"))[0] == b"result 230\n"


def test_the_prompt_on_a_terminal(tmp_path):
    ours, theirs = pty.openpty()
    with start_python(home=tmp_path, stdin=theirs, stdout=theirs, stderr=theirs):
        os.close(theirs)
        os.write(ours, (SESSION + "exit()\n").encode())
        shown = b""
        try:
            while chunk := os.read(ours, 4096):
                shown += chunk
        except OSError:
            # A terminal reports its end as an error.
            os.close(ours)
    assert b"result 230" in shown, shown.decode()


def test_notebook_cells(tmp_path):
    cells = [
        *SESSION.split("\n\n"),
        "%%time\n@ti.kernel\ndef timed() -> int:\n    return 7",
        "%pwd\n@ti.kernel\ndef wrong():\n    长 = timed.missing",
        "print('timed', timed())\nwrong()",
    ]
    (tmp_path / "notebook.py").write_text(
        "from IPython.core.interactiveshell import InteractiveShell\n"
        "shell = InteractiveShell.instance(colors='nocolor')\n"
        f"for cell in {cells!r}: shell.run_cell(cell)\n",
        encoding="utf-8",
    )
    done = run_python("notebook.py", folder=tmp_path, IPYTHONDIR=str(tmp_path))
    assert "result 230" in done.stdout and "timed 7" in done.stdout, done.stdout + done.stderr
    assert "    长 = timed.missing\n         ^^^^^^^^^^^^^" in done.stdout


def test_exec_finds_the_text_that_it_was_given(interpreter):
    decoy = "def answer() -> int:\n    return 41"
    text = decoy.replace("41", "42")
    names = {}
    exec(text, names)
    assert ti.kernel(names["answer"])() == 42
    exec(decoy.replace("41", "43"), names)
    with pytest.raises(ti.TaichiCompilationError, match="cannot find the source of answer in <string>, line 1"):
        ti.kernel(names["answer"])
