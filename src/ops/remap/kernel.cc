// Walks the output in its order in memory, a band of rows at a time. All rows of a span follow the same rule, so the
// spans of the columns are turned into a list of steps once, and each band only runs down that list.

#include "ops/remap/kernel.h"

#include <algorithm>
#include <cstring>
#include <span>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/remap/kernel.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "ops/remap/steps-inl.h"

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

const Span& span_at(const Axis& axis, int64_t position) {
  return *std::ranges::find_if(axis.spans, [=](const Span& span) { return position < span.begin + span.length; });
}

class Remapper {
 public:
  Remapper(const RemapJob& job, const RemapMemory& memory)
      : job_(job), memory_(memory), row_axis_(job.axes.size() - 2) {
    for (int64_t at = 0; memory.fill != nullptr && at < kMoveBytes; at += job.element_size) {
      std::memcpy(pattern_ + at, memory.fill, job.element_size);
    }
  }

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
  static constexpr int64_t kMostSteps = 160;
  static constexpr int64_t kMostSources = 640;
  static constexpr int64_t kMostStepsPerSpan = 4;

  // The rows of a band that take elements, the first of which is the `first`-th that its span takes.
  struct Band {
    std::byte* to;
    int64_t pitch;
    int64_t first;
    int64_t rows;
  };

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
    has_steps_ = false;
    const int64_t spacing = span.spacing;
    int64_t taken = spacing == 1 ? top - span.begin : divide_up(top - span.begin, spacing);
    for (int64_t row = top; row < bottom; row += job_.band_rows) {
      const int64_t rows = std::min(job_.band_rows, bottom - row);
      const int64_t skipped = span.begin + taken * spacing - row;
      int64_t taking = row_addends_ == 0 ? 0 : std::max<int64_t>(rows - skipped, 0);
      if (spacing > 1 && taking > 1) taking = divide_up(taking, spacing);
      const Row output{sheet_ + row * job_.rows().output_stride, job_.columns().output_stride};
      for (int64_t column = first_column_; column < last_column_; column += job_.band_columns) {
        const int64_t columns = std::min(job_.band_columns, last_column_ - column);
        const int64_t pitch = columns * job_.element_size;
        std::byte* to = writer_.open(output.from(column), rows * columns, job_.element_size, job_.streams);
        if (taking < rows) run_step(fill_step(0, rows * columns), {to, 0, 0, 1});
        if (taking == 0) continue;
        if (has_steps_) {
          run_steps({to + skipped * pitch, pitch * spacing, taken, taking});
        } else {
          list_and_run({to + skipped * pitch, pitch * spacing, taken, taking}, column, column + columns);
        }
      }
      taken += taking;
    }
  }

  static HWY_INLINE void run_step(const Step& step, const Band& band) {
    step.loop(step, band.to + step.offset, band.pitch, band.first, band.rows);
  }

  HWY_INLINE void run_steps(const Band& band) const {
    for (const Step* step = steps_; step != next_step_; ++step) run_step(*step, band);
  }

  // The list serves the next band too, if it is for the same columns and holds all their work.
  void list_and_run(const Band& band, int64_t first, int64_t last) {
    has_steps_ = first == first_column_ && last == last_column_;
    clear_steps();
    for (const Span& span : job_.columns().spans) {
      const int64_t left = std::max(span.begin, first);
      const int64_t columns = std::min(span.begin + span.length, last) - left;
      if (columns <= 0) continue;
      if (std::end(steps_) - next_step_ < kMostStepsPerSpan || std::end(sources_) - next_source_ < kShortSum) {
        run_steps(band);
        clear_steps();
        has_steps_ = false;
      }
      const int64_t addends = row_addends_ * span.addends;
      if (addends == 0) {
        *next_step_++ = fill_step(left - first, columns);
      } else if (addends == 1) {
        list_moves(span, left - span.begin, left - first, columns);
      } else if (addends <= kShortSum) {
        list_sums(span, left - span.begin, left - first, columns);
      } else {
        run_long_sums(band, {&span, left - span.begin}, left - first, columns);
        has_steps_ = false;
      }
    }
    run_steps(band);
  }

  void clear_steps() {
    next_step_ = steps_;
    next_source_ = sources_;
  }

  HWY_INLINE Step fill_step(int64_t column, int64_t columns) const {
    const int64_t bytes = columns * job_.element_size;
    return {copy_loop<true>(bytes), column * job_.element_size, bytes, 1, &fill_source_, 1};
  }

  // Lists the sources of the `index`-th element that `span` takes.
  HWY_INLINE std::span<const Source> list_sources(const Span& span, int64_t index) {
    const Source* const first = next_source_;
    for (const Source& rows : std::span(row_sources_, row_addends_)) {
      for (const Term& term : span.terms) {
        const int64_t ahead = job_.rows_ahead > 0 ? rows.ahead : term.step < 0 ? -kPrefetchBytes : kPrefetchBytes;
        for (int64_t repeat = 0; repeat < term.count; ++repeat) {
          *next_source_++ = {rows.from + term.first + index * term.step + repeat * term.stride, rows.pitch, term.step,
                             ahead};
        }
      }
    }
    return {first, next_source_};
  }

  // `position` counts from the start of the span, and `column` from that of the band.
  HWY_INLINE void list_moves(const Span& span, int64_t position, int64_t column, int64_t columns) {
    const int64_t size = job_.element_size;
    const int64_t spacing = span.spacing;
    const int64_t step = span.terms[0].step;
    if (spacing == 1 && (step == size || columns == 1)) {
      *next_step_++ = {
          copy_loop<false>(columns * size), column * size, columns * size, 1, list_sources(span, position).data(), 1};
      return;
    }
    int64_t index = divide_up(position, spacing);
    const auto advance = [&](int64_t done) {
      column += done;
      columns -= done;
    };
    const auto list = [&](Loop loop, int64_t count) {
      *next_step_++ = {loop, column * size, count, spacing, list_sources(span, index).data(), 1};
      index += count;
      advance(count * spacing);
    };
    if (const int64_t gap = std::min(index * spacing - position, columns); gap > 0) {
      *next_step_++ = fill_step(column, gap);
      advance(gap);
    }
    const MoveLoops loops = move_loops(size, step, spacing);
    // Nothing may be read after the last element.
    const int64_t shuffled = step > size ? columns - 1 : columns / spacing;
    if (loops.by_shuffle != nullptr && shuffled * size >= kBlockBytes) list(loops.by_shuffle, shuffled);
    if (spacing > 1 && columns > 1) *next_step_++ = fill_step(column, columns);
    if (columns > 0) list(loops.by_element, divide_up(columns, spacing));
  }

  void list_sums(const Span& span, int64_t position, int64_t column, int64_t columns) {
    const std::span<const Source> sources = list_sources(span, position);
    *next_step_++ = {PULLBACK_FOR_FLOAT(job_.dtype, sum_loop)(sources, columns),
                     column * job_.element_size,
                     columns,
                     1,
                     sources.data(),
                     std::ssize(sources)};
  }

  void run_long_sums(const Band& band, Place place, int64_t column, int64_t columns) {
    for (int64_t row = 0; row < band.rows; ++row) {
      places_[row_axis_].index = band.first + row;
      places_[row_axis_ + 1] = place;
      const auto sum = PULLBACK_FOR_FLOAT(job_.dtype, long_sum);
      sum({places_, row_axis_ + 2}, memory_.input, band.to + row * band.pitch + column * job_.element_size, columns);
    }
  }

  const RemapJob& job_;
  const RemapMemory& memory_;
  const size_t row_axis_;
  std::byte pattern_[kMoveBytes] = {};
  const Source fill_source_{pattern_, 0, 0, 0};

  int64_t first_column_ = 0;
  int64_t last_column_ = 0;
  std::byte* sheet_ = nullptr;
  int64_t sheet_addends_ = 0;
  int64_t row_addends_ = 0;
  Place places_[RemapJob::kMostAxes];
  Source row_sources_[kShortSum];  // The first row that the current span takes, once for each addend.

  bool has_steps_ = false;
  Step* next_step_ = nullptr;
  Source* next_source_ = nullptr;
  Step steps_[kMostSteps];
  Source sources_[kMostSources];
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
