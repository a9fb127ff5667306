import os
import re
import subprocess

from .support import BUILD, PROGRAM, ROOT


def test_the_examples_in_the_manual_run(tmp_path):
    (tmp_path / "modulate_gradient").symlink_to(BUILD / "examples" / "aclnn" / "modulate_gradient")
    script = "".join(re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / "command.md").read_text(), re.DOTALL))
    env = os.environ | {"PATH": f"{PROGRAM.parent}:{os.environ['PATH']}", "PULLBACK_THREADS": "1"}
    run = subprocess.run(["bash", "-exc", script], cwd=tmp_path, env=env, capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stderr
    assert run.stdout.count("identical") == 5
