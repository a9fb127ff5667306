#include "dsl/testing.h"

namespace pullback::kernels {
namespace {

using Square = Matrix<double, 3, 3>;
using Small = Matrix<double, 2, 2>;

constexpr Square kIdentity = {{{{1, 0, 0}}, {{0, 1, 0}}, {{0, 0, 1}}}};
constexpr Square kSkewed = {{{{0.3, -1.2, 0.5}}, {{2, 0.1, -0.4}}, {{0.7, 0.9, 1.1}}}};

class LinearAlgebra : public EngineTest {
 protected:
  Field<double> entries(const std::string& name, const Square& matrix) {
    Field<double> field = output(name, {9});
    Numbers numbers;
    for (int k = 0; k < 9; ++k) numbers.push_back(matrix[k / 3][k % 3]);
    field.copy_from(numbers);
    return field;
  }

  static Var<Square> matrix_of(const Field<double>& a) {
    return {a(0), a(1), a(2), a(3), a(4), a(5), a(6), a(7), a(8)};
  }
};
PULLBACK_ON_BOTH_DEVICES(LinearAlgebra);

TEST_P(LinearAlgebra, FactorsMultiplyBackToTheMatrix) {
  const Field<double> a = entries("a", kSkewed);
  const Field<double> errors = output("errors", {5});
  run([&] {
    const Var<Square> m = matrix_of(a);
    const auto [u, s, v] = svd(m);
    errors(0) = norm(matmul(matmul(u, s), transpose(v)) - m) + norm(matmul(u, transpose(u)) - kIdentity);
    const auto [rotation, stretch] = polar_decompose(m);
    errors(1) = norm(matmul(rotation, stretch) - m) + norm(stretch - transpose(stretch));
    const auto [values, vectors] = sym_eig(m);
    const Var<Vector<double, 3>> last = transpose(vectors)[2];
    errors(2) = norm(matmul(m + transpose(m), last) - last * values[2] * 2) + abs(norm(last) - 1);
    const Vector<double, 3> right = {1, 2, 3};
    errors(3) = norm(matmul(m, solve(m, right)) - right);
    const Var<Small> quarter_turn = {0, -2, 2, 0};
    errors(4) = norm(eig(quarter_turn).values - Small{{{{0, 2}}, {{0, -2}}}});
  });
  EXPECT_THAT(errors.to_vector(), testing::Each(testing::Le(1e-14)));
}

TEST_P(LinearAlgebra, HenckyStrainRespondsToShearAtRest) {
  const Field<double> a = entries("a", kIdentity);
  const auto shear = runtime.kernel("shear", [&] {
    auto [u, s, v] = svd(matrix_of(a));
    for (int k = 0; k < 3; ++k) s[k][k] = log(s[k][k]);
    loss() = matmul(matmul(u, s), transpose(u))[0][1];
  });
  runtime.tape(loss, shear);
  expect_gradient(a, {0, 0.5, 0, 0.5, 0, 0, 0, 0, 0});
}

TEST_P(LinearAlgebra, AFactorAloneHasNoGradientAtRest) {
  const Field<double> a = entries("a", kIdentity);
  const auto corner = runtime.kernel("corner", [&] { loss() = svd(matrix_of(a)).u[0][1]; });
  const auto differentiate = [&] {
    runtime.tape(loss, corner);
    a.grad().to_vector();
  };
  EXPECT_THAT(message_of<GradientError>(differentiate), testing::AllOf(testing::HasSubstr("fuse"), names_line(-5)));
}

}  // namespace
}  // namespace pullback::kernels
