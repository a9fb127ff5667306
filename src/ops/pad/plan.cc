// A mode is a rule for one axis: at most three runs, each copying a stretch of x to a stretch of y. The backward pass
// is derived by turning those runs around, so it cannot disagree with the forward pass, whatever the rank.

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "core/complex.h"
#include "core/planner.h"
#include "ops/common/selection.h"
#include "ops/remap/remap.h"
#include "pullback/pad.h"

namespace pullback {
namespace {

/// `y[begin + k] = x[first + k * step]` for k below `length`. The step is -1, 0 or 1.
struct Run {
  int64_t begin;
  int64_t length;
  int64_t first;
  int64_t step;

  int64_t lowest() const { return std::min(first, first + (length - 1) * step); }
  int64_t highest() const { return std::max(first, first + (length - 1) * step); }
};

using Runs = ShortList<Run, 3>;

struct Amounts {
  int64_t left = 0;
  int64_t right = 0;
};

// Sums of a length and two amounts can need 65 bits.
__extension__ using Exact = __int128;

Amounts amounts_of(const std::vector<int64_t>& pads, size_t axis, size_t rank) {
  const size_t pair = 2 * (rank - 1 - axis);
  return pair < pads.size() ? Amounts{pads[pair], pads[pair + 1]} : Amounts{};
}

Exact survivors(int64_t length, Amounts pads) {
  return Exact{length} + std::min<int64_t>(pads.left, 0) + std::min<int64_t>(pads.right, 0);
}

/// Why `mode` cannot pad an axis by these amounts, or nothing if it can.
std::string objection(int64_t length, Amounts pads, PadMode mode) {
  const Exact padded = Exact{length} + pads.left + pads.right;
  const Exact kept = survivors(length, pads);
  const int64_t widest = std::max(pads.left, pads.right);
  const bool crops_first = mode == PadMode::Constant || mode == PadMode::Circular;
  if (padded < 0 || (crops_first && kept < 0)) return "that crops more than there is";
  if (padded > INT64_MAX) return "the padded length overflows 64 bits";
  if (!crops_first && length == 0) return "an empty axis has no element to repeat";
  if (mode == PadMode::Reflect && widest >= length) return "a reflection must be shorter than the axis";
  if (mode == PadMode::Circular && widest > kept) {
    return fmt::format("a circular pad must not exceed the {} elements that cropping leaves",
                       static_cast<int64_t>(kept));
  }
  return {};
}

Shape check_pads(const Call& call, std::string_view name, Shape shape, const std::vector<int64_t>& pads, PadMode mode) {
  if (mode < PadMode::Constant || mode > PadMode::Circular) {
    call.refuse("{} is {} but must be Constant, Replicate, Reflect or Circular", call.spell("mode"),
                static_cast<int>(mode));
  }
  if (pads.size() % 2 != 0 || pads.size() / 2 > shape.size()) {
    call.refuse("{} is {} but must hold (left, right) pairs, at most one for each axis of {}, which has shape {}",
                call.spell("pads"), pads, name, shape);
  }
  for (size_t axis = shape.size() - pads.size() / 2; axis < shape.size(); ++axis) {
    const Amounts amounts = amounts_of(pads, axis, shape.size());
    if (const std::string reason = objection(shape[axis], amounts, mode); !reason.empty()) {
      call.refuse("{} has ({}, {}) for axis {} of {}, which has length {}, but {}", call.spell("pads"), amounts.left,
                  amounts.right, axis, name, shape[axis], reason);
    }
    shape[axis] = static_cast<int64_t>(Exact{shape[axis]} + amounts.left + amounts.right);
  }
  return shape;
}

void check(const Planner& planner, const Operand& x, const Operand& y, const std::vector<int64_t>& pads, PadMode mode) {
  const Shape expected = check_pads(planner, x.name, x.shape, pads, mode);
  if (y.shape != expected) {
    planner.refuse("{} has shape {} but must be {}, since {} has shape {} and {} is {}", y.name, y.shape, expected,
                   x.name, x.shape, planner.spell("pads"), pads);
  }
}

/// The runs of one axis, from left to right. What they leave out of y is constant.
Runs runs_of(int64_t length, int64_t padded, Amounts pads, PadMode mode) {
  Runs runs;
  // Positions [from, to) count from x's first element. `anchor` is the element that position `at` copies.
  const auto add = [&](Exact from, Exact to, Exact at, Exact anchor, int64_t step) {
    from = std::max(from, -Exact{pads.left});
    to = std::min(to, Exact{padded} - pads.left);
    if (from >= to) return;
    runs.push_back({static_cast<int64_t>(from + pads.left), static_cast<int64_t>(to - from),
                    static_cast<int64_t>(anchor + (from - at) * step), step});
  };
  const Exact before = -Exact{pads.left};
  const Exact after = Exact{length} + pads.right;
  if (mode == PadMode::Circular) {
    const Exact kept = survivors(length, pads);
    const Exact start = std::max<Exact>(before, 0);
    for (const Exact at : {start - kept, start, start + kept}) add(at, at + kept, at, start, 1);
    return runs;
  }
  const int64_t edge_step = mode == PadMode::Reflect ? -1 : 0;
  if (mode != PadMode::Constant) add(before, 0, 0, 0, edge_step);
  add(0, length, 0, 0, 1);
  if (mode != PadMode::Constant) add(length, after, length - 1, length - 1, edge_step);
  return runs;
}

void describe_forward(const Runs& runs, int64_t padded, Axis& axis) {
  for (const Run& run : runs) {
    axis.append({run.begin - axis.length});
    axis.append({run.length, {{run.first, run.step}}});
  }
  axis.append({padded - axis.length});
}

// Cuts x wherever a run starts or ends. Between two cuts, the same runs read every element.
void describe_backward(const Runs& runs, int64_t length, Axis& axis) {
  while (axis.length < length) {
    const int64_t begin = axis.length;
    int64_t end = length;
    Span span;
    for (const Run& run : runs) {
      if (run.highest() < begin) continue;
      end = std::min(end, run.lowest() > begin ? run.lowest() : run.highest() + 1);
      if (run.lowest() > begin) continue;
      span.terms.push_back({run.begin + (begin - run.first) * run.step, run.step, run.step == 0 ? run.length : 1});
    }
    span.length = end - begin;
    axis.append(span);
  }
}

std::vector<Axis> describe(const Operand& input, const Operand& output, const std::vector<int64_t>& pads, PadMode mode,
                           bool is_forward) {
  const Shape& lengths = is_forward ? input.shape : output.shape;
  const Shape& padded = is_forward ? output.shape : input.shape;
  std::vector<Axis> axes;
  axes.reserve(lengths.size() + 1);
  for (size_t axis = 0; axis < lengths.size(); ++axis) {
    // The other lengths of an empty input are unbounded, and none of it is read.
    const Runs runs = input.elements == 0
                          ? Runs()
                          : runs_of(lengths[axis], padded[axis], amounts_of(pads, axis, lengths.size()), mode);
    (is_forward ? describe_forward : describe_backward)(runs, output.shape[axis],
                                                        axes.emplace_back(input.strides[axis], output.strides[axis]));
  }
  return axes;
}

}  // namespace

Shape padded_shape(const Shape& shape, const std::vector<int64_t>& pads, PadMode mode, const Spelling& spelling) {
  const Call call("padded_shape", spelling);
  call.require_lengths(call.spell("x"), shape);
  return check_pads(call, call.spell("x"), shape, pads, mode);
}

// In every mode, the runs together read one unbroken stretch.
std::vector<detail::Selection> detail::read_by_pad(const Shape& shape, const std::vector<int64_t>& pads, PadMode mode) {
  const Shape padded = padded_shape(shape, pads, mode);
  std::vector<Selection> selections;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    int64_t first = shape[axis];
    int64_t end = 0;
    for (const Run& run : runs_of(shape[axis], padded[axis], amounts_of(pads, axis, shape.size()), mode)) {
      first = std::min(first, run.lowest());
      end = std::max(end, run.highest() + 1);
    }
    selections.push_back(first < end ? Selection{first, 1, end - first} : Selection{0, 1, 0});
  }
  return selections;
}

