"""The `.grad` of tensors while the backward of a `torch.autograd.Function` has kernels write it.

A wrapper in Taichi's style uses `.grad` as scratch: it puts the incoming gradient in an output's, and returns an
input's. But the first is shared with other nodes, and the second is where PyTorch adds up what is returned.
"""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Sequence
from typing import Any

from pullback import _core
from pullback.taichi._base._torch_autograd import callers, find_gradient, gradient_of, in_backward, memory_of

# On a `.grad` that was there during a Function's forward, and so is no seed that its backward has made.
_SEEN = "_pullback_seen"
_KEY = "pullback"


@dataclasses.dataclass
class _Claim:
    name: str
    tensor: Any
    # Among the Function's inputs.
    positions: list[int]
    # What PyTorch had added up in `.grad`.
    earlier: Any = None
    may_be_seed: bool = False


def _positions_of(tensor: Any, edges: Sequence[tuple[Any, int]]) -> list[int]:
    """Among the inputs of a node."""
    if tensor.is_leaf:
        return [k for k, (node, _) in enumerate(edges) if getattr(node, "variable", None) is tensor]
    return [k for k, edge in enumerate(edges) if edge == (tensor.grad_fn, tensor.output_nr)]


class _Backward:
    """One run of a Function's backward."""

    def __init__(self, node: Any, arguments: tuple[Any, ...]) -> None:
        self.arguments = arguments
        incoming = arguments[0] if arguments and isinstance(arguments[0], list) else arguments
        self._incoming = {memory_of(each) for each in incoming if each is not None} - {None}
        self._edges, self._metadata = node.next_functions, node.metadata
        self._claims: dict[int, _Claim] = {}
        self.hook = node.register_hook(self._finish)

    def claim(self, name: str, tensor: Any, written: bool) -> None:
        gradient = find_gradient(tensor)
        is_incoming = gradient is not None and memory_of(gradient) in self._incoming
        if is_incoming:
            tensor.grad = gradient.detach().clone(memory_format=sys.modules["torch"].contiguous_format)
        if id(tensor) in self._claims:
            return
        claim = self._claims[id(tensor)] = _Claim(name, tensor, _positions_of(tensor, self._edges))
        is_summed = claim.positions and (tensor.is_leaf or tensor.retains_grad)
        if is_summed and gradient is not None and not (is_incoming or written):
            claim.earlier, claim.may_be_seed = gradient.clone(), not hasattr(gradient, _SEEN)
            gradient.zero_()
        note_forward(tensor)

    def _finish(self, returned: tuple[Any, ...], _: object) -> tuple[Any, ...]:
        self.hook.remove()
        del self._metadata[_KEY]
        results = list(returned)
        doubts = []
        for claim in self._claims.values():
            if (gradient := find_gradient(claim.tensor)) is None:
                claim.tensor.grad = claim.earlier
                continue
            shared = [
                k for k, each in enumerate(results) if each is not None and memory_of(each) == memory_of(gradient)
            ]
            for k in shared:
                results[k] = results[k].clone()
            # If the wrapper returns nothing for an input, it means the kernel's gradient to stay there.
            if shared or any(results[k] is not None for k in claim.positions):
                gradient.detach().zero_()
                doubts += [claim.name] if claim.may_be_seed and claim.earlier.any() else []
            if claim.earlier is not None:
                gradient.detach().add_(claim.earlier)
        if doubts:
            raise _core.GradientError(
                f"{doubts[0]}.grad was replaced between a Function's forward and its kernel's reverse, so what it "
                f"holds may be a seed or an earlier result; give the kernel {doubts[0]}.detach().requires_grad_()"
            )
        return tuple(results)


def _running_backward() -> _Backward | None:
    kind = sys.modules["torch"].autograd.function.BackwardCFunction
    for frame in callers():
        if frame.f_code.co_name in ("apply", "apply_boxed") and frame.f_globals["__name__"] == kind.__module__:
            node, arguments = frame.f_locals.get("self"), frame.f_locals.get("args", ())
            if isinstance(node, kind):
                running: _Backward | None = node.metadata.get(_KEY)
                if running is None or running.arguments is not arguments:
                    if running is not None:
                        running.hook.remove()
                    running = node.metadata[_KEY] = _Backward(node, arguments)
                return running
    return None


def note_forward(tensor: Any) -> None:
    setattr(gradient_of(tensor), _SEEN, True)


def claim_gradient(name: str, tensor: Any, written: bool) -> None:
    """Before kernels write a tensor's `.grad`. In a Function's backward, they then write nothing of PyTorch's."""
    if in_backward() and (running := _running_backward()) is not None:
        running.claim(name, tensor, written)


def watch_result(name: str, tensor: Any) -> None:
    """After a tape in a Function's forward. If an input's `.grad` keeps that result, PyTorch adds it a second time."""
    kind = sys.modules["torch"].autograd.function.BackwardCFunction
    forwards = (frame for frame in callers() if frame.f_code.co_name == "forward" and frame.f_code.co_argcount)
    firsts = (frame.f_locals.get(frame.f_code.co_varnames[0]) for frame in forwards)
    node = next((each for each in firsts if isinstance(each, kind)), None)
    if node is None or not tensor.is_leaf or not (positions := _positions_of(tensor, node.next_functions)):
        return
    gradient = gradient_of(tensor)
    version = gradient._version

    def check(results: tuple[Any, ...], _: object) -> None:
        is_kept = find_gradient(tensor) is gradient and gradient._version == version
        if is_kept and any(results[k] is not None for k in positions):
            raise _core.GradientError(
                f"a tape in this Function's forward left its result in {name}.grad, where PyTorch would now add it "
                f"again; give the tape's kernels {name}.detach().requires_grad_()"
            )

    node.register_hook(check)
