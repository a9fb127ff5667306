#include "compiler/analysis/flat.h"

#include <algorithm>

namespace pullback::compiler {

std::optional<FlatCell> find_flat_cell(const Task& task, const Buffer& buffer, const Access& access) {
  FlatCell cell;
  for (int axis = 0; axis < buffer.layout.rank(); ++axis) {
    if (!buffer.stride(axis).is_constant()) return std::nullopt;
    cell.rest.add(access.indices[axis], buffer.stride(axis).value);
  }
  uint32_t iterations_per_step = 1;
  for (size_t axis = task.axes.size(); axis-- > 0;) {
    const auto [begin, end] = task.axes[axis];
    if (begin.kind != Bound::Kind::Constant || (axis != 0 && end.kind != Bound::Kind::Constant)) return std::nullopt;
    const auto term = cell.rest.terms.extract(task.body.arguments[axis].id);
    const uint32_t factor = term ? term.mapped() : 0;
    if (axis + 1 == task.axes.size()) cell.step = factor;
    if (factor != cell.step * iterations_per_step) return std::nullopt;
    cell.rest.constant += factor * static_cast<uint32_t>(begin.value);
    iterations_per_step *= static_cast<uint32_t>(end.value) - static_cast<uint32_t>(begin.value);
  }
  return cell;
}

bool keeps_regular_across_rows(const Signature& signature, const Task& task) {
  const Accesses accesses(task);
  return std::ranges::all_of(accesses.all(), [&](const Access& access) {
    return find_flat_cell(task, signature.buffers[access.place().buffer], access).has_value();
  });
}

}  // namespace pullback::compiler
