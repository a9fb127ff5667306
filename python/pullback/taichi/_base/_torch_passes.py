"""A backward pass through a part of PyTorch's graph, between given edges."""

from __future__ import annotations

import graphlib
import sys
from collections.abc import Collection, Iterable
from typing import Any

# A node of PyTorch's graph, and which of its outputs.
Edge = tuple[Any, int]
Seeds = list[tuple[Edge, Any]]


def _differentiate(seeds: Seeds, ends: Iterable[Edge]) -> tuple[Any, ...]:
    torch = sys.modules["torch"]
    as_edge = torch.autograd.graph.GradientEdge
    # On PyTorch's own thread for a GPU, a Function's kernels would wait for ever for our turn.
    with torch.autograd.set_multithreading_enabled(False):
        parts: tuple[Any, ...] = torch.autograd.grad(
            [as_edge(*edge) for edge, _ in seeds],
            [as_edge(*edge) for edge in ends],
            [seed for _, seed in seeds],
            retain_graph=True,
            allow_unused=True,
        )
    return parts


def run_by_engine(seeds: Seeds, ends: list[Edge]) -> tuple[Any, ...]:
    """It visits all that lies behind the seeds, beyond the ends too."""
    # What reaches an end goes no further, even if another lies behind it.
    stops = [node.register_prehook(lambda parts, k=k: (*parts[:k], None, *parts[k + 1 :])) for node, k in ends]
    try:
        return _differentiate(seeds, ends)
    finally:
        for stop in stops:
            stop.remove()


def _has_hooks(register: Any) -> bool:
    with register(lambda *_: None) as handle:
        return len(handle.hooks_dict_ref()) > 1


def can_run_by_hand(seeds: Seeds, nodes: Collection[Any]) -> bool:
    """Only the engine knows about streams, the hooks of nodes, and how to call a Function."""
    function = sys.modules["torch"].autograd.function.BackwardCFunction
    return all(seed.is_cpu for _, seed in seeds) and not any(
        isinstance(node, function) or _has_hooks(node.register_prehook) or _has_hooks(node.register_hook)
        for node in nodes
    )


def run_by_hand(seeds: Seeds, nodes: Collection[Any], ends: list[Edge]) -> tuple[Any, ...]:
    """It visits only `nodes`, which are all that lie between, but takes longer for each."""
    torch = sys.modules["torch"]
    arrived: dict[Any, Seeds] = {}
    for seed in seeds:
        arrived.setdefault(seed[0][0], []).append(seed)
    reached: dict[Edge, Seeds] = {end: [] for end in ends}

    def add_up(parts: Seeds) -> dict[Edge, Any]:
        """A pass that ends where it begins runs the hooks of those tensors, and nothing else."""
        edges = dict.fromkeys(edge for edge, _ in parts)
        return dict(zip(edges, _differentiate(parts, edges) if parts else (), strict=True))

    inputs = {node: [edge[0] for edge in node.next_functions if edge not in reached] for node in nodes}
    for node in reversed(list(graphlib.TopologicalSorter(inputs).static_order())):
        if node not in inputs or node not in arrived:
            continue
        gradients = add_up(arrived.pop(node))
        with torch.no_grad():
            results = node(*(gradients.get((node, k)) for k in range(len(node._input_metadata))))
        for edge, part in zip(node.next_functions, results if isinstance(results, tuple) else (results,), strict=True):
            if edge[0] is not None and part is not None:
                wanted = edge[0]._input_metadata[edge[1]]
                fitted = part if list(part.shape) == list(wanted.shape) else part.sum_to_size(wanted.shape)
                place = reached[edge] if edge in reached else arrived.setdefault(edge[0], [])
                place.append((edge, fitted.to(wanted.dtype)))
    return tuple(add_up(reached[end]).get(end) for end in ends)
