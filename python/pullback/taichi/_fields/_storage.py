"""The memory behind a field, from its declaration until `ti.init` frees it."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, cast

from pullback import _core
from pullback._core import Plane
from pullback.taichi._base import _state
from pullback.taichi._base._errors import unsupported
from pullback.taichi._fields._sparse_elements import SparseElements
from pullback.taichi._values import _dtypes
from pullback.taichi._values._annotations import split_element_type
from pullback.taichi._values._dtypes import DataType

if TYPE_CHECKING:
    from pullback.taichi._fields._layout import SNode


_UNNAMED = "a field"


class Storage:
    """What a field, its gradient and its dual share."""

    # Which one of an element's components, or -1 for all.
    component = -1

    def __init__(
        self, dtype: DataType, element_shape: tuple[int, ...], name: str, needs_grad: bool | None = None
    ) -> None:
        self.context = _state.context()
        self.dtype = dtype
        self.element_shape = element_shape
        self.name = name or _UNNAMED
        # None if the user has not said.
        self.needs_grad = needs_grad
        self.shape: tuple[int, ...] | None = None
        self.offset: tuple[int, ...] = ()
        self.node: SNode | None = None
        self.leaf: SNode | None = None
        # If it is below a sparse node. `core` then has its numbers, but maybe in another order.
        self.sparse: _core.SparseField | None = None
        self._core: _core.Field | None = None
        self._elements: dict[tuple[Plane, int], _core.Elements] = {}
        self._placed_components: set[int] = set()
        self._gradient: Storage | None = None

    def allocate(self, shape: tuple[int, ...], offset: tuple[int, ...] = (), node: SNode | None = None) -> None:
        offset, nesting = offset or (0,) * len(shape), node._nesting() if node else list(range(len(shape)))
        components = math.prod(self.element_shape)
        with self.context.runtime as runtime:
            if self.context is not _state.context():
                raise self._gone()
            if self.shape is not None:
                raise _core.InvalidArgument(f"{self.name} is already placed, with shape {self.shape}")
            if node is None or node._gate is None:
                core = runtime.make_field(self.name, self.dtype._core, shape, offset, nesting, components)
            else:
                self.sparse = node._allocate(self, offset)
                core = self.sparse.memory
            core.stops_gradient = self.stops_gradient
            if self.needs_grad:
                core.add_gradient()
            self.adopt(core, shape, offset)

    def adopt(self, core: _core.Field, shape: tuple[int, ...], offset: tuple[int, ...] = ()) -> None:
        self._core, self.shape, self.offset = core, shape, offset or (0,) * len(shape)
        self.context.storages.add(self)

    def place(self, node: SNode, offset: tuple[int, ...], component: int = -1) -> None:
        """The first component that is placed decides for all, since each has a plane of its own anyway."""
        if not self._placed_components or component in (-1, *self._placed_components):
            self.allocate(node.shape, offset, node)
            self.node, self.leaf = node, node._leaf(self)
        elif self.node is not None and node._gate is not self.node._gate:
            raise _core.InvalidArgument(
                f"the components of {self.name} are placed below different sparse nodes; place them below one"
            )
        elif (node.shape, offset) != (self.shape, self.offset):
            raise _core.InvalidArgument(
                f"a component of {self.name} is placed with shape {node.shape} and offset {offset}, but another with "
                f"{self.shape} and {self.offset}"
            )
        if component >= 0:
            self._placed_components.add(component)

    @property
    def whole(self) -> Storage:
        """Itself, also when a `Component` is asked."""
        return self

    @property
    def lengths(self) -> tuple[int, ...]:
        """The shape as a kernel computes with it."""
        if self.shape is None:
            self.use()
        assert self.shape is not None
        return self.shape

    @property
    def stops_gradient(self) -> bool:
        return not self.needs_grad and False in (self.needs_grad, self.context.infer_grad)

    @property
    def lacks_gradient(self) -> bool:
        """Whether it is a float field of which the user has not said if it has one."""
        return _dtypes.is_float(self.dtype._core) and not self.core.has_gradient and not self.stops_gradient

    def add_gradient(self) -> None:
        if self._core is not None and not self._core.has_gradient:
            self._core.add_gradient()
            # Kernels that were compiled without the gradient would carry none to it.
            self.context.forget_instances(self._core)
        self.needs_grad = True

    def gradient_as_state(self) -> Storage:
        """What `.grad` shows now, as a field with derivatives of its own."""
        if self.sparse is not None:
            unsupported(f"{self.name}.grad.dual of a sparse field", "copy the gradient into a field, and use its dual")
        core = self.context.runtime.state_of(self.use(), Plane.gradient)
        if self._gradient is None or self._gradient._core is not core:
            dtype = _dtypes.of_derivative(self.dtype)
            self._gradient = Storage(dtype, self.element_shape, f"{self.name}.grad", needs_grad=True)
            self._gradient.adopt(core, self.lengths, self.offset)
        return self._gradient

    def release(self) -> None:
        self._core = self.sparse = None
        for elements in self._elements.values():
            elements.release()

    def elements(self, plane: Plane, component: int) -> _core.Elements:
        core = self.use()
        if (plane, component) not in self._elements:
            self._elements[plane, component] = self._make_elements(core, plane, component)
        return self._elements[plane, component]

    def _make_elements(self, core: _core.Field, plane: Plane, component: int) -> _core.Elements:
        if self.sparse is None:
            return _core.Elements(self.context.runtime, core, plane, component)
        bounds = list(zip(self.offset, self.lengths, strict=True))
        return cast(_core.Elements, SparseElements(self.context.runtime, self.sparse, bounds, plane, component))

    def buffer(self, build: _state.Build) -> int:
        """Its number in the kernel."""
        build.storages[self.core] = self
        return build.buffer(self.core) if self.sparse is None else build.sparse.declare(self.sparse)

    @property
    def is_named(self) -> bool:
        return self.name != _UNNAMED

    def suggest_name(self, name: str) -> None:
        """Messages call a field what the user's code first called it."""
        if not self.is_named:
            self.name = name
            if self._core is not None:
                self._core.name = name

    @property
    def core(self) -> _core.Field:
        if self._core is not None:
            return self._core
        if self.shape is None:
            raise _core.Error(f"{self.name} has no shape yet; give it shape=, or place it with ti.root first")
        raise self._gone()

    def _gone(self) -> Exception:
        if self.context is _state.context_if_any():
            return _core.Error(f"{self.name} is gone, since its tree was destroyed")
        return _core.Error(f"{self.name} was created before the last ti.init or ti.reset and is gone; create it again")

    def use(self) -> _core.Field:
        """The first use of any field ends the group of fields that `lazy_grad` applies to."""
        self.context.runtime.used = True
        return self.core


class Component:
    """Stands for the storage of a vector or matrix field, as if one component were all of an element."""

    element_shape = ()

    def __init__(self, whole: Storage, component: int) -> None:
        self._whole = whole
        self.component = component

    def place(self, node: SNode, offset: tuple[int, ...]) -> None:
        self._whole.place(node, offset, self.component)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._whole, name)


def declare(dtype: object, name: str = "", needs_grad: bool | None = None) -> Storage:
    if _state.current.build is not None:
        raise _core.InvalidArgument("a field or an ndarray cannot be created inside a kernel")
    element_shape, scalar = split_element_type(dtype)
    if needs_grad and not _dtypes.is_float(scalar._core):
        raise _core.InvalidArgument(f"needs_grad is set but dtype is {scalar}; only floats can have a gradient")
    return Storage(scalar, element_shape, str(name), None if needs_grad is None else bool(needs_grad))
