#include "runtime/tape/seeds.h"

#include <fmt/format.h>

#include "runtime/programs/coverage.h"

namespace pullback::runtime {

bool has_seed(const std::shared_ptr<Field>& field) {
  bool found = false;
  for (const Box& box : field->gradient_state.seeds) {
    for_each_stretch(*field, Plane::Gradient, box, -1,
                     [&](const std::byte* address, int64_t bytes) { found = found || !is_zero(address, bytes); });
  }
  return found;
}

void note_doubtful_seeds(const Program& program, const Runnable& runnable, std::span<const Box> boxes) {
  const compiler::AnalysedTask& task = runnable.analysed();
  for (const compiler::Access& access : task.accesses.all()) {
    if (!access.writes() || access.place().plane != Plane::Gradient) continue;
    Field::GradientState& state = program.fields()[access.place().buffer]->gradient_state;
    const Box& box = boxes[runnable.footprint_of(access.number)];
    if (!state.doubt.empty() || !state.computed.meets(box) || Coverage(access, task.task).fills(box)) continue;
    state.doubt = fmt::format(
        "kernel {} seeds {}.grad under a branch or at an index that comes from data, so the gradients that an earlier "
        "pass left there count as seeds too. Clear them before seeding.\n{}",
        task.signature.name, task.buffer_of(access).name,
        task.signature.positions[access.instruction->position].to_string());
  }
}

EarlierGradients::EarlierGradients(const std::set<std::shared_ptr<Field>>& fields, const Field& loss) {
  for (const std::shared_ptr<Field>& field : fields) {
    if (field.get() != &loss && !field->gradient_state.computed.empty())
      planes_.emplace_back(field, Memory(field->plane_bytes()));
  }
  for (auto& entry : planes_) {
    Field& field = *entry.first;
    if (field.is_external()) {
      drain_into(field.type(), field.data(Plane::Gradient), entry.second.data(), field.layout().elements());
    } else {
      std::swap(field.memory(Plane::Gradient), entry.second);
    }
    for (const Box& box : field.gradient_state.seeds) {
      for_each_stretch(field, Plane::Gradient, box, -1, [&](std::byte* address, int64_t bytes) {
        drain_into(field.type(), entry.second.data() + (address - field.data(Plane::Gradient)), address,
                   bytes / size_of(field.type()));
      });
    }
  }
}

EarlierGradients::~EarlierGradients() {
  for (const auto& [field, plane] : planes_) {
    drain_into(field->type(), plane.data(), field->data(Plane::Gradient), field->layout().elements());
  }
}

}  // namespace pullback::runtime
