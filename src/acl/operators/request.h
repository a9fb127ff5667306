// The two phases of an aclnn operator.
//
// An entry point declares its arguments, applies the limits that the NPU has and the C++ operator does not, and
// returns the C++ operator's plan. Shape rules stay in the plan, whose messages use the names declared here.
#pragma once

#include <initializer_list>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "acl/objects/objects.h"
#include "pullback/plan.h"
#include "pullback/tensor.h"

namespace pullback::acl {

/// The most axes that the operators' documents allow.
inline constexpr size_t kMaxAxes = 8;

/// A tensor argument that was given.
struct TensorArgument {
  std::string_view name;
  TensorObject tensor;

  int data_type() const { return tensor.layout.data_type; }
  const Shape& shape() const { return tensor.layout.shape; }
  bool is_empty() const;
  /// Lets it fill a field of the operator's arguments.
  operator Tensor() const;
};

/// Collects the arguments of a first phase.
///
/// Declare them all before checking any, because a null argument outranks every other fault. Declare tensors in the
/// order of the C++ operator's fields. `name` is the argument's in the aclnn prototype, and `field` the C++ one.
class Request {
 public:
  /// `call` is the name of the C function. Refuses an operator that the chip lacks.
  explicit Request(std::string_view call);

  TensorArgument input(const aclTensor* handle, std::string_view name, std::string_view field);
  TensorArgument output(const aclTensor* handle, std::string_view name, std::string_view field);
  std::optional<TensorArgument> optional_input(const aclTensor* handle, std::string_view name, std::string_view field);
  std::optional<TensorArgument> optional_output(const aclTensor* handle, std::string_view name, std::string_view field);
  /// An input that gives a shape and a dtype, and has no field.
  TensorArgument layout_input(const aclTensor* handle, std::string_view name);
  /// A tensor field that no tensor argument fills. Returns its place, for `fill_field`.
  size_t skip_field();
  /// Gives a skipped field one element, which the executor keeps.
  Tensor fill_field(size_t place, DType dtype, std::vector<std::byte> element);

  // Every other argument is declared too, so that a trace can repeat the call.
  /// A number or a flag.
  void attribute(Attribute::Value value, std::string_view name) { attributes_.push_back({name, std::move(value)}); }
  std::vector<int64_t> int_array(const aclIntArray* handle, std::string_view name);
  ScalarObject scalar(const aclScalar* handle, std::string_view name);

  /// Gives any other field its aclnn name.
  void spell(std::string_view name, std::string_view field) { spelling_.arguments.emplace_back(field, name); }

  /// Every tensor must have the format ND.
  void require_nd_format() const;
  /// Every tensor must have the same format, and one that does not reorder the elements.
  void require_one_plain_format() const;

  /// Upstream checks the index of an aclSet...Addr call for some operators only.
  void check_tensor_indices() { checks_indices_ = true; }

  // PULLBACK_CHECK assumes that an operator uses every element of its tensors and computes with them, unless told:
  void reads_part(const TensorArgument& input, Part part);
  /// The operator neither reads nor writes the tensor that was declared as `name`.
  void leaves_alone(std::string_view name);
  /// The operator does no arithmetic, so it cannot be the origin of a NaN.
  void only_copies() { only_copies_ = true; }

  const Spelling& spelling() const { return spelling_; }

  /// Ends the first phase.
  void finish(const Plan& plan, uint64_t* workspace_size, aclOpExecutor** executor);

 private:
  TensorArgument declare(const aclTensor* handle, std::string_view name, Role role);
  std::optional<TensorArgument> declare_optional(const aclTensor* handle, std::string_view name, Role role);

  std::string_view operator_name_;
  Spelling spelling_;
  std::vector<Slot> slots_;
  std::vector<Attribute> attributes_;
  bool checks_indices_ = false;
  bool only_copies_ = false;
};

void require_data_type(const TensorArgument& argument, std::span<const aclDataType> allowed);
/// Passes over the arguments that are absent.
void require_type_of(const TensorArgument& model, std::initializer_list<std::optional<TensorArgument>> arguments);
void require_rank(const TensorArgument& argument, size_t lowest, size_t highest);

/// The body of aclnnXxxGetWorkspaceSize. `make_plan` takes a `Request&`.
template <class MakePlan>
aclnnStatus first_phase(const char* name, uint64_t* workspace_size, aclOpExecutor** executor,
                        const MakePlan& make_plan) noexcept {
  return aclnn_call(name, [&] {
    require_pointer(Api::Aclnn, workspace_size, "workspaceSize");
    require_pointer(Api::Aclnn, static_cast<const void*>(executor), "executor");
    Request request(name);
    request.finish(make_plan(request), workspace_size, executor);
  });
}

/// The body of aclnnXxx.
aclnnStatus second_phase(const char* name, void* workspace, uint64_t workspace_size, aclOpExecutor* executor,
                         aclrtStream stream) noexcept;

}  // namespace pullback::acl

/// Defines aclnnXxx, which is the same for every operator.
#define PULLBACK_SECOND_PHASE(name)                                                                        \
  aclnnStatus name(void* workspace, uint64_t workspaceSize, aclOpExecutor* executor, aclrtStream stream) { \
    return pullback::acl::second_phase(#name, workspace, workspaceSize, executor, stream);                 \
  }
