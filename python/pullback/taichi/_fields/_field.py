"""Fields: their elements from Python and from kernels, and copies to and from NumPy."""

from __future__ import annotations

import ast
import functools
import math
import operator
import sys
from collections.abc import Iterator, MutableSequence
from typing import TYPE_CHECKING, Any, NoReturn, cast

import numpy as np
import numpy.typing as npt

from pullback import _core
from pullback._core import Plane
from pullback.taichi._base import _external_arrays, _state, _torch_autograd, _torch_cuda
from pullback.taichi._base._errors import missing_attribute, unsupported
from pullback.taichi._fields._lists import List, SingleList
from pullback.taichi._fields._storage import Component, Storage
from pullback.taichi._tracking import _sites, _suspicion
from pullback.taichi._tracking._tracked import is_live
from pullback.taichi._tracking._ufuncs import TrackedArray
from pullback.taichi._values import _dtypes, _matrix, _references, _scalars, _shapes
from pullback.taichi._values._dtypes import DataType

if TYPE_CHECKING:
    from pullback.taichi._fields._layout import SNode

_SUFFIXES = {"primal": "", "gradient": ".grad", "dual": ".dual"}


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
        if _state.current.build is not None and field._plane is Plane.primal and field._storage.core.has_gradient:
            raise TypeError(
                "an element that was looked up outside the kernel would be a constant inside it, without its gradient; "
                "index the field in the kernel, or capture a copy from to_numpy()"
            )
        value = field._elements.read(self._cell, component)
        if value is None:
            raise field._storage._gone()
        return value

    def __setitem__(self, component: Any, value: Any) -> None:
        self._field._on_host("assigning to an element").write(self._cell, component, self._field._components(value, ()))

    def __delitem__(self, component: Any) -> NoReturn:
        raise TypeError("an element has a fixed number of components")

    def insert(self, index: int, value: Any) -> NoReturn:
        raise TypeError("an element has a fixed number of components")


def flatten_indices(key: Any) -> list[Any]:
    indices: list[Any] = []
    for part in key if isinstance(key, tuple | list) else () if key is None else (key,):
        if isinstance(part, slice):
            unsupported("slices of a field", "index one element, or use to_numpy()")
        if isinstance(part, (*_matrix.SEQUENCES, _matrix.Matrix)):
            indices.extend(part)
        else:
            indices.append(part)
    return indices


