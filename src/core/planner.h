#pragma once

#include <cstddef>
#include <deque>
#include <functional>
#include <initializer_list>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/call.h"
#include "core/operand.h"
#include "pullback/plan.h"

namespace pullback {

/// One base address for each operand, by slot.
using Addresses = std::span<void* const>;

/// The work of a plan. The workspace starts on a cache line.
using Work = std::function<void(Addresses addresses, std::byte* workspace)>;

// A nested class would otherwise be exported with `Plan`.
struct __attribute__((visibility("hidden"))) Plan::State {
  std::string operator_name;
  std::deque<Operand> operands;
  size_t workspace_bytes = 0;
  Work work;  ///< Empty if there is nothing to write.

  /// Refuses misaligned and overlapping addresses, and passes over null ones.
  void check(Addresses addresses) const;
};

/// Builds a plan. An operator declares its tensors in the order of its arguments, inputs first, states its own rules,
/// and finishes with the work to do. The checks that all operators share happen here.
class Planner : public Call {
 public:
  Planner(std::string_view operator_name, const Spelling& spelling);

  const Operand& input(std::string_view field, const Tensor& tensor) { return declare(field, &tensor, false); }
  const Operand& output(std::string_view field, const Tensor& tensor) { return declare(field, &tensor, true); }
  const Operand& input(std::string_view field, const std::optional<Tensor>& tensor) {
    return declare(field, tensor ? &*tensor : nullptr, false);
  }
  const Operand& output(std::string_view field, const std::optional<Tensor>& tensor) {
    return declare(field, tensor ? &*tensor : nullptr, true);
  }

  // An absent operand passes each of these rules.
  void require_dtype(const Operand& operand, std::initializer_list<DType> allowed) const;
  void require_same_dtype(const Operand& operand, const Operand& model) const;
  /// `model` is the operand from which the expected shape follows.
  void require_shape(const Operand& operand, const Shape& expected, const Operand& model) const;
  /// The same dtype and shape.
  void require_like(const Operand& operand, const Operand& model) const;
  /// Refuses `operand` without `needed`.
  void require_with(const Operand& operand, const Operand& needed) const;

  /// The size of all the tensors together.
  int64_t total_bytes() const;

  /// If not, finish at once: the sizes of empty tensors are unbounded, and their products may overflow.
  bool has_work() const;

  Plan finish(Work work = {}, size_t workspace_bytes = 0);

 private:
  const Operand& declare(std::string_view field, const Tensor* tensor, bool is_output);
  void measure(const Tensor& tensor, Operand& operand) const;

  std::shared_ptr<Plan::State> state_;
  std::vector<void*> addresses_;
};

}  // namespace pullback
