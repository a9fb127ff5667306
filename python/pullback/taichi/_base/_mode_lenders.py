"""Array arguments on a tape and in forward mode, where each array is one field for as long as the mode is open."""

from __future__ import annotations

import bisect
import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from pullback import _core
from pullback.taichi._base import (
    _cuda_arrays,
    _state,
    _tensor_seeds,
    _torch_autograd,
    _torch_crossings,
    _torch_functions,
)
from pullback.taichi._base._external_arrays import Lender, Loan, describe_lost_gradient, is_tensor
from pullback.taichi._base._torch_autograd import base_of, find_gradient, gradient_of, memory_of
from pullback.taichi._base._torch_crossings import Region, Source, edge_of
from pullback.taichi._base._torch_passes import Edge

_CURE = "or use pullback.torch.differentiable"


class ModeLender(Lender):
    """By itself it serves `gradcheck`, which finds lost gradients in its own way."""

    def __init__(self, runtime: _core.Runtime) -> None:
        super().__init__(runtime)
        self._loans: dict[Hashable, Loan] = {}

    def _has_real_gradient(self, loan: Loan) -> bool:
        return not loan.constant or super()._has_real_gradient(loan)

    def _note_seeding(self, tensor: Any) -> None:
        """A tape sees for itself which elements a kernel seeds."""

    def launching(self, arguments: Sequence[Any], reverse: bool) -> contextlib.AbstractContextManager[None]:
        plain = super().launching(arguments, reverse)
        is_constant = reverse and any(map(is_tensor, arguments)) and not _torch_autograd.is_grad_enabled()
        return self._without_gradient() if is_constant else plain

    @contextlib.contextmanager
    def _without_gradient(self) -> Iterator[None]:
        self._runtime.begin_custom_call("torch.no_grad()", "", 0, None)
        try:
            yield
        finally:
            self._runtime.end_custom_call(True)

    def lend(self, name: str, scalar_type: _core.Type, loan: Loan, written: bool) -> _core.Field:
        known = self._loans.setdefault(loan.identity, loan)
        loan.core = known.core
        known.core = super().lend(name, scalar_type, loan, written)
        return known.core


class _WatchingLender(ModeLender):
    """Refuses a tensor whose derivative would be lost on its way from one launch to another."""

    def __init__(self, runtime: _core.Runtime) -> None:
        super().__init__(runtime)
        self._graph = _torch_crossings.Graph()
        # By memory, since views count their changes together.
        self._versions: dict[int | None, int] = {}
        # By base, the start, end and tensor of each part that was written, in order and apart.
        self._written: dict[int, list[tuple[int, int, Any]]] = {}

    def lend(self, name: str, scalar_type: _core.Type, loan: Loan, written: bool) -> _core.Field:
        if self.inner_tapes and loan.has_gradient and not loan.constant:
            raise _core.Unsupported(
                f"a tape inside another mode cannot leave a gradient in {name}.grad, where that mode could not follow "
                f"it; copy {name} into a field before the tape, or pass .detach()"
            )
        return super().lend(name, scalar_type, loan, written)

    def _note_version(self, tensor: Any) -> None:
        if not tensor.is_inference():
            self._versions[memory_of(tensor)] = tensor._version

    def _refuse_change(self, name: str, tensor: Any) -> None:
        memory = memory_of(tensor)
        if memory is not None and memory in self._versions and self._versions[memory] != tensor._version:
            raise _core.GradientError(
                f"PyTorch changed {name} in place after a kernel had used it, in a way that cannot be differentiated "
                f"here; make a new tensor, change it in a kernel, {_CURE}"
            )

    def _watch_overlaps(self, name: str, tensor: Any, written: bool) -> None:
        base = id(base_of(tensor))
        if not written and base not in self._written:
            return
        parts, start = self._written.setdefault(base, []), tensor.data_ptr()
        end = start + tensor.nbytes
        place = bisect.bisect_left(parts, end, key=lambda part: part[0])
        if place == 0 or parts[place - 1][1] <= start:
            if written and start < end:
                parts.insert(place, (start, end, tensor))
        elif parts[place - 1][2] is not tensor:
            raise _core.GradientError(
                f"{name} shares memory with another tensor that a kernel has written, but has a derivative of its "
                f"own, so none would flow between them; pass one tensor to both kernels, {_CURE}"
            )

    def _written_sources(self, region: Region) -> Iterator[tuple[Source, int, str]]:
        for source in region.sources.values():
            if write := self._graph.writes.get(id(base_of(source.tensor))):
                yield source, *write


