#include "cli/buffer.h"

#include <fmt/ranges.h>

#include <cmath>
#include <cstring>
#include <random>

#include "core/complex.h"
#include "core/fail.h"
#include "core/operand.h"
#include "npy/element.h"

namespace pullback::cli {
namespace {

// Later values are drawn from among this many first ones, which is far quicker than rounding each.
constexpr size_t kFreshValues = size_t{1} << 16;

// The elements that lie before the one whose indices are all zero, and those from it on.
struct Extent {
  int64_t before = 0;
  int64_t after = 0;
};

Extent extent_of(const Tensor& view) {
  if (npy::dense_bytes(view.dtype, view.shape) == 0) return {};
  const Shape strides = npy::strides_of(view);
  Extent extent = {0, 1};
  for (size_t axis = 0; axis < strides.size(); ++axis) {
    const __int128_t reach = __int128_t{view.shape[axis] - 1} * strides[axis];
    const __int128_t distance = reach < 0 ? -reach : reach;
    if (distance + extent.before + extent.after > kMaxTensorBytes) fail("strides {} reach too far", strides);
    (reach < 0 ? extent.before : extent.after) += static_cast<int64_t>(distance);
  }
  return extent;
}

}  // namespace

int64_t Buffer::origin() const { return extent_of(view).before; }

size_t Buffer::bytes() const {
  const Extent extent = extent_of(view);
  return (extent.before + extent.after) * size_of(view.dtype);
}

void Buffer::allocate() {
  if (has_values) return;
  memory = Memory(bytes());
  view.data = memory.data() + origin() * size_of(view.dtype);
}

void Buffer::fill_at_random(const Parameter& parameter, uint64_t seed) const {
  std::vector<uint32_t> seeds(parameter.name.begin(), parameter.name.end());
  seeds.insert(seeds.end(), {static_cast<uint32_t>(seed), static_cast<uint32_t>(seed >> 32)});
  std::seed_seq sequence(seeds.begin(), seeds.end());
  std::mt19937_64 random(sequence);

  const DType dtype = real_dtype(view.dtype);
  const bool is_scaled = parameter.is_small && !view.shape.empty();
  const auto draw = [&]() -> double {
    // Every integer dtype holds these, and no 8-bit float reads them as NaN.
    if (!npy::is_float(dtype)) return static_cast<double>(random() % (dtype == DType::Bool ? 2 : 100));
    const double unit = static_cast<double>(random() >> 11) * 0x1p-53;
    if (parameter.is_positive) return 0.5 + unit;
    return (2 * unit - 1) / (is_scaled ? std::sqrt(static_cast<double>(view.shape.back())) : 1);
  };
  const size_t size = size_of(dtype);
  for (size_t i = 0; i < memory.size() / size; ++i) {
    if (i < kFreshValues) {
      npy::store(dtype, draw(), memory.data() + i * size);
    } else {
      std::memcpy(memory.data() + i * size, memory.data() + random() % kFreshValues * size, size);
    }
  }
}

std::string Buffer::layout() const { return npy::format_layout(view); }

}  // namespace pullback::cli
