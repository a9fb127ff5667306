"""Tensors that PyTorch computes inside a tape or forward mode, and that kernels are then given."""

from __future__ import annotations

import dataclasses
import functools
import sys
from typing import Any

from pullback import _core
from pullback.taichi._base._torch_autograd import (
    base_of,
    find_gradient,
    gradient_of,
    is_own_gradient,
    memory_of,
    user_line,
)
from pullback.taichi._base._torch_passes import Edge, can_run_by_hand, run_by_engine, run_by_hand

# With more nodes than this behind each of a region's own, the engine's visit to them would take the most time.
_DEEP = 50


def now() -> int:
    """PyTorch numbers the nodes that a thread makes. This is the next number."""
    torch = sys.modules.get("torch")
    return 0 if torch is None else int(torch.autograd._get_sequence_nr())


def edge_of(tensor: Any) -> Edge:
    return tensor.grad_fn, tensor.output_nr


@dataclasses.dataclass
class Source:
    """A tensor whose `.grad` takes the gradient that reaches it in PyTorch's graph."""

    tensor: Any
    # The number of the first node that read it.
    read_at: int


@dataclasses.dataclass
class Region:
    """The nodes behind a tensor, as far as its sources and the regions of earlier tensors."""

    nodes: set[Any] = dataclasses.field(default_factory=set)
    sources: dict[Edge, Source] = dataclasses.field(default_factory=dict)
    exits: set[Edge] = dataclasses.field(default_factory=set)
    # How many nodes may lie behind it, as all the earlier steps of a recurrent network do.
    behind: int = 0


class Graph:
    """The part of PyTorch's graph that one mode has met."""

    def __init__(self) -> None:
        self._start = now()
        # The tensors that kernels were given, under each history that they had.
        self._known: dict[Edge, Any] = {}
        self._settled: set[Any] = set()
        # By base, when a kernel last wrote it and under which name.
        self.writes: dict[int, tuple[int, str]] = {}

    def is_new(self, tensor: Any) -> bool:
        """Whether it has a history that is from inside the mode, and that no kernel has seen."""
        node = tensor.grad_fn
        return node is not None and node._sequence_nr() >= self._start and not self.knows(tensor)

    def knows(self, tensor: Any) -> bool:
        return edge_of(tensor) in self._known

    def add(self, tensor: Any) -> None:
        if tensor.grad_fn is not None:
            self._known[edge_of(tensor)] = tensor

    def note_write(self, name: str, tensor: Any) -> None:
        self.add(base := base_of(tensor))
        self.writes[id(base)] = now(), name

    def region_of(self, tensor: Any) -> Region:
        if tensor.grad_fn in self._settled and tensor._base is None:
            return Region(exits={edge_of(tensor)})
        region, stack = Region({tensor.grad_fn}), [tensor.grad_fn]
        while stack:
            node = stack.pop()
            for edge in node.next_functions:
                if (found := self._known.get(edge, getattr(edge[0], "variable", None))) is not None:
                    source = region.sources.setdefault(edge, Source(found, node._sequence_nr()))
                    source.read_at = min(source.read_at, node._sequence_nr())
                elif edge[0] in self._settled:
                    region.exits.add(edge)
                elif edge[0] is not None and edge[0] not in region.nodes:
                    region.nodes.add(edge[0])
                    stack.append(edge[0])
        return region

    def settle(self, region: Region) -> None:
        """Later regions end where this one begins."""
        region.nodes -= self._settled
        if any(edge[0] in self._settled for edge in (*region.sources, *region.exits)):
            region.behind = len(self._settled)
        self._settled |= region.nodes


