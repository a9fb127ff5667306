"""The cloths on a GPU: who runs which, and in what environment."""

import argparse
import dataclasses
import importlib.metadata
import json
import os
import sys
from typing import Any

import gpu_report
from driver import Driver
from gpu_race import race
from race import Contestant

# Those with a target come first, in case time runs out.
PROBLEMS = ("cloth", "huge_cloth", "large_cloth")
# The plain form, and a peer's ways to save launches, matter only where a step fits in the cache.
SMALLER = ("cloth", "large_cloth")
# By default XLA leaves a loop out of its CUDA graphs.
LOOPS_IN_GRAPHS = {"XLA_FLAGS": "--xla_gpu_enable_command_buffer=+WHILE --xla_gpu_graph_min_graph_size=1"}
IMPLEMENTATIONS = {
    "pullback": (Contestant("pullback.taichi"), PROBLEMS),
    "pullback-deterministic": (Contestant("pullback.taichi", "deterministic"), PROBLEMS),
    "pullback-plain": (Contestant("pullback.taichi", "plain"), SMALLER),
    "pullback-plain-deterministic": (Contestant("pullback.taichi", "plain deterministic"), SMALLER),
    "copy": (Contestant("copy"), ("huge_cloth",)),
    "taichi": (Contestant("taichi"), PROBLEMS),
    "warp": (Contestant("warp"), PROBLEMS),
    "jax": (Contestant("jax"), PROBLEMS),
    "jax-recompute": (Contestant("jax", "recompute"), PROBLEMS),
    "jax-unrolled": (Contestant("jax", "recompute unrolled"), ("cloth",)),
    "jax-graph": (Contestant("jax", "recompute", environment=LOOPS_IN_GRAPHS), SMALLER),
}
PACKAGES = {"pullback.taichi": "pullback", "taichi": "taichi", "warp": "warp-lang", "jax": "jax"}
PEERS = ("taichi", "warp", "jax")
# The driver's cache would hide compile time, and JAX would take most of the memory from the others.
ENVIRONMENT = {"CUDA_CACHE_DISABLE": "1", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
# So that the last line of a failure is its cause.
ENVIRONMENT["JAX_TRACEBACK_FILTERING"] = "off"


def version_of(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def run_problem(problem: str, names: list[str], arguments: argparse.Namespace) -> dict[str, dict[str, Any]]:
    contestants, skipped = {}, {}
    for name in names:
        contestant = IMPLEMENTATIONS[name][0]
        is_peer = contestant.module in PEERS
        if is_peer and version_of(PACKAGES[contestant.module]) is None:
            skipped[name] = {"skipped": f"{PACKAGES[contestant.module]} is not installed"}
            continue
        # The simulated driver has only the calls that Pullback makes.
        device = "cpu" if is_peer and arguments.rehearse else "cuda"
        # A TI_ARCH that was left set would override the device.
        environment = contestant.environment | ENVIRONMENT | ({"TI_ARCH": "cuda"} if device == "cuda" else {})
        contestants[name] = dataclasses.replace(contestant, device=device, environment=environment)
    threads = len(os.sched_getaffinity(0))
    rows = race("tiny_cloth" if arguments.rehearse else problem, contestants, threads, arguments.rounds)
    if arguments.rehearse:
        rows = {name: {key: row[key] for key in row if "seconds" not in key} for name, row in rows.items()}
    return rows | skipped


def run(arguments: argparse.Namespace) -> None:
    try:
        device = Driver().describe()
    except OSError as error:
        sys.exit(f"error: there is no GPU to use: {error}")
    if device["simulated"] and not arguments.rehearse:
        sys.exit("error: the simulated driver says nothing about speed; add --rehearse")
    races = {
        problem: [name for name in arguments.implementation or IMPLEMENTATIONS if problem in IMPLEMENTATIONS[name][1]]
        for problem in arguments.problem or PROBLEMS
    }
    races = {problem: names for problem, names in races.items() if names}
    if not races:
        sys.exit(f"error: {', '.join(arguments.implementation)} cannot run {', '.join(arguments.problem)}")

    print(f"Kernels on {device['name']}" + ", in a rehearsal: each cloth is tiny" * arguments.rehearse)
    versions = {package: version_of(package) for package in PACKAGES.values()}
    results = {}
    for problem, names in races.items():
        results[problem] = run_problem(problem, names, arguments)
        gpu_report.print_table(problem, results[problem])
        if arguments.json:
            summary = {"format": 1, "device": device, "rehearsal": arguments.rehearse, "versions": versions}
            summary |= {"problems": results, "targets": gpu_report.judge(results)}
            arguments.json.write_text(json.dumps(summary, indent=2) + "\n")
    gpu_report.print_conclusion(results)
    failed = {name for rows in results.values() for name, row in rows.items() if "failed" in row}
    # A peer's failure is reported, and is an error only if that peer was asked for.
    if ours := sorted(name for name in failed if arguments.implementation or name.startswith("pullback")):
        sys.exit(f"error: {', '.join(ours)} failed")
