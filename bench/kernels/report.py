"""Tables of times, and their ratios against the targets."""

import statistics
from collections.abc import Iterator
from typing import Any

# A row for each implementation, by problem.
Results = dict[str, dict[str, dict[str, Any]]]
# A name, its ratios, their target, and whether that is a ceiling.
Measure = tuple[str, dict[str, float], float | None, bool]


def print_table(problem: str, description: str, rows: dict[str, dict[str, Any]]) -> None:
    unit, scale = ("us", 1e6) if problem == "launch" else ("ms", 1e3)
    first = next(iter(rows))
    print(f"\n{problem}: {description}")
    print(f"{'':18}{'median ' + unit:>11}{'best ' + unit:>10}{'ratio':>8}{'peak MB':>9}{'first s':>9}{'cached s':>10}")
    for name, row in rows.items():
        line = f"{name:18}{scale * row['median_seconds']:11.2f}{scale * min(row['seconds']):10.2f}"
        line += f"{row['median_seconds'] / rows[first]['median_seconds']:8.2f}{row['peak_bytes'] / 1e6:9.0f}"
        if "first_run" in row:
            line += f"{row['first_run']['seconds']:9.2f}{row['cached_run']['seconds']:10.2f}"
        print(line, flush=True)


def ratios_of(results: Results, above: list[str], below: str, *keys: str) -> dict[str, float]:
    """For each problem that has them, the least figure of those `above`, divided by that of `below`."""

    def figure(row: Any) -> float:
        for key in keys or ["median_seconds"]:
            row = row[key]
        return row

    return {
        problem: min(figure(rows[name]) for name in above if name in rows) / figure(rows[below])
        for problem, rows in results.items()
        if below in rows and rows.keys() & above
    }


def _measures(results: Results, threads: int) -> Iterator[Measure]:
    cloth, launch = ({name: results[name]} if name in results else {} for name in ("cloth", "launch"))
    simulators = {name: rows for name, rows in results.items() if name != "launch"}
    for peer, target in (("taichi", 5), ("warp", 5), ("jax", 2), ("quadrants", None)):
        ratios = ratios_of(cloth, [peer, f"{peer}-recompute"], "pullback-plain")
        yield f"Speed of the reference cloth over {peer}'s", ratios, target, False
    speeds = ratios_of(simulators, ["taichi"], "pullback")
    yield "Speed over taichi's", speeds, 1, False
    if len(speeds) > 1:
        yield "Speed over taichi's", {"geometric mean": statistics.geometric_mean(speeds.values())}, 3, False
    two = "pullback" if threads == 2 else "pullback-2-threads"
    yield "Speed on two threads over one", ratios_of(simulators, ["pullback-1-thread"], two), 1.7, False
    yield "Time of an empty launch over taichi's", ratios_of(launch, ["pullback"], "taichi"), 0.1, True
    for name, keys, target in (
        ("Time of a first run", ("first_run", "seconds"), 1),
        ("Time of a cached run", ("cached_run", "seconds"), 1),
        ("Peak memory of a first run", ("first_run", "peak_bytes"), 1.25),
        ("Peak memory of many steps, cached,", ("peak_bytes",), 1.25),
    ):
        yield f"{name} over taichi's", ratios_of(simulators, ["pullback"], "taichi", *keys), target, True


def judge(results: Results, threads: int) -> list[dict[str, Any]]:
    return verdicts_of(_measures(results, threads))


def verdicts_of(measures: Iterator[Measure]) -> list[dict[str, Any]]:
    return [
        {
            "measure": measure,
            "problem": problem,
            "ratio": ratio,
            "at_most" if ceiling else "at_least": target,
            "met": None if target is None else ratio <= target if ceiling else ratio >= target,
        }
        for measure, ratios, target, ceiling in measures
        for problem, ratio in ratios.items()
    ]


def print_verdicts(verdicts: list[dict[str, Any]]) -> None:
    last = None
    for verdict in verdicts:
        if verdict["measure"] != last:
            last = verdict["measure"]
            print(f"\n{last}")
        bound = "at_most" if "at_most" in verdict else "at_least"
        outcome = {None: "", True: "met", False: "MISSED"}[verdict["met"]]
        target = outcome and f"{bound.replace('_', ' ')} {verdict[bound]}: {outcome}"
        print(f"  {verdict['problem']:16}{verdict['ratio']:8.2f}  {target}")