class Field(SingleList):
    """An array that kernels read and write. It starts as zeros."""

    _is_flat = False

    def __init__(self, storage: Storage, plane: Plane = Plane.primal) -> None:
        self._storage = storage
        self._plane = plane
        self._width = math.prod(storage.element_shape)
        # Until the first access this declines them all.
        self._elements = _core.Elements()

    def _derivative(self, plane: Plane) -> Field:
        if self._plane is Plane.primal:
            return type(self)(self._storage, plane)
        if (self._plane, plane) != (Plane.gradient, Plane.dual):
            unsupported(f"{self!r}{_SUFFIXES[plane.name]}", "copy the inner derivative into a field, and use its own")
        whole = self._storage.whole.gradient_as_state()
        component = self._storage.component
        return type(self)(whole if component < 0 else cast(Storage, Component(whole, component)), plane)

    @functools.cached_property
    def _own_grad(self) -> Field:
        return self._derivative(Plane.gradient)

    @functools.cached_property
    def grad(self) -> Any:
        """The gradient, a field of the same shape. A field of integers has None."""
        return self._own_grad if _dtypes.is_float(self.dtype._core) else None

    @property
    def dual(self) -> Any:
        """The tangent in forward mode, a field of the same shape. Every field with a gradient has one, as has that."""
        if not _dtypes.is_float(self.dtype._core):
            return None
        return self._own_dual if self._plane is Plane.primal else self._derivative(Plane.dual)

    @functools.cached_property
    def _own_dual(self) -> Field:
        return self._derivative(Plane.dual)

    @property
    def dtype(self) -> DataType:
        return self._storage.dtype if self._plane is Plane.primal else _dtypes.of_derivative(self._storage.dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        if self._storage.shape is None:
            self._storage.use()
        assert self._storage.shape is not None
        return self._storage.shape

    @property
    def snode(self) -> SNode:
        """The leaf of the layout that holds this field."""
        if self._storage.leaf is None:
            raise _core.Error(f"{self!r} has not been placed on a node")
        return self._storage.leaf

    def parent(self, n: int = 1) -> SNode | None:
        """The node that it is placed on, or the nth above its leaf."""
        return self.snode.parent(n)

    def __repr__(self) -> str:
        return self._storage.name + _SUFFIXES[self._plane.name]

    def __str__(self) -> str:
        return repr(self) if self._storage._core is None else str(self.to_numpy())

    def __copy__(self) -> Field:
        """Another name for the same memory."""
        alias = object.__new__(type(self))
        vars(alias).update(vars(self))
        return alias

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

    def _leaves(self) -> list[Field]:
        return [self]

    def _place(self, component: int) -> _core.Place:
        return _core.Place(self._storage.buffer(_state.build()), max(component, self._storage.component), self._plane)

    def _component(self, indices: list[_core.Value], component: int) -> _references.Element:
        kind = _references.Stopped if _state.build().is_stopped(self._storage.core) else _references.Element
        return kind(self._place(component), indices, self.dtype._core)

    def _reference(self, key: Any) -> Any:
        self._in_kernel()
        if self._storage.sparse is not None and (found := List.at([self], flatten_indices(key))):
            return found
        indices = [_scalars.lower(index) for index in flatten_indices(key)]
        shape = self._storage.element_shape
        entries: list[_references.Reference] = [self._component(indices, k) for k in range(math.prod(shape))]
        return _references.Tensor(shape, entries) if shape else entries[0]

    def _on_host(self, action: str) -> _core.Elements:
        if _state.current.build is not None:
            unsupported(f"{action} inside a kernel", "write a loop over the field")
        if not self._storage._elements:
            self._take_global_name()
        self._elements = self._storage.elements(self._plane, self._storage.component)
        return self._elements

    def _take_global_name(self) -> None:
        names = frame.f_globals if self._plane is Plane.primal and (frame := _sites.caller()) else {}
        if name := next((name for name, value in list(names.items()) if value is self), None):
            self._storage.suggest_name(name)

    def _take_name_from_call(self) -> None:
        """Before it goes to a kernel of ours, whose parameter would name it."""
        if not self._storage.is_named and (site := _sites.Site.of(_sites.caller())):
            spellings = (ast.unparse(node) for node in ast.walk(site.node) if site.resolve(node) is self)
            self._storage.suggest_name(next(spellings, "a field that is copied"))

    def _locate(self, key: Any) -> int:
        elements = self._on_host("assigning to a field from a plain Python function")
        try:
            indices = tuple(operator.index(index) for index in flatten_indices(key))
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

    def _components(self, value: Any, shape: tuple[int, ...] | None = None) -> list[Any]:
        """Of a value that is about to be stored."""
        storage = self._storage
        if _external_arrays.is_tensor(value) and value.requires_grad:
            raise TypeError(
                f"an element of {self!r} cannot be set to a tensor that requires a gradient. Use from_torch, as in "
                "field.from_torch(tensor[0]), or a kernel that takes it as a ti.types.ndarray(); or pass .detach()"
            )
        components = [value] if shape == () else list(_matrix.entries_for(storage.element_shape, value))
        if storage.context.runtime.wants_gradients and storage.lacks_gradient and any(map(is_live, components)):
            storage.add_gradient()
        return components

    def fill(self, val: Any) -> None:
        """Sets every element, or every active one, to `val`. A scalar sets every component."""
        if _state.current.build is not None:
            self._fill_in_kernel(val)
        elif self._has_sparse_values():
            from pullback.taichi._kernels import _copy_kernel

            self._on_host("fill")
            _copy_kernel.fill(self, self._components(val))
        else:
            self._on_host("fill").fill(self._components(val))

    def _fill_in_kernel(self, value: Any) -> None:
        self._in_kernel()
        build = _state.build()
        if self._storage.sparse is None:
            ranges = [(_scalars.lower(begin), _scalars.lower(end)) for begin, end in self._bounds()]
            indices = [_scalars.Expr(index) for index in build.builder.begin_for(ranges, build.real_func_depth > 0)]
        else:
            indices = self.snode._begin_for(build.real_func_depth > 0)
        self._reference(tuple(indices)).store(value)
        build.builder.end_loop() if self._storage.sparse is None else build.sparse.end_for()

    def _has_sparse_values(self) -> bool:
        return self._storage.sparse is not None and self._plane is Plane.primal

    def _bounds(self) -> list[tuple[int, int]]:
        pairs = zip(self._storage.lengths, self._storage.offset, strict=True)
        return [(first, first + length if first else length) for length, first in pairs]

    def _array_shape(self, keep_dims: bool) -> tuple[int, ...]:
        element = self._storage.element_shape
        return self.shape + (element[:1] if element[1:] == (1,) and not keep_dims else element)

    def _shape_with_columns(self) -> tuple[int, ...]:
        """What `keep_dims=True` gives."""
        return self._array_shape(True) + (1,) * (len(self._storage.element_shape) == 1)

    def _require_range(self, action: str, array: Any) -> None:
        """Of a NumPy array or a tensor."""
        if not np.issubdtype(self.dtype._numpy, np.integer) or 0 in array.shape:
            return
        limits, name = np.iinfo(self.dtype._numpy.__name__), str(array.dtype).removeprefix("torch.")
        if name in np.sctypeDict and np.can_cast(name, self.dtype._numpy):
            return
        # PyTorch has no minimum of its wider unsigned types.
        array = array.numpy(force=True) if name.startswith("uint") and not isinstance(array, np.ndarray) else array
        for extreme in array.min().item(), array.max().item():
            if not limits.min - 1 < extreme < limits.max + 1:
                raise _core.InvalidArgument(
                    f"{action} holds {extreme}, which does not fit in the {self.dtype} of {self!r}; use a wider type, "
                    "or convert it first if it is meant to wrap"
                )

    def _require_shape(self, action: str, shape: tuple[int, ...]) -> None:
        if shape not in (self._array_shape(False), self._array_shape(True), self._shape_with_columns()):
            raise _core.InvalidArgument(f"{action} has shape {shape} but {self!r} needs {self._array_shape(False)}")

    def _is_differentiable(self) -> bool:
        return self._storage.core.has_gradient if self._plane is Plane.primal else self._on_host("a copy").note_copy()

    def _is_replayed(self) -> bool:
        return self._plane is Plane.primal and self._storage.context.lender.replays

    def _note_copy(self, action: str) -> None:
        is_cut = action == "to_torch" and self._storage.context.lender.is_cut()
        if not is_cut and self._on_host(action).note_copy():
            _suspicion.note_stripping(self._storage.context.runtime, f"what {action} gave")

    def _judge_source(self, array: Any, values: Any) -> None:
        """After a copy from it."""
        runtime = self._storage.context.runtime
        is_float = np.issubdtype(self.dtype._numpy, np.floating)
        if is_float and (reason := _suspicion.judge_array(runtime, array, values, repr(self))):
            core = self._storage.core
            runtime.cut_array(core if self._plane is Plane.primal else runtime.state_of(core, self._plane), reason)

    def _copy_out(self) -> npt.NDArray[Any]:
        array = (np.empty if self._storage.sparse is None else np.zeros)(self._array_shape(False), self.dtype._numpy)
        self._on_host("to_numpy").copy_out(array)
        return array

    def _copy_in_objects(self, array: npt.NDArray[Any]) -> None:
        """Tracked numbers are stored one by one."""
        for index in np.ndindex(self.shape):
            element = (
                array[index].reshape(self._storage.element_shape).tolist()
                if self._storage.element_shape
                else array[index]
            )
            self[tuple(map(operator.add, index, self._storage.offset))] = element

    def to_numpy(self, dtype: npt.DTypeLike | DataType | None = None, *, keep_dims: bool = False) -> npt.NDArray[Any]:
        """A copy, with the field's axes and then the element's."""
        self._note_copy("to_numpy")
        if isinstance(dtype, bool):
            # In Taichi, `keep_dims` comes first for vectors and matrices.
            dtype, keep_dims = None, dtype
        array = self._copy_out().reshape(self._shape_with_columns()) if keep_dims else self._copy_out()
        return array if dtype is None else array.astype(dtype._numpy if isinstance(dtype, DataType) else dtype)

    def from_numpy(self, arr: npt.ArrayLike) -> None:
        """Copies from an array of the shape that `to_numpy` gives, converting its type."""
        if isinstance(arr, Field) and arr._is_flat:
            return self.from_jax(arr)
        if isinstance(arr, Field) and hasattr(type(arr), "__array__"):
            return self.copy_from(arr)
        if not isinstance(arr, TrackedArray):
            array = self._copy_in(arr)
            return self._judge_source(array, array)
        self._require_shape("from_numpy: the array", arr.shape)
        return self._copy_in_objects(np.asarray(arr))

    def _copy_in(self, arr: npt.ArrayLike, label: str = "from_numpy: the array") -> npt.NDArray[Any]:
        elements = self._on_host("from_numpy")
        array = np.asarray(arr)
        self._require_shape(label, array.shape)
        if array.dtype.kind not in "biuf":
            raise TypeError(f"{label} holds {array.dtype} but must hold real numbers")
        self._require_range(label, array)
        converted = np.ascontiguousarray(array, self.dtype._numpy)
        if self._has_sparse_values():
            from pullback.taichi._kernels import _copy_kernel

            _copy_kernel.copy(self, converted.reshape(self._array_shape(keep_dims=True)))
        else:
            elements.copy_in(converted)
        return array

    def _torch_dtype(self) -> Any:
        return getattr(sys.modules["torch"], np.dtype(self.dtype._numpy).name)

    def to_torch(self, device: Any = None, keep_dims: bool = False) -> Any:
        """As `to_numpy`, but a tensor. In a `pullback.torch.differentiable` function it carries the gradient."""
        import torch

        from pullback.taichi._kernels import _copy_kernel

        elements, context = self._on_host("to_torch"), self._storage.context
        device = context.lender.device if device is None else device
        on_gpu = _torch_cuda.names_our_gpu(device, context.runtime) and self._storage.sparse is None
        if self._is_replayed() or (context.lender.differentiates_copies and self._is_differentiable()):
            tensor = torch.empty(self._array_shape(True), dtype=self._torch_dtype(), device=device if on_gpu else "cpu")
            _copy_kernel.copy(tensor, self)
            tensor = tensor if tensor.shape == self._array_shape(False) else tensor.squeeze(-1)
        elif on_gpu:
            self._note_copy("to_torch")
            tensor = torch.empty(self._array_shape(False), dtype=self._torch_dtype(), device=device)
            with context.runtime as runtime, _torch_cuda.in_stream_order(runtime):
                elements.copy_out_on_gpu(_torch_cuda.view("to_torch: the tensor", tensor).exported)
        else:
            self._note_copy("to_torch")
            tensor = torch.from_numpy(self._copy_out())
        if keep_dims and tensor.shape != self._shape_with_columns():
            tensor = tensor.unsqueeze(-1)
        return tensor if device is None or on_gpu else tensor.to(device)

    def from_torch(self, arr: Any) -> None:
        """As `from_numpy`, from a tensor. On a tape and in a `differentiable` function it carries the gradient."""
        if not _external_arrays.is_tensor(arr):
            raise TypeError(f"from_torch: the argument is of type {type(arr).__name__} but must be a tensor")
        import torch

        from pullback.taichi._kernels import _copy_kernel, _tensor_loads

        elements, context = self._on_host("from_torch"), self._storage.context
        self._require_shape("from_torch: the tensor", tuple(arr.shape))
        on_gpu = _torch_cuda.is_with_kernels(arr, context.runtime) and self._storage.sparse is None
        tensor = arr if on_gpu or arr.is_cpu else arr.cpu()
        tensor = tensor.squeeze(-1) if tensor.ndim > len(self._array_shape(True)) else tensor
        if tensor.dtype.is_floating_point and tensor.dtype not in (torch.float32, torch.float64, self._torch_dtype()):
            tensor = tensor.float()
        floats = tensor.dtype.is_floating_point and np.issubdtype(self.dtype._numpy, np.floating)
        carries = floats and (self._plane is Plane.primal or tensor.requires_grad)
        if not context.lender.replays:
            _torch_autograd.refuse_transformed("from_torch: the tensor", tensor)
        if self._is_replayed() or (carries and context.lender.differentiates_copies):
            _copy_kernel.copy(self, tensor if tensor.shape == self._array_shape(True) else tensor.unsqueeze(-1))
        elif carries and context.lender.follows(tensor):
            _tensor_loads.load_with_derivative(self, tensor)
        elif on_gpu and not tensor.dtype.is_complex:
            label, dense = "from_torch: the tensor", tensor.detach().to(self._torch_dtype())
            _external_arrays.check_tensor(label, dense, context.runtime)
            self._require_range(label, tensor.detach())
            source = _torch_cuda.view(label, dense.resolve_neg().contiguous())
            with context.runtime as runtime, _torch_cuda.in_stream_order(runtime):
                elements.copy_in_on_gpu(source.exported)
            self._judge_source(arr, source)
        else:
            self._judge_source(arr, self._copy_in(tensor.numpy(force=True), "from_torch: the tensor"))
        if carries and self._plane is Plane.primal:
            _tensor_loads.note_load(self, tensor)

    def to_jax(self) -> Any:
        """As `to_numpy`, but a JAX array. In a `pullback.jax.differentiable` function it carries the gradient."""
        import jax.numpy as jnp

        from pullback.taichi._pure._arrays import copy_of

        self._on_host("to_jax")
        return copy_of(self) if _state.current.in_jax_function else jnp.asarray(self.to_numpy())

    def from_jax(self, arr: Any) -> None:
        """As `from_numpy`, from a JAX array. In a `pullback.jax.differentiable` function it carries the gradient."""
        from pullback.taichi._kernels import _copy_kernel

        self._on_host("from_jax")
        if is_live(arr):
            self._require_shape("from_jax: the array", ())
            self.fill(arr)
        elif not (isinstance(arr, Field) and arr._is_flat):
            self.from_numpy(arr)
        elif arr.shape == (shape := self._array_shape(keep_dims=True)):
            _copy_kernel.copy(self, arr)
        else:
            raise _core.InvalidArgument(f"from_jax: the array has shape {arr.shape} but {self!r} needs {shape}")

    def copy_from(self, other: Field) -> None:
        """Copies from a field of the same shape, converting its type. Gradients flow through the copy."""
        from pullback.taichi._kernels import _copy_kernel

        elements, context = self._on_host("copy_from"), self._storage.context
        if not isinstance(other, Field):
            raise TypeError(f"copy_from: the source is of type {type(other).__name__} but must be a field or ndarray")
        if other._is_flat:
            self.from_jax(other)
            return
        ours, theirs = ((field.shape, field._storage.element_shape) for field in (self, other))
        if ours != theirs:
            raise _core.InvalidArgument(
                f"copy_from: {other!r} has shape {other._array_shape(True)} with elements of shape {theirs[1]}, but "
                f"{self!r} has {self._array_shape(True)} and {ours[1]}"
            )
        if self._is_replayed() or context.in_operator or self._storage.sparse or other._storage.sparse:
            _copy_kernel.copy(self, other)
            return
        loses = other._on_host("copy_from").note_copy()
        flows = loses or (other._is_differentiable() and self._plane is Plane.primal)
        if flows and np.issubdtype(self.dtype._numpy, np.floating):
            _copy_kernel.copy(self, other)
        elif context.runtime.uses_cuda and self.dtype is other.dtype:
            elements.copy_from(other._on_host("copy_from"))
        elif context.runtime.uses_cuda and type(context.lender) is _external_arrays.Lender:
            # Only to a tape does a kernel's write differ from the host's.
            _copy_kernel.copy(self, other)
        else:
            elements.copy_in(np.ascontiguousarray(other._copy_out(), self.dtype._numpy))


class ScalarField(Field):
    """A field of scalars. From Python, an element is a number."""


class OfMatrices(Field):
    """What fields and arrays of vectors or matrices share."""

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
        component = _shapes.flat_index(self._storage.element_shape if len(indices) < 2 else (self.n, self.m), indices)
        if not isinstance(component, int | np.integer):
            raise TypeError("the indices of get_scalar_field must be known when the kernel compiles; use ti.static")
        if component not in self._scalar_fields:
            storage = cast(Storage, Component(self._storage, int(component)))
            self._scalar_fields[int(component)] = ScalarField(storage, self._plane)
        return self._scalar_fields[int(component)]


class MatrixField(OfMatrices):
    """A field of vectors or matrices. From Python, an element is a live view."""
