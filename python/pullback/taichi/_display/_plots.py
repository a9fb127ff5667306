"""Scalar and vector fields as colours and arrows."""

from __future__ import annotations

import cmath
import math
from typing import Any

import numpy as np

from pullback._core import InvalidArgument
from pullback.taichi._display import _images
from pullback.taichi._display._images import Pixels

_HEAT = np.array([0x100C84, 0x7C06A6, 0xCA4878, 0xF69442, 0xF0F624])


def _require_grid(name: str, values: Pixels, tail: tuple[int, ...]) -> None:
    if values.ndim < 2 or values.shape[2:] != tail or not values.size:
        raise InvalidArgument(f"{name} has shape {values.shape} but must be ({', '.join(map(str, ('m', 'n', *tail)))})")


def grid(name: str, values: Pixels, tail: tuple[int, ...], bound: float) -> Pixels:
    """A point for each cell, leaving a margin of `bound` cells."""
    _require_grid(name, values, tail)
    axes = [np.linspace(bound / n, 1 - bound / n, n) for n in values.shape[:2]]
    return np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(-1, 2)


def heights(scalar_field: Pixels, normalize: bool) -> Pixels:
    _require_grid("scalar_field", scalar_field, ())
    values = scalar_field.astype(np.float32)
    if normalize and (finite := values[np.isfinite(values)]).size:
        values = (values - finite.min()) / ((finite.max() - finite.min()) or 1)
    return values


def heat_colours(values: Pixels) -> Pixels:
    """From blue at 0 to yellow at 1."""
    stops = np.linspace(0, 1, len(_HEAT))
    return np.dstack([np.interp(values, stops, ramp) for ramp in _images.hex_to_rgb(_HEAT)])


def sample_vectors(vectors: Pixels, spacing: int, longest: float, bound: float) -> tuple[Pixels, Pixels]:
    """The tails and shafts of arrows for every `spacing` cells. Each starts `bound` cells into its own."""
    _require_grid("vector_field", vectors, (2,))
    step = _images.require_size("arrow_spacing", spacing)
    axes = [(np.arange(0, n, step) + bound) / n for n in vectors.shape[:2]]
    tails = np.stack(np.meshgrid(*axes, indexing="ij"), -1)
    lengths = np.hypot(vectors[..., 0], vectors[..., 1])
    scale = longest / (lengths.max(initial=0, where=np.isfinite(lengths)) or 1)
    return tails.reshape(-1, 2), vectors[::step, ::step].reshape(-1, 2) * scale


def as_complex(points: Pixels) -> Pixels:
    return np.ascontiguousarray(points, float).view(complex)[:, 0]


def arrow_strokes(tails: Any, shafts: Any, tip_scale: float = 0.2, angle: float = 45) -> list[tuple[Any, Any]]:
    """The two ends, each as x and y, of the shaft and of each barb. It takes complex numbers, or arrays of them."""
    tips, turn = tails + shafts, cmath.rect(tip_scale, math.radians(angle))
    starts = tails, tips - shafts * turn, tips - shafts * turn.conjugate()
    return [((start.real, start.imag), (tips.real, tips.imag)) for start in starts]
