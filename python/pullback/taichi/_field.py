"""Fields: their elements from Python and from kernels, and copies to and from NumPy."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator, MutableSequence, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, cast

import numpy as np
import numpy.typing as npt

from pullback import _core
from pullback._core import Plane
from pullback.taichi import _loans, _matrix, _references, _scalars, _state
from pullback.taichi._dtypes import DataType
from pullback.taichi._errors import missing_attribute, unsupported

if TYPE_CHECKING:
    from pullback.taichi._layout import SNode

_UNNAMED = "a field"
_SUFFIXES = {"primal": "", "gradient": ".grad", "dual": ".dual"}


class Storage:
    """What a field, its gradient and its dual share."""

    # Which one of an element's components, or -1 for all.
    component = -1

    def __init__(self, dtype: DataType, element_shape: tuple[int, ...], name: str, needs_grad: bool = False) -> None:
        self.context = _state.context()
        self.dtype = dtype
        self.element_shape = element_shape
        self.name = name or _UNNAMED
        self.needs_grad = needs_grad
        self.shape: tuple[int, ...] | None = None
        self.offset: tuple[int, ...] = ()
        self.node: SNode | None = None
        self._core: _core.Field | None = None
        self._elements: dict[tuple[Plane, int], _core.Elements] = {}
        self._placed_components: set[int] = set()

    def allocate(self, shape: tuple[int, ...], offset: tuple[int, ...] = (), nesting: Sequence[int] = ()) -> None:
        if self.context is not _state.context():
            raise self._gone()
        if self.shape is not None:
            raise _core.InvalidArgument(f"{self.name} is already placed, with shape {self.shape}")
        offset, nesting = offset or (0,) * len(shape), nesting or list(range(len(shape)))
        components = math.prod(self.element_shape)
        core = self.context.runtime.make_field(self.name, self.dtype._core, shape, offset, nesting, components)
        if self.needs_grad:
            core.add_gradient()
        self.adopt(core, shape, offset)

    def adopt(self, core: _core.Field, shape: tuple[int, ...], offset: tuple[int, ...] = ()) -> None:
        self._core, self.shape, self.offset = core, shape, offset or (0,) * len(shape)
        self.context.storages.add(self)

    def place(self, node: SNode, offset: tuple[int, ...], component: int = -1) -> None:
        """The first component that is placed decides for all, since each has a plane of its own anyway."""
        if not self._placed_components or component in (-1, *self._placed_components):
            self.allocate(node.shape, offset, node._nesting())
            self.node = node
        elif (node.shape, offset) != (self.shape, self.offset):
            raise _core.InvalidArgument(
                f"a component of {self.name} is placed with shape {node.shape} and offset {offset}, but another with "
                f"{self.shape} and {self.offset}"
            )
        if component >= 0:
            self._placed_components.add(component)

    def add_gradient(self) -> None:
        if self._core is not None and not self._core.has_gradient:
            self._core.add_gradient()
            # Kernels that were compiled without the gradient would carry none to it.
            self.context.forget_instances(self._core)
        self.needs_grad = True

    def release(self) -> None:
        self._core = None
        for elements in self._elements.values():
            elements.release()

    def elements(self, plane: Plane, component: int) -> _core.Elements:
        core = self.use()
        if (plane, component) not in self._elements:
            self._elements[plane, component] = _core.Elements(self.context.runtime, core, plane, component)
        return self._elements[plane, component]

    def suggest_name(self, name: str) -> None:
        """Messages call a field what the user's code first called it."""
        if self.name == _UNNAMED:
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


class _Component:
    """Stands for the storage of a vector or matrix field, as if one component were all of an element."""

    element_shape = ()

    def __init__(self, whole: Storage, component: int) -> None:
        self._whole = whole
        self.component = component

    def place(self, node: SNode, offset: tuple[int, ...]) -> None:
        self._whole.place(node, offset, self.component)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._whole, name)


def detach(value: _scalars.Expr) -> _scalars.Expr:
    """The same number, without a derivative."""
    scalar_type = value.value.type
    bits = {_core.Type.f32: _core.Type.i32, _core.Type.f64: _core.Type.i64}.get(scalar_type, scalar_type)
    return _scalars.Expr(_state.builder().bit_cast(_state.builder().bit_cast(value.value, bits), scalar_type))


