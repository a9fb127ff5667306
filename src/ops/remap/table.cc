#include "ops/remap/table.h"

#include <algorithm>
#include <array>
#include <bit>
#include <limits>
#include <numeric>

#include "ops/common/schedule.h"

namespace pullback {
namespace {

static_assert(std::endian::native == std::endian::little);
constexpr uint8_t kSignBit = 0x80;

// Element i adds up the inputs at `offsets[starts[i]]` to `offsets[starts[i + 1] - 1]`.
struct Addends {
  std::vector<int32_t> starts;
  std::vector<int64_t> offsets;

  int64_t elements() const { return std::ssize(starts) - 1; }
  std::span<const int64_t> of(int64_t element) const {
    return {offsets.data() + starts[element], offsets.data() + starts[element + 1]};
  }
  void end_element() { starts.push_back(static_cast<int32_t>(offsets.size())); }
};

Addends addends_of(const Axis& axis) {
  Addends addends{{0}, {}};
  addends.starts.reserve(axis.length + 1);
  addends.offsets.reserve(2 * axis.length);
  for (const Span& span : axis.spans) {
    for (int64_t position = 0; position < span.length; ++position, addends.end_element()) {
      if (position % span.spacing != 0) continue;
      for (const Term& term : span.terms) {
        for (int64_t repeat = 0; repeat < term.count; ++repeat)
          addends.offsets.push_back(term.first + position / span.spacing * term.step + repeat * term.stride);
      }
    }
  }
  return addends;
}

Addends nested(const Addends& outer, const Addends& inner) {
  Addends both{std::vector<int32_t>(outer.elements() * inner.elements() + 1),
               std::vector<int64_t>(outer.offsets.size() * inner.offsets.size())};
  int32_t* start = both.starts.data();
  int32_t count = 0;
  for (int64_t block = 0; block < outer.elements(); ++block) {
    const std::span<const int64_t> bases = outer.of(block);
    for (int64_t element = 0; element < inner.elements(); ++element) {
      for (const int64_t base : bases) {
        for (const int64_t offset : inner.of(element)) both.offsets[count++] = base + offset;
      }
      *++start = count;
    }
  }
  return both;
}

// Each window starts at the lowest input that some element needs next, and serves every element whose next is inside.
void add_vector(const Addends& addends, int64_t first, int64_t size, int64_t window_bytes, int64_t last_window,
                TileTable& table) {
  constexpr int64_t kNone = std::numeric_limits<int64_t>::max();
  const int64_t lanes = window_bytes / size;
  const int32_t* ends = &addends.starts[first + 1];
  std::array<int32_t, sizeof(TileTable::Bytes)> next;
  TileTable::Vector vector{static_cast<int32_t>(first * size), 0, false};
  const auto needed = [&](int64_t lane) { return next[lane] < ends[lane] ? addends.offsets[next[lane]] : kNone; };
  TileTable::Bytes& zeros = table.zeros.emplace_back();
  int64_t lowest = kNone;
  for (int64_t lane = 0; lane < lanes; ++lane) {
    next[lane] = addends.starts[first + lane];
    if (next[lane] < ends[lane]) zeros.bytes[(lane + 1) * size - 1] = kSignBit;
    vector.sums = vector.sums || ends[lane] - next[lane] > 1;
    lowest = std::min(lowest, needed(lane));
  }
  for (; lowest != kNone; ++vector.windows) {
    const int64_t window = table.windows.emplace_back(std::min(lowest, last_window));
    TileTable::Bytes indices;
    std::ranges::fill(indices.bytes, kNoByte);
    lowest = kNone;
    for (int64_t lane = 0; lane < lanes; ++lane) {
      if (const int64_t offset = needed(lane); offset < window + window_bytes) {
        std::iota(&indices.bytes[lane * size], &indices.bytes[lane * size] + size, offset - window);
        ++next[lane];
      }
      lowest = std::min(lowest, needed(lane));
    }
    table.indices.push_back(indices);
  }
  table.vectors.push_back(vector);
}

}  // namespace

std::optional<TileTable> make_table(std::span<const Axis> axes, int64_t element_size, int64_t window_bytes) {
  Addends addends = addends_of(axes.front());
  for (const Axis& axis : axes.subspan(1)) addends = nested(addends, addends_of(axis));
  const int64_t lanes = window_bytes / element_size;
  if (addends.elements() < lanes || addends.offsets.empty()) return std::nullopt;
  const auto [lowest, highest] = std::ranges::minmax(addends.offsets);
  const int64_t last_window = highest + element_size - window_bytes;
  if (last_window < lowest) return std::nullopt;

  TileTable table;
  const int64_t vectors = divide_up(addends.elements(), lanes);
  const int64_t likely_windows = vectors + 3 * std::ssize(addends.offsets) / lanes;
  table.vectors.reserve(vectors);
  table.zeros.reserve(vectors);
  table.windows.reserve(likely_windows);
  table.indices.reserve(likely_windows);
  for (int64_t first = 0; first < addends.elements(); first += lanes) {
    add_vector(addends, std::min(first, addends.elements() - lanes), element_size, window_bytes, last_window, table);
    // A window costs about as much as moving one element does.
    if (table.windows.size() >= addends.offsets.size()) return std::nullopt;
  }
  return table;
}

}  // namespace pullback
