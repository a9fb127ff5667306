// What the aclnn handles stand for.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <variant>
#include <vector>

#include "acl/runtime/handles.h"
#include "acl/runtime/status.h"
#include "aclnn/acl_meta.h"
#include "pullback/plan.h"
#include "pullback/tensor.h"

namespace pullback::acl {

/// Holds whatever the caller gave. Nothing is checked until an operator sees it.
struct TensorObject {
  static constexpr HandleKind kKind = HandleKind::Tensor;

  struct Layout {
    int data_type;
    int format;
    Shape shape;
    Shape strides;
    Shape storage_shape;
    bool operator==(const Layout&) const = default;
  };

  Layout layout;
  void* storage;
  int64_t offset;
};

struct ScalarObject {
  static constexpr HandleKind kKind = HandleKind::Scalar;

  int data_type;
  std::vector<std::byte> bytes;
};

template <HandleKind kSequenceKind, class Element>
struct Sequence {
  static constexpr HandleKind kKind = kSequenceKind;

  std::vector<Element> values;
};

using IntArray = Sequence<HandleKind::IntArray, int64_t>;
using FloatArray = Sequence<HandleKind::FloatArray, float>;
using BoolArray = Sequence<HandleKind::BoolArray, bool>;
using TensorList = Sequence<HandleKind::TensorList, const aclTensor*>;
using ScalarList = Sequence<HandleKind::ScalarList, const aclScalar*>;

enum class Role {
  Input,
  Output,
  LayoutOnly,  ///< An input whose data is never used. The plan does not know of it.
};

/// Some elements of a tensor. Offset and strides count elements, from the one whose indices are all zero.
struct Part {
  int64_t offset;
  Shape shape;
  Shape strides;
};

/// A tensor argument of an operator, as the first phase saw it.
struct Slot {
  std::string_view name;
  Role role;
  const aclTensor* handle;  ///< Null if the argument was left out.
  TensorObject tensor;
  std::vector<std::byte> constant = {};  ///< The element of a field that is filled from a scalar.
  std::optional<Part> part = {};         ///< What the operator uses of it, if not all.
};

/// An argument of an operator that is not a tensor.
struct Attribute {
  using Value = std::variant<int64_t, double, bool, std::vector<int64_t>, ScalarObject>;

  std::string_view name;
  Value value;
};

/// What the first phase hands to the second. The name, the slots and the attributes describe the call in full.
struct Executor {
  static constexpr HandleKind kKind = HandleKind::Executor;

  std::string_view operator_name;
  std::vector<Slot> slots;
  std::vector<Attribute> attributes;
  Plan plan;
  bool checks_indices;  ///< Whether the aclSet...Addr calls look at their index.
  bool only_copies;
  bool repeatable = false;
};

/// The body of a create call: the handle of what `make` returns, or null on failure.
template <class Handle, class Make>
Handle* create_call(const char* call, const Make& make) noexcept {
  void* handle = nullptr;
  aclnn_call(call, [&] { handle = add_handle(std::make_shared<decltype(make())>(make())); });
  return static_cast<Handle*>(handle);
}

/// The body of a destroy call.
template <class Object>
aclnnStatus destroy_call(const char* call, const void* handle, std::string_view name) noexcept {
  return handle == nullptr ? OK : aclnn_call(call, [&] { take<Object>(handle, name); });
}

/// The body of a getter: stores `read(object)` in `*result`.
template <class Object, class Result, class Read>
aclnnStatus get_call(const char* call, const void* handle, std::string_view name, Result* result,
                     std::string_view result_name, const Read& read) noexcept {
  return aclnn_call(call, [&] {
    require_pointer(Api::Aclnn, static_cast<const void*>(result), result_name);
    *result = static_cast<Result>(read(*find<Object>(handle, name)));
  });
}

}  // namespace pullback::acl