class Carrier:
    """Has PyTorch carry a tape's gradients on, from the tensors that it computed to their sources."""

    _is_running = False

    def __init__(self) -> None:
        # By node, the gradients of its outputs that later regions have left.
        self._waiting: dict[Any, list[tuple[int, Any]]] = {}
        # By source, the sum of what it was given. At the end also its `.grad`, and the version of that.
        self._sums: dict[int, tuple[Any, Any]] = {}
        self._left: list[tuple[Any, Any, Any, int]] = []
        self._hooks: list[Any] = []

    def carry(self, edge: Edge, gradient: Any, region: Region) -> None:
        if edge in region.exits:
            self._keep(edge, gradient)
            return
        seeds = [(edge, gradient)]
        for node in region.nodes:
            seeds += [((node, k), part) for k, part in self._waiting.pop(node, [])]
        planes = [gradient_of(source.tensor) for source in region.sources.values()]
        exits = list(region.exits)
        outer, Carrier._is_running = Carrier._is_running, True
        try:
            nodes, ends = region.nodes | {edge[0]}, [*region.sources, *exits]
            is_deep = region.behind > _DEEP * len(nodes) and can_run_by_hand(seeds, nodes)
            parts = run_by_hand(seeds, nodes, ends) if is_deep else run_by_engine(seeds, ends)
        finally:
            Carrier._is_running = outer
        for source, plane, part in zip(region.sources.values(), planes, parts, strict=False):
            # A Function's backward may have replaced the one that the tape uses.
            source.tensor.grad = plane
            if part is not None:
                plane.detach().add_(part)
                _, total = self._sums.get(id(source.tensor), (None, None))
                self._sums[id(source.tensor)] = source.tensor, part if total is None else total + part
        for place, part in zip(exits, parts[len(planes) :], strict=True):
            if part is not None:
                self._keep(place, part)

    def _keep(self, edge: Edge, gradient: Any) -> None:
        self._waiting.setdefault(edge[0], []).append((edge[1], gradient))

    def watch(self, tensors: list[tuple[str, Edge, Any]]) -> None:
        """After the tape, keeps a backward pass by hand from carrying the same gradients a second time."""
        carried = {id(tensor) for _, _, tensor in tensors}
        self._left = [
            (tensor, total, gradient_of(tensor), gradient_of(tensor)._version)
            for key, (tensor, total) in self._sums.items()
            if key not in carried
        ]
        self._sums.clear()
        line = user_line()
        for name, (node, k), tensor in tensors:
            check = functools.partial(self._check, name, line, k, find_gradient(tensor))
            self._hooks.append(node.register_prehook(check))

    def _check(self, name: str, line: str, k: int, own: Any, parts: tuple[Any, ...]) -> None:
        if not Carrier._is_running and parts[k] is not None and not self._take_back(parts[k], own):
            raise _core.GradientError(
                f"PyTorch computed {name} inside a tape, which has carried its gradient back already. To do that by "
                f"hand, give the kernel the tensor's .detach().requires_grad_().\n{line}"
            )

    def _take_back(self, gradient: Any, own: Any) -> bool:
        """If the user carries on from `.grad`, the sources are put back as they would be without the tape's help."""
        if not is_own_gradient(gradient, own):
            return False
        held = [entry for entry in self._left if (found := find_gradient(entry[0])) is not None and found.any()]
        if any(find_gradient(tensor) is not plane or plane._version != version for tensor, _, plane, version in held):
            return False
        for _, total, plane, _ in held:
            plane.detach().sub_(total)
        for hook in self._hooks:
            hook.remove()
        return True


def hand_to_view(view: Any) -> None:
    """The reverse of a write through a view: the gradient of that part of the base is the view's."""
    base = base_of(view)
    whole = gradient_of(base).detach()
    part = whole.as_strided(
        view.shape, view.stride(), whole.storage_offset() + view.storage_offset() - base.storage_offset()
    )
    gradient_of(view).detach().add_(part)
    part.zero_()


def is_part_of_base(tensor: Any) -> bool:
    """Whether it is a view whose place in its base is also that of its gradient in the base's."""
    base = tensor._base
    is_alike = base is not None and base.requires_grad and base.dtype is tensor.dtype
    return bool(is_alike and base.is_contiguous() and memory_of(base) is not None)
