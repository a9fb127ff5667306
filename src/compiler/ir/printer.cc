#include "compiler/ir/printer.h"

#include <fmt/format.h>

#include <unordered_map>

namespace pullback::compiler {
namespace {

class Printer {
 public:
  explicit Printer(const Signature& signature) : signature_(signature) {}

  std::string print(const Task& task) {
    text_ = task.axes.empty() ? "serial" : task.ordered ? "ordered" : "parallel";
    for (size_t axis = 0; axis < task.axes.size(); ++axis) {
      text_ += fmt::format("{} {} in {}..{}", axis == 0 ? "" : ",", name(task.body.arguments[axis]),
                           bound(task.axes[axis].begin), bound(task.axes[axis].end));
    }
    print(task.body, 0);
    return text_ + "\n";
  }

 private:
  std::string name(int32_t id, char sigil) {
    return fmt::format("{}{}", sigil, numbers_.try_emplace(id, numbers_.size()).first->second);
  }

  std::string name(Value value) {
    const std::string& literal = literals_.at(value);
    return literal.empty() ? name(value.id, '%') : literal;
  }

  std::string list(std::span<const Value> values, bool typed = false) {
    std::vector<std::string> names;
    for (const Value value : values) {
      names.push_back(typed ? fmt::format("{}: {}", name(value), name_of(value.type)) : name(value));
    }
    return fmt::format("{}", fmt::join(names, ", "));
  }

  std::string bound(Bound bound) const {
    if (bound.kind == Bound::Kind::Local) return signature_.buffers[bound.value].name;
    return fmt::format("{}{}", bound.kind == Bound::Kind::Parameter ? "param" : "", bound.value);
  }

  std::string element(const Instruction& access) {
    constexpr const char* kSuffixes[] = {"", ".grad", ".shadow", ".dual"};
    const Buffer& buffer = signature_.buffers.at(access.place.buffer);
    const std::string component = buffer.layout.components() > 1 ? fmt::format(".{}", access.place.component) : "";
    return fmt::format("{}{}[{}]{}", buffer.name, kSuffixes[static_cast<int>(access.place.plane)],
                       list(access.indices()), component);
  }

  std::string describe(const Instruction& instruction) {
    const std::string_view op = info(instruction.op).name;
    const std::span<const Value> operands = instruction.operands;
    switch (instruction.op) {
      case Op::Load: return element(instruction) + (instruction.immediate == Instruction::kTentative ? "?" : "");
      case Op::Store: return fmt::format("{} = {}", element(instruction), name(operands.back()));
      case Op::Atomic:
        return fmt::format("atomic {} {}, {}", info(instruction.combine).name, element(instruction),
                           name(operands.back()));
      case Op::Get: return name(variable_of(instruction).id, '$');
      case Op::Set: return fmt::format("{} = {}", name(variable_of(instruction).id, '$'), name(operands[0]));
      case Op::Push: return fmt::format("push #{} {}", instruction.immediate, name(operands[0]));
      case Op::Pop: return fmt::format("pop #{}", instruction.immediate);
      case Op::Loop: {
        const std::span<const Value> arguments = instruction.regions[0].arguments;
        std::string text = fmt::format("loop {} in {}..{}{}", name(arguments[0]), name(operands[0]), name(operands[1]),
                                       instruction.descending ? " descending" : "");
        if (arguments.size() == 1) return text;
        return fmt::format("{} with {} = {}", text, list(arguments.subspan(1)), list(instruction.initial()));
      }
      case Op::Parallel:
        return fmt::format("parallel {} in {}", list(instruction.regions[0].arguments), list(operands));
      default: return fmt::format("{} {}", op, list(operands));
    }
  }

  void print(const Instruction& instruction, int depth) {
    if (instruction.op == Op::Const || instruction.op == Op::Param || instruction.op == Op::Undef) {
      const Value result = instruction.result();
      literals_[result] = instruction.op == Op::Const   ? Scalar{instruction.immediate}.to_string(result.type)
                          : instruction.op == Op::Param ? fmt::format("param{}", instruction.immediate)
                                                        : "undef";
      return;
    }
    new_line(depth);
    if (!instruction.results.empty()) text_ += list(instruction.results, true) + " = ";
    text_ += describe(instruction);
    for (const Block& region : instruction.regions) {
      const bool is_else = &region != instruction.regions.data();
      if (is_else && region.instructions.empty() && region.yields.empty()) continue;
      if (is_else) text_ += " else";
      print(region, depth);
    }
  }

  void print(const Block& block, int depth) {
    text_ += " {";
    for (const Instruction& instruction : block.instructions) print(instruction, depth + 1);
    if (!block.yields.empty()) {
      new_line(depth + 1);
      text_ += "yield " + list(block.yields);
    }
    new_line(depth);
    text_ += '}';
  }

  void new_line(size_t depth) { text_.append("\n").append(2 * depth, ' '); }

  const Signature& signature_;
  std::string text_;
  std::unordered_map<int32_t, size_t> numbers_;
  ValueMap<std::string> literals_;
};

}  // namespace

std::string print(const Signature& signature, const Task& task) { return Printer(signature).print(task); }

std::string print(const Kernel& kernel) {
  std::string text;
  for (const Task& task : kernel.tasks) text += print(kernel.signature, task);
  return text;
}

}  // namespace pullback::compiler
