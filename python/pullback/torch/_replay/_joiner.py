"""How segments join PyTorch's graph under a transform.

Kernels cannot see a tangent, a batch or a tracer. So the launches run at first on plain values, those of the first in
a batch, and only so that Python can go on. At the end of each segment its script becomes a routine, and from that come
the tensors that PyTorch sees. The contents of fields pass from one routine to the next as tensors too.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, NoReturn

import torch
from torch import Tensor

from pullback import _core
from pullback.taichi._base import _external_arrays, _torch_autograd
from pullback.taichi._base._torch_autograd import in_functorch, is_tracing, memory_of, unwrap
from pullback.torch._replay import _fields
from pullback.torch._replay._batching import Newborns
from pullback.torch._replay._engine import Engine
from pullback.torch._replay._patchwork import Box, Patchwork, crop, whole
from pullback.torch._replay._stages import NUMBERS, Replay, Stage, State
from pullback.torch._replay._transforms import is_batched, outermost_scope, with_plain_values
from pullback.torch._segments import LARGE, Argument, Joiner, Segment, changed_unseen, densify

_MAX_OFFSET = 2**62


class _Constant(torch.autograd.Function):
    """Raises if any transform has a part in a tensor that is passed by value."""

    @staticmethod
    def forward(label: str, tensor: Tensor) -> Tensor:
        return tensor.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.label = inputs[0]
        if ctx.needs_input_grad[1]:
            _Constant.jvp(ctx)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        raise _core.GradientError(_external_arrays.describe_lost_gradient(ctx.label))

    @staticmethod
    def vmap(info: Any, in_dims: object, label: str, tensor: Tensor) -> NoReturn:
        raise _core.Unsupported(
            f"{label} is passed by value, but under vmap and in a traced graph a tensor has many values; annotate it "
            "with ti.types.ndarray() and index it, with [None] if it has no axes"
        )


@dataclasses.dataclass
class _Input:
    label: str
    tensor: Tensor
    version: int | None
    # Whether a kernel wrote it under `torch.no_grad()`.
    is_cut: bool = False


def _version_of(tensor: Tensor) -> int | None:
    plain = unwrap(tensor)
    return None if plain.is_inference() else plain._version


class ReplayJoiner(Joiner):
    def __init__(self, engine: Engine, state: State, inherited: _core.Inheritance, kept: _core.Leftovers) -> None:
        self._engine, self._state, self._inherited = engine, state, inherited
        # What earlier calls under the same transform left in fields, and which of those fields have not changed since.
        self._scope, self._kept, self._unchanged = outermost_scope(), kept, kept.inherit()
        self._inputs: dict[Argument, _Input] = {}
        # By memory, the last copy of a large tensor.
        self._copies: dict[int | None, tuple[Tensor, object, Tensor]] = {}
        self._newborns = Newborns()
        self._generator: torch.Generator | None = None
        self.has_written = False

    def note_operator(self, arguments: object, result: object) -> None:
        if in_functorch():
            self._newborns.note(arguments, result)

    def add(self, segment: Segment, label: str, tensor: Tensor) -> Argument:
        def add_values(values: Tensor) -> None:
            segment.add(label, tensor, densify(label, values, self._engine.context.runtime))

        with_plain_values(add_values, tensor)
        self._inputs[segment.arguments[-1]] = _Input(label, tensor, _version_of(tensor))
        return segment.arguments[-1]

    def note_write(self, name: str, argument: Argument, is_cut: bool) -> None:
        assert argument.loan.core is not None
        with self._engine.turn() as replayer:
            replayer.take_over(argument.loan.core)
        self._inputs[argument].is_cut = is_cut
        self.has_written = True

    def numbers_of(self, label: str, tensor: Tensor) -> Any:
        if is_tracing():
            _Constant.vmap(None, None, label, tensor)
        numbers: list[Any] = []
        with_plain_values(lambda values: numbers.append(values.tolist()), _Constant.apply(label, tensor))
        return numbers[0][0] if tensor.shape == (1,) else numbers[0]

    def _copy_of(self, given: _Input, box: Box) -> Tensor:
        """The routine saves its inputs, and the tensor may yet change in place."""
        tensor, memory, key = given.tensor, memory_of(given.tensor), (given.version, box)
        known = self._copies.get(memory)
        if known is not None and known[0] is tensor and known[1] == key and given.version is not None:
            return known[2]
        copy = crop(tensor[None], [(0, 1), *whole(tensor)], box).clone()
        if copy.numel() >= LARGE:
            self._copies[memory] = tensor, key, copy
        return copy

    def _left_in(self, field: _core.Field) -> Patchwork | None:
        is_intact = self._unchanged.has(field) and not self._unchanged.is_patched(field)
        return self._scope.get(field) if is_intact else None

    def _field_before(self, port: _core.Port) -> Tensor:
        """What it held before the call."""
        engine, field = self._engine, port.field
        values = functools.partial(_fields.first_values, engine, port, engine.device, is_live=True)
        if not port.reads_first_values:
            return values()
        if left := self._left_in(field):
            known = left.read(port.touched, values)
            assert known is not None
            return known
        if self._scope and self._inherited.has(field):
            raise _core.Unsupported(
                f"{field.name} was changed between two calls under one transform, which cannot follow that; make the "
                "change inside a differentiable function"
            )
        return _fields.guard(engine, self._inherited, port, values())

    def _draw_offset(self, is_batch: bool) -> Tensor | None:
        """PyTorch's own random operator knows what a vmap's `randomness` asks for, and is repeated by a graph."""
        if not (in_functorch() or is_tracing()):
            return None
        if self._generator is None and not is_tracing():
            self._generator = torch.Generator().manual_seed(_core.count_draws(self._engine.context.runtime))
        try:
            offset = torch.randint(_MAX_OFFSET, (), generator=self._generator, device="cpu")
        except RuntimeError:
            if is_batch:
                raise
            # As in `jacfwd`, whose batch is of tangents alone.
            return None
        return offset if is_tracing() or is_batched(offset) else None

    def join(self, segment: Segment, tape: _core.DeferredTape, stage: Stage) -> None:
        given = {argument.loan.core: each for argument, each in self._inputs.items()}
        self._inputs, self.has_written = {}, False
        for each in given.values():
            if each.version != _version_of(each.tensor):
                raise changed_unseen(each.label)
        if not (stage.script.no_replay or stage.ports or stage.own_numbers or stage.imported_numbers):
            return

        def beneath(port: _core.Port) -> Tensor:
            return self._copy_of(given[port.field], port.touched) if port.is_array else self._field_before(port)

        inputs = stage.inputs(self._state, beneath)
        is_batch = any(each is not None and is_batched(each) for each in inputs)
        offset = self._draw_offset(is_batch) if stage.script.draws else None
        forms = stage.output_forms(inputs, lambda port: True)
        outputs = Replay(stage, forms, may_differ=is_batch or is_tracing() or offset is not None)(offset, *inputs)
        for port, box, values in stage.advance(self._state, outputs):
            with torch.set_grad_enabled(torch.is_grad_enabled() and not given[port.field].is_cut):
                self._write(given[port.field], box, values)

    def _write(self, target: _Input, box: Box, values: Tensor) -> None:
        tensor, values = target.tensor, values[0]
        try:
            crop(tensor, whole(tensor), box[1:]).copy_(values)
            return
        except RuntimeError:
            if not is_batched(values):
                raise
        self._newborns.widen(target.label, tensor, values)
        crop(tensor, whole(tensor), box[1:]).copy_(values)

    def finish(self, leftovers: _core.Leftovers) -> None:
        self._state.pop(NUMBERS, None)
        origin = _core.Origin(_torch_autograd.describe_leftover())
        has_history = False
        for field, patchwork in self._state.items():
            assert field is not None
            left = self._scope[field] = self._left_in(field) or Patchwork()
            for patch in patchwork.patches:
                left.put(patch)
                has_history = has_history or (patch.values is not None and unwrap(patch.values).requires_grad)
                if is_tracing() and (values := patch.part(patch.box)) is not None:
                    _fields.store(self._engine, field, patch.box, values)
            self._kept.add_field(field, _core.Origin(""))
            leftovers.add_field(field, origin)
        if self._state and not has_history:
            self._scope.at_end(functools.partial(setattr, origin, "is_settled", True))
