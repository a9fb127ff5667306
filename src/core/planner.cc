#include "core/planner.h"

#include <algorithm>
#include <utility>

#include "core/overlap.h"

namespace pullback {
namespace {

bool multiply_within_bounds(int64_t first, int64_t second, int64_t& product) {
  return !__builtin_mul_overflow(first, second, &product) && product >= -kMaxTensorBytes && product <= kMaxTensorBytes;
}

}  // namespace

Planner::Planner(std::string_view operator_name, const Spelling& spelling)
    : Call(operator_name, spelling), state_(std::make_shared<Plan::State>()) {
  state_->operator_name = this->operator_name();
}

const Operand& Planner::declare(std::string_view field, const Tensor* tensor, bool is_output) {
  Operand& operand = state_->operands.emplace_back();
  operand.name = spell(field);
  operand.slot = addresses_.size();
  operand.is_output = is_output;
  operand.is_given = tensor != nullptr;
  addresses_.push_back(tensor != nullptr ? tensor->data : nullptr);
  if (tensor == nullptr) return operand;

  if (is_output && tensor->read_only) refuse("{} is read-only but an output must be writable", operand.name);
  measure(*tensor, operand);
  if (is_output && operand.elements > 0) {
    if (const Overlap found = self_overlap(operand); found != Overlap::No) {
      refuse("{} has shape {} and strides {}, so its elements {}; each element of an output needs memory of its own",
             operand.name, tensor->shape, tensor->strides, found == Overlap::Yes ? "overlap" : "may overlap");
    }
  }
  return operand;
}

void Planner::measure(const Tensor& tensor, Operand& operand) const {
  try {
    operand.element_size = static_cast<int64_t>(size_of(tensor.dtype));
  } catch (const InvalidArgument& error) {
    refuse("{}'s {}", operand.name, error.what());
  }
  require_lengths(operand.name, tensor.shape);
  if (!tensor.strides.empty() && tensor.strides.size() != tensor.shape.size()) {
    refuse("{} has shape {} and strides {} but needs one stride for each axis", operand.name, tensor.shape,
           tensor.strides);
  }
  operand.dtype = tensor.dtype;
  operand.shape = tensor.shape;
  operand.strides.assign(operand.rank(), 0);
  if (std::ranges::count(tensor.shape, 0) > 0) return;

  int64_t bytes = operand.element_size;
  operand.highest = operand.element_size - 1;
  for (size_t axis = operand.rank(); axis-- > 0;) {
    const int64_t length = tensor.shape[axis];
    if (length == 1) continue;
    int64_t& stride = operand.strides[axis] = bytes;
    if (!multiply_within_bounds(bytes, length, bytes)) {
      refuse("{} has shape {}, which is more than the 2^48 bytes that a tensor may hold", operand.name, tensor.shape);
    }
    int64_t reach = 0;
    const bool fits =
        (tensor.strides.empty() || multiply_within_bounds(tensor.strides[axis], operand.element_size, stride)) &&
        multiply_within_bounds(stride, length - 1, reach);
    if (fits) (reach < 0 ? operand.lowest : operand.highest) += reach;
    if (!fits || operand.highest - operand.lowest >= kMaxTensorBytes) {
      refuse("{} has shape {} and strides {}, which reach across more than the 2^48 bytes that a tensor may span",
             operand.name, tensor.shape, tensor.strides);
    }
  }
  operand.elements = bytes / operand.element_size;
}

void Planner::require_dtype(const Operand& operand, std::initializer_list<DType> allowed) const {
  if (!operand || std::ranges::count(allowed, operand.dtype) > 0) return;
  std::string names;
  for (const DType& dtype : allowed) {
    if (!names.empty()) names += &dtype + 1 == allowed.end() ? " or " : ", ";
    names += name_of(dtype);
  }
  refuse("{} has dtype {} but must be {}", operand.name, name_of(operand.dtype), names);
}

void Planner::require_same_dtype(const Operand& operand, const Operand& model) const {
  if (!operand || !model || operand.dtype == model.dtype) return;
  refuse("{} has dtype {} but must be {}, like {}", operand.name, name_of(operand.dtype), name_of(model.dtype),
         model.name);
}

void Planner::require_shape(const Operand& operand, const Shape& expected, const Operand& model) const {
  if (!operand || !model || operand.shape == expected) return;
  if (expected == model.shape) {
    refuse("{} has shape {} but must be {}, like {}", operand.name, operand.shape, expected, model.name);
  }
  refuse("{} has shape {} but must be {}, since {} has shape {}", operand.name, operand.shape, expected, model.name,
         model.shape);
}

void Planner::require_like(const Operand& operand, const Operand& model) const {
  require_same_dtype(operand, model);
  require_shape(operand, model.shape, model);
}

void Planner::require_with(const Operand& operand, const Operand& needed) const {
  if (!operand || needed) return;
  const bool is_gradient = operand.is_output && !needed.is_output;
  refuse("{} is {}, so {} must be given too", operand.name, is_gradient ? "wanted" : "given", needed.name);
}

int64_t Planner::total_bytes() const {
  int64_t bytes = 0;
  for (const Operand& operand : state_->operands) bytes += operand.bytes();
  return bytes;
}

bool Planner::has_work() const {
  return std::ranges::any_of(state_->operands, [](const Operand& it) { return it.is_output && it.elements > 0; });
}

Plan Planner::finish(Work work, size_t workspace_bytes) {
  state_->check(addresses_);
  state_->work = std::move(work);
  state_->workspace_bytes = workspace_bytes;
  return {std::move(state_), std::move(addresses_)};
}

}  // namespace pullback
