#pragma once

#include <map>
#include <set>
#include <span>

#include "dsl/state.h"

namespace pullback::kernels::detail {

/// A kernel's arrays are its first buffers.
struct ArrayParameter {
  std::string name;
  Parameter declared;
  int first_setting;            ///< Those hold its lengths.
  std::set<Plane> derivatives;  ///< Those that the kernel names.
};

/// The buffers that a function which is differentiated touches, and whether it writes each.
using Touches = std::map<int, bool>;

/// A kernel that is not bound to all its fields yet. One code serves all shapes, but it depends on which arrays have a
/// gradient and on which are one field, so it is compiled for each such *pattern* that comes.
class ArrayKernel {
 public:
  /// `captured` has a field for each buffer after the arrays that is not a local.
  ArrayKernel(compiler::Kernel kernel, std::vector<ArrayParameter> arrays,
              std::vector<std::shared_ptr<runtime::Field>> captured, std::vector<Touches> functions);

  const std::string& name() const { return kernel_.signature.name; }
  std::span<const ArrayParameter> arrays() const { return arrays_; }
  /// `given` has a field for each array.
  std::shared_ptr<runtime::Program> bind(runtime::Session& session, std::span<const AnyField> given);

 private:
  struct Use {
    int buffer;  ///< The array's own, unless its field already has one.
    Plane plane;
    bool has_gradient;

    auto operator<=>(const Use&) const = default;
  };
  using Pattern = std::vector<Use>;
  using Fields = std::vector<std::shared_ptr<runtime::Field>>;

  void check(const ArrayParameter& array, const FieldState& given) const;
  void check(const Pattern& pattern) const;
  compiler::Kernel specialise(const Pattern& pattern, const Fields& fields) const;

  compiler::Kernel kernel_;
  std::vector<ArrayParameter> arrays_;
  Fields fields_;  ///< By buffer; null for an array or a local.
  std::vector<Touches> functions_;
  std::map<Pattern, std::shared_ptr<runtime::KernelCode>> codes_;
};

}  // namespace pullback::kernels::detail
