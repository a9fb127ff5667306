"""Runs the examples that come with Taichi on Taichi and on Pullback, and compares their fields."""

import argparse
import hashlib
import importlib.metadata
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from catalogue import ADJUSTED, FRAMES, ONLY_RUN, REFUSED, SKIPPED, Adjustment
from rewrite import with_fixed_noise

HERE = Path(__file__).resolve().parent
FOLDERS = ("algorithm", "autodiff", "rendering", "simulation")
TOLERANCE = 1e-4
TIMEOUT_SECONDS = 600


class RunFailed(Exception):
    pass


def examples():
    """The installed scripts, by names such as `simulation/mpm88`."""
    root = Path(importlib.metadata.distribution("taichi").locate_file("taichi/examples"))
    paths = sorted(path for folder in FOLDERS for path in (root / folder).rglob("*.py"))
    return {f"{path.relative_to(root).parts[0]}/{path.stem}": path for path in paths}


def run(launcher, source, frames, **variables):
    """The fields of a script, given as a path or as text, after some frames, and the seconds that it took."""
    environment = {
        "MPLBACKEND": "agg",
        "PULLBACK_RETAIN_GRAD": "0",
        "PYTHONPATH": str(HERE.parents[1] / "python"),
        "TI_SKIP_VERSION_CHECK": "ON",
        **variables,
    }
    with tempfile.TemporaryDirectory() as folder:
        script, output = source, Path(folder, "fields.npz")
        if isinstance(source, str):
            script = Path(folder, "example.py")
            script.write_text(source, encoding="utf-8")
        command = [sys.executable, *launcher, HERE / "run_frames.py", script, str(frames), output]
        start = time.perf_counter()
        try:
            done = subprocess.run(
                command, cwd=folder, env=os.environ | environment, capture_output=True, timeout=TIMEOUT_SECONDS
            )
        except subprocess.TimeoutExpired:
            raise RunFailed(f"it ran for more than {TIMEOUT_SECONDS} seconds") from None
        if done.returncode != 0:
            ending = done.stderr.decode(errors="replace").splitlines()[-8:]
            raise RunFailed(
                "\n".join([f"{'Pullback' if launcher else 'Taichi'} exits with {done.returncode}", *ending])
            )
        seconds = time.perf_counter() - start
        with np.load(output) as fields:
            return dict(fields), seconds


def run_pullback(source, frames, **variables):
    return run(["-m", "pullback.taichi"], source, frames, **variables)


def run_taichi(text, frames, cache):
    harness = [(HERE / name).read_text() for name in ("run_frames.py", "noise.py")]
    key = repr([importlib.metadata.version("taichi"), text, frames, harness])
    kept = cache / f"{hashlib.sha256(key.encode()).hexdigest()}.npz"
    if not kept.exists():
        fields, seconds = run([], text, frames)
        cache.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=cache, delete=False) as partial:
            np.savez(partial, **fields, **{"(seconds)": seconds})
        os.replace(partial.name, kept)
    with np.load(kept) as stored:
        fields = dict(stored)
    return fields, float(fields.pop("(seconds)"))


def distance(ours, theirs):
    """Relative to the norm of Taichi's field. Entries that are not finite must be so on both sides."""
    if ours is None or ours.shape != theirs.shape or ours.dtype != theirs.dtype:
        return np.inf
    finite = np.isfinite(theirs)
    if not np.array_equal(ours[~finite], theirs[~finite], equal_nan=True) or not np.isfinite(ours[finite]).all():
        return np.inf
    ours, theirs = (array[finite].astype(np.float64) for array in (ours, theirs))
    difference = np.linalg.norm(ours - theirs)
    return difference and difference / max(np.linalg.norm(theirs), np.finfo(float).tiny)


def check_refusal(name, path):
    """Whether Pullback names what it lacks, and a line about it."""
    try:
        run_pullback(path, 1)
    except RunFailed as failure:
        return (True, REFUSED[name]) if REFUSED[name] in str(failure) else (False, str(failure))
    return False, "it is listed as refused, but ran"


def check_run(name, path):
    """Whether it runs on Pullback, and a line about it."""
    adjustment = ONLY_RUN[name]
    # It loads files from beside itself.
    text = adjustment.apply(path.read_text(encoding="utf-8")).replace("__file__", repr(str(path)))
    try:
        fields, seconds = run_pullback(text, adjustment.frames, **adjustment.variables)
    except RunFailed as failure:
        return False, str(failure)
    spoilt = [field for field, array in fields.items() if not np.isfinite(array).all()]
    return not spoilt, f"not finite: {', '.join(spoilt)}" if spoilt else f"{len(fields)} fields, {seconds:.1f} s"


def check_agreement(name, text, cache):
    """Whether the fields agree, and a line about it."""
    adjustment = ADJUSTED.get(name, Adjustment(frames=FRAMES))
    text = with_fixed_noise(adjustment.apply(text))
    try:
        theirs, their_seconds = run_taichi(text, adjustment.frames, cache)
        ours, our_seconds = run_pullback(text, adjustment.frames, **adjustment.variables)
    except RunFailed as failure:
        return False, str(failure)
    for fields in (ours, theirs):
        fields.update({field: np.sort(fields[field], axis=0) for field in adjustment.unordered})
    distances = {
        field: distance(ours.get(field), array) for field, array in theirs.items() if field not in adjustment.ignored
    }
    if not any(array.any() for array in theirs.values()):
        return False, "no field holds anything to compare"
    worst = max(distances, key=distances.get)
    apart = [f"{field} {value:.0e}" for field, value in distances.items() if value > TOLERANCE]
    summary = "differ: " + ", ".join(apart) if apart else f"worst {worst} {distances[worst]:.0e}"
    return not apart, f"{len(theirs)} fields, {our_seconds:.1f} s against {their_seconds:.1f} s, {summary}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="parts of the names to run, such as mpm; the default is all")
    parser.add_argument(
        "--cache", type=Path, default=HERE.parents[1] / "build/taichi_examples", help="keeps Taichi's results"
    )
    arguments = parser.parse_args()
    chosen = {name: path for name, path in examples().items() if any(part in name for part in arguments.names or [""])}
    if not chosen:
        parser.error(f"no example has {' or '.join(arguments.names)} in its name")
    failures = 0
    for name, path in chosen.items():
        text, outcomes = path.read_text(encoding="utf-8"), {}
        if name in REFUSED:
            outcomes["refused"] = check_refusal(name, path)
        elif name in ONLY_RUN:
            outcomes["runs"] = check_run(name, path)
        elif name not in SKIPPED:
            outcomes["agrees"] = check_agreement(name, text, arguments.cache)
        for verdict, (passed, line) in (outcomes or {"skipped": (True, SKIPPED[name])}).items():
            failures += not passed
            print(f"{verdict if passed else 'FAILED':8}{name:36}{line}", flush=True)
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
