#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>
#include <vector>

#include "pullback/dtype.h"

namespace pullback {

/// One whole number per axis, the outermost axis first.
using Shape = std::vector<int64_t>;

/// A strided view, with up to 128 axes, of memory that the caller owns. Nothing is checked until an operator is
/// planned.
struct Tensor {
  /// A view of `const` memory is refused as an output.
  template <class T>
  Tensor(T* first, DType type, Shape lengths, Shape steps = {})
      : data(const_cast<std::remove_const_t<T>*>(first)),
        dtype(type),
        shape(std::move(lengths)),
        strides(std::move(steps)),
        read_only(std::is_const_v<T>) {}

  /// Takes the dtype from the pointer.
  template <class T>
  Tensor(T* first, Shape lengths, Shape steps = {})
      : Tensor(first, dtype_of<T>, std::move(lengths), std::move(steps)) {}

  /// A layout whose address comes later, through `Plan::bind`.
  Tensor(std::nullptr_t, DType type, Shape lengths, Shape steps = {})
      : Tensor(static_cast<void*>(nullptr), type, std::move(lengths), std::move(steps)) {}

  void* data;  ///< The element whose indices are all zero.
  DType dtype;
  Shape shape;
  Shape strides;  ///< In elements, of any sign. None at all means dense, in row-major order.
  bool read_only;
};

}  // namespace pullback
