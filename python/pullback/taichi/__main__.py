"""Runs a script or a module with `import taichi` resolving to `pullback.taichi`."""

import importlib.util
import os
import runpy
import sys
from typing import NoReturn

from pullback.taichi import _alias

_USAGE = "usage: python -m pullback.taichi (SCRIPT | -m MODULE) [ARGUMENTS...]"


def _refuse(problem: str) -> NoReturn:
    print(f"{_USAGE}\nerror: {problem}", file=sys.stderr)
    sys.exit(2)


def _run_module(name: str) -> None:
    try:
        found = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        found = None
    if found is None:
        _refuse(f"there is no module {name!r}")
    runpy.run_module(name, run_name="__main__", alter_sys=True)


def _run_script(path: str) -> None:
    if not os.path.isfile(path):
        _refuse(f"there is no file {path!r}")
    # As under `python SCRIPT`: modules beside it can be imported, and its source is found after a change of folder.
    script = os.path.abspath(path)
    sys.path[:1] = [os.path.dirname(os.path.realpath(script))]
    try:
        runpy.run_path(script, run_name="__main__")
    except Exception as error:
        # The traceback starts at the script, too.
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != script:
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        sys.exit(1)


def main() -> None:
    if sys.argv[1:] in (["-h"], ["--help"]):
        print(f"{_USAGE}\n\n{__doc__}")
        return
    is_module = sys.argv[1:2] == ["-m"]
    del sys.argv[: 1 + is_module]
    if not sys.argv:
        _refuse(f"no {'module' if is_module else 'script'} was given")
    _alias.install()
    (_run_module if is_module else _run_script)(sys.argv[0])


if __name__ == "__main__":
    main()
