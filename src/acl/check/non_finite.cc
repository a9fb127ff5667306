#include "acl/check/non_finite.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <optional>
#include <utility>

#include "core/complex.h"
#include "core/parallel.h"

namespace pullback::acl {
namespace {

constexpr size_t kChunkBytes = size_t{256} << 10;

// The fields of a float, repeated to fill a word. Adding one to an exponent of all ones carries into the sign.
struct Format {
  uint64_t exponents;
  uint64_t signs;

  uint64_t carries(uint64_t word) const { return (word & exponents) + (exponents & ~(exponents << 1)); }
};

std::optional<Format> format_of(DType dtype) {
  switch (real_dtype(dtype)) {
    case DType::Float16: return Format{0x7C00'7C00'7C00'7C00, 0x8000'8000'8000'8000};
    case DType::BFloat16: return Format{0x7F80'7F80'7F80'7F80, 0x8000'8000'8000'8000};
    case DType::Float32: return Format{0x7F80'0000'7F80'0000, 0x8000'0000'8000'0000};
    case DType::Float64: return Format{0x7FF0'0000'0000'0000, 0x8000'0000'0000'0000};
    default: return std::nullopt;
  }
}

// Without a branch, so that the compiler makes vectors of it.
bool is_finite(const std::byte* data, size_t bytes, Format format) {
  uint64_t carries = 0;
  const size_t words = bytes / sizeof(uint64_t);
  for (size_t index = 0; index < words; ++index) {
    uint64_t word = 0;
    std::memcpy(&word, data + index * sizeof word, sizeof word);
    carries |= format.carries(word);
  }
  uint64_t rest = 0;
  for (size_t at = words * sizeof rest; at < bytes; at += 2) {
    uint16_t part = 0;
    std::memcpy(&part, data + at, sizeof part);
    rest |= uint64_t{part} << at % sizeof rest * 8;
  }
  return ((carries | format.carries(rest)) & format.signs) == 0;
}

bool is_finite(const Watched& tensor, int threads) {
  const std::optional<Format> format = format_of(tensor.view.dtype);
  if (!format) return true;
  const std::byte* storage = tensor.access.block->storage;
  return tensor.access.footprint.all_runs([&](size_t begin, size_t end) {
    if (end - begin <= kChunkBytes) return is_finite(storage + begin, end - begin, *format);
    std::atomic<bool> all = true;
    const auto chunks = static_cast<int64_t>((end - begin + kChunkBytes - 1) / kChunkBytes);
    parallel_for(chunks, threads, [&](int64_t chunk, int /*worker*/) {
      const size_t at = begin + chunk * kChunkBytes;
      if (!is_finite(storage + at, std::min(kChunkBytes, end - at), *format)) all = false;
    });
    return all.load();
  });
}

// Says what the first such element is, and where.
std::string describe_first(const Tensor& view) {
  const Format format = *format_of(view.dtype);
  const size_t size = size_of(view.dtype);
  const auto* element = static_cast<const std::byte*>(view.data);
  Shape indices(view.shape.size());
  for (bool has_next = true; has_next && is_finite(element, size, format);) {
    has_next = false;
    for (size_t axis = indices.size(); axis-- > 0 && !has_next;) {
      has_next = ++indices[axis] < view.shape[axis];
      const int64_t steps = has_next ? 1 : 1 - std::exchange(indices[axis], 0);
      element += steps * view.strides[axis] * static_cast<int64_t>(size);
    }
  }
  const size_t part_size = size_of(real_dtype(view.dtype));
  uint64_t bits = 0;
  std::memcpy(&bits, is_finite(element, part_size, format) ? element + size - part_size : element, part_size);
  return fmt::format("{} at {}", (bits & ~(format.exponents | format.signs)) == 0 ? "infinity" : "NaN", indices);
}

}  // namespace

// No output overlaps an input, so the inputs can wait until an output gives a reason to look.
std::function<void()> watch_values(const char* call, CallSite site, std::vector<Watched> tensors, int threads,
                                   std::function<void()> work) {
  return [call, threads, site = std::move(site), tensors = std::move(tensors), work = std::move(work)] {
    work();
    const auto first_non_finite = [&](Access::Mode mode) {
      return std::ranges::find_if(tensors,
                                  [&](const Watched& it) { return it.access.mode == mode && !is_finite(it, threads); });
    };
    const auto output = first_non_finite(Access::Mode::Write);
    if (output == tensors.end() || first_non_finite(Access::Mode::Read) != tensors.end()) return;
    if (!should_report(Finding::NonFinite, site, call)) return;
    report(Finding::NonFinite,
           fmt::format("{} turns finite inputs into {} of {}", call, describe_first(output->view),
                       output->access.argument),
           {{"called at", site}, mention_of(*output->access.block)});
  };
}

}  // namespace pullback::acl
