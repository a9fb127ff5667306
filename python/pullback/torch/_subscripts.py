"""A subscript as a string and a list of integers, which an operator's schema can carry and a graph can keep symbolic.

`x[1:, None, ..., -1]` travels as the template "#::,None,...,#" and the numbers [1, -1].
"""

from collections.abc import Sequence
from typing import Any


def flatten(subscript: Any) -> tuple[str, list[Any]]:
    words, numbers = [], []
    for item in subscript if isinstance(subscript, tuple) else (subscript,):
        if item is None or item is ...:
            words.append("None" if item is None else "...")
        else:
            parts = (item.start, item.stop, item.step) if isinstance(item, slice) else (item,)
            words.append(":".join(["" if part is None else "#" for part in parts]))
            numbers += [part for part in parts if part is not None]
    return ",".join(words), numbers


def unflatten(template: str, numbers: Sequence[int]) -> tuple[Any, ...]:
    remaining = iter(numbers)
    items: list[Any] = []
    for word in template.split(",") if template else ():
        if word in ("None", "..."):
            items.append(None if word == "None" else ...)
        else:
            parts = [next(remaining) if part else None for part in word.split(":")]
            items.append(slice(*parts) if len(parts) == 3 else parts[0])
    return tuple(items)
