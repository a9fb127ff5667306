// The only file that includes Eigen, whose templates are slow to compile.
#include "runtime/solvers/factorization.h"

#include <Eigen/SparseCholesky>
#include <Eigen/SparseLU>
#include <algorithm>
#include <cmath>
#include <limits>
#include <random>

namespace pullback::runtime {
namespace {

using Matrix = Eigen::SparseMatrix<double>;
using Vector = Eigen::VectorXd;

// Beyond these condition numbers a matrix counts as singular.
double largest_condition(Type precision) { return precision == Type::F32 ? 4e6 : 2e14; }
// Without pivots, a factorization may solve a system that differs from the true one by more than this.
double largest_backward_error(Type precision) { return precision == Type::F32 ? 1e-7 : 1e-10; }

constexpr int kMaxScalingRounds = 12;

Matrix to_eigen(const Sparsity& sparsity, const std::vector<double>& values, Factoring kind) {
  Matrix matrix = Eigen::Map<const Eigen::SparseMatrix<double, Eigen::RowMajor>>(
      sparsity.height, sparsity.width, sparsity.entries(), sparsity.starts.data(), sparsity.columns.data(),
      values.data());
  if (kind == Factoring::Lu) return matrix;
  return matrix.selfadjointView<Eigen::Lower>();
}

// Factors for the rows and the columns that bring the largest entry of each near 1, so that neither a choice of units
// nor a huge penalty on the diagonal looks like ill conditioning.
struct Scaling {
  explicit Scaling(const Matrix& matrix) : rows(Vector::Ones(matrix.rows())), columns(rows) {
    for (int round = 0; round < kMaxScalingRounds; ++round) {
      Vector in_row = Vector::Zero(matrix.rows());
      Vector in_column = in_row;
      Vector sums = in_row;
      for (Eigen::Index j = 0; j < matrix.cols(); ++j) {
        for (Matrix::InnerIterator entry(matrix, j); entry; ++entry) {
          const double size = std::abs(entry.value()) * rows[entry.row()] * columns[j];
          in_row[entry.row()] = std::max(in_row[entry.row()], size);
          in_column[j] = std::max(in_column[j], size);
          sums[j] += size;
        }
      }
      const double least = std::min(in_row.minCoeff(), in_column.minCoeff());
      norm = least == 0 ? 0 : sums.maxCoeff();
      if (least == 0 || (least > 0.5 && in_row.maxCoeff() < 2)) return;
      rows.array() /= in_row.array().sqrt();
      columns.array() /= in_column.array().sqrt();
    }
  }

  Vector rows;
  Vector columns;
  double norm = 0;  // Of the scaled matrix. Zero if it has a row or a column of zeros.
};

}  // namespace

// An LLT factorization is an LDLT one whose D is positive.
class Factorization::Factors {
 public:
  explicit Factors(Factoring kind) : kind_(kind) {}

  void analyse(const Matrix& matrix) {
    kind_ == Factoring::Lu ? lu_.analyzePattern(matrix) : ldlt_.analyzePattern(matrix);
  }

  Verdict factorize(const Matrix& matrix, Type precision) {
    exist_ = false;
    if (!matrix.coeffs().allFinite()) return Verdict::NotFinite;
    const Scaling scaling(matrix);
    if (scaling.norm == 0) return Verdict::Singular;
    decompose(matrix, 0);
    const auto [condition, backward_error] = probe(matrix, scaling);
    if (!(condition <= largest_condition(Type::F64)) && kind_ != Factoring::Lu) {
      // A slightly heavier diagonal still solves a singular system that has solutions, as a fluid's pressure does.
      decompose(matrix, precision == Type::F32 ? 0x1p-23 : 0x1p-44);
    }
    if (!(condition <= largest_condition(precision))) return Verdict::Singular;
    if (kind_ == Factoring::Llt && !(ldlt_.vectorD().minCoeff() > 0)) return Verdict::NotPositive;
    return backward_error <= largest_backward_error(precision) ? Verdict::Regular : Verdict::NeedsPivots;
  }

  Vector solve(const Vector& b, bool transposed) {
    if (!exist_) return Vector::Constant(b.size(), std::numeric_limits<double>::quiet_NaN());
    if (kind_ != Factoring::Lu) return ldlt_.solve(b);
    if (transposed) return lu_.transpose().solve(b);
    return lu_.solve(b);
  }

 private:
  void decompose(const Matrix& matrix, double shift) {
    kind_ == Factoring::Lu ? lu_.factorize(matrix) : ldlt_.setShift(0, 1 + shift).factorize(matrix);
    exist_ = (kind_ == Factoring::Lu ? lu_.info() : ldlt_.info()) == Eigen::Success;
  }

  // Eigen notices only a pivot that is exactly zero. Two steps of inverse iteration find the smallest singular value.
  std::pair<double, double> probe(const Matrix& matrix, const Scaling& scaling) {
    std::minstd_rand random;  // NOLINT(cert-msc*): the verdict must be the same each time.
    Vector start(matrix.rows());
    for (double& entry : start) entry = static_cast<double>(random()) / std::minstd_rand::max() - 0.3;
    const Vector solution = solve(start.cwiseQuotient(scaling.rows), /*transposed=*/false);
    const Vector first = solution.cwiseQuotient(scaling.columns);
    const Vector second = solve(first.cwiseQuotient(scaling.columns), /*transposed=*/true).cwiseQuotient(scaling.rows);
    const Vector residual = (matrix * solution).cwiseProduct(scaling.rows) - start;
    return {scaling.norm * second.norm() / first.norm(), residual.norm() / (scaling.norm * first.norm())};
  }

  Factoring kind_;
  bool exist_ = false;
  Eigen::SimplicialLDLT<Matrix> ldlt_;
  Eigen::SparseLU<Matrix> lu_;
};

Factorization::Factorization(Factoring kind) : kind_(kind) {}
Factorization::~Factorization() = default;

void Factorization::analyse(const std::shared_ptr<Pattern>& pattern) {
  if (pattern == pattern_) return;
  pattern_ = nullptr;
  verdict_.reset();
  factors_ = std::make_unique<Factors>(kind_);
  const Sparsity& sparsity = pattern->sparsity;
  if (sparsity.entries() != 0) factors_->analyse(to_eigen(sparsity, std::vector(sparsity.columns.size(), 1.0), kind_));
  pattern_ = pattern;
}

Factorization::Verdict Factorization::factorize(const std::shared_ptr<Pattern>& pattern, std::vector<double> values,
                                                Type precision) {
  analyse(pattern);
  if (verdict_ && values == values_ && precision == precision_) return *verdict_;
  verdict_.reset();
  values_ = std::move(values);
  precision_ = precision;
  return verdict_.emplace(factors_->factorize(to_eigen(pattern->sparsity, values_, kind_), precision));
}

void Factorization::solve(std::vector<double>& vector, bool transposed) {
  Eigen::Map<Vector> mapped(vector.data(), std::ssize(vector));
  mapped = factors_->solve(mapped, transposed);
}

}  // namespace pullback::runtime
