"""Times every operator, called from Python on NumPy arrays, against eager PyTorch and torch.compile.

Each call allocates its results. They must agree before they are timed, in turns. PULLBACK_THREADS sets the thread count
for both. With an empty cache, torch.compile needs about a quarter of an hour for all the rows.
"""

import argparse
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import harness
import ml_dtypes
import numpy as np
import torch
import torch._functorch.config
from problems import Calls, Inputs, Problem, inductor, problems, to_numpy

REFERENCE_OPERATORS = ("modulate_backward", "mhc_post_backward", "pad_backward replicate", "strided_slice_backward")


@dataclass
class Row:
    problem: Problem
    dtype: torch.dtype

    @property
    def label(self) -> str:
        it = self.problem
        mark = "reference" if it.operator in REFERENCE_OPERATORS else ""
        return f"{it.operator:<24}{it.size:<8}{it.problem:<51}{harness.name_of(self.dtype):<9}{mark:<9}"


def rows() -> list[Row]:
    # A layer's Sinkhorn logits are float32 whatever its streams are.
    return [
        Row(problem, dtype)
        for problem in problems()
        for dtype in (torch.float32, torch.float16, torch.bfloat16)
        if dtype == torch.float32 or "sinkhorn" not in problem.operator
    ]


def peer(calls: Calls, function: Callable[..., Any]) -> Callable[[], Any]:
    inputs = calls.inputs
    if not calls.grads:
        return lambda: function(*inputs)
    inputs = [it.detach().requires_grad_() for it in inputs]
    results = function(*inputs)
    return lambda: torch.autograd.grad(results, inputs, calls.grads, retain_graph=True)


def as_tensors(results: Any) -> list[torch.Tensor]:
    def convert(it: Any) -> torch.Tensor:
        if isinstance(it, np.ndarray) and it.dtype == ml_dtypes.bfloat16:
            return torch.from_numpy(it.view(np.int16)).view(torch.bfloat16)
        return torch.as_tensor(it)

    return [convert(it) for it in (results if isinstance(results, tuple) else [results]) if it is not None]


def measure(row: Row, options: argparse.Namespace) -> dict[str, Any] | None:
    calls = row.problem.build(Inputs(row.dtype))
    peers = {}
    if not options.eager_only:
        torch.compiler.reset()
        peers["compiled"] = peer(calls, calls.compiled or inductor(calls.eager))
        if options.compile_only:
            peers["compiled"]()
            return None
    peers["eager"] = peer(calls, calls.eager)
    function, arrays = calls.pullback, [to_numpy(it) for it in calls.inputs]
    ours = as_tensors(function(*arrays))
    for name, call in peers.items():
        harness.require_agreement(f"{' '.join(row.label.split())}, {name}", ours, as_tensors(call()), row.dtype)
    del ours

    times = harness.race([{"pullback": lambda: function(*arrays)}, peers], seconds=0.06, fewest_rounds=5)
    it = row.problem
    return {
        "operator": it.operator,
        "size": it.size,
        "problem": it.problem,
        "dtype": harness.name_of(row.dtype),
        **{f"{name}_seconds": seconds for name, seconds in times.items()},
        "speedup": min(times[name] for name in peers) / times["pullback"],
    }


def main() -> None:
    options = harness.parse_options(__doc__)
    # A backward pass that frees what the forward pass saved could be timed only once.
    torch._functorch.config.donated_buffer = False
    print(f"{'Times are in microseconds.':<101}{'Pullback':>10}{'eager':>11}{'compiled':>11}{'speedup':>9}")
    results = []
    for row in harness.chosen(rows(), options):
        result = measure(row, options)
        if result is None:
            print(row.label, flush=True)
            continue
        results.append(result)
        times = [1e6 * result.get(f"{name}_seconds", float("nan")) for name in ("pullback", "eager", "compiled")]
        print(f"{row.label}{times[0]:>10.1f}{times[1]:>11.1f}{times[2]:>11.1f}{result['speedup']:>8.2f}x", flush=True)
    if not results:
        return

    summary = {"worst": min(results, key=lambda it: it["speedup"])}
    large = [it for it in results if it["size"] == "large"]
    by_operator = [[it["speedup"] for it in large if it["operator"] == name] for name in REFERENCE_OPERATORS]
    if all(by_operator):
        mean = summary["reference_speedup"] = statistics.geometric_mean(map(statistics.geometric_mean, by_operator))
        print(f"The four reference operators on large shapes: {mean:.2f}x, as a geometric mean (target 4x).")
    worst, misses = summary["worst"], sum(it["speedup"] < 1 / 1.1 for it in results)
    print(f"The worst row: {worst['speedup']:.2f}x, for {worst['operator']} {worst['problem']} {worst['dtype']}.")
    print(f"{misses} of {len(results)} rows are more than 10% slower than PyTorch (target 0).")
    harness.write_json(options, **summary, results=results)


if __name__ == "__main__":
    main()
