#pragma once

#include <memory>

#include "runtime/solvers/solvers.h"

namespace pullback::runtime {

/// A pattern, and a field with a value for each of its entries. Copies share them. The host works out patterns, and
/// values come from ordinary launches, so they have derivatives if they were made inside a mode.
class SparseMatrix {
 public:
  /// Of zeros.
  SparseMatrix(Solvers& solvers, Type type, int64_t height, int64_t width);
  /// The sum of the first `count` triplets. `indices` has a row and a column in each cell.
  SparseMatrix(Solvers& solvers, const Site& site, int64_t height, int64_t width, const SharedField& indices,
               const SharedField& values, int64_t count);

  Type type() const { return values()->type(); }
  const Sparsity& sparsity() const { return pattern_->sparsity; }
  const std::shared_ptr<Pattern>& pattern() const { return pattern_; }
  const SharedField& values() const { return values_->field; }
  bool is_varied() const { return solvers_->is_varied(values()); }

  /// `*this + sign * other`.
  SparseMatrix plus(const Site& site, const SparseMatrix& other, double sign) const;
  /// `tracked` may be null.
  SparseMatrix scaled(const Site& site, double factor, const NumberPointer& tracked) const;
  SparseMatrix transposed(const Site& site) const;
  SparseMatrix times_entries(const Site& site, const SparseMatrix& other) const;
  SparseMatrix times(const Site& site, const SparseMatrix& other) const;
  void set(const Site& site, int64_t row, int64_t column, double value, NumberPointer tracked);

  /// `y = *this x`, for fields of one axis.
  void multiply(const Site& site, const View& x, const View& y) const;
  /// Adds that to `y`, for the symmetric matrix that has the same lower triangle.
  void add_mirrored_product(const Site& site, const View& x, const View& y) const;
  /// Writes the inverse of each diagonal entry, or 1 for a zero. It keeps no lease.
  std::function<void(Backstage&, const SharedField&)> inverse_diagonal() const;

 private:
  SparseMatrix(Solvers& solvers, Type type, Sparsity sparsity, bool is_varied);

  View indices(Pattern::Component component) const { return {pattern_, Plane::Primal, component}; }
  void require_alike(const Site& site, const SparseMatrix& other, bool fits) const;
  void add_entries(const Site& site, const View& rows, const View& columns, const View& amounts, int64_t count,
                   double factor) const;
  void add_matrix(const Site& site, const SparseMatrix& other, double factor) const;

  Solvers* solvers_;
  std::shared_ptr<Pattern> pattern_;
  std::shared_ptr<const Lease> values_;
};

}  // namespace pullback::runtime
