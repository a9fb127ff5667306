"""Tables of times on a GPU, and their ratios against the targets, which are for an H100.

`python bench/kernels/gpu_report.py FILE...` puts several runs on one kind of GPU side by side. The first file that
timed a contestant counts.
"""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cloth
import driver
from report import Measure, Results, print_verdicts, ratios_of, verdicts_of

# For a point and a step. The forward pass reads its position and velocity and writes the next. The backward pass reads
# them again, and the next one's gradient, and writes its own. Clearing gradients and reading them to add is not needed.
STATE_BYTES = (2 + 3) * 24
# Each pass also reads its four springs, which are data in the reference. Only Pullback and Taichi have that table.
NEEDED_BYTES = STATE_BYTES + 2 * 48


def print_table(problem: str, rows: dict[str, dict[str, Any]]) -> None:
    size = cloth.PROBLEMS[problem]
    print(f"\n{problem}: {size.size} x {size.size}, {size.steps} steps")
    if any("median_seconds" in row for row in rows.values()):
        print(f"{'':30}{'median ms':>11}{'best ms':>10}{'cold s':>9}")
    for name, row in rows.items():
        if "median_seconds" in row:
            text = f"{1e3 * row['median_seconds']:11.2f}{1e3 * min(row['seconds']):10.2f}{row['cold_seconds']:9.2f}"
        elif "failed" in row:
            text = f"FAILED: {row['failed'].strip().splitlines()[-1][:300]}"
        else:
            text = f"skipped: {row['skipped']}" if "skipped" in row else "agrees" if row["values"] else "ran"
        print(f"{name:30}{text}", flush=True)


def _bandwidths(rows: dict[str, dict[str, Any]]) -> Iterator[Measure]:
    size = cloth.PROBLEMS["huge_cloth"]
    rate = 2 * driver.COPIES * driver.COPY_BYTES / rows["copy"]["median_seconds"]
    yield "Bytes that a copy reads and writes, in TB/s", {"huge_cloth": rate / 1e12}, None, False
    for name, count, target in (
        ("pullback", NEEDED_BYTES, 0.6),
        ("pullback-deterministic", NEEDED_BYTES, None),
        ("pullback", STATE_BYTES, None),
    ):
        if name in rows:
            share = count * size.size**2 * (size.steps - 1) / rows[name]["median_seconds"] / rate
            yield f"Share of the copy's rate for {name}, at {count} bytes a point", {"huge_cloth": share}, target, False


def _measures(results: Results) -> Iterator[Measure]:
    reference = {name: results[name] for name in results.keys() & {"cloth"}}
    if row := reference.get("cloth", {}).get("pullback-plain"):
        yield "Milliseconds of the reference cloth", {"cloth": 1e3 * row["median_seconds"]}, 16, True
    names = {name for rows in results.values() for name in rows}
    forms = {peer: [name for name in names if name.startswith(peer)] for peer in ("taichi", "jax", "warp")}
    for peer, target in (("taichi", 4), ("jax", 2)):
        ratios = ratios_of(reference, forms[peer], "pullback-plain")
        yield f"Speed of the reference cloth over {peer}'s", ratios, target, False
    yield "Time of the reference cloth over warp's", ratios_of(reference, ["pullback-plain"], "warp"), 1.25, True
    if "copy" in results.get("huge_cloth", {}):
        yield from _bandwidths(results["huge_cloth"])
    for peer in forms:
        yield f"Speed of the tuned form over {peer}'s", ratios_of(results, forms[peer], "pullback"), None, False
    for name in ("pullback", "pullback-plain"):
        yield f"Time of {name} when deterministic", ratios_of(results, [f"{name}-deterministic"], name), None, True


def judge(results: Results) -> list[dict[str, Any]]:
    timed = {
        problem: {name: row for name, row in rows.items() if "median_seconds" in row}
        for problem, rows in results.items()
    }
    return verdicts_of(_measures(timed))


def print_conclusion(results: Results) -> None:
    verdicts = judge(results)
    print_verdicts(verdicts)
    met = [verdict["met"] for verdict in verdicts if verdict["met"] is not None]
    parts = [f"{sum(met)} of {len(met)} measured targets met" if met else "no target measured"]
    for outcome in ("failed", "skipped"):
        if names := sorted({name for rows in results.values() for name, row in rows.items() if outcome in row}):
            parts.append(f"{outcome}: {', '.join(names)}")
    print("\n" + "; ".join(parts), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE")
    try:
        runs = [json.loads(path.read_text()) for path in parser.parse_args().files]
        devices = {run["device"]["name"] for run in runs}
    except (OSError, ValueError, KeyError) as error:
        sys.exit(f"error: each file must hold the results of `bench/kernels --device cuda` ({error})")
    if len(devices) > 1:
        sys.exit(f"error: the runs are from different GPUs: {', '.join(sorted(devices))}")
    results: Results = {}
    for run in runs:
        for problem, rows in run["problems"].items():
            merged = results.setdefault(problem, {})
            merged |= {name: row for name, row in rows.items() if "median_seconds" not in merged.get(name, {})}
    print(f"Kernels on {devices.pop()}")
    for problem, rows in results.items():
        print_table(problem, rows)
    print_conclusion(results)


if __name__ == "__main__":
    main()
