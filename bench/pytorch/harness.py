"""What the benchmarks against PyTorch share. Importing it prepares the process, so it comes before PyTorch."""

import argparse
import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

# Without these, glibc maps every large result afresh, and PyTorch spends most of its time on page faults.
WARM_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "17000000000", "MALLOC_TOP_PAD_": "268435456"}
if not WARM_ALLOCATOR.items() <= os.environ.items():
    os.execve(sys.executable, sys.orig_argv, os.environ | WARM_ALLOCATOR)

# Compiling every problem takes far longer than timing it, so the results outlive a restart of the machine.
_caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(_caches / "pullback" / "inductor"))
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")

ROOT = Path(__file__).resolve().parents[2]
sys.path += [str(ROOT / "examples" / "pytorch"), str(ROOT / "python")]

import torch  # noqa: E402

import pullback  # noqa: E402

# Of the largest magnitude in a result, or of the inputs' own, which is 1, where terms cancel. Eager PyTorch rounds each
# intermediate to the dtype.
TOLERANCES = {torch.float32: 2e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}
SHORTEST_SAMPLE = 1e-3
# A contestant that trails another of its side by this much after two rounds is not timed further.
HOPELESS = 1.5


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def require_agreement(
    label: str, ours: Sequence[torch.Tensor], theirs: Sequence[torch.Tensor], dtype: torch.dtype
) -> None:
    for index, (one, other) in enumerate(zip(ours, theirs, strict=True)):
        if one.shape != other.shape:
            sys.exit(f"{label}: result {index} has shape {list(other.shape)} but Pullback's has {list(one.shape)}")
        error, size = (max(map(abs, map(float, it.detach().aminmax()))) for it in (one - other, one))
        if not error <= TOLERANCES[dtype] * max(size, 1):
            sys.exit(f"{label}: result {index} differs from Pullback's by {error:.3g}, where the largest is {size:.3g}")


def race(sides: Sequence[dict[str, Callable[[], object]]], seconds: float, fewest_rounds: int) -> dict[str, float]:
    """Times warm contestants in turns, for about `seconds`, and gives the median time of a call for each."""

    def sample(call: Callable[[], object], count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            call()
        return (time.perf_counter() - start) / count

    running = {name: call for side in sides for name, call in side.items()}
    samples: dict[str, list[float]] = {name: [] for name in running}
    deadline = time.perf_counter() + seconds
    rounds = 0
    while rounds < fewest_rounds or time.perf_counter() < deadline:
        for name, call in running.items():
            samples[name].append(sample(call, 1 + int(SHORTEST_SAMPLE / min(samples[name], default=1))))
        rounds += 1
        if rounds == 2:
            for side in sides:
                best = min(min(samples[name]) for name in side)
                for name in side:
                    if min(samples[name]) > max(HOPELESS * best, 10 * SHORTEST_SAMPLE):
                        del running[name]
    return {name: statistics.median(times) if name in running else min(times) for name, times in samples.items()}


def parse_options(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--json", type=argparse.FileType("a"), help="also write the results to this file")
    parser.add_argument("--filter", action="append", default=[], help="run only the rows that contain this text")
    parser.add_argument("--eager-only", action="store_true", help="leave out torch.compile, which is slow to start")
    parser.add_argument("--compile-only", action="store_true", help="only fill the cache of torch.compile")
    options = parser.parse_args()
    torch.set_num_threads(pullback.thread_count())
    print(f"Pullback on {pullback.vector_target()} and PyTorch {torch.__version__}, {pullback.thread_count()} threads.")
    return options


def chosen(rows: Iterable[Any], options: argparse.Namespace) -> list[Any]:
    rows = [row for row in rows if all(text in row.label for text in options.filter)]
    if not rows:
        sys.exit(f"no row contains {' and '.join(map(repr, options.filter))}")
    return rows


def write_json(options: argparse.Namespace, **contents: Any) -> None:
    if options.json:
        setting = {"target": pullback.vector_target(), "threads": pullback.thread_count(), "torch": torch.__version__}
        options.json.truncate(0)
        json.dump(setting | {"compiled": not options.eager_only} | contents, options.json, indent=1)
        options.json.close()
