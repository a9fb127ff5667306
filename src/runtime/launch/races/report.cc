#include "runtime/launch/races/report.h"

#include <fmt/ranges.h>

#include "core/fail.h"

namespace pullback::runtime {
namespace {

using compiler::Op;

std::string describe_element(const Field* field, compiler::Place place, std::span<const int32_t> element) {
  if (field == nullptr) return "a local that is declared outside the loop";
  std::vector<int64_t> written;
  for (const compiler::Layout::Axis& axis : field->layout().axes())
    written.push_back(int64_t{element[written.size()]} + axis.first);
  return fmt::format("{}{}[{}]{}", field->name(), place.plane == Plane::Gradient ? ".grad" : "",
                     written.empty() ? "None" : fmt::format("{}", fmt::join(written, ", ")),
                     field->layout().components() > 1 ? fmt::format(", component {}", place.component) : "");
}

std::string describe_touch(const compiler::Signature& signature, const compiler::Instruction& access,
                           const Range& range, int64_t iteration) {
  std::vector<int64_t> indices(range.rank);
  for (size_t axis = indices.size(); axis-- > 0;) {
    const int64_t extent = int64_t{range.axes[axis].end} - range.axes[axis].begin;
    indices[axis] = range.axes[axis].begin + iteration % extent;
    iteration /= extent;
  }
  const std::string verb = access.op == Op::Load ? "reads it"
                           : access.op == Op::Store
                               ? "writes it"
                               : fmt::format("applies an atomic {} to it", info(access.combine).name);
  return fmt::format("Iteration ({}) {}:\n{}", fmt::join(indices, ", "), verb,
                     signature.positions[access.position].to_string());
}

}  // namespace

void report_race(const compiler::Signature& signature, const compiler::Accesses& accesses, const Launch& launch,
                 const Race& race) {
  const auto describe = [&](Race::Touch touch) {
    return describe_touch(signature, *accesses.all()[touch.access].instruction, launch.range, touch.iteration);
  };
  const compiler::Place place = accesses.all()[race.earlier.access].place();
  fail<DataRace>(
      "in kernel {}, two iterations of a parallel loop race for {}. Give each its own element, use += alone, or make "
      "the loop serial.\n{}\n{}",
      signature.name, describe_element(launch.fields[place.buffer], place, race.element), describe(race.earlier),
      describe(race.later));
}

}  // namespace pullback::runtime
