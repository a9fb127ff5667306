// NumPy arrays are read through `__array_struct__`, which needs no NumPy headers and, unlike DLPack and the buffer
// protocol, passes the dtypes of ml_dtypes.
#include "arrays.h"

#include <nanobind/ndarray.h>

#include <array>
#include <optional>
#include <string>
#include <utility>

#include "core/fail.h"

namespace pullback::python {
namespace {

/// NumPy's PyArrayInterface.
struct ArrayInterface {
  static constexpr int kNativeOrder = 0x200;
  static constexpr int kWritable = 0x400;

  int two;
  int rank;
  char kind;
  int element_size;
  int flags;
  Py_intptr_t* shape;
  Py_intptr_t* strides;
  void* data;
};

/// DLPack's DLManagedTensorVersioned. The older DLManagedTensor simply starts with the tensor.
struct VersionedTensor {
  static constexpr uint64_t kReadOnlyOrCopied = 3;

  uint32_t major;
  uint32_t minor;
  void* context;
  void* deleter;
  uint64_t flags;
  nb::dlpack::dltensor tensor;
};

struct Encoding {
  DType dtype;
  uint8_t dlpack_code;
  char numpy_kind;  ///< Zero for those that NumPy has only through ml_dtypes.
  int size;
  const char* numpy_name;
};

constexpr std::array<Encoding, 19> kEncodings{{
    {DType::Float32, 2, 'f', 4, "float32"},
    {DType::Float64, 2, 'f', 8, "float64"},
    {DType::Float16, 2, 'f', 2, "float16"},
    {DType::BFloat16, 4, 0, 2, "bfloat16"},
    {DType::Bool, 6, 'b', 1, "bool"},
    {DType::Int8, 0, 'i', 1, "int8"},
    {DType::Int16, 0, 'i', 2, "int16"},
    {DType::Int32, 0, 'i', 4, "int32"},
    {DType::Int64, 0, 'i', 8, "int64"},
    {DType::UInt8, 1, 'u', 1, "uint8"},
    {DType::UInt16, 1, 'u', 2, "uint16"},
    {DType::UInt32, 1, 'u', 4, "uint32"},
    {DType::UInt64, 1, 'u', 8, "uint64"},
    {DType::Complex32, 5, 0, 4, "complex32"},
    {DType::Complex64, 5, 'c', 8, "complex64"},
    {DType::Complex128, 5, 'c', 16, "complex128"},
    {DType::Float8E5M2, 12, 0, 1, "float8_e5m2"},
    {DType::Float8E4M3FN, 10, 0, 1, "float8_e4m3fn"},
    {DType::Float8E8M0, 14, 0, 1, "float8_e8m0fnu"},
}};

template <class Test>
const Encoding* find_encoding(const Test& test) {
  for (const Encoding& encoding : kEncodings) {
    if (test(encoding)) return &encoding;
  }
  return nullptr;
}

// Kept until the process ends, so no destructor runs after the interpreter has gone. Importing may release the GIL,
// which rules out a function-local static with an initialiser: a second thread would wait for it holding the GIL.
struct NumPy {
  nb::handle ndarray;
  nb::handle empty;
  nb::handle array;
  nb::handle array_struct;
  std::array<nb::handle, kEncodings.size()> dtypes;
} numpy;

void import_numpy() {
  if (numpy.ndarray.is_valid()) return;
  const nb::module_ module = nb::module_::import_("numpy");
  numpy.array_struct = PyUnicode_InternFromString("__array_struct__");
  numpy.empty = nb::getattr(module, "empty").release();
  numpy.array = nb::getattr(module, "array").release();
  numpy.ndarray = nb::getattr(module, "ndarray").release();
}

nb::handle numpy_dtype(DType dtype) {
  const Encoding* encoding = find_encoding([&](const Encoding& it) { return it.dtype == dtype; });
  nb::handle& known = numpy.dtypes[encoding - kEncodings.data()];
  if (!known.is_valid()) {
    if (encoding->numpy_kind == 0) nb::module_::import_("ml_dtypes");
    known = nb::module_::import_("numpy").attr("dtype")(encoding->numpy_name).release();
  }
  return known;
}

struct Names {
  std::string_view operator_name;
  std::string_view argument;

