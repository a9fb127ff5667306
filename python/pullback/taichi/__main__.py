"""Runs a script, a module or standard input with `import taichi` resolving to `pullback.taichi`."""

import importlib.util
import io
import linecache
import os
import runpy
import sys
import types
from typing import NoReturn

from pullback.taichi import _import_hook

_USAGE = "usage: python -m pullback.taichi (SCRIPT | -m MODULE | -) [ARGUMENTS...]"
_STDIN = "<stdin>"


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


def _run_standard_input() -> None:
    text = importlib.util.decode_source(sys.stdin.buffer.read())
    # Python itself would not keep the text, which kernels are compiled from.
    linecache.cache[_STDIN] = len(text), None, io.StringIO(text).readlines(), _STDIN
    sys.modules["__main__"] = module = types.ModuleType("__main__")
    exec(compile(text, _STDIN, "exec", dont_inherit=True), vars(module))


def _run_script(path: str) -> None:
    if path != "-" and not os.path.isfile(path):
        _refuse(f"there is no file {path!r}")
    # As under `python SCRIPT`: modules beside it can be imported, and its source is found after a change of folder.
    script = _STDIN if path == "-" else os.path.abspath(path)
    try:
        if path == "-":
            _run_standard_input()
        else:
            sys.path[:1] = [os.path.dirname(os.path.realpath(script))]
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
    _import_hook.install()
    (_run_module if is_module else _run_script)(sys.argv[0])


if __name__ == "__main__":
    main()
