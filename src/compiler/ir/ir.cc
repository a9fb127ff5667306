#include "compiler/ir/ir.h"

#include <fmt/core.h>

#include <iterator>

namespace pullback::compiler {

void Block::insert(size_t at, Block other) {
  instructions.insert(instructions.begin() + static_cast<std::ptrdiff_t>(at),
                      std::make_move_iterator(other.instructions.begin()),
                      std::make_move_iterator(other.instructions.end()));
}

std::string SourcePosition::to_string() const {
  if (file.empty()) return "  (no source position)";
  return fmt::format("  File \"{}\", line {}{}{}", file, line, text.empty() ? "" : "\n    ", text);
}

int Signature::add_parameter(Type type) {
  parameters.push_back(type);
  return static_cast<int>(parameters.size()) - 1;
}

int Signature::add_local(Type type) {
  buffers.push_back({.name = fmt::format("local{}", buffers.size()), .type = type, .is_local = true});
  return static_cast<int>(buffers.size()) - 1;
}

ValueMap<const Instruction*> find_definitions(const Task& task) {
  ValueMap<const Instruction*> definitions;
  walk(task.body, [&](const Instruction& instruction) {
    for (const Value result : instruction.results) definitions[result] = &instruction;
    for (const Block& region : instruction.regions) {
      for (const Value argument : region.arguments) definitions[argument] = &instruction;
    }
  });
  return definitions;
}

Variable variable_of(const Instruction& instruction) {
  const Value value = instruction.op == Op::Get ? instruction.result() : instruction.operands.front();
  return {static_cast<int32_t>(instruction.immediate), value.type};
}

}  // namespace pullback::compiler