class ForwardLender(_WatchingLender):
    """A tensor that requires a gradient has a dual, which only kernels see."""

    def _has_real_gradient(self, loan: Loan) -> bool:
        return False

    def _written_origin(self, tensor: Any) -> str | None:
        """The name of a tensor that a kernel wrote, and that PyTorch then computed this one from."""
        if not (self._graph.writes and self._graph.is_new(tensor)):
            return None
        region = self._graph.region_of(tensor)
        origin = next((name for _, _, name in self._written_sources(region)), None)
        if origin is None:
            self._graph.settle(region)
        return origin

    def follows(self, tensor: Any) -> bool:
        return tensor.requires_grad and bool(id(base_of(tensor)) in self._graph.writes or self._written_origin(tensor))

    def _admit_tensor(self, label: str, tensor: Any) -> Loan:
        loan = super()._admit_tensor(label, tensor)
        if loan.has_gradient and tensor._base is None and (origin := self._written_origin(tensor)):
            raise _core.GradientError(
                f"PyTorch computed {label} from {origin}, which a kernel wrote, and ti.ad.FwdMode cannot follow "
                "PyTorch's operators; compute it in a kernel, use a tape, or pass .detach()"
            )
        loan.is_computed = loan.has_gradient and self._graph.is_new(base_of(tensor))
        return loan

    def lend(self, name: str, scalar_type: _core.Type, loan: Loan, written: bool) -> _core.Field:
        tensor = loan.tensor
        if loan.has_gradient:
            self._refuse_change(name, tensor)
            self._watch_overlaps(name, tensor, written)
            if tensor._base is not None and id(tensor._base) not in self._graph.writes:
                self._admit_tensor(name, tensor._base)
        core = super().lend(name, scalar_type, loan, written)
        if loan.has_gradient and written:
            self._graph.note_write(name, tensor)
            self._note_version(tensor)
        return core

    def numbers_of(self, label: str, tensor: Any) -> Any:
        if self.follows(tensor):
            raise _core.GradientError(describe_lost_gradient(label))
        return super().numbers_of(label, tensor)


@dataclasses.dataclass
class _Detour:
    """What PyTorch must do in the backward pass, just before and just after one launch or custom call is reversed."""

    before: list[Callable[[], None]] = dataclasses.field(default_factory=list)
    after: list[Callable[[], None]] = dataclasses.field(default_factory=list)
    # Whether a partner will see to it.
    is_taken: bool = False


