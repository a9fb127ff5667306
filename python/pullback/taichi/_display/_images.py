"""Colours, and images as Taichi has them: the first index runs to the right and the second upwards."""

from __future__ import annotations

import operator
import os
from typing import Any

import numpy as np
import numpy.typing as npt
from PIL import Image

from pullback._core import InvalidArgument
from pullback.taichi._base import _state
from pullback.taichi._fields._field import Field, MatrixField
from pullback.taichi._tracking import _suspicion
from pullback.taichi._tracking._ufuncs import stripped

Pixels = npt.NDArray[Any]
FileName = str | os.PathLike[str]

_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}


def rgb_to_hex(c: Any) -> Any:
    """0xRRGGBB from three channels between 0 and 1, which may be arrays."""
    red, green, blue = (np.clip(np.nan_to_num(np.asarray(c[k]) * 255.0), 0, 255).astype(np.int32) for k in range(3))
    return red << 16 | green << 8 | blue


def hex_to_rgb(color: Any) -> tuple[Any, Any, Any]:
    """Three channels between 0 and 1 from 0xRRGGBB, which may be an array."""
    return (color >> 16 & 255) / 255, (color >> 8 & 255) / 255, (color & 255) / 255


def as_array(value: Any) -> Pixels:
    """Of a field, a vector or anything that NumPy understands. It shares memory with an array."""
    return np.asarray(value.to_numpy() if hasattr(value, "to_numpy") else stripped(value))


def image_in(field: Field) -> Pixels:
    """A copy of which no tape hears. Its channels stay in planes, as the field has them, which is the quickest."""
    if not (isinstance(field, MatrixField) and field.m == 1 and len(field.shape) == 2):
        return field._copy_out()
    field._on_host("set_image")
    # A sparse field gives only its active cells.
    planes = (np.empty if field._storage.sparse is None else np.zeros)((field.n, *field.shape), field.dtype._numpy)
    for channel, plane in enumerate(planes):
        field._storage.elements(field._plane, channel).copy_out(plane)
    return planes.transpose(1, 2, 0)


def copy_of_image(img: Any) -> Pixels:
    if not isinstance(img, Field):
        return as_array(img).copy("K")
    img._note_copy("to_numpy")
    return image_in(img)


def note_picture(what: str) -> None:
    """A picture is a function of what was drawn, and has no derivative."""
    context = _state.context_if_any()
    if context is not None and context.runtime.tracks:
        _suspicion.note_stripping(context.runtime, what)


def require_size(name: str, value: Any) -> int:
    if not hasattr(value, "__index__") or value < 1:
        raise InvalidArgument(f"{name} is {value!r} but must be a positive integer")
    return operator.index(value)


def require_image(function: str, img: Any) -> Pixels:
    """With an axis of channels, also if it had none."""
    pixels = as_array(img)
    if pixels.ndim not in (2, 3) or not pixels.size or (pixels.ndim == 3 and pixels.shape[2] > 4):
        raise InvalidArgument(
            f"{function}: img has shape {pixels.shape} but must be (width, height), or that and 1 to 4 channels"
        )
    if pixels.dtype.kind not in "fub":
        raise InvalidArgument(
            f"{function}: img has type {pixels.dtype} but must be floats from 0 to 1, or an unsigned type whose "
            "largest value is white"
        )
    return np.atleast_3d(pixels)


def as_rgba(pixels: Pixels) -> Pixels:
    """Floats. One channel is grey, and two are red and green."""
    rgba = np.zeros((*pixels.shape[:2], 4), np.float32)
    rgba[..., 3] = 1
    channels = 3 if pixels.shape[2] == 1 else pixels.shape[2]
    rgba[..., :channels] = pixels / np.iinfo(pixels.dtype).max if pixels.dtype.kind == "u" else pixels
    return rgba


def to_picture(pixels: Pixels) -> Image.Image:
    if pixels.dtype.kind == "u":
        pixels = (pixels >> 8 * (pixels.itemsize - 1)).astype(np.uint8, copy=False)
    else:
        # Unlike clip, fmax turns NaN into black.
        pixels = (np.fmin(np.fmax(pixels, 0.0), 1.0) * 255).astype(np.uint8)
    if pixels.shape[2] == 2:
        pixels = np.dstack([pixels, np.zeros_like(pixels[..., 0])])
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).transpose(Image.Transpose.ROTATE_90)


def from_picture(picture: Image.Image) -> Pixels:
    return np.atleast_3d(np.array(picture.transpose(Image.Transpose.ROTATE_270)))


def save(picture: Image.Image, filename: FileName) -> None:
    suffix = os.path.splitext(filename)[1].lower()
    kind = Image.registered_extensions().get(suffix)
    if kind not in Image.SAVE:
        raise InvalidArgument(f"the file name is {os.fspath(filename)!r} but must end in .png, .jpg, .bmp or the like")
    if kind == "JPEG" and picture.mode == "RGBA":
        picture = picture.convert("RGB")
    # Frames are written as fast as they are simulated, and harder compression takes several times as long.
    picture.save(filename, kind, compress_level=1, quality=95)


def imwrite(img: Any, filename: FileName) -> None:
    """Saves a field or an array, in the format that the name's suffix says. Floats are clipped to [0, 1]."""
    save(to_picture(require_image("imwrite", img)), filename)


def imread(filename: FileName, channels: int = 0) -> Pixels:
    """Bytes of shape (width, height, channels). With `channels=0`, as many as the file has."""
    if channels != 0 and channels not in _MODES:
        raise InvalidArgument(f"imread: channels is {channels!r} but must be from 0 to 4")
    with Image.open(filename) as file:
        picture: Image.Image = file
        if picture.mode.startswith("I"):
            picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
        if not channels:
            transparent = picture.mode.endswith("A") or "transparency" in picture.info
            channels = (1 if Image.getmodebase(picture.mode) == "L" else 3) + transparent
        return from_picture(picture.convert(_MODES[channels]))


def imresize(img: Any, w: int, h: int | None = None) -> Pixels:
    """Resizes to w x h, or to a square, by repeating or dropping pixels."""
    pixels = as_array(img)
    if pixels.ndim < 2 or not pixels.size:
        raise InvalidArgument(f"imresize: img has shape {pixels.shape} but must have a width and a height")
    sizes = require_size("imresize: w", w), require_size("imresize: h", w if h is None else h)
    for axis, size in enumerate(sizes):
        pixels = pixels.take(np.arange(size) * pixels.shape[axis] // size, axis)
    return pixels
