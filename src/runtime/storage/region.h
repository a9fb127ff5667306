#pragma once

#include <array>
#include <cstddef>

#include "compiler/ir/type.h"
#include "runtime/storage/box.h"

namespace pullback::runtime {

using compiler::Scalar;
using compiler::Type;

/// Some elements in a device's memory: runs of consecutive ones, at regular distances.
struct Region {
  struct Axis {
    int64_t count;
    int64_t stride;  ///< In elements.
  };
  /// A field's axes, and its components.
  static constexpr int kMaxRank = compiler::kMaxAxes + 1;

  Region(std::byte* first, Type element, int64_t count) : start(first), type(element), run(count) {}
  /// `box` in an array at `base`. `component` is negative for all of them.
  Region(std::byte* base, Type element, const compiler::Layout& layout, const Box& box, int component);

  int64_t elements() const;
  size_t bytes() const { return elements() * size_of(type); }

  /// Calls `visit(offset)` with each run's distance from `start` in bytes, in the order of memory.
  template <class Visit>
  void for_each_run(const Visit& visit) const {
    if (run != 0) for_each_run(rank, 0, visit);
  }

  std::byte* start;
  Type type;
  int64_t run;
  int rank = 0;
  std::array<Axis, kMaxRank> axes{};  ///< Innermost first.
  /// The memory is someone else's, who may be waiting for what is done to it.
  bool is_borrowed = false;

 private:
  void add_axis(Axis axis);

  template <class Visit>
  void for_each_run(int depth, int64_t offset, const Visit& visit) const {
    if (depth == 0) return visit(offset * size_of(type));
    const auto [count, stride] = axes[depth - 1];
    for (int64_t i = 0; i < count; ++i) for_each_run(depth - 1, offset + i * stride, visit);
  }
};

/// Calls `visit` with a zero of the C++ type that has the size and arithmetic of `type`.
template <class Visit>
void with_element_type(Type type, const Visit& visit) {
  if (type == Type::F32) return visit(float{});
  if (type == Type::F64) return visit(double{});
  switch (size_of(type)) {
    case 1: return visit(uint8_t{});
    case 2: return visit(uint16_t{});
    case 4: return visit(uint32_t{});
    default: return visit(uint64_t{});
  }
}

}  // namespace pullback::runtime
