"""The operators, as python/bindings/operators.cc defines them. Each takes its parameters by position, and then `out`.

Importing `pullback._core` creates this module.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

from numpy.typing import NDArray

_T = TypeVar("_T")
_Array: TypeAlias = NDArray[Any]
_Gradient: TypeAlias = _Array | None

modulate: Callable[..., _Array]
modulate_backward: Callable[..., tuple[_Gradient, _Gradient, _Gradient]]
ada_norm: Callable[..., _Array]
ada_norm_backward: Callable[..., tuple[_Gradient, _Gradient, _Gradient, _Gradient, _Gradient]]
gated_residual: Callable[..., _Array]
gated_residual_backward: Callable[..., tuple[_Gradient, _Gradient]]
mhc_expand: Callable[..., _Array]
mhc_expand_backward: Callable[..., _Array]
sinkhorn: Callable[..., _Array]
sinkhorn_backward: Callable[..., _Array]
mhc_pre: Callable[..., tuple[_Array, _Array, _Array, _Array, _Array]]
mhc_pre_backward: Callable[..., tuple[_Gradient, _Gradient, _Gradient, _Gradient, _Gradient]]
mhc_post: Callable[..., _Array]
mhc_post_backward: Callable[..., tuple[_Gradient, _Gradient, _Gradient, _Gradient]]
mhc_head: Callable[..., tuple[_Array, _Array, _Array]]
mhc_head_backward: Callable[..., tuple[_Gradient, _Gradient, _Gradient, _Gradient]]
pad: Callable[..., _Array]
pad_backward: Callable[..., _Array]
slice: Callable[..., _Array]
slice_backward: Callable[..., _Array]
strided_slice: Callable[..., _Array]
strided_slice_backward: Callable[..., _Array]

def torch_padded_shape(shape: Sequence[int], pad: Sequence[int], mode: str, /) -> tuple[int, ...]: ...
def sliced_shape(shape: Sequence[int], subscript: object, /) -> tuple[int, ...]: ...
def vector_target() -> str: ...
def call_with_threads(count: int, function: Callable[..., _T], /, *arguments: object) -> _T:
    """Calls `function`. Until it returns, `thread_count()` gives `count` on this thread."""
