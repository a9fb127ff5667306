#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "runtime/storage/field.h"

namespace pullback::runtime {

/// Where the entries of a sparse matrix are, in compressed rows.
struct Sparsity {
  int32_t height = 0;
  int32_t width = 0;
  std::vector<int32_t> starts;   ///< Each row's first entry, and then the number of entries.
  std::vector<int32_t> columns;  ///< Rising within each row.

  /// In any order and with repeats. Throws `OutOfRange` for one outside the matrix.
  static Sparsity of_entries(int32_t height, int32_t width, std::span<const int32_t> rows,
                             std::span<const int32_t> columns);

  int64_t entries() const { return std::ssize(columns); }
  std::span<const int32_t> row(int32_t which) const {
    return std::span(columns).subspan(starts[which], starts[which + 1] - starts[which]);
  }
  /// The row of each entry.
  std::vector<int32_t> rows() const;
  /// Throws `OutOfRange` outside the matrix.
  std::optional<int32_t> find(int64_t row, int64_t column) const;

  Sparsity transposed() const { return of_entries(width, height, columns, rows()); }
  Sparsity united_with(const Sparsity& other) const;
  Sparsity shared_with(const Sparsity& other) const;
  /// That of the matrix product.
  Sparsity times(const Sparsity& other) const;

  size_t hash() const;
  bool operator==(const Sparsity&) const = default;
};

/// A sparsity, and the same as a field for kernels. It never changes.
class Pattern final : public Field {
 public:
  enum Component : uint8_t { kRows, kColumns, kStarts };

  Pattern(Sparsity given, std::shared_ptr<MemorySpace> space);

  const Sparsity sparsity;
};

}  // namespace pullback::runtime
