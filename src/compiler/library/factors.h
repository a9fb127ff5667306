// The values of the decompositions, by Jacobi's rotations. The iterations are not meant to be differentiated.
#pragma once

#include "compiler/library/algebra.h"

namespace pullback::compiler::library {

/// A matrix as `u diag(values) v'`, with orthogonal `u` and `v`.
struct Factors {
  Matrix u;
  Numbers values;
  Matrix v;
};

/// The spacing of floats at 1.
double epsilon_of(Type type);

/// Largest magnitude first. `v` is a rotation. A negative determinant makes `u` a reflection for 2 x 2, and the last
/// value negative for 3 x 3.
Factors singular_factors(const Matrix& matrix);

/// Of a symmetric matrix, largest first. `u` is `v`.
Factors eigen_factors(const Matrix& matrix);

/// `u v'` of a 2 x 2 matrix in closed form, which does have the true derivatives. The zero matrix gives the identity.
Matrix plane_rotation(const Matrix& matrix);

}  // namespace pullback::compiler::library
