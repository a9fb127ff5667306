#include "compiler/ir/message.h"

#include <fmt/args.h>
#include <fmt/format.h>

#include <algorithm>
#include <regex>
#include <utility>

#include "core/fail.h"

namespace {

// An integer whose precision is its least number of digits, as in C. {fmt} refuses that.
template <class T>
struct Digits {
  T value;
};

}  // namespace

template <class T>
struct fmt::formatter<Digits<T>> {
  constexpr auto parse(format_parse_context& context) {
    const auto end = std::find(context.begin(), context.end(), '}');
    spec = {context.begin(), end};
    return end;
  }

  auto format(Digits<T> digits, format_context& context) const {
    const auto with = [](std::string_view how, const auto& value) {
      return fmt::format(runtime(fmt::format("{{:{}}}", how)), value);
    };
    static const std::regex kParts(R"(([<>^]?)([+ ]?)0*(\d*)\.(\d{1,3})([dxXob]))");
    std::cmatch part;
    if (!std::regex_match(spec.data(), spec.data() + spec.size(), part, kParts))
      return fmt::format_to(context.out(), "{}", with(spec, digits.value));
    const int width = std::max(std::stoi(part[4]), 1) + (part.length(2) != 0 || std::cmp_less(digits.value, 0) ? 1 : 0);
    const std::string number = with(fmt::format("{}0{}{}", part.str(2), width, part.str(5)), digits.value);
    return fmt::format_to(context.out(), "{}", with((part.length(1) != 0 ? part.str(1) : ">") + part.str(3), number));
  }

  std::string_view spec;
};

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
      arguments.push_back(Digits<int64_t>{values[i].as_int()});
    } else {
      arguments.push_back(Digits<uint64_t>{values[i].bits});
    }
  }
  try {
    return fmt::vformat(format, arguments);
  } catch (const fmt::format_error& error) {
    fail("the format \"{}\" does not suit values of type ({}): {}", format, names, error.what());
  }
}

}  // namespace pullback::compiler
