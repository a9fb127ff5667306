#include "acl/operators/request.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "acl/operators/view.h"
#include "acl/runtime/chip.h"
#include "acl/runtime/data_types.h"
#include "acl/runtime/heap.h"

namespace pullback::acl {

bool TensorArgument::is_empty() const { return acl::is_empty(tensor); }

TensorArgument::operator Tensor() const {
  const TensorObject::Layout& layout = tensor.layout;
  const std::optional<DType> dtype = facts_of(layout.data_type).dtype;
  if (!dtype) fail("{} has dtype {}, which no operator takes", name, data_type_name(layout.data_type));
  return {first_element(tensor), *dtype, layout.shape, layout.strides};
}

Request::Request(std::string_view call) : operator_name_(call.substr(0, call.rfind("GetWorkspaceSize"))) {
  require_on_chip(operator_name_);
}

TensorArgument Request::declare(const aclTensor* handle, std::string_view name, Role role) {
  slots_.push_back({name, role, handle, *find<TensorObject>(handle, name)});
  return {name, slots_.back().tensor};
}

std::optional<TensorArgument> Request::declare_optional(const aclTensor* handle, std::string_view name, Role role) {
  if (handle != nullptr) return declare(handle, name, role);
  slots_.push_back({name, role});
  return std::nullopt;
}

TensorArgument Request::input(const aclTensor* handle, std::string_view name, std::string_view field) {
  spell(name, field);
  return declare(handle, name, Role::Input);
}

TensorArgument Request::output(const aclTensor* handle, std::string_view name, std::string_view field) {
  spell(name, field);
  return declare(handle, name, Role::Output);
}

std::optional<TensorArgument> Request::optional_input(const aclTensor* handle, std::string_view name,
                                                      std::string_view field) {
  spell(name, field);
  return declare_optional(handle, name, Role::Input);
}

std::optional<TensorArgument> Request::optional_output(const aclTensor* handle, std::string_view name,
                                                       std::string_view field) {
  spell(name, field);
  return declare_optional(handle, name, Role::Output);
}

TensorArgument Request::layout_input(const aclTensor* handle, std::string_view name) {
  return declare(handle, name, Role::LayoutOnly);
}

size_t Request::skip_field() {
  declare_optional(nullptr, {}, Role::Input);
  return slots_.size() - 1;
}

Tensor Request::fill_field(size_t place, DType dtype, std::vector<std::byte> element) {
  slots_[place].constant = std::move(element);
  return {nullptr, dtype, {}};
}

std::vector<int64_t> Request::int_array(const aclIntArray* handle, std::string_view name) {
  const auto array = find<IntArray>(handle, name);
  attribute(array->values, name);
  return array->values;
}

ScalarObject Request::scalar(const aclScalar* handle, std::string_view name) {
  const auto object = find<ScalarObject>(handle, name);
  attribute(*object, name);
  return *object;
}

void Request::require_nd_format() const {
  for (const Slot& slot : slots_) {
    if (slot.handle == nullptr || slot.tensor.layout.format == ACL_FORMAT_ND) continue;
    fail("{} has format {} but must have ACL_FORMAT_ND", slot.name, slot.tensor.layout.format);
  }
}

void Request::require_one_plain_format() const {
  constexpr std::array kPlain = {ACL_FORMAT_ND,   ACL_FORMAT_NC,   ACL_FORMAT_NCL,   ACL_FORMAT_NCHW,
                                 ACL_FORMAT_NHWC, ACL_FORMAT_HWCN, ACL_FORMAT_NCDHW, ACL_FORMAT_NDHWC};
  const Slot& first = slots_.front();
  const int format = first.tensor.layout.format;
  if (std::ranges::count(kPlain, format) == 0) {
    fail("{} has format {} but must have a plain one, such as ACL_FORMAT_ND", first.name, format);
  }
  for (const Slot& slot : slots_) {
    if (slot.handle == nullptr || slot.tensor.layout.format == format) continue;
    fail("{} has format {} but {} has format {}", slot.name, slot.tensor.layout.format, first.name, format);
  }
}

void Request::reads_part(const TensorArgument& input, Part part) {
  std::ranges::find(slots_, input.name, &Slot::name)->part = std::move(part);
}

void Request::leaves_alone(std::string_view name) {
  std::ranges::find(slots_, name, &Slot::name)->part = Part{0, {0}, {0}};
}

void Request::finish(const Plan& plan, uint64_t* workspace_size, aclOpExecutor** executor) {
  for (const Slot& slot : slots_) {
    if (slot.handle == nullptr || slot.role == Role::LayoutOnly || is_empty(slot.tensor)) continue;
    if (slot.role == Role::Input) require_within_storage_shape(slot.tensor, slot.name);
    // Any other address may be a placeholder until the launch.
    if (const auto block = find_allocation(slot.tensor.storage)) require_within_block(slot.tensor, *block, slot.name);
  }
  *executor = static_cast<aclOpExecutor*>(add_handle(std::make_shared<Executor>(
      Executor{operator_name_, std::move(slots_), std::move(attributes_), plan, checks_indices_, only_copies_})));
  *workspace_size = plan.workspace_size();
}

void require_data_type(const TensorArgument& argument, std::span<const aclDataType> allowed) {
  const int type = argument.data_type();
  if (std::ranges::count(allowed, type) != 0) return;
  std::vector<std::string> names(allowed.size());
  std::ranges::transform(allowed, names.begin(), data_type_name);
  fail("{} has dtype {} but must have one of {}", argument.name, data_type_name(type), fmt::join(names, ", "));
}

void require_type_of(const TensorArgument& model, std::initializer_list<std::optional<TensorArgument>> arguments) {
  for (const auto& argument : arguments) {
    if (!argument || argument->data_type() == model.data_type()) continue;
    fail("{} has dtype {} but must have {}, like {}", argument->name, data_type_name(argument->data_type()),
         data_type_name(model.data_type()), model.name);
  }
}

void require_rank(const TensorArgument& argument, size_t lowest, size_t highest) {
  const size_t rank = argument.shape().size();
  if (rank >= lowest && rank <= highest) return;
  const std::string wanted = lowest == highest ? std::to_string(lowest) : fmt::format("{} to {}", lowest, highest);
  fail("{} has shape {} but must have rank {}", argument.name, argument.shape(), wanted);
}

}  // namespace pullback::acl
