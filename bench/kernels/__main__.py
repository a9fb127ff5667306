"""Times a whole optimisation step of each simulator, in f32, on Pullback and its peers.

Results must agree before they are timed, in turns and on the same CPUs. PULLBACK_THREADS sets how many.
With `--device cuda` it times the cloths on a GPU, and has other problems and implementations.
"""

import argparse
import importlib.metadata
import json
import sys
from pathlib import Path

import gpu
import report
from race import Contestant, WorkerError, race

PROBLEMS = {
    "cloth": "36 x 36, 1600 steps",
    "large_cloth": "256 x 256, 100 steps",
    "soft_body": "8192 particles, 128 x 128 grid, 256 steps",
    "robot": "20 masses, 50 springs, 2000 steps",
    "waves": "256 x 256, 256 steps",
    "smoke": "128 x 128, 50 steps",
    "volume": "128^3 voxels, 256 x 256 rays",
    "launch": "an empty kernel, from Python",
}
CLOTHS = ("cloth", "large_cloth")
LARGE = ("large_cloth", "soft_body", "waves", "smoke", "volume")
# With the problems that each runs. "pullback" and "taichi" always run the same source.
IMPLEMENTATIONS = {
    "pullback": (Contestant("pullback.taichi", whole_runs=True), PROBLEMS),
    "pullback-plain": (Contestant("pullback.taichi", "plain"), CLOTHS),
    "pullback-1-thread": (Contestant("pullback.taichi", threads=1), LARGE),
    "pullback-2-threads": (Contestant("pullback.taichi", threads=2), LARGE),
    "taichi": (Contestant("taichi", whole_runs=True), PROBLEMS),
    "quadrants": (Contestant("quadrants"), CLOTHS),
    "warp": (Contestant("warp"), CLOTHS),
    "jax": (Contestant("jax"), CLOTHS),
    "jax-recompute": (Contestant("jax", "recompute"), CLOTHS),
}
PACKAGES = {"taichi": "taichi", "quadrants": "quadrants", "warp": "warp-lang", "jax": "jax"}


def parse_arguments() -> argparse.Namespace:
    device = argparse.ArgumentParser(prog="python bench/kernels", add_help=False)
    device.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="default: %(default)s")
    parser = argparse.ArgumentParser(prog=device.prog, description=__doc__, parents=[device])
    on_gpu = device.parse_known_args()[0].device == "cuda"
    tables = (gpu.PROBLEMS, gpu.IMPLEMENTATIONS) if on_gpu else (PROBLEMS, IMPLEMENTATIONS)
    for name, choices in zip(("problem", "implementation"), tables, strict=True):
        text = f"any of {', '.join(choices)}; default: all"
        parser.add_argument(f"--{name}", nargs="+", action="extend", choices=choices, metavar="NAME", help=text)
    parser.add_argument("--rounds", type=int, default=5, metavar="N", help="default: %(default)s")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    if on_gpu:
        text = "for the simulated driver: a tiny cloth, the peers on the CPU, and no times"
        parser.add_argument("--rehearse", action="store_true", help=text)
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error(f"--rounds is {arguments.rounds} but must be at least 1")
    if arguments.json and (arguments.json.is_dir() or not arguments.json.parent.is_dir()):
        parser.error(f"--json is {arguments.json} but must name a file in a folder that exists")
    return arguments


def run_on_cpu(arguments: argparse.Namespace) -> None:
    # The bundle that times Taichi on a GPU has no room for Pullback.
    import pullback

    threads = pullback.thread_count()
    # By default, a contestant with a thread count of its own runs only if that is fewer than all.
    names = arguments.implementation or [
        name for name, (contestant, _) in IMPLEMENTATIONS.items() if (contestant.threads or 0) < threads
    ]
    races = {
        problem: {name: IMPLEMENTATIONS[name][0] for name in names if problem in IMPLEMENTATIONS[name][1]}
        for problem in arguments.problem or PROBLEMS
    }
    races = {problem: contestants for problem, contestants in races.items() if contestants}
    if not races:
        sys.exit(f"error: {', '.join(names)} cannot run {', '.join(arguments.problem)}")
    modules = {contestant.module for contestants in races.values() for contestant in contestants.values()}
    try:
        versions = {name: importlib.metadata.version(PACKAGES[name]) for name in sorted(modules & PACKAGES.keys())}
    except importlib.metadata.PackageNotFoundError as error:
        sys.exit(f"error: {error.name} is not installed; `make bench` installs it")

    print(f"Kernels on {threads} threads")
    results = {}
    for problem, contestants in races.items():
        results[problem] = race(problem, contestants, threads, arguments.rounds)
        report.print_table(problem, PROBLEMS[problem], results[problem])
    verdicts = report.judge(results, threads)
    report.print_verdicts(verdicts)
    if arguments.json:
        versions["pullback"] = pullback.__version__
        summary = {"format": 1, "threads": threads, "versions": versions, "problems": results, "targets": verdicts}
        arguments.json.write_text(json.dumps(summary, indent=2) + "\n")


def main() -> None:
    arguments = parse_arguments()
    try:
        (gpu.run if arguments.device == "cuda" else run_on_cpu)(arguments)
    except WorkerError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
