#include "runtime/diagnostics/journal.h"

#include <algorithm>

#include "core/scope_exit.h"

namespace pullback::runtime {

Journal::Journal(Runtime& runtime)
    : runtime_(runtime), draws_(runtime.repetition().draws), fields_(runtime.live_fields()) {
  for (const std::shared_ptr<Field>& field : fields_) initial_.save(*field, Plane::Primal, Box::whole(field->layout()));
}

void Journal::add_launch(const std::shared_ptr<Program>& program, std::span<const Scalar> arguments) {
  Snapshot borrowed;
  for (int buffer = 0; buffer < std::ssize(program->fields()); ++buffer) {
    const std::shared_ptr<Field>& field = program->field(buffer);
    if (!field) continue;
    if (std::ranges::count(fields_, field) == 0) {
      fields_.push_back(field);
      initial_.save(*field, Plane::Primal, Box::whole(field->layout()));
    }
    // Memory with a gradient carries what earlier launches worked out.
    if (field->is_external() && !field->has_gradient())
      borrowed.save(*field, Plane::Primal, Box::whole(field->layout()));
  }
  add([this, program, borrowed = std::move(borrowed), values = std::vector(arguments.begin(), arguments.end())] {
    borrowed.restore();
    runtime_.launch(program, values);
  });
}

void Journal::check(const std::shared_ptr<Field>& loss, const GradcheckOptions& options) {
  Snapshot present;
  present.save_cells_of(initial_);
  Runtime::Repetition repetition = runtime_.repetition();
  const ScopeExit put_back([&, last = repetition] {
    present.restore();
    runtime_.set_repetition(last);
  });
  initial_.restore();
  repetition.draws = draws_;
  runtime_.set_repetition(repetition);
  const auto repeat = [&] {
    for (const std::function<void()>& entry : entries_) entry();
  };
  gradcheck(runtime_, repeat, loss, options);
}

}  // namespace pullback::runtime
