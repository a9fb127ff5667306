#include "runtime/tape/seeds.h"

#include <fmt/format.h>

#include <algorithm>

#include "runtime/programs/coverage.h"

namespace pullback::runtime {

bool has_seed(const std::shared_ptr<Field>& field) {
  return std::ranges::any_of(field->gradient_state.seeds,
                             [&](const Box& box) { return field->space().differs(field->gradient().region(box), {}); });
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
      planes_.emplace_back(field, field->allocate_alike(MemorySpace::Contents::Zeros));
  }
  for (auto& [field, earlier] : planes_) {
    Field& gradient = field->gradient();
    const Box whole = Box::whole(field->layout());
    if (field->is_external()) {
      field->space().apply(BulkOp::Drain, field->region_in(earlier, whole), Counterpart::alike(gradient.region(whole)));
    } else {
      std::swap(gradient.memory(), earlier);
    }
    for (const Box& box : field->gradient_state.seeds)
      field->space().apply(BulkOp::Drain, gradient.region(box), Counterpart::alike(field->region_in(earlier, box)));
  }
}

EarlierGradients::~EarlierGradients() {
  for (const auto& [field, earlier] : planes_)
    field->space().apply(BulkOp::Drain, field->gradient().whole(), {.start = earlier.data()});
}

}  // namespace pullback::runtime
