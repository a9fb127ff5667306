// Walks the output in its order in memory, a band at a time. A band is some short rows, or a piece of a long one. All
// rows of a span follow one rule, and so do the same rows of most sheets. So the rule is turned into a list of steps
// once, and each band only runs down that list.

#include "ops/remap/kernel.h"

#include <algorithm>
#include <cstring>
#include <span>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/remap/kernel.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "ops/remap/recipes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pullback::HWY_NAMESPACE {
namespace {

using namespace remap;

class Remapper {
 public:
  Remapper(const RemapJob& job, const RemapMemory& memory)
      : job_(job), memory_(memory), row_axis_(job.axes.size() - 2), recipes_(job) {
    for (int64_t at = 0; memory.fill != nullptr && at < kMoveBytes; at += job.element_size) {
      std::memcpy(pattern_ + at, memory.fill, job.element_size);
    }
    band_.fill = pattern_;
    band_.table = job.table ? &*job.table : nullptr;
    band_.origin = memory.input;
    band_.places = {places_, row_axis_ + 2};
  }

  // Writes columns [first_column, last_column) of rows [first, last), which are counted across the sheets.
  void run(int64_t first, int64_t last, int64_t first_column, int64_t last_column) {
    first_column_ = first_column;
    last_column_ = last_column;
    recipes_.set_columns(first_column, last_column);
    const int64_t height = job_.rows().length;
    int64_t sheet = first / height;
    for (size_t axis = row_axis_; axis-- > 0; sheet /= job_.axes[axis].length)
      positions_[axis] = sheet % job_.axes[axis].length;
    for (int64_t above = first / height * height; above < last; above += height) {
      select_sheet();
      for (const Span& span : job_.rows().spans) {
        const int64_t top = std::max(span.begin, first - above);
        const int64_t bottom = std::min(span.begin + span.length, last - above);
        if (top < bottom) write_rows(span, top, bottom);
      }
      for (size_t axis = row_axis_; axis-- > 0;) {
        if (++positions_[axis] != job_.axes[axis].length) break;
        positions_[axis] = 0;
      }
    }
  }

 private:
  static constexpr int64_t kMaxEdgeRows = 4;

  void select_sheet() {
    sheet_ = memory_.output;
    sheet_addends_ = 1;
    int64_t offset = 0;
    for (size_t axis = 0; axis < row_axis_; ++axis) {
      const int64_t position = positions_[axis];
      sheet_ += position * job_.axes[axis].output_stride;
      const Span* span = job_.axes[axis].spans.begin();
      while (position >= span->begin + span->length) ++span;
      const int64_t distance = position - span->begin;
      const int64_t index = span->spacing == 1 ? distance : distance / span->spacing;
      places_[axis] = {span, index};
      sheet_addends_ *= index * span->spacing == distance ? span->addends : 0;
      if (span->addends > 0) offset += span->terms[0].first + index * span->terms[0].step;
    }
    if (sheet_addends_ == 0) return;
    band_.input = memory_.input + offset;
    int64_t offsets[kShortSum];
    offsets[0] = 0;
    if (sheet_addends_ > 1 && sheet_addends_ <= kShortSum) {
      int64_t* next = offsets;
      for_each_addend({places_, row_axis_}, -offset, [&](int64_t from, int64_t /*step*/) { *next++ = from; });
    }
    recipes_.set_sheet(offsets, sheet_addends_);
  }

  HWY_INLINE void write_rows(const Span& span, int64_t top, int64_t bottom) {
    if (sheet_addends_ == 0 || span.addends == 0) return fill_rows(top, bottom);
    places_[row_axis_].span = &span;
    const std::span<const Segment> recipe = recipes_.for_rows(span);
    const int64_t skipped = span.spacing == 1 ? 0 : (span.spacing - (top - span.begin) % span.spacing) % span.spacing;
    band_.first_row = span.spacing == 1 ? top - span.begin : divide_up(top - span.begin, span.spacing);
    band_.first_element = 0;
    if (job_.band_rows == 0) return write_long_rows(recipe, span.spacing, skipped, top, bottom);
    if (span.spacing > 1) return write_spaced_rows(recipe.front().steps, span.spacing, skipped, top, bottom);
    if (job_.sheet_pitch != 0 && span.length <= kMaxEdgeRows) prefetch_next_edge(recipe.front().steps, bottom - top);
    write_short_rows(recipe.front().steps, top, bottom);
  }

  // An edge may come from the far end of its sheet, which prefetching down the rows does not reach in time.
  void prefetch_next_edge(std::span<const Step> steps, int64_t rows) const {
    const int64_t bytes = (rows * job_.columns().length * job_.element_size) + kCacheLine;
    for (const Source& source : std::ranges::max_element(steps, {}, &Step::count)->sources) {
      for (int64_t at = 0; at < bytes; at += kCacheLine) prefetch(source.in(band_), job_.sheet_pitch + at);
    }
  }

