#include "runtime/diagnostics/chain_watch.h"

#include <fmt/core.h>

#include <algorithm>

#include "runtime/tape/seeds.h"

namespace pullback::runtime {

void ChainWatch::on_open() {
  any_partner_ = false;
  varied_.clear();
}

void ChainWatch::on_differentiate(const std::shared_ptr<Program>& program) {
  for (const int buffer : program->code().varied_buffers()) note_varied(*program->fields()[buffer]);
}

void ChainWatch::on_operation(const Operation& operation) {
  if (std::ranges::none_of(operation.inputs, &Field::has_gradient)) return;
  for (const std::shared_ptr<Field>& output : operation.outputs) note_varied(*output);
}

void ChainWatch::on_write(const HostWrite& write) {
  if (write.number) note_varied(*write.field);
}

// Only a field of one number can be a loss.
void ChainWatch::note_varied(const Field& field) {
  if (field.layout().cells() == 1) varied_.insert(&field);
}

void ChainWatch::on_backward(const Tape& tape) {
  const Field& loss = *tape.loss();
  if (any_partner_ || varied_.contains(&loss) || session_.cuts().find(loss, Plane::Primal, Box::whole(loss.layout())) ||
      std::ranges::any_of(session_.live_fields(), has_seed) || std::ranges::any_of(tape.fields(), has_seed))
    return;
  session_.warnings().add(fmt::format(
      "nothing on the tape computed {} from a field with a gradient, so the backward pass has no gradient to carry "
      "and all are zero. Compute the loss in a kernel inside the tape, and create its inputs with needs_grad=True.",
      tape.loss()->name()));
}

}  // namespace pullback::runtime