  [[noreturn]] void refuse(const std::string& reason) const { fail("{}: {} {}", operator_name, argument, reason); }
};

Borrowed borrow_numpy(nb::handle array, const Names& names) {
  if (!array.type().is(numpy.ndarray) && nb::hasattr(array, "mask")) {
    names.refuse("is a masked array but operators know no masks; pass what its filled() gives");
  }
  nb::object capsule = nb::getattr(array, numpy.array_struct);
  const auto* layout = static_cast<const ArrayInterface*>(PyCapsule_GetPointer(capsule.ptr(), nullptr));
  if (layout == nullptr) throw nb::python_error();
  const Encoding* encoding = find_encoding(
      [&](const Encoding& it) { return it.numpy_kind == layout->kind && it.size == layout->element_size; });
  if (encoding == nullptr) {
    const nb::str name(array.attr("dtype").attr("type").attr("__name__"));
    encoding = find_encoding([&](const Encoding& it) { return std::string_view(it.numpy_name) == name.c_str(); });
  }
  if (encoding == nullptr || (layout->flags & ArrayInterface::kNativeOrder) == 0) {
    names.refuse(fmt::format("has dtype {} but must hold numbers of a supported type, in this machine's byte order",
                             nb::str(nb::getattr(array, "dtype")).c_str()));
  }
  Tensor tensor(layout->data, encoding->dtype, Shape(layout->shape, layout->shape + layout->rank), Shape(layout->rank));
  for (int axis = 0; axis < layout->rank; ++axis) {
    tensor.strides[axis] = layout->strides[axis] / encoding->size;
    if (layout->strides[axis] % encoding->size != 0 && layout->shape[axis] > 1) {
      names.refuse(
          fmt::format("has a stride of {} bytes but it must be a multiple of the element size, {}; pass a copy",
                      layout->strides[axis], encoding->size));
    }
  }
  tensor.read_only = (layout->flags & ArrayInterface::kWritable) == 0;
  return {std::move(tensor), std::move(capsule)};
}

nb::object export_capsule(nb::handle array, const Names& names) {
  const nb::object method = nb::getattr(array, "__dlpack__", nb::none());
  if (method.is_none()) {
    throw nb::type_error(fmt::format("{}: {} is of type {} but must be a NumPy array or support DLPack",
                                     names.operator_name, names.argument, class_name(array))
                             .c_str());
  }
  // PyTorch exports the memory of a lazily negated tensor without its sign.
  if (const nb::object is_neg = nb::getattr(array, "is_neg", nb::none()); !is_neg.is_none() && nb::bool_(is_neg())) {
    names.refuse("is negated lazily but DLPack cannot say so; pass what its resolve_neg() gives");
  }
  try {
    try {
      return method(nb::arg("max_version") = nb::make_tuple(1, 1));
    } catch (const nb::python_error& error) {
      if (!error.matches(PyExc_TypeError)) throw;
      return method();
    }
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    names.refuse(fmt::format("cannot be shared through DLPack: {}", nb::str(error.value()).c_str()));
  }
}

// The capsule is not consumed, so dropping it releases the memory.
Borrowed borrow_dlpack(nb::handle array, const Names& names) {
  const bool is_capsule = PyCapsule_CheckExact(array.ptr());
  nb::object capsule = is_capsule ? nb::borrow(array) : export_capsule(array, names);
  const nb::dlpack::dltensor* source = nullptr;
  bool read_only = !is_capsule;  // An old exporter cannot say, and may be immutable.
  if (PyCapsule_IsValid(capsule.ptr(), "dltensor") != 0) {
    source = static_cast<const nb::dlpack::dltensor*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor"));
  } else if (PyCapsule_IsValid(capsule.ptr(), "dltensor_versioned") != 0) {
    const auto* it = static_cast<const VersionedTensor*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor_versioned"));
    if (it->major != 1) names.refuse(fmt::format("uses version {} of DLPack but must use version 1", it->major));
    source = &it->tensor;
    read_only = (it->flags & VersionedTensor::kReadOnlyOrCopied) != 0;
  } else {
    names.refuse("gives no DLPack capsule, or one that has been used");
  }
  if (source->device.device_type != nb::device::cpu::value) {
    names.refuse(fmt::format("is on DLPack device type {} but must be on the CPU", source->device.device_type));
  }
  const nb::dlpack::dtype type = source->dtype;
  const Encoding* encoding =
      find_encoding([&](const Encoding& it) { return it.dlpack_code == type.code && 8 * it.size == type.bits; });
  if (encoding == nullptr || type.lanes != 1) {
    names.refuse(
        fmt::format("has DLPack type code {} with {} bits and {} lanes but must hold numbers of a supported type",
                    type.code, type.bits, type.lanes));
  }
  Tensor tensor(static_cast<std::byte*>(source->data) + source->byte_offset, encoding->dtype,
                Shape(source->shape, source->shape + source->ndim));
  if (source->strides != nullptr) tensor.strides.assign(source->strides, source->strides + source->ndim);
  tensor.read_only = read_only;
  return {std::move(tensor), std::move(capsule)};
}

}  // namespace

Borrowed borrow(nb::handle array, std::string_view operator_name, std::string_view name) {
  import_numpy();
  const bool is_numpy = PyObject_TypeCheck(array.ptr(), reinterpret_cast<PyTypeObject*>(numpy.ndarray.ptr())) != 0;
  return (is_numpy ? borrow_numpy : borrow_dlpack)(array, {operator_name, name});
}

nb::object new_array(DType dtype, const Shape& shape, const Shape& strides) {
  import_numpy();
  if (strides.empty()) return numpy.empty(to_tuple(shape), numpy_dtype(dtype));
  return numpy.ndarray(to_tuple(shape), numpy_dtype(dtype), nb::none(), 0,
                       to_tuple(strides, static_cast<int64_t>(size_of(dtype))));
}

nb::object new_scalar(DType dtype, nb::handle number) {
  import_numpy();
  return numpy.array(number, numpy_dtype(dtype));
}

nb::object to_tuple(const Shape& numbers, int64_t factor) {
  nb::object tuple = nb::steal(PyTuple_New(std::ssize(numbers)));
  if (!tuple.is_valid()) throw nb::python_error();
  for (Py_ssize_t i = 0; i < std::ssize(numbers); ++i) {
    PyTuple_SET_ITEM(tuple.ptr(), i, nb::int_(numbers[i] * factor).release().ptr());
  }
  return tuple;
}

}  // namespace pullback::python
