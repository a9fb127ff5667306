// Walks the output in its order in memory. Within one span of rows and one span of columns every element follows the
// same rule, so each band of the output falls into a few boxes, and a box is one tight loop.

#include "ops/remap/kernel.h"

#include <algorithm>
#include <span>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/remap/kernel.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "ops/remap/boxes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pullback::HWY_NAMESPACE {
namespace {

// The `index`-th element that a span takes.
struct Place {
  const Span* span;
  int64_t index;
};

// Calls `visit(from, step)` for each addend of the element at `places`. `step` is that of the last place's term.
template <class Visit>
void for_each_addend(std::span<const Place> places, const std::byte* from, const Visit& visit) {
  const auto [span, index] = places.front();
  for (const Term& term : span->terms) {
    for (int64_t repeat = 0; repeat < term.count; ++repeat) {
      const std::byte* next = from + term.first + index * term.step + repeat * term.stride;
      if (places.size() == 1) {
        visit(next, term.step);
      } else {
        for_each_addend(places.subspan(1), next, visit);
      }
    }
  }
}

// Sums `columns` neighbours, starting at `places`, in double.
template <class T>
void long_sum(std::span<Place> places, const std::byte* input, std::byte* to, int64_t columns) {
  constexpr int64_t kPiece = 256;
  const hn::CappedTag<Wide<T>, 1> d;
  double totals[kPiece];
  for (int64_t first = 0; first < columns; first += kPiece, places.back().index += kPiece) {
    const int64_t count = std::min(kPiece, columns - first);
    std::fill_n(totals, count, 0.0);
    for_each_addend(places, input, [&](const std::byte* from, int64_t step) HWY_ATTR {
      for (int64_t i = 0; i < count; ++i)
        totals[i] += hn::GetLane(load_wide(d, reinterpret_cast<const T*>(from + i * step)));
    });
    for (int64_t i = 0; i < count; ++i) {
      store_narrow(d, hn::Set(d, static_cast<Wide<T>>(totals[i])), reinterpret_cast<T*>(to) + first + i);
    }
  }
}

auto mover_for(int64_t size) {
  switch (size) {
    case 1: return &move_box<1>;
    case 2: return &move_box<2>;
    case 4: return &move_box<4>;
    case 8: return &move_box<8>;
    default: return &move_box<16>;
  }
}

const Span& span_at(const Axis& axis, int64_t position) {
  return *std::ranges::find_if(axis.spans, [=](const Span& span) { return position < span.begin + span.length; });
}

class Remapper {
 public:
  Remapper(const RemapJob& job, const RemapMemory& memory)
      : job_(job), memory_(memory), row_axis_(job.axes.size() - 2), filler_(memory.fill, job.element_size) {}

  // Writes columns [first_column, last_column) of rows [first, last), which are counted across the sheets.
  void run(int64_t first, int64_t last, int64_t first_column, int64_t last_column) {
    first_column_ = first_column;
    last_column_ = last_column;
    const int64_t height = job_.rows().length;
    for (int64_t sheet = first / height; sheet * height < last; ++sheet) {
      select_sheet(sheet);
      for (const Span& span : job_.rows().spans) {
        const int64_t top = std::max(span.begin, first - sheet * height);
        const int64_t bottom = std::min(span.begin + span.length, last - sheet * height);
        if (top < bottom) run_rows(span, top, bottom);
      }
    }
  }

 private:
  void select_sheet(int64_t sheet) {
    sheet_ = memory_.output;
    sheet_addends_ = 1;
    for (size_t axis = row_axis_; axis-- > 0;) {
      const int64_t position = sheet % job_.axes[axis].length;
      sheet /= job_.axes[axis].length;
      sheet_ += position * job_.axes[axis].output_stride;
      const Span& span = span_at(job_.axes[axis], position);
      const int64_t distance = position - span.begin;
      places_[axis] = {&span, distance / span.spacing};
      sheet_addends_ *= distance % span.spacing == 0 ? span.addends : 0;
    }
  }

