#include "ops/remap/strategy.h"

#include <cstdlib>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "ops/common/schedule.h"

namespace pullback {
namespace {

// Rows below this size are grouped into tiles, if those repeat often enough to repay the making of a table.
constexpr int64_t kShortRowBytes = 200;
constexpr int64_t kSmallestTileBytes = 512;
constexpr int64_t kLargestTileBytes = 4096;
constexpr int64_t kFewestTiles = 64;

// Going down a band pays from this many rows on.
constexpr int64_t kRowsDown = 4;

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

// The copy that makes up most of a row, stretched over all of it, unless that would read beyond the row's input.
std::optional<Span> underlay_of(const Axis& columns, int64_t size) {
  const Span& longest = *std::ranges::max_element(columns.spans, {}, &Span::length);
  if (longest.addends != 1 || longest.spacing != 1 || longest.terms[0].step != size ||
      4 * longest.length < 3 * columns.length) {
    return std::nullopt;
  }
  const int64_t first = longest.terms[0].first - longest.begin * size;
  const int64_t last = first + (columns.length - 1) * size;
  bool has_first = false;
  bool has_last = false;
  for (const Span& span : columns.spans) {
    for (const Term& term : span.terms) {
      has_first = has_first || term.first <= first;
      has_last = has_last || term.first + (span.length - 1) * term.step + (term.count - 1) * term.stride >= last;
    }
  }
  if (!has_first || !has_last) return std::nullopt;
  return Span{.length = columns.length, .terms = {{first, size}}, .addends = 1};
}

// Short bursts keep reads and writes flowing side by side, but each step of a band takes time to start.
int64_t streamed_band_bytes(const RemapJob& job, int64_t row_bytes) {
  if (is_spaced(job.rows()) || is_spaced(job.columns())) return 2 * kBurstBytes;
  if (job.columns().spans.size() == 1 || row_bytes >= kBurstBytes) return kBurstBytes;
  return (2 * row_bytes < kBurstBytes ? 3 : 2) * kBurstBytes;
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
  job.writer_prefetches = job.streams && !job.table && rows_touch && 4 * std::abs(pitch - row_bytes) <= row_bytes;
  if (job.writer_prefetches && job.axes.size() > 2) job.sheet_pitch = usual_step(job.axes[job.axes.size() - 3]);
  if (!rows_touch) job.band_rows = std::min<int64_t>(job.band_rows, 1);
}

}  // namespace

void choose_strategy(RemapJob& job, int64_t output_bytes, int64_t window_bytes) {
  job.most_addends = 1;
  for (const Axis& axis : job.axes) job.most_addends = std::min(job.most_addends * most_addends(axis), kShortSum + 1);
  choose_tiles(job, output_bytes, window_bytes);
  if (job.axes.size() == 1) job.axes.insert(job.axes.begin(), Axis::identity(1, 0, 0));
  choose_bands(job);
  if (job.band_rows > 0) job.underlay = underlay_of(job.columns(), job.element_size);
}

}  // namespace pullback
