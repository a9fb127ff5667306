#pragma once

#include <memory>
#include <vector>

#include "runtime/solvers/pattern.h"

namespace pullback::runtime {

/// The first two read only the lower triangle.
enum class Factoring : uint8_t { Llt, Ldlt, Lu };

/// The factors of a square sparse matrix, by Eigen, on the host and in double.
class Factorization {
 public:
  enum class Verdict : uint8_t {
    Regular,
    NotFinite,
    Singular,  ///< Or so nearly that rounding its entries could make it so.
    NotPositive,
    NeedsPivots,
  };

  explicit Factorization(Factoring kind);
  Factorization(const Factorization&) = delete;
  Factorization& operator=(const Factorization&) = delete;
  ~Factorization();

  Factoring kind() const { return kind_; }
  /// Orders the unknowns. These two do nothing if they were last given the same.
  void analyse(const std::shared_ptr<Pattern>& pattern);
  /// `precision` is the type that the values come from.
  Verdict factorize(const std::shared_ptr<Pattern>& pattern, std::vector<double> values, Type precision);
  /// In place. Where there are no factors, it gives NaN.
  void solve(std::vector<double>& vector, bool transposed);

 private:
  class Factors;

  Factoring kind_;
  std::shared_ptr<Pattern> pattern_;
  std::vector<double> values_;
  std::optional<Verdict> verdict_;
  Type precision_ = Type::F64;
  std::unique_ptr<Factors> factors_;
};

}  // namespace pullback::runtime
