#include "runtime/solvers/pattern.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <string_view>

#include "core/fail.h"
#include "runtime/solvers/backstage.h"

namespace pullback::runtime {
namespace {

void require_inside(int32_t height, int32_t width, int64_t row, int64_t column) {
  if (row < 0 || row >= height || column < 0 || column >= width)
    fail<OutOfRange>("entry [{}, {}] is outside a sparse matrix of {} x {}", row, column, height, width);
}

// `add(row, columns)` appends those of one row, in any order and with repeats.
template <class Add>
Sparsity by_rows(int32_t height, int32_t width, const Add& add) {
  Sparsity result{height, width, {0}};
  std::vector<int32_t> row;
  for (int32_t i = 0; i < height; ++i) {
    row.clear();
    add(i, row);
    std::ranges::sort(row);
    std::ranges::unique_copy(row, std::back_inserter(result.columns));
    if (result.entries() >= std::numeric_limits<int32_t>::max())
      fail<Unsupported>("a sparse matrix of {} x {} would have more than 2^31 entries, the limit", height, width);
    result.starts.push_back(static_cast<int32_t>(result.entries()));
  }
  return result;
}

}  // namespace

Sparsity Sparsity::of_entries(int32_t height, int32_t width, std::span<const int32_t> rows,
                              std::span<const int32_t> columns) {
  std::vector<int32_t> ends(static_cast<size_t>(height) + 1);
  for (size_t k = 0; k < rows.size(); ++k) {
    require_inside(height, width, rows[k], columns[k]);
    ++ends[rows[k] + 1];
  }
  std::partial_sum(ends.begin(), ends.end(), ends.begin());
  std::vector<int32_t> sorted(rows.size());
  for (size_t k = 0; k < rows.size(); ++k) sorted[ends[rows[k]]++] = columns[k];
  return by_rows(height, width, [&](int32_t i, std::vector<int32_t>& row) {
    row.assign(sorted.begin() + (i == 0 ? 0 : ends[i - 1]), sorted.begin() + ends[i]);
  });
}

std::vector<int32_t> Sparsity::rows() const {
  std::vector<int32_t> all;
  for (int32_t i = 0; i < height; ++i) all.resize(starts[i + 1], i);
  return all;
}

std::optional<int32_t> Sparsity::find(int64_t row, int64_t column) const {
  require_inside(height, width, row, column);
  const auto end = columns.begin() + starts[row + 1];
  const auto found = std::lower_bound(columns.begin() + starts[row], end, column);
  if (found == end || *found != column) return std::nullopt;
  return static_cast<int32_t>(found - columns.begin());
}

Sparsity Sparsity::united_with(const Sparsity& other) const {
  return by_rows(height, width, [&](int32_t i, std::vector<int32_t>& found) {
    std::ranges::set_union(row(i), other.row(i), std::back_inserter(found));
  });
}

Sparsity Sparsity::shared_with(const Sparsity& other) const {
  return by_rows(height, width, [&](int32_t i, std::vector<int32_t>& found) {
    std::ranges::set_intersection(row(i), other.row(i), std::back_inserter(found));
  });
}

Sparsity Sparsity::times(const Sparsity& other) const {
  std::vector<int32_t> last_row(other.width, -1);
  return by_rows(height, other.width, [&](int32_t i, std::vector<int32_t>& found) {
    for (const int32_t inner : row(i)) {
      for (const int32_t column : other.row(inner)) {
        if (std::exchange(last_row[column], i) != i) found.push_back(column);
      }
    }
  });
}

size_t Sparsity::hash() const {
  const auto of = [](const std::vector<int32_t>& numbers) {
    return std::hash<std::string_view>()(
        {reinterpret_cast<const char*>(numbers.data()), numbers.size() * sizeof(int32_t)});
  };
  return of(starts) * 31 + of(columns) + width;
}

Pattern::Pattern(Sparsity given, std::shared_ptr<MemorySpace> space)
    : Field("the pattern of a sparse matrix", Type::I32,
            flat_layout(std::max(given.entries(), std::ssize(given.starts)), 3), std::move(space)),
      sparsity(std::move(given)) {
  const auto upload = [&](Component component, const std::vector<int32_t>& numbers) {
    if (numbers.empty()) return;
    this->space().upload(run_at(component * layout().plane(), std::ssize(numbers)),
                         reinterpret_cast<const std::byte*>(numbers.data()));
  };
  upload(kRows, sparsity.rows());
  upload(kColumns, sparsity.columns);
  upload(kStarts, sparsity.starts);
}

}  // namespace pullback::runtime
