"""Runs a script with `import taichi` resolving to `pullback.taichi`."""

import os
import runpy
import sys

import pullback.taichi

_USAGE = "usage: python -m pullback.taichi SCRIPT [ARGUMENTS...]"


def main() -> None:
    if sys.argv[1:] in (["-h"], ["--help"]):
        print(f"{_USAGE}\n\n{__doc__}")
        return
    if len(sys.argv) < 2 or not os.path.isfile(sys.argv[1]):
        problem = f"there is no file {sys.argv[1]!r}" if sys.argv[1:] else "no script was given"
        print(f"{_USAGE}\nerror: {problem}", file=sys.stderr)
        sys.exit(2)
    sys.modules["taichi"] = pullback.taichi
    sys.modules["taichi.ad"] = pullback.taichi.ad
    sys.modules["taichi.types"] = pullback.taichi.types
    del sys.argv[0]
    # As under `python SCRIPT`: modules beside it can be imported, and its source is found after a change of folder.
    script = os.path.abspath(sys.argv[0])
    sys.path[:1] = [os.path.dirname(script)]
    runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    main()