class _Stopped(_references.Element):
    def load(self) -> _scalars.Expr:
        return detach(super().load())


def stop_grad(x: Any) -> None:
    """In the block of a kernel where this stands, what is read from the field `x` is a constant."""
    build = _state.build()
    for field in x._leaves() if hasattr(type(x), "_leaves") else [x]:
        if not isinstance(field, Field):
            raise TypeError(f"stop_grad takes a field but got {_scalars.describe(field)}")
        core = field._storage.core
        build.stopped_late |= core in build.buffers and not build.is_stopped(core)
        build.stopped.setdefault(build.blocks[-1], set()).add(core)


class _LiveEntries(MutableSequence[Any]):
    """The components of one element, read from and written to the field at each use."""

    __slots__ = ("_cell", "_field")

    def __init__(self, field: Field, cell: int) -> None:
        self._field = field
        self._cell = cell

    @property
    def dtype(self) -> type[np.generic]:
        return self._field.dtype._numpy

    def __len__(self) -> int:
        return self._field._width

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(self._field._width))

    def __getitem__(self, component: Any) -> Any:
        field = self._field
        if not 0 <= component < field._width:
            raise IndexError(component)
        build = _state.current.build
        if build is not None and not build.static_depth:
            build.warn(
                "an element that was looked up outside the kernel is a constant inside it, without a gradient; index "
                "the field in the kernel"
            )
        value = field._elements.read(self._cell, component)
        if value is None:
            raise field._storage._gone()
        return value

    def __setitem__(self, component: Any, value: Any) -> None:
        self._field._on_host("assigning to an element").write(self._cell, component, [value])

    def __delitem__(self, component: Any) -> NoReturn:
        raise TypeError("an element has a fixed number of components")

    def insert(self, index: int, value: Any) -> NoReturn:
        raise TypeError("an element has a fixed number of components")


def _flatten_indices(key: Any) -> list[Any]:
    indices: list[Any] = []
    for part in key if isinstance(key, tuple | list) else () if key is None else (key,):
        if isinstance(part, slice):
            unsupported("slices of a field", "index one element, or use to_numpy()")
        if isinstance(part, (*_matrix.SEQUENCES, _matrix.Matrix)):
            indices.extend(part)
        else:
            indices.append(part)
    return indices


