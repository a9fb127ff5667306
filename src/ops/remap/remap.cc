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

// Rows below this size are grouped into tiles, if those repeat often enough to repay the making of a table.
constexpr int64_t kShortRowBytes = 200;
constexpr int64_t kSmallestTileBytes = 512;
constexpr int64_t kLargestTileBytes = 4096;
constexpr int64_t kFewestTiles = 64;

// Going down a band pays from this many rows on.
constexpr int64_t kRowsDown = 4;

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

// The step, in the input, of most of the axis.
int64_t usual_step(const Axis& axis) {
  const auto taken = [](const Span& span) { return span.addends > 0 ? span.length : 0; };
  const Span& longest = *std::ranges::max_element(axis.spans, {}, taken);
  int64_t step = 0;
  for (const Term& term : longest.terms) step = step == 0 ? term.step : step;
  return step;
}

// Cuts `axis`, which is one copy, into blocks of `length`. Returns the axis that counts the blocks.
Axis split_off_blocks(Axis& axis, int64_t length) {
  const Term term = axis.spans[0].terms[0];
  Axis blocks = Axis::identity(axis.length / length, term.step * length, axis.output_stride * length);
  axis = Axis(1, axis.output_stride);
  axis.append({length, {term}});
  return blocks;
}

// Replaces the last axes by one whose rows are tiles, if the rows are short and there are many of them.
void choose_tiles(RemapJob& job, int64_t output_bytes, int64_t window_bytes) {
  const int64_t size = job.element_size;
  const int64_t largest = std::min(kLargestTileBytes, output_bytes / kFewestTiles);
  int64_t tile_bytes = job.columns().length * size;
  if (2 * size > window_bytes || tile_bytes > std::min(kShortRowBytes, largest) || job.most_addends == 0 ||
      job.most_addends > kShortSum || job.columns().output_stride != size ||
      2 * std::abs(usual_step(job.columns())) > window_bytes) {
    return;
  }
  std::vector<Axis> axes = job.axes;
  size_t first = axes.size() - 1;
  while (first > 0 && axes[first - 1].output_stride == tile_bytes) {
    Axis& outer = axes[first - 1];
    if (!is_one_copy(outer)) {
      if (outer.length * tile_bytes > largest) break;
      tile_bytes *= axes[--first].length;
      continue;
    }
    int64_t length = divide_up(kSmallestTileBytes, tile_bytes);
    while (length < outer.length && length * tile_bytes <= largest && outer.length % length != 0) ++length;
    length = std::min(length, outer.length);
    if (length > 1 && length * tile_bytes <= largest) {
      const Axis blocks = split_off_blocks(outer, length);
      tile_bytes *= length;
      if (blocks.length == 1) {
        --first;
        continue;
      }
      axes.insert(axes.begin() + static_cast<ptrdiff_t>(first - 1), blocks);
    }
    break;
  }
  job.table = make_table(std::span(axes).subspan(first), size, window_bytes);
  if (!job.table) return;
  axes.erase(axes.begin() + static_cast<ptrdiff_t>(first), axes.end());
  axes.push_back(Axis::identity(tile_bytes / size, 0, size));
  job.axes = std::move(axes);
}

// Short bursts keep reads and writes flowing side by side, but each step of a band takes time to start.
int64_t streamed_band_bytes(const RemapJob& job, int64_t row_bytes) {
  if (is_spaced(job.rows()) || is_spaced(job.columns())) return 2 * kBurstBytes;
  return job.columns().spans.size() > 1 && 2 * row_bytes < kBurstBytes ? 2 * kBurstBytes : kBurstBytes;
}

// A row is long if a band holds only a piece of it.
void choose_bands(RemapJob& job) {
  const int64_t row_bytes = job.columns().length * job.element_size;
  const int64_t band_bytes = job.streams ? streamed_band_bytes(job, row_bytes) : kStageBytes / 2;
  job.band_elements = band_bytes / job.element_size;
  if (job.table) {
    job.band_rows = std::min(round_up(divide_up(band_bytes, row_bytes), kTilesAtOnce), kStageBytes / row_bytes);
  } else if (2 * row_bytes <= 3 * band_bytes) {
    job.band_rows = (band_bytes + row_bytes / 2) / row_bytes;
  }
  if (job.band_rows == 0 && row_bytes >= kRemapPrefetchBytes) return;

  const int64_t pitch = usual_step(job.rows());
  const int64_t step = usual_step(job.columns());
  const int64_t read_bytes = job.table ? std::abs(pitch) : job.columns().length * std::abs(step);
  if (job.streams && job.band_rows > 0 && 2 * std::abs(pitch) > 3 * read_bytes) {
    job.order = Order::Down;
    job.band_rows = std::max(job.band_rows, std::min(kRowsDown, kStageBytes / 2 / row_bytes));
  } else if (step < 0 && pitch > 0) {
    job.order = Order::Backwards;
  }
  job.ahead = pitch * std::max(divide_up(kRemapPrefetchBytes, std::max(row_bytes, read_bytes)), job.band_rows);
  const bool rows_touch = job.columns().output_stride == job.element_size && job.rows().output_stride == row_bytes;
  if (!rows_touch) job.band_rows = std::min<int64_t>(job.band_rows, 1);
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

  job.most_addends = 1;
  for (const Axis& axis : job.axes) job.most_addends = std::min(job.most_addends * most_addends(axis), kShortSum + 1);
  const RemapKernel kernel = remap_kernel(job.element_size);
  choose_tiles(job, output.bytes(), kernel.window_bytes);
  if (job.axes.size() == 1) job.axes.insert(job.axes.begin(), Axis::identity(1, 0, 0));
  choose_bands(job);

  const int64_t width = job.columns().length;
  const int64_t all_rows = output.bytes() / (width * job.element_size);
  job.window_columns =
      job.table ? width : round_up(divide_up(width, divide_up(traffic / all_rows, tuning.chunk_bytes)), kCacheLine);
  job.windows = divide_up(width, job.window_columns);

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
    schedule.run([&](int64_t first, int64_t last, int /*worker*/) { kernel.run(job, memory, first, last); });
  });
}

}  // namespace pullback
