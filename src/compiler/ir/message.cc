#include "compiler/ir/message.h"

#include <fmt/args.h>
#include <fmt/format.h>

#include "core/fail.h"

namespace pullback::compiler {

std::string Message::fill(std::span<const Scalar> values) const {
  fmt::dynamic_format_arg_store<fmt::format_context> arguments;
  std::string names;
  for (size_t i = 0; i < types.size(); ++i) {
    names += fmt::format("{}{}", i == 0 ? "" : ", ", name_of(types[i]));
    if (types[i] == Type::F32) {
      arguments.push_back(static_cast<float>(values[i].as_double(types[i])));
    } else if (types[i] == Type::F64) {
      arguments.push_back(values[i].as_double(types[i]));
    } else if (is_signed(types[i])) {
      arguments.push_back(values[i].as_int());
    } else {
      arguments.push_back(values[i].bits);
    }
  }
  try {
    return fmt::vformat(format, arguments);
  } catch (const fmt::format_error& error) {
    fail("the format \"{}\" does not suit values of type ({}): {}", format, names, error.what());
  }
}

}  // namespace pullback::compiler
