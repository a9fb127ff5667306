"""Run clang-tidy on the project's C++ files, except those that have passed before with the very same inputs.

A pass is remembered under a hash of the file and all that it includes, the compile command, the configuration and the
tool's version. The checkout's own path is left out of the hash, so that clones share their results.
"""

import argparse
import functools
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pullback" / "clang-tidy"
CACHE_SECONDS = 30 * 24 * 3600
# Clang's omp.h comes in packages that conflict between versions, so borrow GCC's, less an attribute that Clang lacks.
GCC_HEADERS = subprocess.check_output(["g++", "-print-file-name=include"], text=True).strip()
FLAGS = [f"-idirafter{GCC_HEADERS}", "-D__malloc__(...)=__malloc__", "-Wno-unknown-warning-option"]
TIDY = ["clang-tidy-19", "--quiet", *(f"--extra-arg={flag}" for flag in FLAGS)]


@dataclass(frozen=True)
class Unit:
    """A source file and how it is compiled, without the `-o FILE` that differs from one target to the next."""

    source: Path
    directory: Path
    command: tuple[str, ...]


def read_units(build: Path) -> list[Unit]:
    """The units whose source is ours, rather than generated or part of a package in the virtual environment."""
    units = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        source = Path(entry["file"]).resolve()
        if source.is_relative_to(ROOT) and not source.is_relative_to(build) and "site-packages" not in source.parts:
            command = shlex.split(entry["command"])
            output = command.index("-o")
            units[source] = Unit(source, Path(entry["directory"]), (*command[:output], *command[output + 2 :]))
    return list(units.values())


@functools.cache
def digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


@functools.cache
def tool_version() -> str:
    banner = subprocess.run([*TIDY, "--version"], check=True, capture_output=True, text=True).stdout
    return "".join(line for line in banner.splitlines() if "Host CPU" not in line)


def included_files(unit: Unit) -> list[Path]:
    rule = subprocess.run([*unit.command, "-M"], cwd=unit.directory, check=True, stdout=subprocess.PIPE, text=True)
    words = re.findall(r"(?:\\.|[^\s\\])+", rule.stdout)
    return [unit.directory / re.sub(r"\\(.)", r"\1", word) for word in words[1:]]


def fingerprint(unit: Unit) -> str:
    configurations = [folder / ".clang-tidy" for folder in unit.source.parents if folder.is_relative_to(ROOT)]
    inputs = [*filter(Path.exists, configurations), *included_files(unit)]
    lines = [tool_version(), *TIDY, *unit.command, *(f"{path} {digest(path)}" for path in inputs)]
    return hashlib.sha256("\n".join(lines).replace(str(ROOT), "").encode()).hexdigest()


def check(unit: Unit, build: Path) -> str:
    """Return "remembered", "passed" or "failed"."""
    record = CACHE / fingerprint(unit)
    if record.exists():
        record.touch()
        return "remembered"
    run = subprocess.run([*TIDY, "-p", build, unit.source], capture_output=True, text=True)
    if run.returncode != 0:
        print(f"FAILED {unit.source.relative_to(ROOT)}\n{run.stdout}{run.stderr}", flush=True)
        return "failed"
    print(f"ok {unit.source.relative_to(ROOT)}", flush=True)
    record.touch()
    return "passed"


def forget_unused_records() -> None:
    for record in CACHE.iterdir():
        if time.time() - record.stat().st_mtime > CACHE_SECONDS:
            record.unlink(missing_ok=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="a configured build folder")
    parser.add_argument("paths", type=Path, nargs="*", default=[ROOT], help="check only these files and folders")
    arguments = parser.parse_args()
    build = arguments.build.resolve()
    if not (build / "compile_commands.json").exists():
        parser.error(f"{build} has no compile_commands.json; run `make configure`")
    chosen = [path.resolve() for path in arguments.paths]
    units = [unit for unit in read_units(build) if any(map(unit.source.is_relative_to, chosen))]
    if not units:
        parser.error(f"{build} compiles no file in {', '.join(map(str, chosen))}")

    CACHE.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(functools.partial(check, build=build), units))
    forget_unused_records()
    failures = results.count("failed")
    print(f"clang-tidy: {len(units)} files, {results.count('remembered')} unchanged, {failures} with findings")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
