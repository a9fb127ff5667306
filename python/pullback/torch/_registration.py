"""Turns a description of an operator into a custom operator in `torch.ops.pullback`.

A kernel allocates its results with the function that also serves as its fake, so traced and real strides cannot differ,
and the C++ plan checks the shapes. A backward pass that is itself differentiated goes through the composite instead.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from pullback import GradientError, InvalidArgument, _native

Operator: TypeAlias = Callable[..., Any]
Gradients: TypeAlias = Sequence[Tensor | None]

_LIBRARY = torch.library.Library("pullback", "DEF")  # type: ignore[no-untyped-call]


def is_transformed() -> bool:
    """Whether forward mode or `torch.func` is at work. A custom operator would silently drop their tangents."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def run(function: Callable[..., object], *arguments: Any) -> None:
    """Calls a function of `_native` on the memory of tensors, with PyTorch's number of threads."""
    shared = [to_dlpack(it) if isinstance(it, Tensor) else it for it in arguments]
    _native.call_with_threads(torch.get_num_threads(), function, *shared)


def kernel_of(name: str, allocate: Operator) -> Operator:
    """For an operator with the same parameters in PyTorch and in `_native`."""
    function = getattr(_native, name)

    def kernel(*arguments: Any) -> Any:
        out = allocate(*arguments)
        run(function, *arguments, tuple(map(to_dlpack, out)) if isinstance(out, tuple) else out)
        return out

    return kernel


def _define(name: str, signature: str, kernel: Operator, fake: Operator) -> Any:
    def checked_fake(*arguments: Any) -> Any:
        devices = {str(it.device) for it in arguments if isinstance(it, Tensor)}
        if len(devices) > 1:
            raise InvalidArgument(f"{name}: the tensors are on {sorted(devices)} but must share one device")
        return fake(*arguments)

    _LIBRARY.define(name + signature, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_fixed_stride_order))  # type: ignore[no-untyped-call]
    _LIBRARY.impl(name, kernel, "CPU")  # type: ignore[no-untyped-call]
    torch.library.register_fake(f"pullback::{name}", checked_fake, lib=_LIBRARY)
    return getattr(torch.ops.pullback, name).default


def define_backward(name: str, signature: str, fake: Operator, kernel: Operator | None = None) -> Operator:
    def refuse(*_: Any) -> None:
        raise GradientError(f"{name} cannot be differentiated; differentiate the forward operator twice instead")

    operator: Operator = _define(name, signature, kernel or kernel_of(name, fake), fake)
    torch.library.register_autograd(f"pullback::{name}", refuse, lib=_LIBRARY)
    return operator


def define_gradients(name: str, parameters: str, wrt: Sequence[str]) -> Callable[..., Gradients]:
    """A backward operator with a gradient for each of the parameters `wrt`.

    The returned function takes the parameters and then a flag for each gradient, and gives None for those not wanted.
    """
    function = getattr(_native, name)
    names = [parameter.split()[-1] for parameter in parameters.split(",")]
    positions = [names.index(it) for it in wrt]

    def allocate(*arguments: Any) -> list[Tensor]:
        return [empty_like(arguments[at]) for at, wanted in zip(positions, arguments[-1], strict=True) if wanted]

    def kernel(*arguments: Any) -> list[Tensor]:
        gradients, wanted = allocate(*arguments), arguments[-1]
        chosen = [it for it, flag in zip(wrt, wanted, strict=True) if flag]
        run(function, *arguments[:-1], chosen, _spread([to_dlpack(it) for it in gradients], wanted))
        return gradients

    operator = define_backward(name, f"({parameters}, bool[] wanted) -> Tensor[]", allocate, kernel)

    def gradients(*arguments: Any) -> Gradients:
        wanted = list(arguments[-1][: len(wrt)])
        return _spread(operator(*arguments[:-1], wanted) if any(wanted) else (), wanted)

    return gradients


def _spread(values: Sequence[Any], wanted: Sequence[bool]) -> list[Any]:
    remaining = iter(values)
    return [next(remaining) if flag else None for flag in wanted]


def empty_like(x: Tensor) -> Tensor:
    return torch.empty_like(x, memory_format=torch.contiguous_format)


class Backward(NamedTuple):
    """What one backward pass of an operator has to work with."""

    grads: Gradients  # Of the results. None stands for zero, but one at least is given.
    inputs: Sequence[Any]
    kept: Sequence[Tensor]
    wanted: Sequence[bool]
    grad_residual: Tensor | None = None  # See `forked`.


@dataclass(frozen=True)
class Definition:
    name: str
    parameters: str
    fake: Operator
    composite: Operator
    # Gives the gradients of the first few inputs.
    backward: Callable[[Backward], Gradients]
    kernel: Operator | None = None  # By default, `kernel_of` the fake.
    results: int = 1
    differentiable_results: int = 1  # These come first, and the composite gives no others.
    kept: slice | None = None  # The results that `backward` reads.
    # Given which gradients are wanted, the inputs on which none of them depends. Zeros stand in for those.
    unread: Callable[[Sequence[bool]], Sequence[int]] = lambda wanted: ()
    has_token: bool = False


