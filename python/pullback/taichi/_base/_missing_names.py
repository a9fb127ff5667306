"""What to say about a name that Pullback does not have."""

from __future__ import annotations

from collections.abc import Iterable

# Names, the feature of Taichi's that they belong to, and what to do instead.
_FEATURES = [
    ("from_paddle to_paddle", "Paddle", "copy through NumPy"),
]

_RENAMED = {
    "Tape": "ti.ad.Tape",
    "any_arr": "ti.types.ndarray",
    "complex_kernel": "ti.ad.grad_replaced",
    "complex_kernel_grad": "ti.ad.grad_for",
    "ext_arr": "ti.types.ndarray",
    "indices": "ti.axes",
    "AOS": "ti.Layout.AOS",
    "SOA": "ti.Layout.SOA",
    "SparseMatrixBuilder": "ti.linalg.SparseMatrixBuilder",
    "clear_kernel_profile_info": "ti.profiler.clear_kernel_profiler_info",
    "get_runtime": "ti.lang.impl.get_runtime",
    "kernel_profiler_print": "ti.profiler.print_kernel_profiler_info",
    "print_kernel_profile_info": "ti.profiler.print_kernel_profiler_info",
    "print_profile_info": "ti.profiler.print_scoped_profiler_info",
    "var": "ti.field",
    **{name: f"ti.tools.{name}" for name in ("imread", "imresize", "imshow", "imwrite", "VideoManager", "PLYWriter")},
    **{name: f"a.{name}(...)" for name in ("determinant", "dot", "inverse", "normalized", "outer_product")},
}


def suggestion(name: str, known: Iterable[str]) -> str:
    """A clause that offers the closest known name, if one is close."""
    import difflib

    close = difflib.get_close_matches(name, [other for other in known if not other.startswith("_")], 1, 0.75)
    return f"; did you mean {close[0]}?" if close else ""


def explain(owner: str, name: str, known: Iterable[str] = ()) -> str:
    for names, feature, cure in _FEATURES:
        if name in names.split() and (owner.startswith("ti") or "paddle" in name):
            return f"Pullback does not support {feature} ({owner}.{name}); {cure}"
    if owner == "ti" and name in _RENAMED:
        return f"ti.{name} is from an older Taichi; write {_RENAMED[name]}"
    if name.startswith("__"):
        return f"{owner} has no attribute {name!r}"
    if hint := suggestion(name, known):
        return f"{owner} has no attribute {name!r}{hint}"
    return f"Pullback does not support {owner}.{name} yet, or there is no such name"
