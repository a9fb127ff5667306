"""Times an optimisation step of each simulator with `debug=True` and without."""

import argparse
import importlib
import sys
import time
from pathlib import Path

import pullback.taichi as ti

SIMULATORS = ["waves", "smoke", "soft_body", "robot", "volume"]


def seconds_per_step(name: str, repeats: int, debug: bool, threads: int | None) -> float:
    """The least of several, after one that compiles. On one thread it is CPU time, which is steadier."""
    ti.init(debug=debug, cpu_max_num_threads=threads)
    clock = time.process_time if threads == 1 else time.perf_counter
    simulator = importlib.import_module(name).make()
    times = []
    for _ in range(repeats + 1):
        start = clock()
        simulator.step()
        times.append(clock() - start)
    return min(times[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SIMULATORS, default=SIMULATORS)
    parser.add_argument("--threads", type=int, help="default: all")
    parser.add_argument("--repeats", type=int, default=3, help="default: %(default)s")
    arguments = parser.parse_args()
    sys.modules["taichi"] = ti
    sys.path.append(str(Path(__file__).resolve().parents[1] / "examples/simulators"))
    print("| Simulator | Plain, ms | Debug, ms | Ratio |\n|---|---|---|---|")
    for name in arguments.only:
        plain, checked = (
            seconds_per_step(name, arguments.repeats, debug, arguments.threads) for debug in (False, True)
        )
        print(f"| {name} | {1e3 * plain:.1f} | {1e3 * checked:.1f} | {checked / plain:.2f} |", flush=True)


if __name__ == "__main__":
    main()
