// Turns the spans of the columns into steps, for one span of rows at a time, and keeps them for later sheets.

#if defined(PULLBACK_OPS_REMAP_RECIPES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PULLBACK_OPS_REMAP_RECIPES_INL_H
#undef PULLBACK_OPS_REMAP_RECIPES_INL_H
#else
#define PULLBACK_OPS_REMAP_RECIPES_INL_H
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>

#include "ops/remap/kernel.h"
#include "ops/remap/moves-inl.h"
#include "ops/remap/sums-inl.h"
#include "ops/remap/tiles-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pullback::HWY_NAMESPACE::remap {

/// A stretch of a row: `columns` that the steps write and a `gap` of fill values, `repeats` times over. A short row is
/// one segment, without a gap or a repeat.
struct Segment {
  std::span<const Step> steps;
  int64_t columns;
  int64_t gap;
  int64_t repeats;
  int64_t taken;  ///< The elements that one repeat takes from its span.
};

class Recipes {
 public:
  explicit Recipes(const RemapJob& job) : job_(job) {}

  void set_columns(int64_t first, int64_t last) {
    first_column_ = first;
    last_column_ = last;
    forget();
  }

  /// The sheet is the sum of the input's sheets at `offsets` from the first. They are not read for a long sum.
  HWY_INLINE void set_sheet(const int64_t* offsets, int64_t addends) {
    const int64_t listed = addends <= kShortSum ? addends : 0;
    if (addends == sheet_addends_ && (listed == 1 || std::equal(offsets, offsets + listed, sheet_offsets_))) return;
    sheet_addends_ = addends;
    std::copy_n(offsets, listed, sheet_offsets_);
    forget();
  }

  /// `rows` is a span of the job's rows that takes elements. The result lasts until the next call.
  HWY_INLINE std::span<const Segment> for_rows(const Span& rows) {
    std::span<const Segment>& recipe = known_[&rows - job_.rows().spans.begin()];
    if (recipe.empty()) recipe = list(rows);
    return recipe;
  }

 private:
  // A long span gives a leading gap, the repeats and what is left. A spaced one has four steps.
  static constexpr int64_t kMaxSegments = 3 * Axis::kMaxSpans;
  static constexpr int64_t kMaxSteps = Axis::kMaxSpans * 2 * 4;
  static constexpr int64_t kMaxSources = 2 * kShortSum * Axis::kMaxSpans;

  void forget() {
    known_.fill({});
    next_segment_ = segments_;
    next_step_ = steps_;
    next_source_ = sources_;
  }

  static bool is_part_of(const Span& span, const Span& whole) {
    if (span.addends != 1) return false;
    const Term& term = span.terms[0];
    const Term& run = whole.terms[0];
    return term.first == run.first + span.begin * run.step && (span.length == 1 || term.step == run.step);
  }

  HWY_NOINLINE std::span<const Segment> list(const Span& rows) {
    if (next_segment_ > segments_ + kMaxSegments || next_step_ > steps_ + kMaxSteps ||
        next_source_ > sources_ + kMaxSources) {
      forget();
    }
    rows_ = &rows;
    const Segment* const first_segment = next_segment_;
    const Step* const first_step = next_step_;
    if (job_.underlay) list_steps(*job_.underlay, first_column_, 0, last_column_ - first_column_);
    for (const Span& span : job_.columns().spans) {
      const int64_t left = std::max(span.begin, first_column_);
      const int64_t columns = std::min(span.begin + span.length, last_column_) - left;
      if (columns <= 0 || (job_.underlay && is_part_of(span, *job_.underlay))) continue;
      if (job_.band_rows == 0) {
        list_segments(span, left - span.begin, columns);
      } else {
        list_steps(span, left - span.begin, left - first_column_, columns);
      }
    }
    if (job_.band_rows > 0) *next_segment_++ = {{first_step, next_step_}, last_column_ - first_column_, 0, 1, 0};
    return {first_segment, next_segment_};
  }