def _zeros(like: Tensor, shape: Sequence[int]) -> Tensor:
    return like.new_zeros(()).expand(shape)


def forked(definition: Definition) -> Definition:
    """The first operator of a residual layer, which also returns a *token*: zeros shaped like `x` that take no memory.

    `x` feeds both ends of such a layer, and autograd would add its two gradients in a pass over memory of its own. So
    the `joined` last operator gives `x` none, and passes its `grad_y` on as the token's gradient. It arrives here as
    `grad_residual`, and the backward kernel accounts for it while it writes `grad_x` anyway.
    """

    def with_token(function: Operator) -> Operator:
        def call(x: Tensor, *others: Any) -> tuple[Tensor, ...]:
            results = function(x, *others)
            return *(results if isinstance(results, tuple) else (results,)), _zeros(x, x.shape)

        return call

    return replace(
        definition,
        name=f"{definition.name}_fork",
        fake=with_token(definition.fake),
        kernel=with_token(kernel_of(definition.name, definition.fake)),
        backward=lambda it: definition.backward(it._replace(grads=it.grads[:-1], grad_residual=it.grads[-1])),
        results=definition.results + 1,
        has_token=True,
    )


def joined(definition: Definition) -> Definition:
    """The last operator of a residual layer, which also takes the token of the `forked` first."""
    kernel = kernel_of(definition.name, definition.fake)

    def backward(it: Backward) -> Gradients:
        gradients = definition.backward(it._replace(inputs=it.inputs[:-1], wanted=(False, *it.wanted[1:-1])))
        return *gradients, it.grads[0] if it.wanted[0] else None

    return replace(
        definition,
        name=f"{definition.name}_join",
        parameters=f"{definition.parameters}, Tensor token",
        fake=lambda *arguments: definition.fake(*arguments[:-1]),
        kernel=lambda *arguments: kernel(*arguments[:-1]),
        composite=lambda *arguments: definition.composite(*arguments[:-1]),
        backward=backward,
        unread=lambda wanted: (*definition.unread(wanted), definition.parameters.count(",") + 1),
    )


def _backward_of_composite(definition: Definition, it: Backward) -> Gradients:
    if definition.has_token and it.grads[-1] is not None:
        raise GradientError(f"{definition.name}: a layer that was compiled in part cannot be differentiated twice")
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # A fresh view of each input ends the search there, even if one input was computed from another.
        inputs = [
            (x.view_as(x) if x.requires_grad else x.detach().requires_grad_()) if wanted else x
            for x, wanted in zip(it.inputs, it.wanted, strict=True)
        ]
        results = definition.composite(*inputs)
    results = results if isinstance(results, tuple) else (results,)
    used = [(y, grad) for y, grad in zip(results, it.grads, strict=False) if grad is not None]
    sources = [x for x, wanted in zip(inputs, it.wanted, strict=True) if wanted]
    gradients = torch.autograd.grad(
        [y for y, _ in used], sources, [grad for _, grad in used], create_graph=create_graph, allow_unused=True
    )
    return _spread(gradients, it.wanted)


def define(definition: Definition) -> Operator:
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        unread = definition.unread(ctx.needs_input_grad)
        ctx.shapes = {at: inputs[at].shape for at in unread}
        ctx.others = [None if isinstance(it, Tensor) else it for it in inputs]
        read = [it if isinstance(it, Tensor) and at not in unread else None for at, it in enumerate(inputs)]
        ctx.save_for_backward(*read, *(output[definition.kept] if definition.kept else ()))
        ctx.set_materialize_grads(False)
        if definition.results > 1:
            last = definition.results - definition.has_token
            ctx.mark_non_differentiable(*output[definition.differentiable_results : last])

    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        count, saved = len(ctx.others), ctx.saved_tensors
        given = next((grad for grad in grads if grad is not None), None)
        if given is None:
            return (None,) * count
        inputs = [other if tensor is None else tensor for tensor, other in zip(saved, ctx.others, strict=False)]
        is_batched = torch._C._functorch.is_legacy_batchedtensor(given)
        for at, shape in ctx.shapes.items():
            inputs[at] = torch.zeros((), dtype=given.dtype, device=given.device).expand(shape)
        it = Backward(grads, inputs, saved[count:], ctx.needs_input_grad[:count])
        if torch.is_grad_enabled() or is_batched or is_transformed():
            return tuple(_backward_of_composite(definition, it))
        gradients = definition.backward(it)
        return *gradients, *(None,) * (count - len(gradients))

    results = "Tensor" if definition.results == 1 else f"({', '.join(['Tensor'] * definition.results)})"
    kernel = definition.kernel or kernel_of(definition.name, definition.fake)
    operator: Operator = _define(definition.name, f"({definition.parameters}) -> {results}", kernel, definition.fake)
    torch.library.register_autograd(f"pullback::{definition.name}", backward, setup_context=setup_context, lib=_LIBRARY)
    return operator