Plan plan_pad(const PadArguments& arguments, const Spelling& spelling) {
  Planner planner("pad", spelling);
  const Operand& x = planner.input("x", arguments.x);
  const Operand& value = planner.input("value", arguments.value);
  const Operand& y = planner.output("y", arguments.y);
  planner.require_same_dtype(y, x);
  planner.require_same_dtype(value, x);
  check(planner, x, y, arguments.pads, arguments.mode);
  if (value && arguments.mode != PadMode::Constant)
    planner.refuse("{} is given but only constant padding takes one", value.name);
  if (value && value.elements != 1)
    planner.refuse("{} has shape {} but must have one element", value.name, value.shape);
  if (!planner.has_work()) return planner.finish();

  return plan_remap(planner, x, y, x.dtype, describe(x, y, arguments.pads, arguments.mode, true), value);
}

Plan plan_pad_backward(const PadBackwardArguments& arguments, const Spelling& spelling) {
  Planner planner("pad_backward", spelling);
  const Operand& grad_y = planner.input("grad_y", arguments.grad_y);
  const Operand& grad_x = planner.output("grad_x", arguments.grad_x);
  planner.require_dtype(grad_y, {DType::Float16, DType::BFloat16, DType::Float32, DType::Float64, DType::Complex32,
                                 DType::Complex64, DType::Complex128});
  planner.require_same_dtype(grad_x, grad_y);
  check(planner, grad_x, grad_y, arguments.pads, arguments.mode);
  if (!planner.has_work()) return planner.finish();

  std::vector<Axis> axes = describe(grad_y, grad_x, arguments.pads, arguments.mode, false);
  const DType real = real_dtype(grad_x.dtype);
  if (real != grad_x.dtype) axes.push_back(Axis::identity(2, grad_x.element_size / 2, grad_x.element_size / 2));
  return plan_remap(planner, grad_y, grad_x, real, std::move(axes));
}

}  // namespace pullback
