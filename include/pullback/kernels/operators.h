// The operators on fields. Each runs at once, records on an open tape, and overwrites all of `y`, which must not be an
// input. Formulas and shapes are those of the forms on tensors. The axes of a vector or matrix element count as the
// field's last ones.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "pullback/kernels/field.h"
#include "pullback/pad.h"
#include "pullback/slice.h"

namespace pullback::kernels {

struct ModulateFields {
  AnyField x;
  std::optional<AnyField> scale = {};
  std::optional<AnyField> shift = {};
  AnyField y;
};

struct MhcPostFields {
  AnyField x;
  AnyField h_res;
  std::optional<AnyField> h_out = {};
  std::optional<AnyField> h_post = {};
  AnyField y;
};

struct StridedSliceFields {
  AnyField x;
  Slice slice;
  AnyField y;
};

struct PadFields {
  AnyField x;
  std::vector<int64_t> pads;
  PadMode mode = PadMode::Constant;
  std::optional<double> value = {};  ///< For `Constant`, in place of zero.
  AnyField y;
};

PULLBACK_API void modulate(const ModulateFields& arguments, detail::Where where = detail::Where::current());
PULLBACK_API void mhc_post(const MhcPostFields& arguments, detail::Where where = detail::Where::current());
PULLBACK_API void strided_slice(const StridedSliceFields& arguments, detail::Where where = detail::Where::current());
PULLBACK_API void pad(const PadFields& arguments, detail::Where where = detail::Where::current());

}  // namespace pullback::kernels
