"""An array as the boxes that have been written to it, so that a step on one row of it costs no more than that row."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pullback.taichi._base._torch_autograd import unwrap
from pullback.torch._replay._transforms import innermost_vmap, is_batched

# The first index and the end of each axis.
Box = Sequence[tuple[int, int]]


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(end - begin for begin, end in box)


def whole(tensor: Tensor) -> Box:
    return [(0, length) for length in tensor.shape]


def _contains(outer: Box, inner: Box) -> bool:
    return all(a <= c and d <= b for (a, b), (c, d) in zip(outer, inner, strict=True))


def _meets(first: Box, second: Box) -> bool:
    return all(a < d and c < b for (a, b), (c, d) in zip(first, second, strict=True))


def _within(outer: Box, inner: Box) -> tuple[slice, ...]:
    return tuple(slice(c - a, d - a) for (a, _), (c, d) in zip(outer, inner, strict=True))


def crop(tensor: Tensor, held: Box, wanted: Box) -> Tensor:
    return tensor if held == wanted else tensor[_within(held, wanted)]


class Patch(NamedTuple):
    box: Box
    # None for zeros.
    values: Tensor | None
    # If they are batched, what lives as long as their vmap.
    batch: weakref.ref[Any] | None = None

    def part(self, box: Box) -> Tensor | None:
        values = self.values
        if values is not None and self.batch is not None and self.batch() is None:
            # Like the field itself, it is left with the first of the batch.
            rows = unwrap(values).detach()
            values = rows[(0,) * (rows.ndim - len(self.box))]
        return None if values is None else crop(values, self.box, box)


def overlay(box: Box, patches: Sequence[Patch]) -> Tensor | None:
    """The later ones lie on top. It is one gather, since a vmap could not write a batch into what is none."""
    if len(patches) == 1 and _contains(patches[0].box, box):
        return patches[0].part(box)
    sources = np.zeros(shape_of(box), np.int64)
    parts, count = [], 1
    for patch in patches:
        common = [(max(a, c), min(b, d)) for (a, b), (c, d) in zip(box, patch.box, strict=True)]
        if (part := patch.part(common)) is None:
            sources[_within(box, common)] = 0
            continue
        size = math.prod(part.shape)
        sources[_within(box, common)] = np.arange(count, count + size).reshape(part.shape)
        parts.append(part.reshape(-1))
        count += size
    if not parts:
        return None
    values = torch.cat([parts[0].new_zeros(1), *(part.to(parts[0].device) for part in parts)])
    return values.index_select(0, torch.from_numpy(sources.reshape(-1)).to(values.device)).reshape(sources.shape)


def add(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    return second if first is None else first if second is None else first + second.to(first.device)


class Patchwork:
    def __init__(self, *patches: Patch) -> None:
        self.patches = list(patches)

    def read(self, box: Box, beneath: Callable[[], Tensor | None] = lambda: None) -> Tensor | None:
        """`beneath` gives the box as it was before any write."""
        found = []
        for patch in reversed(self.patches):
            if _meets(patch.box, box):
                found.append(patch)
                if _contains(patch.box, box):
                    return overlay(box, found[::-1])
        return overlay(box, [Patch(box, beneath()), *reversed(found)])

    def write(self, box: Box, values: Tensor | None) -> None:
        self.put(Patch(box, values, innermost_vmap() if values is not None and is_batched(values) else None))

    def put(self, patch: Patch) -> None:
        while self.patches and _contains(patch.box, self.patches[-1].box):
            self.patches.pop()
        self.patches.append(patch)

    def add(self, box: Box, values: Tensor | None) -> None:
        if values is not None:
            self.write(box, add(self.read(box), values))
