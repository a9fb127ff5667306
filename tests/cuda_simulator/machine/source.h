#pragma once

#include <algorithm>
#include <string>
#include <string_view>

namespace pullback::simulator {

// Parts the texts of a linked module.
inline constexpr char kUnitSeparator = '\f';

// The line around `offset`, as in "line 12: add.s32 %r1, %r2, 1;".
inline std::string quote_line(std::string_view text, size_t offset) {
  const std::string_view before = text.substr(0, offset);
  const std::string_view unit = before.substr(before.rfind(kUnitSeparator) + 1);
  std::string line(text.substr(before.find_last_of("\n\f") + 1, 200));
  line.resize(std::min(line.size(), line.find_first_of("\n\f")));
  std::ranges::replace(line, '\t', ' ');
  line.erase(0, line.find_first_not_of(' '));
  return "line " + std::to_string(std::ranges::count(unit, '\n') + 1) + ": " + line;
}

}  // namespace pullback::simulator
