#pragma once

#include "compiler/ir/op.h"
#include "compiler/ir/type.h"

namespace pullback::compiler {

/// The meaning of an arithmetic op on operands of `type`, other than conversions and `Select`. Integers wrap.
Scalar evaluate(Op op, Type type, Scalar a, Scalar b = {});

/// The meaning of `Cast`.
Scalar convert(Scalar value, Type from, Type to);

/// The meaning of `Bitcast`.
inline Scalar reinterpret(Scalar value, Type to) {
  return Scalar::read(to, reinterpret_cast<const std::byte*>(&value.bits));
}

}  // namespace pullback::compiler