  void run_rows(const Span& span, int64_t top, int64_t bottom) {
    row_addends_ = sheet_addends_ * span.addends;
    places_[row_axis_] = {&span, 0};
    if (row_addends_ > 0 && row_addends_ <= kShortSum) {
      Source* next = row_sources_;
      for_each_addend({places_, row_axis_ + 1}, memory_.input,
                      [&](const std::byte* from, int64_t step) { *next++ = {from, step, 0, step * job_.rows_ahead}; });
    }
    const int64_t spacing = span.spacing;
    int64_t taken = spacing == 1 ? top - span.begin : divide_up(top - span.begin, spacing);
    for (int64_t row = top; row < bottom; row += job_.band_rows) {
      const int64_t rows = std::min(job_.band_rows, bottom - row);
      const int64_t skipped = span.begin + taken * spacing - row;
      const int64_t taking = row_addends_ == 0 || skipped >= rows ? 0
                             : spacing == 1                       ? rows
                                                                  : divide_up(rows - skipped, spacing);
      const Row output{sheet_ + row * job_.rows().output_stride, job_.columns().output_stride};
      for (int64_t column = first_column_; column < last_column_; column += job_.band_columns) {
        const int64_t columns = std::min(job_.band_columns, last_column_ - column);
        const int64_t pitch = columns * job_.element_size;
        std::byte* band = writer_.open(output.from(column), rows * columns, job_.element_size, job_.streams);
        if (taking < rows) filler_.fill({band, 0, 1, rows * columns});
        if (taking > 0) run_band({band + skipped * pitch, pitch * spacing, taking, columns}, taken, column);
      }
      taken += taking;
    }
  }

  // The band starts at the `row`-th row that its span takes, and at `column`.
  HWY_INLINE void run_band(const Box& band, int64_t row, int64_t column) {
    for (const Span& span : job_.columns().spans) {
      const int64_t left = std::max(span.begin, column);
      const int64_t right = std::min(span.begin + span.length, column + band.columns);
      if (left >= right) continue;
      Box box{band.to + (left - column) * job_.element_size, band.pitch, band.rows, right - left};
      if (span.addends == 0) {
        filler_.fill(box);
        continue;
      }
      int64_t index = left - span.begin;
      if (span.spacing > 1 && index > 0) {
        index = divide_up(index, span.spacing);
        const int64_t gap = std::min(span.begin + index * span.spacing - left, box.columns);
        if (gap > 0) filler_.fill({box.to, box.pitch, box.rows, gap});
        box.to += gap * job_.element_size;
        box.columns -= gap;
        if (box.columns == 0) continue;
      }
      run_box(box, row, {&span, index});
    }
  }

  HWY_INLINE void run_box(const Box& box, int64_t row, Place column) {
    const int64_t addends = row_addends_ * column.span->addends;
    if (addends == 1)
      return move_(box, source_of(row_sources_[0], row, column.span->terms[0], column.index), column.span->spacing);
    if (addends > kShortSum) return run_long_sums(box, row, column);
    Source sources[kShortSum];
    Source* next = sources;
    for (const Source& rows : std::span(row_sources_, row_addends_)) {
      for (const Term& term : column.span->terms) {
        const Source source = source_of(rows, row, term, column.index);
        for (int64_t repeat = 0; repeat < term.count; ++repeat) {
          *next++ = {source.from + repeat * term.stride, source.pitch, source.step, source.ahead};
        }
      }
    }
    sum_(box, {sources, next});
  }

  HWY_INLINE Source source_of(const Source& rows, int64_t row, const Term& term, int64_t index) const {
    const int64_t along_row = term.step < 0 ? -kPrefetchBytes : kPrefetchBytes;
    return {rows.from + row * rows.pitch + term.first + index * term.step, rows.pitch, term.step,
            job_.rows_ahead > 0 ? rows.ahead : along_row};
  }

  HWY_NOINLINE void run_long_sums(const Box& box, int64_t first_row, Place column) {
    for (int64_t row = 0; row < box.rows; ++row) {
      places_[row_axis_].index = first_row + row;
      places_[row_axis_ + 1] = column;
      PULLBACK_FOR_FLOAT(job_.dtype, long_sum)({places_, row_axis_ + 2}, memory_.input, box.to + row * box.pitch,
                                               box.columns);
    }
  }

  const RemapJob& job_;
  const RemapMemory& memory_;
  const size_t row_axis_;
  const decltype(&move_box<1>) move_ = mover_for(job_.element_size);
  const decltype(&sum_box<float>) sum_ = PULLBACK_FOR_FLOAT(job_.dtype, sum_box);
  const Filler filler_;

  int64_t first_column_ = 0;
  int64_t last_column_ = 0;
  std::byte* sheet_ = nullptr;
  int64_t sheet_addends_ = 0;
  int64_t row_addends_ = 0;
  Place places_[RemapJob::kMostAxes];
  Source row_sources_[kShortSum];  // The first row that the current span takes, once for each addend.
  Writer writer_;
};

}  // namespace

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

}  // namespace pullback::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace pullback {

HWY_EXPORT(run_remap);

void remap_tasks(const RemapJob& job, const RemapMemory& memory, int64_t first, int64_t last) {
  HWY_DYNAMIC_DISPATCH(run_remap)(job, memory, first, last);
}

}  // namespace pullback
#endif
