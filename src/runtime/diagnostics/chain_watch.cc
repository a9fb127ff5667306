#include "runtime/diagnostics/chain_watch.h"

#include <fmt/core.h>

#include <algorithm>

namespace pullback::runtime {

void ChainWatch::begin_launch() {
  any_launch_ = true;
  host_reads_.clear();
}

void ChainWatch::note_varied_write(const std::shared_ptr<Field>& field, const compiler::SourcePosition& position) {
  if (field->has_gradient()) {
    varied_.insert(field);
  } else if (is_float(field->type()) && !cuts_.contains(field)) {
    cuts_[field] = position.to_string();
    known_.clear();
  }
}

void ChainWatch::note_read(const std::shared_ptr<Field>& field, const std::string& reader) {
  const auto cut = cuts_.find(field);
  if (cut == cuts_.end() || cut->second.empty()) return;
  const std::string where = std::exchange(cut->second, {});
  warnings_.add(fmt::format("cut {} {}", field->name(), where),
                fmt::format("{0} is computed from fields with gradients and then read by {1}, but has no gradient "
                            "itself, so none flows through it. Create {0} with needs_grad=True if it should.\n{2}",
                            field->name(), reader, where));
}

void ChainWatch::note_custom_call(bool has_partner) {
  begin_launch();
  any_partner_ = any_partner_ || has_partner;
}

void ChainWatch::note_launch(const std::shared_ptr<Program>& launched) {
  begin_launch();
  if (known_.contains(launched)) return;
  known_.insert(launched);
  const Program& program = *launched;
  const compiler::Signature& signature = program.signature();
  for (const auto& [kind, buffer, position] : program.code().links()) {
    if (kind == KernelCode::Link::Kind::Read) {
      note_read(program.field(buffer), signature.name);
    } else if (kind == KernelCode::Link::Kind::VariedWrite) {
      note_varied_write(program.field(buffer), signature.positions[position]);
    } else {
      warnings_.add(fmt::format(
          "kernel {} returns a value that depends on fields with gradients. To its caller that is a plain number, so "
          "no gradient flows back through it; write it to a field if the loss depends on it.\n{}",
          signature.name, signature.positions[position].to_string()));
    }
  }
}

void ChainWatch::note_operation(const Operation& operation) {
  begin_launch();
  for (const std::shared_ptr<Field>& input : operation.inputs) note_read(input, operation.name);
  if (std::ranges::none_of(operation.inputs, &Field::has_gradient)) return;
  for (const std::shared_ptr<Field>& output : operation.outputs) note_varied_write(output, operation.position);
}

bool ChainWatch::is_host_update(const Field& field, int64_t cell, int component) {
  if (host_reads_.erase({&field, cell, component}) == 0 || !field.has_gradient()) return false;
  warnings_.add(fmt::format(
      "the host read an element of {} and then wrote it, inside a tape or forward mode. Arithmetic outside kernels has "
      "no gradient, so this is taken as adding a constant; anything else must be done in a kernel.",
      field.name()));
  return true;
}

}  // namespace pullback::runtime