class TapeLender(_WatchingLender):
    """A tensor from before the tape is an input, and gets its gradient in `.grad`.

    One that PyTorch computes inside the tape *crosses* into it: at that point of the backward pass, PyTorch carries its
    gradient on to the tensors that it came from. So the views that are made inside the tape meet in their base.
    """

    def __init__(self, context: _state.Context) -> None:
        super().__init__(context.runtime)
        self._context = context
        # A tape that begins under `torch.no_grad()`, as in a Function, still differentiates its tensors.
        self._follows_grad_mode = _torch_autograd.is_grad_enabled()
        self._is_recording = True
        self._carrier = _torch_crossings.Carrier()
        self._detour = _Detour()
        self._crossings = 0
        # All by the tensor's id.
        self._flowing: dict[int, Loan] = {}
        self._overwritten: dict[int, str] = {}
        self._crossed: dict[int, tuple[str, Edge, Any]] = {}
        # Spares a tensor that has not changed since its last launch the checks.
        self._last_versions: dict[int, int] = {}
        self._seeded: set[int] = set()
        self._bases: dict[int, Any] = {}
        # What the bases that no kernel was given held in `.grad`, which must not be carried back.
        self._earlier: list[tuple[Any, Any]] = []

    def is_cut(self) -> bool:
        return self._follows_grad_mode and not _torch_autograd.is_grad_enabled()

    def follows(self, tensor: Any) -> bool:
        return bool(tensor.requires_grad) and self._is_recording and not self.is_cut()

    def numbers_of(self, label: str, tensor: Any) -> Any:
        if self.follows(tensor) and not self._runtime.in_custom_call:
            raise _core.GradientError(describe_lost_gradient(label))
        return super().numbers_of(label, tensor)

    def _run_in_backward(self, actions: list[Callable[[], None]]) -> None:
        if not actions:
            return
        if self._runtime.uses_cuda:
            self._runtime.wait()
        # A Function among PyTorch's nodes may launch kernels of its own.
        outer, self._context.lender = self._context.lender, Lender(self._runtime)
        try:
            with self._showing_half_gradients():
                for action in reversed(actions):
                    action()
        finally:
            self._context.lender = outer

    def _round_half_gradients(self) -> list[Loan]:
        halves = [loan for loan in self._flowing.values() if loan.has_half_gradient]
        if halves and self._runtime.uses_cuda:
            self._runtime.wait()
        for loan in halves:
            loan.round_gradient()
        return halves

    @contextlib.contextmanager
    def _showing_half_gradients(self) -> Iterator[None]:
        """Around Python code in the backward pass, which may read and write any `.grad`."""
        halves = self._round_half_gradients()
        yield
        for loan in halves:
            assert loan.core is not None
            loan.lend_gradient(loan.core, self._runtime)

    def _record_detour(self) -> None:
        """Makes what is pending a step of the tape. Inside a custom call there can be none."""
        detour = self._detour
        if not (detour.before or detour.after or detour.is_taken) or self._runtime.in_custom_call:
            return
        self._detour = _Detour()
        if not detour.is_taken:
            step = functools.partial(self._run_in_backward, detour.after + detour.before)
            self._runtime.begin_custom_call("PyTorch's operators", "", 0, step)
            self._runtime.end_custom_call(True)

    def prepare_to_nest(self) -> None:
        self._record_detour()

    def partner_for(self, partner: Callable[[], None] | None) -> Callable[[], None] | None:
        if "torch" not in sys.modules or not self._is_recording or self._runtime.in_custom_call:
            return partner
        self._record_detour()
        if partner is None:
            return None
        detour = self._detour = _Detour(is_taken=True)

        def with_detour() -> None:
            self._run_in_backward(detour.before)
            with self._showing_half_gradients():
                partner()
            self._run_in_backward(detour.after)

        return with_detour

    def launching(self, arguments: Sequence[Any], reverse: bool) -> contextlib.AbstractContextManager[None]:
        if self._is_recording:
            self._record_detour()
        return super().launching(arguments, reverse)

    def _cross(self, name: str, tensor: Any) -> None:
        region = self._graph.region_of(tensor)
        for source, written_at, origin in self._written_sources(region):
            self._watch_overlaps(origin, source.tensor, written=False)
            if source.read_at < written_at and source.tensor is not tensor._base:
                raise _core.GradientError(
                    f"PyTorch computed {name} from {origin}, and a kernel overwrote {origin} before any was given the "
                    f"result; launch them in the other order, {_CURE}"
                )
        edge, had_other_history = edge_of(tensor), id(tensor) in self._flowing or id(tensor) in self._crossed

        def carry() -> None:
            gradient = gradient_of(tensor)
            seed = gradient.detach().clone()
            if had_other_history:
                gradient.detach().zero_()
            self._carrier.carry(edge, seed, region)
            # After `retain_grad()`, PyTorch has put a sum in its place.
            if find_gradient(tensor) is not gradient:
                tensor.grad = gradient

        self._crossed.setdefault(id(tensor), (name, edge, tensor))
        self._graph.add(tensor)
        self._crossings += 1
        self._graph.settle(region)
        self._detour.after.append(carry)
        self._record_detour()

    def _is_view_from_inside(self, tensor: Any) -> bool:
        """PyTorch renews a view's node when the base changes, so one that came with a `.grad` is older."""
        if not _torch_crossings.is_part_of_base(tensor):
            return False
        return id(tensor) in self._crossed or (find_gradient(tensor) is None and self._graph.is_new(tensor))

    def _meet(self, name: str, tensor: Any) -> None:
        if not _torch_crossings.is_part_of_base(tensor) and self._graph.is_new(tensor):
            self._cross(name, tensor)
            self._note_version(tensor)
        elif not self._runtime.in_custom_call:
            self._refuse_change(name, tensor)

    def _admit_tensor(self, label: str, tensor: Any) -> Loan:
        loan, had_crossed = super()._admit_tensor(label, tensor), self._crossings
        if not self.follows(tensor):
            loan.constant = loan.has_gradient and self._is_recording
            return loan
        if tensor._base is None and self._last_versions.get(id(tensor)) == tensor._version:
            return loan
        if self._is_view_from_inside(tensor):
            if id(tensor._base) in self._flowing or id(tensor._base) in self._bases:
                self._meet(label, tensor._base)
            if self._graph.is_new(tensor):
                self._cross(label, tensor)
        else:
            self._meet(label, tensor)
        # A view of what kernels know holds nothing new.
        base = id(base_of(tensor))
        is_view_of_known = base != id(tensor) and (base in self._flowing or base in self._bases)
        loan.is_computed = self._crossings != had_crossed and not is_view_of_known and not base_of(tensor).is_leaf
        return loan

    def lend(self, name: str, scalar_type: _core.Type, loan: Loan, written: bool) -> _core.Field:
        tensor, writes = loan.tensor, written and not self._reverse
        flows = loan.has_gradient and not loan.constant and self._is_recording
        is_inner_view = flows and id(tensor) in self._crossed and _torch_crossings.is_part_of_base(tensor)
        if flows:
            self._watch_overlaps(name, tensor._base if is_inner_view else tensor, writes)
        if is_inner_view and writes:
            self._write_through(name, tensor)
        core = super().lend(name, scalar_type, loan, written)
        if flows and id(tensor) not in self._flowing:
            self._flowing[id(tensor)] = loan
            _torch_functions.claim_gradient(name, tensor, written)
            loan.lend_gradient(core, self._runtime)
        if flows and writes:
            self._overwritten[id(tensor)] = name
            self._graph.note_write(name, tensor)
        if flows and not is_inner_view:
            self._graph.add(tensor)
        if flows and not tensor.is_inference():
            if self._last_versions.get(id(tensor)) != tensor._version:
                self._last_versions[id(tensor)] = tensor._version
                self._note_version(tensor)
        elif writes and tensor is not None and memory_of(tensor) in self._versions:
            self._note_version(tensor)
        return core

    def _write_through(self, name: str, view: Any) -> None:
        base = view._base
        if base.grad_fn is not None and not self._graph.knows(base):
            pending, self._detour.before = self._detour.before, []
            self._cross(name, base)
            self._detour.before += pending
        self._bases[id(base)] = base
        self._overwritten[id(base)] = name
        self._detour.before.append(functools.partial(_torch_crossings.hand_to_view, view))

    def begin_backward(self, loss: object) -> None:
        if id(loss) in self._flowing:
            self._refuse_change("the loss", loss)
        self._record_detour()
        for loan in self._loans.values():
            # The backward pass winds it back, so its owner's work must come first.
            if loan.exporter is not None and loan.core is not None and loan.values.flags.writeable:
                _cuda_arrays.export(loan.core.name, loan.exporter)
        for key, loan in self._flowing.items():
            assert loan.core is not None
            is_seed = _tensor_seeds.is_new(loan.tensor)
            if is_seed and key in self._overwritten and loan.tensor is not loss:
                is_seed = _tensor_seeds.holds_seed(self._overwritten[key], loan.tensor)
                self._seeded |= {key} if is_seed else set()
            loan.lend_gradient(loan.core, self._runtime)
            loan.core.mark_gradient(is_seed)
        for key, base in self._bases.items():
            if key not in self._flowing:
                self._earlier.append((gradient := gradient_of(base).detach(), gradient.clone()))
                gradient.zero_()
        self._is_recording = False

    def end_backward(self) -> None:
        self._round_half_gradients()
        for gradient, earlier in self._earlier:
            gradient.add_(earlier)
        for key, loan in self._flowing.items():
            _tensor_seeds.note_result(loan.tensor, key in self._seeded)
            if loan.core is not None and _torch_autograd.in_function_forward():
                _torch_functions.watch_result(loan.core.name, loan.tensor)
        self._carrier.watch(list(self._crossed.values()))
