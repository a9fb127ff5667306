#include "runtime/diagnostics/chain_watch.h"

#include <fmt/core.h>

#include <algorithm>

#include "runtime/tape/seeds.h"

namespace pullback::runtime {

void ChainWatch::note_varied_write(const std::shared_ptr<Field>& field, const compiler::SourcePosition& position) {
  if (field->has_gradient()) {
    chains_->varied.insert(field);
  } else if (is_float(field->type()) && !chains_->cuts.contains(field)) {
    chains_->cuts[field] = position.to_string();
    chains_->known.clear();
  }
}

void ChainWatch::note_read(const std::shared_ptr<Field>& field, const std::string& reader) {
  const auto cut = chains_->cuts.find(field);
  if (cut == chains_->cuts.end() || cut->second.empty()) return;
  const std::string where = std::exchange(cut->second, {});
  session_.warnings().add(
      fmt::format("cut {} {}", field->name(), where),
      fmt::format("{0} is computed from fields with gradients and then read by {1}, but has no gradient "
                  "itself, so none flows through it. Create {0} with needs_grad=True if it should.\n{2}",
                  field->name(), reader, where));
}

void ChainWatch::on_call(const CustomCall& call) {
  if (chains_ && call.partner) chains_->any_partner = true;
}

void ChainWatch::on_differentiate(const std::shared_ptr<Program>& launched) {
  if (chains_->known.contains(launched)) return;
  chains_->known.insert(launched);
  const Program& program = *launched;
  const compiler::Signature& signature = program.signature();
  for (const auto& [kind, buffer, position] : program.code().links()) {
    if (kind == KernelCode::Link::Kind::Read) {
      note_read(program.field(buffer), signature.name);
    } else if (kind == KernelCode::Link::Kind::VariedWrite) {
      note_varied_write(program.field(buffer), signature.positions[position]);
    } else {
      session_.warnings().add(fmt::format(
          "kernel {} returns a value that depends on fields with gradients. To its caller that is a plain number, so "
          "no gradient flows back through it; write it to a field if the loss depends on it.\n{}",
          signature.name, signature.positions[position].to_string()));
    }
  }
}

void ChainWatch::on_operation(const Operation& operation) {
  if (!chains_) return;
  for (const std::shared_ptr<Field>& input : operation.inputs) note_read(input, operation.name);
  if (std::ranges::none_of(operation.inputs, &Field::has_gradient)) return;
  for (const std::shared_ptr<Field>& output : operation.outputs) note_varied_write(output, operation.position);
}

void ChainWatch::on_backward(const Tape& tape) {
  if (chains_->any_partner || chains_->varied.contains(tape.loss()) ||
      std::ranges::any_of(session_.live_fields(), has_seed) || std::ranges::any_of(tape.fields(), has_seed))
    return;
  session_.warnings().add(fmt::format(
      "nothing on the tape computed {} from a field with a gradient, so the backward pass has no gradient to carry "
      "and all are zero. Compute the loss in a kernel inside the tape, and create its inputs with needs_grad=True.",
      tape.loss()->name()));
}

}  // namespace pullback::runtime
