#include "cli/difference.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <set>
#include <vector>

#include "core/complex.h"
#include "npy/element.h"

namespace pullback::cli {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

struct Precision {
  double step = 0;      ///< Between neighbouring values, relative to them, at most.
  double smallest = 0;  ///< The step below the normal range.
  /// What a sum of some thousand terms in another order may be off by, relative to its usual size.
  double summing = 0;
};

// 16-bit floats are summed in float32 and rounded once.
Precision precision_of(DType dtype) {
  switch (dtype) {
    case DType::Float16: return {0x1p-10, 0x1p-24, 0x1p-16};
    case DType::BFloat16: return {0x1p-7, 0x1p-133, 0x1p-16};
    case DType::Float32: return {0x1p-23, 0x1p-149, 0x1p-16};
    case DType::Float64: return {0x1p-52, 0x1p-1074, 0x1p-45};
    default: return {};
  }
}

// The median of the finite sizes other than zero, rounded up to a power of two. Unlike a mean or a maximum, it does not
// let one huge element excuse errors in all the others.
double typical_size(const npy::Array& array) {
  constexpr int kLowest = std::numeric_limits<double>::min_exponent - std::numeric_limits<double>::digits;
  constexpr int kHighest = std::numeric_limits<double>::max_exponent - 1;
  const DType part = real_dtype(array.dtype);
  std::vector<int64_t> counts(kHighest - kLowest + 1);
  int64_t total = 0;
  for (size_t at = 0, size = size_of(part); at < array.memory.size(); at += size) {
    const auto value = static_cast<double>(npy::load(part, array.memory.data() + at));
    if (value == 0 || !std::isfinite(value)) continue;
    ++counts[std::ilogb(value) - kLowest];
    ++total;
  }
  int64_t below = 0;
  for (int exponent = kLowest; total > 0; ++exponent) {
    below += counts[exponent - kLowest];
    if (2 * below >= total) return std::ldexp(1.0, std::min(exponent + 1, kHighest));
  }
  return 0;
}

struct Miss {
  double excess = 0;  ///< The error over what is allowed.
  double error = 0;
  double allowed = 0;
  int64_t index = 0;

  /// The worst comes first.
  bool operator<(const Miss& other) const {
    return std::tie(other.excess, other.error, index) < std::tie(excess, error, other.index);
  }
};

Miss measure(DType dtype, const std::byte* actual, const std::byte* expected, double rtol, double atol) {
  const long double ours = npy::load(dtype, expected);
  const long double theirs = npy::load(dtype, actual);
  if (theirs == ours || (std::isnan(theirs) && std::isnan(ours))) return {};
  if (!std::isfinite(theirs) || !std::isfinite(ours) || npy::is_opaque(dtype)) return {kInfinity, kInfinity, 0};
  const long double error = std::abs(theirs - ours);
  const long double allowed = atol + rtol * std::abs(ours);
  return {allowed > 0 ? static_cast<double>(error / allowed) : kInfinity, static_cast<double>(error),
          static_cast<double>(allowed)};
}

Shape position_of(int64_t index, const Shape& shape) {
  Shape position(shape.size());
  for (size_t axis = shape.size(); axis-- > 0; index /= shape[axis]) position[axis] = index % shape[axis];
  return position;
}

// Where the failures lie often names their cause: a tail, a last tile, one core's share.
struct Bounds {
  void add(const Shape& position) {
    if (lowest.empty()) lowest = highest = position;
    for (size_t axis = 0; axis < position.size(); ++axis) {
      lowest[axis] = std::min(lowest[axis], position[axis]);
      highest[axis] = std::max(highest[axis], position[axis]);
    }
  }

  std::string subscript(const Shape& shape) const {
    std::vector<std::string> items;
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      const bool is_whole = lowest[axis] == 0 && highest[axis] + 1 == shape[axis];
      items.push_back(is_whole ? ":" : fmt::format("{}:{}", lowest[axis], highest[axis] + 1));
    }
    return fmt::format("[{}]", fmt::join(items, ", "));
  }

  Shape lowest;
  Shape highest;
};

std::string tabulate(const std::set<Miss>& misses, const npy::Array& actual, const npy::Array& expected) {
  if (misses.empty()) return "";
  std::vector<std::vector<std::string>> rows = {{"index", "actual", "expected", "error", "allowed"}};
  for (const Miss& miss : misses) {
    const bool has_size = std::isfinite(miss.error);
    rows.push_back({fmt::to_string(position_of(miss.index, expected.shape)),
                    npy::format_element(actual.dtype, actual.at(miss.index)),
                    npy::format_element(expected.dtype, expected.at(miss.index)),
                    has_size ? fmt::format("{:.3g}", miss.error) : "-",
                    has_size ? fmt::format("{:.3g}", miss.allowed) : "-"});
  }
  std::vector<size_t> widths(rows.front().size());
  for (const auto& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string table;
  for (const auto& row : rows) {
    table += fmt::format("  {:<{}}", row[0], widths[0]);
    for (size_t i = 1; i < row.size(); ++i) table += fmt::format("  {:>{}}", row[i], widths[i]);
    table += '\n';
  }
  return table;
}

}  // namespace

Difference compare_arrays(const npy::Array& actual, const npy::Array& expected, const Tolerance& tolerance,
                          int64_t worst) {
  if (actual.dtype != expected.dtype || actual.shape != expected.shape) {
    return {false, fmt::format("DIFFERS: it is {} {} but must be {} {}; FILE:DTYPE:SHAPE reads a file as another\n",
                               name_of(actual.dtype), actual.shape, name_of(expected.dtype), expected.shape)};
  }
  const std::string layout = fmt::format("{} {}", name_of(expected.dtype), expected.shape);
  const size_t bytes = expected.memory.size();
  if (bytes == 0 || std::memcmp(actual.at(0), expected.at(0), bytes) == 0) {
    return {true, fmt::format("ok: {}, identical\n", layout)};
  }

  const DType part = real_dtype(expected.dtype);
  const Precision precision = precision_of(part);
  const double rtol = tolerance.rtol.value_or(std::max(precision.step, precision.summing));
  const double atol =
      tolerance.atol ? *tolerance.atol : std::max(precision.summing * typical_size(expected), precision.smallest);
  const size_t size = size_of(expected.dtype);
  const size_t part_size = size_of(part);
  const int64_t count = expected.size();
  int64_t failures = 0;
  Miss nearest;
  Bounds bounds;
  std::set<Miss> misses;
  for (int64_t index = 0; index < count; ++index) {
    Miss miss;
    for (size_t at = index * size; at < (index + 1) * size; at += part_size) {
      miss = std::min(miss, measure(part, actual.memory.data() + at, expected.memory.data() + at, rtol, atol));
    }
    nearest = std::min(nearest, miss);
    if (miss.excess <= 1) continue;
    miss.index = index;
    ++failures;
    bounds.add(position_of(index, expected.shape));
    misses.insert(miss);
    if (std::ssize(misses) > worst) misses.erase(std::prev(misses.end()));
  }

  const std::string limits = fmt::format("rtol {:.3g}, atol {:.3g}", rtol, atol);
  if (failures == 0) {
    return {true,
            fmt::format("ok: {}, errors reach {:.0f}% of the tolerance ({})\n", layout, 100 * nearest.excess, limits)};
  }
  return {false, fmt::format("DIFFERS: {}, {} of {} elements, all in {} ({})\n{}", layout, failures, count,
                             bounds.subscript(expected.shape), limits, tabulate(misses, actual, expected))};
}

}  // namespace pullback::cli
