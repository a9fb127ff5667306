// Turns an operator's axes into the few long ones that the kernel runs well: ordered as the output lies in memory, so
// that channels-last is no special case, and merged wherever the output is dense.

#include "ops/remap/remap.h"

#include <algorithm>
#include <cstdlib>
#include <limits>
#include <optional>
#include <utility>

#include "ops/common/schedule.h"
#include "ops/remap/kernel.h"
#include "ops/remap/strategy.h"

namespace pullback {
namespace {

// Each chunk lists its steps afresh and ends with a fence, so chunks grow as long as each thread gets this many.
constexpr int64_t kFewestChunks = 16;
constexpr int64_t kMaxGrowth = 4;

// Each span of `outer` stays one span if the input, too, runs straight on from one block of `inner` to the next.
std::optional<Axis> merge_runs(const Axis& outer, const Axis& inner) {
  if (!is_one_copy(inner) || is_spaced(outer)) return std::nullopt;
  const Term& run = inner.spans[0].terms[0];
  Axis merged(1, inner.output_stride);
  for (const Span& span : outer.spans) {
    Span longer{span.length * inner.length};
    for (const Term& term : span.terms) {
      if (span.length > 1 && term.step != run.step * inner.length) return std::nullopt;
      longer.terms.push_back({term.first + run.first, run.step, term.count, term.stride});
    }
    merged.append(longer);
  }
  return merged;
}

// One element taken in each block of `inner` makes one spaced span.
std::optional<Axis> merge_spaced(const Axis& outer, const Axis& inner) {
  const auto takes = [](const Span& span) { return span.addends > 0; };
  if (!is_one_copy(outer) || std::ranges::count_if(inner.spans, takes) != 1) return std::nullopt;
  const Span& taken = *std::ranges::find_if(inner.spans, takes);
  if (taken.length != 1) return std::nullopt;
  const Term& term = outer.spans[0].terms[0];
  Axis merged(1, inner.output_stride);
  merged.append({taken.begin});
  merged.append(
      {outer.length * inner.length - taken.begin, {{term.first + taken.terms[0].first, term.step}}, inner.length});
  return merged;
}

std::optional<Axis> merge(const Axis& outer, const Axis& inner, bool may_space) {
  if (outer.output_stride != inner.length * inner.output_stride) return std::nullopt;
  if (auto merged = merge_runs(outer, inner)) return merged;
  return may_space ? merge_spaced(outer, inner) : std::nullopt;
}

/// Returns the offset in the input that is left over from axes with nothing to decide.
int64_t simplify(std::vector<Axis>& axes, int64_t element_size, bool fills_zero) {
  const auto is_all_fill = [](const Axis& axis) { return most_addends(axis) == 0; };
  const bool takes_nothing = std::ranges::any_of(axes, is_all_fill);
  const bool may_space =
      fills_zero && std::ranges::all_of(axes, [](const Axis& axis) { return most_addends(axis) <= 1; });
  int64_t offset = 0;
  std::erase_if(axes, [&](const Axis& axis) {
    if (axis.length > 1 || !(takes_nothing || is_one_copy(axis))) return false;
    if (!takes_nothing) offset += axis.spans[0].terms[0].first;
    return true;
  });
  std::ranges::sort(axes, std::greater(), [](const Axis& axis) {
    return axis.length == 1 ? std::numeric_limits<int64_t>::max() : std::abs(axis.output_stride);
  });
  if (axes.empty() || axes.back().length == 1) axes.push_back(Axis::identity(1, element_size, element_size));
  if (takes_nothing) {
    for (Axis& axis : axes) axis = Axis::identity(axis.length, 0, axis.output_stride);
  }

  for (size_t inner = axes.size() - 1; inner > 0; --inner) {
    if (std::optional<Axis> merged = merge(axes[inner - 1], axes[inner], may_space)) {
      axes[inner - 1] = *merged;
      axes.erase(axes.begin() + static_cast<ptrdiff_t>(inner));
    }
  }
  if (takes_nothing) axes.back().spans = {{axes.back().length}};
  return offset;
}

}  // namespace

Axis Axis::identity(int64_t length, int64_t input_step, int64_t output_step) {
  Axis axis(input_step, output_step);
  axis.append({length, {Term{}}});
  return axis;
}

void Axis::append(const Span& span) {
  if (span.length == 0) return;
  if (span.terms.empty() && !spans.empty() && spans.back().addends == 0) {
    spans.back().length += span.length;
  } else {
    Span& added = spans.push_back(span);
    added.begin = length;
    for (Term& term : added.terms) {
      term.first *= input_stride;
      term.step *= input_stride;
      term.stride *= input_stride;
      added.addends += term.count;
    }
  }
  length += span.length;
}

Plan plan_remap(Planner& planner, const Operand& input, const Operand& output, DType dtype, std::vector<Axis> axes,
                const Operand& fill) {
  RemapJob job{std::move(axes), dtype, static_cast<int64_t>(size_of(dtype))};
  const int64_t offset = simplify(job.axes, job.element_size, !fill);
  // A small slice of a large input moves little, whereas a sum reads all that it is given.
  const int64_t traffic = output.bytes() + std::min(input.bytes(), kShortSum * output.bytes());
  job.streams = output.bytes() + std::min(input.bytes(), 2 * output.bytes()) > tuning.streaming_bytes;

  const RemapKernel kernel = remap_kernel(job.element_size);
  choose_strategy(job, output.bytes(), kernel.window_bytes);

  const int64_t width = job.columns().length;
  const int64_t all_rows = output.bytes() / (width * job.element_size);
  job.window_columns =
      job.table ? width : round_up(divide_up(width, divide_up(traffic / all_rows, tuning.chunk_bytes)), kCacheLine);
  job.windows = divide_up(width, job.window_columns);

  const int64_t tasks = all_rows * job.windows;
  const int64_t growth =
      std::clamp<int64_t>(traffic / tuning.chunk_bytes / (kFewestChunks * threads_here()), 1, kMaxGrowth);
  const Schedule schedule(tasks, traffic / tasks / growth);
  const auto slot = [](const Operand& operand) {
    return operand.elements > 0 ? std::optional(operand.slot) : std::nullopt;
  };
  return planner.finish([=, job = std::move(job), from = slot(input), to = output.slot, value = slot(fill)](
                            Addresses addresses, std::byte* /*workspace*/) {
    const RemapMemory memory{from ? static_cast<const std::byte*>(addresses[*from]) + offset : nullptr,
                             static_cast<std::byte*>(addresses[to]),
                             value ? static_cast<const std::byte*>(addresses[*value]) : nullptr};
    schedule.run([&](int64_t first, int64_t last, int /*worker*/) { kernel.run(job, memory, first, last); });
  });
}

}  // namespace pullback