  // `position` counts from the start of the span.
  void list_segments(const Span& span, int64_t position, int64_t columns) {
    const int64_t spacing = span.spacing;
    const auto add = [&](int64_t written, int64_t length, int64_t repeats) {
      if (length == 0 || repeats == 0) return;
      const Step* const first = next_step_;
      if (written > 0) list_steps(span, position, 0, written);
      *next_segment_++ = {{first, next_step_}, written, length - written, repeats, length / spacing};
      position += length * repeats;
      columns -= length * repeats;
    };
    add(0, span.addends == 0 ? columns : std::min(round_up(position, spacing) - position, columns), 1);
    if (spacing > job_.band_elements) {
      add(1, spacing, columns / spacing);
      add(1, columns, 1);
      return;
    }
    // Whole blocks, if that is possible. The last piece takes a remainder that alone might be shorter than a block.
    const int64_t unit = spacing * kCacheLine <= job_.band_elements ? spacing * kCacheLine : spacing;
    const int64_t piece = job_.band_elements / unit * unit;
    add(piece, piece, (columns - std::min(columns, piece / 4)) / piece);
    add(columns, columns, 1);
  }

  // `column` counts from the start of the band.
  void list_steps(const Span& span, int64_t position, int64_t column, int64_t columns) {
    const int64_t addends = sheet_addends_ * rows_->addends * span.addends;
    if (addends == 0) return list_fill(column, columns);
    if (addends == 1 && !job_.table) return list_moves(span, position, column, columns);
    Step& step = *next_step_++ = {.offset = column * job_.element_size, .count = columns, .place = {&span, position}};
    if (addends > kShortSum) {
      step.loop = PULLBACK_FOR_FLOAT(job_.dtype, long_sum_rows);
      return;
    }
    step.sources = list_sources(span, position);
    step.loop = job_.table ? tile_loop(job_) : PULLBACK_FOR_FLOAT(job_.dtype, sum_loop)(step.sources, columns);
  }

  void list_fill(int64_t column, int64_t columns) {
    const int64_t bytes = columns * job_.element_size;
    *next_step_++ = {.loop = widest_loop<Fill>(bytes), .offset = column * job_.element_size, .count = bytes};
  }

  // Lists the sources of the `index`-th element that `span` takes.
  std::span<const Source> list_sources(const Span& span, int64_t index) {
    const Source* const first = next_source_;
    for (const int64_t sheet : std::span(sheet_offsets_, sheet_addends_)) {
      for_each_term({rows_, 0}, sheet, [&](int64_t row, int64_t pitch) {
        for_each_term({&span, index}, row, [&](int64_t offset, int64_t step) {
          const int64_t along = step < 0 ? -kRemapPrefetchBytes : kRemapPrefetchBytes;
          *next_source_++ = {offset, pitch, step, job_.ahead != 0 ? job_.ahead : along};
        });
      });
    }
    return {first, next_source_};
  }

  void list_moves(const Span& span, int64_t position, int64_t column, int64_t columns) {
    const int64_t size = job_.element_size;
    const int64_t spacing = span.spacing;
    const int64_t step = span.terms[0].step;
    int64_t index = spacing == 1 ? position : divide_up(position, spacing);
    const auto list = [&](Loop loop, int64_t count) {
      *next_step_++ = {loop, column * size, count, spacing, list_sources(span, index), job_.order};
    };
    if (spacing == 1 && (step == size || columns == 1)) return list(widest_loop<Copy>(columns * size), columns * size);

    const auto advance = [&](int64_t done) {
      column += done;
      columns -= done;
    };
    if (const int64_t gap = std::min(index * spacing - position, columns); gap > 0) {
      list_fill(column, gap);
      advance(gap);
    }
    const MoveLoops loops = move_loops(size, step, spacing);
    if (loops.by_block != nullptr && columns >= loops.block_count * spacing) {
      const int64_t count = columns / spacing;
      list(loops.by_block, count);
      index += count;
      advance(count * spacing);
    }
    if (spacing > 1 && columns > 1) list_fill(column, columns);
    if (columns > 0) list(loops.by_element, divide_up(columns, spacing));
  }

  const RemapJob& job_;
  int64_t first_column_ = 0;
  int64_t last_column_ = 0;
  int64_t sheet_addends_ = 0;
  int64_t sheet_offsets_[kShortSum];
  const Span* rows_ = nullptr;

  std::array<std::span<const Segment>, Axis::kMaxSpans> known_;
  Segment* next_segment_ = nullptr;
  Step* next_step_ = nullptr;
  Source* next_source_ = nullptr;
  // Each has room for the longest recipe twice. The unions leave them unconstructed, which a small call would notice.
  union {
    Segment segments_[2 * kMaxSegments];
  };
  union {
    Step steps_[2 * kMaxSteps];
  };
  Source sources_[2 * kMaxSources];
};

}  // namespace pullback::HWY_NAMESPACE::remap
HWY_AFTER_NAMESPACE();

#endif
