from collections.abc import Iterable, Sequence
from typing import Any, Protocol, TypeAlias

from numpy.typing import NDArray


class SupportsDLPack(Protocol):
    def __dlpack__(self) -> Any: ...


Array: TypeAlias = NDArray[Any]
Tensor: TypeAlias = Array | SupportsDLPack
Gradient: TypeAlias = Array | None
# The inputs whose gradients are wanted, by name. None stands for all that are given.
Wrt: TypeAlias = str | Iterable[str] | None
# For an operator with several results: where each goes, or None for a new array.
Outputs: TypeAlias = Sequence[Tensor | None] | None
