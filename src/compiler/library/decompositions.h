// Linear algebra on small matrices, for every front end. docs/linear-algebra.md gives the conventions.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "compiler/ir/builder.h"

namespace pullback::compiler::library {

/// A vector, or a square matrix row by row.
using Entries = std::vector<Value>;

enum class Decompose : uint8_t {
  Svd,     ///< Gives `U`, `S` and `V`.
  Polar,   ///< `R` and `S`.
  SymEig,  ///< The eigenvalues, and the matrix of eigenvectors.
  Eig,     ///< The eigenvalues as 2 x 2, and the eigenvectors as 4 x 2.
};

/// `matrix` is 2 x 2 or, except for `Eig`, 3 x 3. The results have the float `type`, which by default is the wider of
/// the matrix's type and the builder's float.
std::vector<Entries> decompose(Builder& builder, Decompose how, const Entries& matrix, std::optional<Type> type);

/// By elimination with partial pivoting. A singular matrix gives infinities or NaN.
Entries solve(Builder& builder, const Entries& matrix, const Entries& right, std::optional<Type> type);

}  // namespace pullback::compiler::library
