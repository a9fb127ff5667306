#include "problems.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <random>

#include "core/fail.h"

namespace pullback::bench {

Values random_values(int64_t count) {
  static std::mt19937_64 engine;
  Values values(count);
  uint64_t bits = 0;
  for (int64_t i = 0; i < count; ++i, bits >>= 8) {
    if (i % 8 == 0) bits = engine();
    values[i] = static_cast<double>(static_cast<int>((bits & 0xFF) * 31 >> 8) - 15) / 16;
  }
  return values;
}

std::string pass_name(std::string_view forward, Pass pass) {
  return fmt::format("{}{}", forward, pass == Pass::Forward ? "" : "_backward");
}

Tensor Instance::input(Array array, const Values& values, const Origins* only) {
  array.assign(values);
  tensor_bytes += array.element_bytes();
  bytes += only != nullptr ? array.line_bytes(*only) : array.line_bytes();
  return inputs_.emplace_back(std::move(array));
}

Tensor Instance::output(Array array, const Values& expected, double tolerance) {
  tensor_bytes += array.element_bytes();
  bytes += array.line_bytes();
  return outputs_.emplace_back(Output{std::move(array), &expected, tolerance}).array;
}

void Instance::check() const {
  for (const auto& [array, expected, tolerance] : outputs_) {
    const DType dtype = array.tensor().dtype;
    const Values values = array.values();
    double slack = 0;
    if (tolerance > 0) {
      for (const double exact : *expected) slack = std::max(slack, tolerance * std::abs(exact));
    }
    for (size_t i = 0; i < values.size(); ++i) {
      const double exact = (*expected)[i];
      if (std::abs(values[i] - exact) <= slack) continue;
      if (values[i] >= rounded(dtype, exact - slack) && values[i] <= rounded(dtype, exact + slack)) continue;
      fail<InternalError>("element {} of the output of shape {} is {} but the reference gives {}", i,
                          array.tensor().shape, values[i], exact);
    }
  }
}

std::vector<Problem> problems() {
  std::vector<Problem> list;
  for (const auto add : {add_modulate_problems, add_mhc_problems, add_remap_problems}) {
    for (const Pass pass : {Pass::Backward, Pass::Forward}) add(pass, list);
  }
  // Each operator's rows stay together.
  std::vector<Problem> grouped;
  for (const Problem& problem : list) {
    const auto last =
        std::ranges::find(grouped.rbegin(), grouped.rend(), problem.operator_name, &Problem::operator_name);
    grouped.insert(last == grouped.rend() ? grouped.end() : last.base(), problem);
  }
  return grouped;
}

}  // namespace pullback::bench