class Field:
    """A dense array that kernels read and write. It starts as zeros."""

    def __init__(self, storage: Storage, plane: Plane = Plane.primal) -> None:
        self._storage = storage
        self._plane = plane
        self._width = math.prod(storage.element_shape)
        # Until the first access this declines them all.
        self._elements = _core.Elements()

    def _derivative(self, plane: Plane) -> Field:
        if self._plane is not Plane.primal:
            unsupported("the derivative of a derivative")
        return type(self)(self._storage, plane)

    @functools.cached_property
    def grad(self) -> Field:
        """The gradient, a field of the same shape."""
        return self._derivative(Plane.gradient)

    @functools.cached_property
    def dual(self) -> Field:
        """The tangent in forward mode, a field of the same shape. Every field with a gradient has one."""
        return self._derivative(Plane.dual)

    @property
    def dtype(self) -> DataType:
        return self._storage.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        if self._storage.shape is None:
            self._storage.use()
        assert self._storage.shape is not None
        return self._storage.shape

    @property
    def snode(self) -> SNode:
        """The leaf of the layout that holds this field."""
        node = self._storage.node
        if node is None:
            raise _core.Error(f"{self!r} has not been placed on a node")
        from pullback.taichi._layout import SNode

        return SNode(node)

    def parent(self, n: int = 1) -> SNode | None:
        """The node that it is placed on, or the nth above its leaf."""
        return self.snode.parent(n)

    def __repr__(self) -> str:
        return self._storage.name + _SUFFIXES[self._plane.name]

    def __str__(self) -> str:
        return repr(self) if self._storage._core is None else str(self.to_numpy())

    def __iter__(self) -> NoReturn:
        raise TypeError("a field can be looped over only by a `for` in a kernel; in Python use to_numpy()")

    def __bool__(self) -> bool:
        if _state.current.build is not None and not _state.current.build.static_depth:
            raise TypeError(f"{self!r} is a whole field; index it, with [None] if it has no axes")
        return True

    def __getattr__(self, name: str) -> NoReturn:
        raise missing_attribute("field", name)

    def _in_kernel(self) -> None:
        """Raises if a kernel cannot use this."""
        self._storage.use().require_plane(self._plane)

    def _component(self, indices: list[_core.Value], component: int) -> _references.Element:
        build, core = _state.build(), self._storage.core
        build.storages[core] = self._storage
        place = _core.Place(build.buffer(core), max(component, self._storage.component), self._plane)
        return (_Stopped if build.is_stopped(core) else _references.Element)(place, indices, self.dtype._core)

    def _reference(self, key: Any) -> _references.Reference:
        self._in_kernel()
        indices = [_scalars.lower(index) for index in _flatten_indices(key)]
        shape = self._storage.element_shape
        entries: list[_references.Reference] = [self._component(indices, k) for k in range(math.prod(shape))]
        return _references.Tensor(shape, entries) if shape else entries[0]

    def _on_host(self, action: str) -> _core.Elements:
        if _state.current.build is not None:
            unsupported(f"{action} inside a kernel", "write a loop over the field")
        self._elements = self._storage.elements(self._plane, self._storage.component)
        return self._elements

    def _locate(self, key: Any) -> int:
        elements = self._on_host("assigning to a field from a plain Python function")
        try:
            indices = tuple(operator.index(index) for index in _flatten_indices(key))
        except TypeError:
            raise TypeError(f"the index of {self!r} is {key!r} but must be made of integers") from None
        cell = elements.locate(indices)
        if cell is None:
            raise _core.OutOfRange(f"{self!r} has {len(self.shape)} axes but got {len(indices)} indices")
        return cell

    def __getitem__(self, key: Any) -> Any:
        value = self._elements.get(key)
        if value is not None:
            return value
        if _state.current.build is not None:
            return self._reference(key).load()
        cell = self._locate(key)
        return self._elements.read(cell, 0)

    def __setitem__(self, key: Any, value: Any) -> None:
        if not self._elements.set(key, value):
            cell = self._locate(key)
            self._elements.write(cell, 0, self._components(value))

    def _components(self, value: Any) -> list[Any]:
        return list(_matrix.entries_for(self._storage.element_shape, value))

    def fill(self, val: Any) -> None:
        """Sets every element to `val`. A scalar sets every component."""
        if _state.current.build is not None:
            _references.fill(self, val)
        else:
            self._on_host("fill").fill(self._components(val))

    def _array_shape(self, keep_dims: bool) -> tuple[int, ...]:
        element = self._storage.element_shape
        return self.shape + (element[:1] if element[1:] == (1,) and not keep_dims else element)

    def _require_shape(self, action: str, shape: tuple[int, ...]) -> None:
        if shape not in (self._array_shape(False), self._array_shape(True)):
            raise _core.InvalidArgument(f"{action} has shape {shape} but {self!r} needs {self._array_shape(False)}")

    def _is_differentiable(self) -> bool:
        return self._plane is Plane.primal and self._storage.core.has_gradient

    def to_numpy(self, dtype: npt.DTypeLike | DataType | None = None, *, keep_dims: bool = False) -> npt.NDArray[Any]:
        """A copy, with the field's axes and then the element's."""
        elements = self._on_host("to_numpy")
        array = np.empty(self._array_shape(keep_dims), self.dtype._numpy)
        elements.copy_out(array)
        return array if dtype is None else array.astype(dtype._numpy if isinstance(dtype, DataType) else dtype)

    def from_numpy(self, arr: npt.ArrayLike) -> None:
        """Copies from an array of the shape that `to_numpy` gives, converting its type."""
        elements = self._on_host("from_numpy")
        array = np.asarray(arr)
        self._require_shape("from_numpy: the array", array.shape)
        if array.dtype.kind not in "biuf":
            raise TypeError(f"from_numpy: the array holds {array.dtype} but must hold real numbers")
        elements.copy_in(np.ascontiguousarray(array, self.dtype._numpy))

    def to_torch(self, device: Any = None, keep_dims: bool = False) -> Any:
        """As `to_numpy`, but a tensor. In a `pullback.torch.differentiable` function it carries the gradient."""
        import torch

        from pullback.taichi import _copies

        self._on_host("to_torch")
        if self._storage.context.lender.differentiates_copies and self._is_differentiable():
            tensor = torch.from_numpy(np.empty(self._array_shape(True), self.dtype._numpy))
            _copies.copy(tensor, self)
            tensor = tensor if keep_dims or tensor.shape == self._array_shape(False) else tensor.squeeze(-1)
        else:
            tensor = torch.from_numpy(self.to_numpy(keep_dims=keep_dims))
        return tensor if device is None else tensor.to(device)

    def from_torch(self, arr: Any) -> None:
        """As `from_numpy`, from a tensor. In a `pullback.torch.differentiable` function it carries the gradient."""
        if not _loans.is_tensor(arr):
            raise TypeError(f"from_torch: the argument is of type {type(arr).__name__} but must be a tensor")
        import torch

        from pullback.taichi import _copies

        self._on_host("from_torch")
        self._require_shape("from_torch: the tensor", tuple(arr.shape))
        tensor = arr if arr.is_cpu else arr.cpu()
        if tensor.dtype.is_floating_point and tensor.dtype not in (torch.float32, torch.float64):
            tensor = tensor.float()
        floats = tensor.dtype.is_floating_point and np.issubdtype(self.dtype._numpy, np.floating)
        if self._storage.context.lender.differentiates_copies and floats and self._plane is Plane.primal:
            _copies.copy(self, tensor if tensor.shape == self._array_shape(True) else tensor.unsqueeze(-1))
        else:
            self.from_numpy(tensor.numpy(force=True))

    def copy_from(self, other: Field) -> None:
        """Copies from a field of the same shape, converting its type. Gradients flow through the copy."""
        from pullback.taichi import _copies

        self._on_host("copy_from")
        if not isinstance(other, Field):
            raise TypeError(f"copy_from: the source is of type {type(other).__name__} but must be a field or ndarray")
        ours, theirs = ((field.shape, field._storage.element_shape) for field in (self, other))
        if ours != theirs:
            raise _core.InvalidArgument(
                f"copy_from: {other!r} has shape {other._array_shape(True)} with elements of shape {theirs[1]}, but "
                f"{self!r} has {self._array_shape(True)} and {ours[1]}"
            )
        if other._is_differentiable() and self._plane is Plane.primal and np.issubdtype(self.dtype._numpy, np.floating):
            _copies.copy(self, other)
        else:
            self.from_numpy(other.to_numpy())


