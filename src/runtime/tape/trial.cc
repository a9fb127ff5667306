#include "runtime/tape/trial.h"

#include <algorithm>
#include <set>

#include "core/scope_exit.h"

namespace pullback::runtime {
namespace {

// A launch that copies one cell costs about as much as copying this many.
constexpr int64_t kCellsPerCopy = 512;

// Then another run may write other cells.
bool depends_on_order(const Runnable& runnable) {
  return !runnable.analysed().task.ordered && !runnable.analysed().task.axes.empty() &&
         std::ranges::any_of(runnable.analysed().accesses.all(), [](const compiler::Access& access) {
           return access.writes() && !access.instruction->results.empty();
         });
}

}  // namespace

std::optional<std::vector<Overwrite>> find_written_cells(Device& device, const Step& step, std::byte* locals) {
  const auto& task = std::get<TaskStep>(step.action);
  Runnable& plain = task.program->code().plain(task.task);
  if (depends_on_order(plain)) return std::nullopt;
  const std::span<Field* const> fields = task.program->fields();
  const std::span<const Box> boxes = plain.find_boxes(task.parameters, task.range);
  Snapshot small;
  std::vector<Watch> watches;
  for (size_t i = 0; i < boxes.size(); ++i) {
    const Footprint& footprint = plain.footprints()[i];
    Field& field = *fields[footprint.buffer];
    if (!footprint.writes) continue;
    if (field.is_external()) return std::nullopt;
    // A sum into one element passes no watch, and a stray no box.
    if (boxes[i].cells() <= kCellsPerCopy) small.save(field, boxes[i]);
    if (field.layout().rank() == 0) continue;
    auto watch = std::ranges::find(watches, footprint.buffer, &Watch::buffer);
    if (watch == watches.end()) watch = watches.insert(watch, {footprint.buffer});
    watch->boxes.push_back(boxes[i]);
  }
  {
    const ScopeExit undo([&] {
      for (const Watch& watch : watches) {
        if (watch.saved) watch.saved->swap(SavedCells::Direction::Back);
      }
      small.restore();
    });
    device.run(plain, {.fields = fields,
                       .parameters = task.parameters,
                       .locals = locals,
                       .range = task.range,
                       .deterministic = true,
                       .strays = task.strayed,
                       .muted = true,
                       .prompt = true,
                       .watches = watches});
    device.wait();
  }

  std::vector<Overwrite> found;
  for (const Overwrite& overwrite : step.overwrites) {
    if (!overwrite.on_demand) continue;
    const auto buffer = static_cast<int>(std::ranges::find(fields, overwrite.field) - fields.begin());
    const auto watch = std::ranges::find(watches, buffer, &Watch::buffer);
    if (watch == watches.end() || watch->saved->are_many()) return std::nullopt;
    std::set<Box> cells;
    watch->saved->for_each_box([&](const Box& box) {
      if (box.meets(overwrite.box)) cells.insert(box);
    });
    if (std::ssize(cells) * kCellsPerCopy > overwrite.box.cells()) return std::nullopt;
    for (const Box& box : cells) found.push_back({overwrite.field, box, overwrite.need});
  }
  return found;
}

}  // namespace pullback::runtime
