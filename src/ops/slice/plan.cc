#include <algorithm>
#include <cstdlib>
#include <optional>
#include <utility>
#include <vector>

#include "core/planner.h"
#include "ops/common/selection.h"
#include "ops/remap/remap.h"
#include "pullback/slice.h"

namespace pullback {
namespace {

struct Selection : detail::Selection {
  size_t sliced_axis;  ///< Where it runs in the result. Meaningless if `count` is 1.
};

/// A slice applied to a shape.
struct Resolved {
  std::vector<Selection> axes;
  Shape shape;
};

enum class Item { Ellipsis, NewAxis, Index, Range };

bool has_bit(int64_t mask, size_t entry) { return entry < 64 && (static_cast<uint64_t>(mask) >> entry & 1) != 0; }

Item item_at(const Slice& slice, size_t entry) {
  if (has_bit(slice.ellipsis_mask, entry)) return Item::Ellipsis;
  if (has_bit(slice.new_axis_mask, entry)) return Item::NewAxis;
  return has_bit(slice.shrink_axis_mask, entry) ? Item::Index : Item::Range;
}

Selection select_range(std::optional<int64_t> from, std::optional<int64_t> to, int64_t step, int64_t length) {
  const int64_t start = step > 0 ? 0 : length - 1;
  const int64_t stop = step > 0 ? length : -1;
  const auto clamp = [&](int64_t bound) {
    return std::clamp(bound < 0 ? bound + length : bound, std::min(start, stop), std::max(start, stop));
  };
  const int64_t begin = from ? clamp(*from) : start;
  const int64_t end = to ? clamp(*to) : stop;
  if (step > 0 ? begin >= end : begin <= end) return {{0, 1, 0}};
  // Neither adds the step to a bound nor negates it, since either may overflow.
  const int64_t count = (end - begin + (step > 0 ? -1 : 1)) / step + 1;
  return {{begin, count > 1 ? step : 1, count}};
}

Selection select_range(const Slice& slice, size_t entry, int64_t length) {
  const auto unless = [=](int64_t mask, int64_t bound) {
    return has_bit(mask, entry) ? std::nullopt : std::optional(bound);
  };
  return select_range(unless(slice.begin_mask, slice.begin[entry]), unless(slice.end_mask, slice.end[entry]),
                      slice.strides[entry], length);
}

Selection select_index(const Call& call, const Slice& slice, size_t entry, size_t axis, int64_t length) {
  const int64_t index = slice.begin[entry];
  if (slice.strides[entry] < 0) {
    call.refuse("{}[{}] is {} but must be positive, since {} makes that entry an index", call.spell("strides"), entry,
                slice.strides[entry], call.spell("shrink_axis_mask"));
  }
  if (index < -length || index >= length) {
    call.refuse("{}[{}] is the index {} but axis {} has length {}", call.spell("begin"), entry, index, axis, length);
  }
  return {{index < 0 ? index + length : index, 1, 1}};
}

/// Returns the number of axes that no entry names, which an ellipsis covers.
size_t check_entries(const Call& call, const Slice& slice, std::string_view name, const Shape& shape) {
  const size_t entries = slice.begin.size();
  if (slice.end.size() != entries || slice.strides.size() != entries) {
    call.refuse("{}, {} and {} have lengths {}, {} and {} but must be equally long", call.spell("begin"),
                call.spell("end"), call.spell("strides"), entries, slice.end.size(), slice.strides.size());
  }
  size_t named = 0;
  size_t ellipses = 0;
  for (size_t entry = 0; entry < entries; ++entry) {
    if (slice.strides[entry] == 0)
      call.refuse("{}[{}] is 0 but a stride must not be zero", call.spell("strides"), entry);
    const Item item = item_at(slice, entry);
    if (item == Item::Ellipsis) ++ellipses;
    if (item == Item::Index || item == Item::Range) ++named;
  }
  if (ellipses > 1) {
    call.refuse("{} is {}, which marks {} entries, but a slice has one ellipsis at most", call.spell("ellipsis_mask"),
                slice.ellipsis_mask, ellipses);
  }
  if (named > shape.size()) {
    call.refuse("{} has ranges or indices for {} axes but {} has shape {}", call.spell("begin"), named, name, shape);
  }
  return shape.size() - named;
}

Resolved resolve(const Call& call, const Slice& slice, std::string_view name, const Shape& shape) {
  const size_t unnamed = check_entries(call, slice, name, shape);
  Resolved resolved;
  resolved.axes.reserve(shape.size());
  resolved.shape.reserve(shape.size());
  const auto keep = [&](Selection selection) {
    selection.sliced_axis = resolved.shape.size();
    resolved.axes.push_back(selection);
    resolved.shape.push_back(selection.count);
  };
  const auto keep_whole_until = [&](size_t end) {
    while (resolved.axes.size() < end) keep({{0, 1, shape[resolved.axes.size()]}});
  };
  for (size_t entry = 0; entry < slice.begin.size(); ++entry) {
    const size_t axis = resolved.axes.size();
    switch (item_at(slice, entry)) {
      case Item::Ellipsis: keep_whole_until(axis + unnamed); break;
      case Item::NewAxis: resolved.shape.push_back(1); break;
      case Item::Index: resolved.axes.push_back(select_index(call, slice, entry, axis, shape[axis])); break;
      case Item::Range: keep(select_range(slice, entry, shape[axis])); break;
    }
  }
  keep_whole_until(shape.size());
  return resolved;
}

void check_entries(const Call& call, const Ranges& ranges, std::string_view name, const Shape& shape) {
  const size_t entries = ranges.starts.size();
  const auto require_entries = [&](std::string_view field, const std::vector<int64_t>& list) {
    if (list.size() == entries) return;
    call.refuse("{} has length {} but {} has length {}", call.spell(field), list.size(), call.spell("starts"), entries);
  };
  require_entries("ends", ranges.ends);
  if (!ranges.axes.empty()) require_entries("axes", ranges.axes);
  if (!ranges.steps.empty()) require_entries("steps", ranges.steps);
  if (std::ranges::count(ranges.steps, 0) != 0)
    call.refuse("{} is {} but a step must not be zero", call.spell("steps"), ranges.steps);
  if (ranges.axes.empty() && entries > shape.size())
    call.refuse("{} has entries for {} axes but {} has shape {}", call.spell("starts"), entries, name, shape);
}

Resolved resolve(const Call& call, const Ranges& ranges, std::string_view name, const Shape& shape) {
  check_entries(call, ranges, name, shape);
  const int64_t rank = std::ssize(shape);
  Resolved resolved{{}, shape};
  resolved.axes.reserve(shape.size());
  for (size_t axis = 0; axis < shape.size(); ++axis) resolved.axes.push_back({{0, 1, shape[axis]}, axis});
  std::vector<bool> is_named(shape.size());
  for (size_t entry = 0; entry < ranges.starts.size(); ++entry) {
    const int64_t given = ranges.axes.empty() ? static_cast<int64_t>(entry) : ranges.axes[entry];
    if (given < -rank || given >= rank)
      call.refuse("{} names axis {} but {} has shape {}", call.spell("axes"), given, name, shape);
    const size_t axis = given < 0 ? given + rank : given;
    if (is_named[axis]) call.refuse("{} is {}, which names axis {} twice", call.spell("axes"), ranges.axes, axis);
    is_named[axis] = true;
    const int64_t step = ranges.steps.empty() ? 1 : ranges.steps[entry];
    resolved.axes[axis] = select_range(ranges.starts[entry], ranges.ends[entry], step, shape[axis]);
    resolved.axes[axis].sliced_axis = axis;
    resolved.shape[axis] = resolved.axes[axis].count;
  }
  return resolved;
}

// A `Subscript` is `Ranges` or a `Slice`.
template <class Subscript>
std::vector<Selection> check(const Planner& planner, const Subscript& subscript, const Operand& whole,
                             const Operand& part) {
  Resolved resolved = resolve(planner, subscript, whole.name, whole.shape);
  if (part.shape != resolved.shape) {
    planner.refuse("{} has shape {} but must be {}, which is what the slice takes from {} of shape {}", part.name,
                   part.shape, resolved.shape, whole.name, whole.shape);
  }
  return std::move(resolved.axes);
}

int64_t stride_in(const Operand& part, const Selection& selection) {
  return selection.count > 1 ? part.strides[selection.sliced_axis] : 0;
}

// The selected positions from left to right, which for a negative step reads the gradient backwards.
void scatter(const Selection& selection, int64_t length, Axis& axis) {
  if (selection.count > 0) {
    const int64_t last = selection.count - 1;
    const int64_t spacing = std::abs(selection.step);
    axis.append({std::min(selection.first, selection.first + last * selection.step)});
    axis.append({std::min(selection.count * spacing, length - axis.length),
                 {selection.step > 0 ? Term{0, 1} : Term{last, -1}},
                 spacing});
  }
  axis.append({length - axis.length});
}

template <class Subscript>
Shape shape_of(const Shape& shape, const Subscript& subscript, const Spelling& spelling) {
  const Call call("sliced_shape", spelling);
  call.require_lengths(call.spell("x"), shape);
  return resolve(call, subscript, call.spell("x"), shape).shape;
}

template <class Subscript>
std::vector<detail::Selection> selections_of(const Shape& shape, const Subscript& subscript) {
  const Spelling spelling;
  const Resolved resolved = resolve(Call("slice", spelling), subscript, "x", shape);
  return {resolved.axes.begin(), resolved.axes.end()};
}

template <class Subscript>
Plan plan_forward(Planner planner, const Tensor& input, const Subscript& subscript, const Tensor& output) {
  const Operand& x = planner.input("x", input);
  const Operand& y = planner.output("y", output);
  planner.require_same_dtype(y, x);
  const std::vector<Selection> selections = check(planner, subscript, x, y);
  if (!planner.has_work()) return planner.finish();

  std::vector<Axis> axes;
  axes.reserve(x.rank() + 1);
  for (size_t axis = 0; axis < x.rank(); ++axis) {
    const Selection& selection = selections[axis];
    axes.emplace_back(x.strides[axis], stride_in(y, selection))
        .append({selection.count, {{selection.first, selection.step}}});
  }
  return plan_remap(planner, x, y, x.dtype, std::move(axes));
}

template <class Subscript>
Plan plan_backward(Planner planner, const Tensor& input, const Subscript& subscript, const Tensor& output) {
  const Operand& grad_y = planner.input("grad_y", input);
  const Operand& grad_x = planner.output("grad_x", output);
  planner.require_same_dtype(grad_x, grad_y);
  const std::vector<Selection> selections = check(planner, subscript, grad_x, grad_y);
  if (!planner.has_work()) return planner.finish();

  std::vector<Axis> axes;
  axes.reserve(grad_x.rank() + 1);
  for (size_t axis = 0; axis < grad_x.rank(); ++axis) {
    scatter(selections[axis], grad_x.shape[axis],
            axes.emplace_back(stride_in(grad_y, selections[axis]), grad_x.strides[axis]));
  }
  return plan_remap(planner, grad_y, grad_x, grad_x.dtype, std::move(axes));
}

}  // namespace

Shape sliced_shape(const Shape& shape, const Ranges& ranges, const Spelling& spelling) {
  return shape_of(shape, ranges, spelling);
}

Shape sliced_shape(const Shape& shape, const Slice& slice, const Spelling& spelling) {
  return shape_of(shape, slice, spelling);
}

std::vector<detail::Selection> detail::read_by_slice(const Shape& shape, const Ranges& ranges) {
  return selections_of(shape, ranges);
}

std::vector<detail::Selection> detail::read_by_slice(const Shape& shape, const Slice& slice) {
  return selections_of(shape, slice);
}

Plan plan_slice(const SliceArguments& arguments, const Spelling& spelling) {
  return plan_forward({"slice", spelling}, arguments.x, arguments.ranges, arguments.y);
}

Plan plan_slice_backward(const SliceBackwardArguments& arguments, const Spelling& spelling) {
  return plan_backward({"slice_backward", spelling}, arguments.grad_y, arguments.ranges, arguments.grad_x);
}

Plan plan_strided_slice(const StridedSliceArguments& arguments, const Spelling& spelling) {
  return plan_forward({"strided_slice", spelling}, arguments.x, arguments.slice, arguments.y);
}

Plan plan_strided_slice_backward(const StridedSliceBackwardArguments& arguments, const Spelling& spelling) {
  return plan_backward({"strided_slice_backward", spelling}, arguments.grad_y, arguments.slice, arguments.grad_x);
}

}  // namespace pullback