class ScalarField(Field):
    """A field of scalars. From Python, an element is a number."""


class MatrixField(Field):
    """A field of vectors or matrices. From Python, an element is a live view."""

    def __init__(self, storage: Storage, plane: Plane = Plane.primal) -> None:
        super().__init__(storage, plane)
        self._scalar_fields: dict[int, ScalarField] = {}

    @property
    def n(self) -> int:
        return self._storage.element_shape[0]

    @property
    def m(self) -> int:
        return math.prod(self._storage.element_shape[1:])

    @property
    def ndim(self) -> int:
        """The axes of an element: 1 for vectors and 2 for matrices."""
        return len(self._storage.element_shape)

    def __getitem__(self, key: Any) -> Any:
        cell = self._elements.locate(key)
        if cell is None:
            if _state.current.build is not None:
                return self._reference(key).load()
            cell = self._locate(key)
        return _matrix.Matrix._of(self._storage.element_shape, _LiveEntries(self, cell))

    def get_scalar_field(self, *indices: int) -> ScalarField:
        """One entry of all the elements, as a field that shares their memory. It can be placed, read and written."""
        component = _matrix.flat_index(self._storage.element_shape if len(indices) < 2 else (self.n, self.m), indices)
        if not isinstance(component, int | np.integer):
            raise TypeError("the indices of get_scalar_field must be known when the kernel compiles; use ti.static")
        if component not in self._scalar_fields:
            storage = cast(Storage, _Component(self._storage, int(component)))
            self._scalar_fields[int(component)] = ScalarField(storage, self._plane)
        return self._scalar_fields[int(component)]
