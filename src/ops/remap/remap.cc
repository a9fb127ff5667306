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

namespace pullback {
namespace {

// A small block of axes is spelled out span by span if it repeats often enough to repay the planning.
constexpr int64_t kSmallBlockBytes = 1024;
constexpr int64_t kSmallBlockRepeats = 64;
// A band needs about this much output for each span of columns, to outweigh the cost of starting a span.
constexpr int64_t kBandBytesPerSpan = 128;

int64_t most_addends(const Axis& axis) { return std::ranges::max_element(axis.spans, {}, &Span::addends)->addends; }

bool is_spaced(const Axis& axis) {
  return std::ranges::any_of(axis.spans, [](const Span& span) { return span.spacing > 1; });
}

bool is_one_copy(const Axis& axis) { return axis.spans.size() == 1 && axis.spans[0].addends == 1 && !is_spaced(axis); }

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
    merged.append(std::move(longer));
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

// Repeats the spans of `inner` for each position of `outer`.
Axis spell_out(const Axis& outer, const Axis& inner) {
  Axis merged(1, inner.output_stride);
  for (const Span& block : outer.spans) {
    for (int64_t position = 0; position < block.length; ++position) {
      if (block.addends == 0 || position % block.spacing != 0) {
        merged.append({inner.length});
        continue;
      }
      for (const Span& span : inner.spans) {
        Span copy{span.length, {}, span.spacing};
        for (const Term& term : block.terms) {
          for (int64_t repeat = 0; repeat < term.count; ++repeat) {
            for (Term shifted : span.terms) {
              shifted.first += term.first + position / block.spacing * term.step + repeat * term.stride;
              copy.terms.push_back(shifted);
            }
          }
        }
        merged.append(std::move(copy));
      }
    }
  }
  return merged;
}

std::optional<Axis> merge(const Axis& outer, const Axis& inner, const Operand& output, bool may_space) {
  if (outer.output_stride != inner.length * inner.output_stride) return std::nullopt;
  if (auto merged = merge_runs(outer, inner)) return merged;
  if (auto merged = may_space ? merge_spaced(outer, inner) : std::nullopt) return merged;
  const int64_t block_bytes = outer.length * outer.output_stride;
  const bool is_small = block_bytes > 0 && block_bytes <= kSmallBlockBytes && !is_one_copy(outer) &&
                        output.bytes() >= kSmallBlockRepeats * block_bytes;
  if (is_small && most_addends(outer) * most_addends(inner) <= kShortSum) return spell_out(outer, inner);
  return std::nullopt;
}

/// Returns the offset in the input that is left over from axes with nothing to decide.
int64_t simplify(std::vector<Axis>& axes, const Operand& output, int64_t element_size, bool fills_zero) {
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
    if (std::optional<Axis> merged = merge(axes[inner - 1], axes[inner], output, may_space)) {
      axes[inner - 1] = std::move(*merged);
      axes.erase(axes.begin() + static_cast<ptrdiff_t>(inner));
    }
  }
  if (takes_nothing) axes.back().spans = {{axes.back().length}};
  if (axes.size() == 1) axes.insert(axes.begin(), Axis::identity(1, 0, 0));
  return offset;
}

}  // namespace

Axis Axis::identity(int64_t length, int64_t input_step, int64_t output_step) {
  Axis axis(input_step, output_step);
  axis.append({length, {Term{}}});
  return axis;
}

void Axis::append(Span span) {
  if (span.length == 0) return;
  span.begin = length;
  length += span.length;
  for (Term& term : span.terms) {
    term.first *= input_stride;
    term.step *= input_stride;
    term.stride *= input_stride;
    span.addends += term.count;
  }
  if (span.addends == 0 && !spans.empty() && spans.back().addends == 0) {
    spans.back().length += span.length;
  } else {
    spans.push_back(std::move(span));
  }
}

Plan plan_remap(Planner& planner, const Operand& input, const Operand& output, DType dtype, std::vector<Axis> axes,
                const Operand& fill) {
  RemapJob job{std::move(axes), dtype, static_cast<int64_t>(size_of(dtype))};
  const int64_t offset = simplify(job.axes, output, job.element_size, !fill);
  // A small slice of a large input moves little, whereas a sum reads all that it is given.
  const int64_t traffic = output.bytes() + std::min(input.bytes(), kShortSum * output.bytes());
  job.streams = output.bytes() + std::min(input.bytes(), 2 * output.bytes()) > tuning.streaming_bytes;

  const Axis& columns = job.columns();
  const int64_t row_bytes = columns.length * job.element_size;
  const int64_t all_rows = output.bytes() / row_bytes;
  const int64_t band_bytes =
      job.streams ? std::clamp(kBandBytesPerSpan * std::ssize(columns.spans), kBurstBytes, kStageBytes) : kStageBytes;
  const bool rows_touch = columns.output_stride == job.element_size && job.rows().output_stride == row_bytes;
  // A band with gaps between its rows is filled first, which pays only for short rows.
  const bool shares_band = rows_touch && (!is_spaced(job.rows()) || row_bytes < kBandBytesPerSpan);
  job.band_rows = shares_band ? std::max<int64_t>(band_bytes / row_bytes, 1) : 1;
  job.band_columns = std::min(columns.length, band_bytes / job.element_size);
  job.rows_ahead = row_bytes < kPrefetchBytes ? divide_up(kPrefetchBytes, row_bytes) : 0;
  job.window_columns =
      round_up(divide_up(columns.length, divide_up(traffic / all_rows, tuning.chunk_bytes)), kCacheLine);
  job.windows = divide_up(columns.length, job.window_columns);

  const int64_t tasks = all_rows * job.windows;
  const Schedule schedule(tasks, traffic / tasks);
  const auto slot = [](const Operand& operand) {
    return operand.elements > 0 ? std::optional(operand.slot) : std::nullopt;
  };
  return planner.finish([=, job = std::move(job), from = slot(input), to = output.slot, value = slot(fill)](
                            Addresses addresses, std::byte* /*workspace*/) {
    const RemapMemory memory{from ? static_cast<const std::byte*>(addresses[*from]) + offset : nullptr,
                             static_cast<std::byte*>(addresses[to]),
                             value ? static_cast<const std::byte*>(addresses[*value]) : nullptr};
    schedule.run([&](int64_t first, int64_t last, int /*worker*/) { remap_tasks(job, memory, first, last); });
  });
}

}  // namespace pullback