  void write_short_rows(std::span<const Step> steps, int64_t top, int64_t bottom) {
    const int64_t columns = last_column_ - first_column_;
    band_.pitch = columns * job_.element_size;
    const Source* leader = nullptr;
    for (const Step& step : steps) {
      if (job_.writer_prefetches && !step.sources.empty()) leader = &step.sources.back();
    }
    for (int64_t row = top; row < bottom; row += job_.band_rows) {
      if (leader != nullptr) writer_.prefetch_during_burst(leader->in(band_), 3 * job_.ahead / 2);
      band_.rows = std::min(job_.band_rows, bottom - row);
      band_.to = open(row_at(row), band_.rows * columns);
      for (const Step& step : steps) step.loop(step, band_);
      band_.first_row += job_.band_rows;
    }
  }

  // Filling a whole band first is cheaper than filling between its rows.
  void write_spaced_rows(std::span<const Step> steps, int64_t spacing, int64_t skipped, int64_t top, int64_t bottom) {
    const int64_t columns = last_column_ - first_column_;
    const int64_t row_bytes = columns * job_.element_size;
    band_.pitch = row_bytes * spacing;
    for (int64_t row = top; row < bottom; row += job_.band_rows) {
      const int64_t rows = std::min(job_.band_rows, bottom - row);
      std::byte* to = open(row_at(row), rows * columns);
      band_.rows = divide_up(rows - skipped, spacing);
      if (band_.rows < rows) fill_bytes(to, rows * row_bytes, pattern_);
      if (band_.rows > 0) {
        band_.to = to + skipped * row_bytes;
        for (const Step& step : steps) step.loop(step, band_);
      }
      band_.first_row += band_.rows;
      skipped += band_.rows * spacing - rows;
    }
  }

  void write_long_rows(std::span<const Segment> recipe, int64_t spacing, int64_t skipped, int64_t top, int64_t bottom) {
    band_.rows = 1;
    band_.pitch = 0;
    fill_rows(top, std::min(top + skipped, bottom));
    for (int64_t row = top + skipped; row < bottom; row += spacing, ++band_.first_row) {
      Row output = row_at(row);
      for (const Segment& segment : recipe) {
        for (int64_t repeat = 0; repeat < segment.repeats; ++repeat) {
          if (segment.columns > 0) band_.to = open(output, segment.columns);
          band_.first_element = repeat * segment.taken;
          for (const Step& step : segment.steps) step.loop(step, band_);
          if (segment.gap > 0) fill(output.from(segment.columns), segment.gap);
          output = output.from(segment.columns + segment.gap);
        }
      }
      fill_rows(row + 1, std::min(row + spacing, bottom));
    }
  }

  void fill_rows(int64_t top, int64_t bottom) {
    const int64_t columns = last_column_ - first_column_;
    if (job_.rows().output_stride == columns * job_.columns().output_stride && top < bottom)
      return fill(row_at(top), (bottom - top) * columns);
    for (int64_t row = top; row < bottom; ++row) fill(row_at(row), columns);
  }

  void fill(Row output, int64_t count) {
    for (int64_t done = 0; done < count; done += job_.band_elements) {
      const int64_t piece = std::min(job_.band_elements, count - done);
      fill_bytes(open(output.from(done), piece), piece * job_.element_size, pattern_);
    }
  }

  HWY_INLINE Row row_at(int64_t row) const {
    return Row{sheet_ + row * job_.rows().output_stride, job_.columns().output_stride}.from(first_column_);
  }

  HWY_INLINE std::byte* open(Row output, int64_t count) {
    return writer_.open(output, count, job_.element_size, job_.streams);
  }

  const RemapJob& job_;
  const RemapMemory& memory_;
  const size_t row_axis_;
  std::byte pattern_[kMoveBytes] = {};

  int64_t first_column_ = 0;
  int64_t last_column_ = 0;
  std::byte* sheet_ = nullptr;
  int64_t sheet_addends_ = 0;
  int64_t positions_[RemapJob::kMaxAxes];
  Place places_[RemapJob::kMaxAxes];
  Band band_{};
  Recipes recipes_;
  Writer writer_;
};

void run_remap(const RemapJob& job, const RemapMemory& memory, int64_t first, int64_t last) {
  Remapper remapper(job, memory);
  const int64_t width = job.columns().length;
  if (job.windows == 1) return remapper.run(first, last, 0, width);
  for (int64_t task = first; task < last; ++task) {
    const int64_t row = task / job.windows;
    const int64_t column = task % job.windows * job.window_columns;
    remapper.run(row, row + 1, column, std::min(column + job.window_columns, width));
  }
}

}  // namespace

RemapKernel kernel_for(int64_t element_size) { return {&run_remap, window_bytes(element_size)}; }

}  // namespace pullback::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace pullback {

HWY_EXPORT(kernel_for);

RemapKernel remap_kernel(int64_t element_size) { return HWY_DYNAMIC_DISPATCH(kernel_for)(element_size); }

}  // namespace pullback
#endif
