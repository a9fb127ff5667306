#include <fmt/ranges.h>

#include "program.h"

namespace pullback::random_programs {
namespace {

std::string show(const Node& node, size_t depth);

std::string list(const Node& node, size_t depth, size_t count) {
  std::vector<std::string> parts;
  parts.reserve(count);
  for (size_t i = 0; i < count; ++i) parts.push_back(show(node.children[i], depth));
  return fmt::format("{}", fmt::join(parts, ", "));
}

std::string show(const Node& node, size_t depth) {
  const auto child = [&](size_t i) { return show(node.children[i], depth); };
  const auto all = [&] { return list(node, depth, node.children.size()); };
  const bool real = node.sort == Sort::Real;
  switch (node.kind) {
    case Kind::Number: return fmt::format("{}", node.number);
    case Kind::Parameter: return real ? "factor" : "t";
    case Kind::Index: return fmt::format("i{}", node.id);
    case Kind::Variable: return fmt::format("{}{}", real ? "v" : "k", node.id);
    case Kind::Entry: return fmt::format("vector[{}]", child(0));
    case Kind::Element: return fmt::format("f{}[{}].{}", node.id, all(), node.component);
    case Kind::Random: return "random()";
    case Kind::Apply: return fmt::format("{}({})", info(node.op).name, all());
    case Kind::Convert: return fmt::format("{}({})", real ? "float" : "int", all());
    case Kind::Select: return fmt::format("select({})", all());
    case Kind::Exchange:
    case Kind::Update: return fmt::format("atomic_{}({})", info(node.op).name, all());
    case Kind::Call: return fmt::format("call {} else {}", child(0), child(1));
    case Kind::Wrap: return fmt::format("{} % {}", child(0), node.id);
    case Kind::Fixed: return child(0);
    case Kind::Assign: return fmt::format("{} = {}", child(0), child(1));
    case Kind::If: return fmt::format("if {} {} else {}", child(0), child(1), child(2));
    case Kind::For: return fmt::format("for {}..{} {}", child(0), child(1), child(2));
    case Kind::While: return fmt::format("while {} (at most {}) {}", child(0), node.id, child(1));
    case Kind::Parallel:
      return fmt::format("parallel {} {}", list(node, depth, node.children.size() - 1),
                         child(node.children.size() - 1));
    case Kind::Break: return "break";
    case Kind::Continue: return "continue";
    case Kind::Return: return fmt::format("return {}", child(0));
    default: break;
  }
  if (node.children.empty()) return "{}";
  std::string text;
  for (const Node& statement : node.children)
    text += fmt::format("{:{}}{}\n", "", 2 * depth + 2, show(statement, depth + 1));
  return fmt::format("{{\n{}{:{}}}}", text, "", 2 * depth);
}

}  // namespace

std::string to_string(const Program& program) {
  std::string text = program.single_precision ? "f32\n" : "f64\n";
  for (size_t i = 0; i < program.fields.size(); ++i) {
    const FieldSpec& field = program.fields[i];
    text += fmt::format("f{}: {} of {}{}{}{}\n", i, field.shape, field.components,
                        field.sort == Sort::Real ? "" : ", integer", field.has_gradient ? "" : ", no gradient",
                        field.transposed ? ", transposed" : "");
    constexpr std::string_view kKinds[] = {"dense", "bitmasked", "pointer", "dynamic"};
    for (const auto& [kind, lengths] : field.tree)
      text += fmt::format("  on {}{}\n", kKinds[static_cast<int>(kind)], lengths);
  }
  for (size_t i = 0; i < program.kernels.size(); ++i)
    text += fmt::format("kernel {} {}\n", i, show(program.kernels[i], 0));
  for (const Action& action : program.actions) {
    if (action.kind == Action::Kind::Launch) {
      text += fmt::format("launch {} with t = {}, factor = {}\n", action.id, action.time, action.value);
    } else {
      text += fmt::format("host: f{}, element {} = {}\n", action.id,
                          action.kind == Action::Kind::Fill ? "all" : std::to_string(action.element), action.value);
    }
  }
  return text;
}

}  // namespace pullback::random_programs
