#include "compiler/analysis/stencils.h"

#include <algorithm>
#include <map>
#include <tuple>

namespace pullback::compiler {
namespace {

constexpr int32_t kFurthestShift = 16;
// Bounds the code that one stencil's accesses make together, and the searches among them.
constexpr size_t kMaxAccesses = 512;

// Empty if `access` is too far from `first`.
std::optional<std::vector<int32_t>> shift_between(const Access& first, const Access& access) {
  std::vector<int32_t> shift;
  for (size_t axis = 0; axis < access.indices.size(); ++axis) {
    shift.push_back(static_cast<int32_t>(access.indices[axis].constant - first.indices[axis].constant));
    if (shift.back() < -kFurthestShift || shift.back() > kFurthestShift) return std::nullopt;
  }
  return shift;
}

bool is_movable(const Accesses& accesses, const Access& access) {
  if (access.writes() && !access.only_adds()) return false;
  return !accesses.any_rival(access, Within::Iteration, access.writes() ? kAllButAdditions : kWrites,
                             [&](const Access& other) { return accesses.may_alias(access, other); });
}

}  // namespace

Stencils::Stencils(const AnalysedTask& task) {
  using Terms = std::vector<std::map<int32_t, uint32_t>>;
  std::map<std::tuple<const Block*, int, Op, uint64_t, Sharing, Terms>, Stencil*> open;
  for (const Access& access : task.accesses.all()) {
    Terms terms;
    for (const Affine& index : access.indices) terms.push_back(index.terms);
    Stencil*& stencil = open[{access.block, access.place().array(), access.instruction->op,
                              access.instruction->immediate, task.sharing[access.number], std::move(terms)}];
    std::optional<std::vector<int32_t>> shift;
    if (stencil != nullptr && stencil->size < kMaxAccesses) shift = shift_between(stencil->first(), access);
    if (!shift) {
      stencil = &stencils_.emplace_back(Stencil{.reach = std::vector<Stencil::Reach>(access.indices.size())});
      shift.emplace(access.indices.size());
    }

    uint32_t offset = 0;
    std::array<int32_t, kMaxAxes> steps{};
    for (size_t axis = 0; axis < shift->size(); ++axis) {
      auto& [low, high] = stencil->reach[axis];
      low = std::min(low, (*shift)[axis]);
      high = std::max(high, (*shift)[axis]);
      if (const Length stride = task.buffer_of(access).stride(static_cast<int>(axis)); stride.is_constant()) {
        offset += static_cast<uint32_t>((*shift)[axis] * stride.value);
      } else {
        steps[axis] = (*shift)[axis];
      }
    }
    std::vector<Stencil::Point>& points = stencil->points;
    auto point = std::ranges::find_if(
        points, [&](const Stencil::Point& other) { return other.accesses.front()->indices == access.indices; });
    if (point == points.end()) point = points.insert(point, {.offset = static_cast<int32_t>(offset), .steps = steps});
    point->accesses.push_back(&access);
    homes_.push_back({stencil, static_cast<size_t>(point - points.begin())});
    stencil->last = &access;
    ++stencil->size;
    stencil->movable = stencil->movable && is_movable(task.accesses, access);
  }
}

}  // namespace pullback::compiler
