// Padding and slicing, forwards and backwards, are one operation: each output element is the sum of some input
// elements, and which ones is decided axis by axis. An operator only describes its axes.

#pragma once

#include <cstdint>
#include <vector>

#include "core/planner.h"
#include "ops/remap/short_list.h"

namespace pullback {

/// The k-th element taken by a span adds up `count` inputs, `stride` apart, starting at `first + k * step`.
struct Term {
  int64_t first = 0;
  int64_t step = 1;
  int64_t count = 1;
  int64_t stride = 1;
};

/// Neighbouring output positions that follow one rule. Of these, the first and every `spacing`-th after it take
/// elements from the terms. The others, and all of a span without terms, get the fill value.
struct Span {
  int64_t length = 0;
  ShortList<Term, 3> terms = {};  ///< A pad has three runs.
  int64_t spacing = 1;            ///< Above 1 only if the fill value is zero and no output is a sum.

  // Set by `Axis::append`.
  int64_t begin = 0;
  int64_t addends = 0;
};

/// One axis of the output, as spans from left to right.
struct Axis {
  static constexpr size_t kMaxSpans = 7;  ///< The ends of three runs cut an axis into seven.

  /// The strides are in bytes.
  Axis(int64_t input_step, int64_t output_step) : input_stride(input_step), output_stride(output_step) {}

  /// An axis on which the output equals the input.
  static Axis identity(int64_t length, int64_t input_step, int64_t output_step);

  /// Adds a span on the right, unless it is empty. Its terms count in units of `input_stride`, and are kept in bytes.
  void append(const Span& span);

  int64_t input_stride;
  int64_t output_stride;
  int64_t length = 0;
  ShortList<Span, kMaxSpans> spans;
};

/// Finishes the plan of an operator whose `output`, which is not empty, is `input` seen through `axes`. Elements are
/// of `dtype`, which must be a float if any is a sum. The fill value is the element of `fill`, or zero without one.
Plan plan_remap(Planner& planner, const Operand& input, const Operand& output, DType dtype, std::vector<Axis> axes,
                const Operand& fill = {});

}  // namespace pullback
