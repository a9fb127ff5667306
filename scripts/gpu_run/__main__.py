"""Checks Pullback on this machine's GPU, and then measures it. Needs Python 3.12, and no network, pip or root.

`make gpu-bundle` packs this with its wheels. The status is 1 if a stage failed or a check ran out of time.
"""

import argparse
import ctypes.util
import importlib.metadata
import os
import signal
import sys
import tempfile
import time
import zipfile
from pathlib import Path

from stages import Stage, run_all

HERE = Path(__file__).resolve().parent
BUNDLE = HERE.parent
# Each has a part of the time to itself, and speed has the rest.
SECONDS = {"machine": 30, "cloth": 60, "tests": 200, "sanitizer": 50, "speed": float("inf")}
UNDER_TEST = ("pullback", "taichi")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python3 gpu_run", description=__doc__)
    out = Path(os.environ.get("OUT") or "results")
    parser.add_argument("--out", type=Path, default=out, metavar="FOLDER", help="default: $OUT, or results")
    text = "for the whole run; default: %(default)s"
    parser.add_argument("--seconds", type=float, default=570, metavar="N", help=text)
    text = f"any of {', '.join(SECONDS)}, which may then each use all the time; default: all"
    parser.add_argument("--stage", nargs="+", action="extend", choices=SECONDS, metavar="NAME", help=text)
    parser.add_argument("--filter", default="", metavar="TEXT", help="only the tests whose names contain this")
    text = "shrink the problems and give no speeds, on this simulated driver"
    parser.add_argument("--rehearse", type=Path, metavar="DRIVER", help=text)
    arguments = parser.parse_args()
    if not 0 < arguments.seconds < float("inf"):
        parser.error(f"--seconds is {arguments.seconds} but must be positive")
    if not (BUNDLE / "wheels").is_dir():
        parser.error("this is not in a bundle; run `make gpu-bundle`, and then dist/gpu-bundle/gpu_run")
    if sys.version_info[:2] != (3, 12):
        parser.error(f"the wheels are for Python 3.12, but this is {sys.version.split()[0]}")
    try:
        arguments.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--out must be a folder: {error}")
    return arguments


def unpack_wheels(site: Path) -> set[str]:
    """Those that the machine lacks, and those under test. The machine's PyTorch and JAX must keep their own NumPy."""
    unpacked = set()
    for wheel in (BUNDLE / "wheels").glob("*.whl"):
        name = wheel.name.partition("-")[0]
        if name in UNDER_TEST or not any(importlib.metadata.distributions(name=name)):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(site)
            unpacked.add(name)
    return unpacked


def plan(arguments: argparse.Namespace, has_pullback: bool) -> list[Stage]:
    small, rehearse = (["--small"], ["--rehearse"]) if arguments.rehearse else ([], [])
    speed = [BUNDLE / "bench/kernels", "--device", "cuda", "--rounds", "1" if rehearse else "9", *rehearse]
    speed += [] if has_pullback else ["--implementation", "taichi"]
    commands = {
        "machine": [HERE / "machine.py"],
        "cloth": [HERE / "compare_cloth.py", *small],
        "tests": [HERE / "run_tests.py", f"--filter={arguments.filter}", *rehearse],
        "sanitizer": [HERE / "sanitize.py"],
        "speed": speed,
    }
    stages = []
    for name, command in commands.items():
        is_gate, is_speed = name == "machine", name == "speed"
        excuse = ""
        if arguments.stage and name not in arguments.stage and not is_gate:
            excuse = "not chosen"
        elif not (has_pullback or is_gate or is_speed):
            excuse = "this bundle only times Taichi"
        elif name == "sanitizer" and arguments.rehearse:
            excuse = "compute-sanitizer cannot attach to the simulated driver"
        seconds = arguments.seconds if arguments.stage and not is_gate else SECONDS[name]
        stages.append(Stage(name, [sys.executable, *command], seconds, not is_speed, is_gate, excuse))
    return stages


def prefixed(variable: str, folder: Path) -> str:
    return os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))


def main() -> None:
    began = time.monotonic()
    arguments = parse_arguments()
    # As an exception, so that the running stage is stopped too.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        site = Path(scratch, "site")
        stages = plan(arguments, has_pullback="pullback" in unpack_wheels(site))
        driver = os.environ.get("PULLBACK_CUDA_DRIVER") or "libcuda.so.1"
        environment = {name: value for name, value in os.environ.items() if not name.startswith("TI_")} | {
            "PYTHONPATH": prefixed("PYTHONPATH", site),
            "PYTHONUNBUFFERED": "1",
            "PULLBACK_CUDA_DRIVER": str(arguments.rehearse.resolve()) if arguments.rehearse else driver,
            "PULLBACK_CACHE_DIR": "",
            "TMPDIR": scratch,
        }
        if (BUNDLE / "x11").is_dir() and not ctypes.util.find_library("X11"):
            environment["LD_LIBRARY_PATH"] = prefixed("LD_LIBRARY_PATH", BUNDLE / "x11")
        is_sound = run_all(stages, arguments.out.resolve(), began + arguments.seconds - time.monotonic(), environment)
    sys.exit(0 if is_sound else 1)


if __name__ == "__main__":
    main()
