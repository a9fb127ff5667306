#include <algorithm>
#include <cstring>
#include <type_traits>

#include "ops/modulate/job.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/modulate/tile.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "ops/modulate/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pullback::HWY_NAMESPACE {
namespace {

// The same elements in the order that a `Pack<T>` has them.
template <class T, class C>
HWY_INLINE Pack<T> reorder(Pack<C> pack) {
#if HWY_TARGET != HWY_SCALAR
  constexpr WideTag<T> d;
  if constexpr (Pack<T>::kIsInterleaved && !Pack<C>::kIsInterleaved) {
    return {hn::ConcatEven(d, pack.second, pack.first), hn::ConcatOdd(d, pack.second, pack.first)};
  } else if constexpr (!Pack<T>::kIsInterleaved && Pack<C>::kIsInterleaved) {
    HWY_ALIGN float in_order[Pack<T>::kSize];
    hn::StoreInterleaved2(pack.first, pack.second, d, in_order);
    return Pack<T>::restore(in_order);
  }
#endif
  return {pack.first, pack.second};
}

// Moves a row of coefficients of type `C` into or out of a scratch row.
template <class T, class C>
struct Converter {
  static constexpr int64_t kSize = Pack<C>::kSize;

  static void load(Row row, int64_t columns, Wide<T> offset, Wide<T>* to) {
    const int64_t count = std::min(columns, kSize);
    const bool is_direct = row.stride == sizeof(C) && count == kSize;
    C buffer[kSize] = {};
    for (int64_t slot = 0; slot < columns; slot += kSize) {
      const Row from = row.from(std::min(slot, columns - count));
      if (!is_direct) copy_elements({reinterpret_cast<std::byte*>(buffer), sizeof(C)}, from, count, sizeof(C));
      Pack<T> values = reorder<T>(Pack<C>::load(is_direct ? &from.at<C>(0) : buffer));
      (offset == 0 ? values : values.plus(Pack<T>::all(offset))).save(to + slot);
    }
  }

  static void store(const Wide<T>* from, Row row, int64_t columns) {
    const int64_t count = std::min(columns, kSize);
    const bool is_direct = row.stride == sizeof(C) && count == kSize;
    C buffer[kSize];
    for (int64_t slot = 0; slot < columns; slot += kSize) {
      const Row to = row.from(std::min(slot, columns - count));
      reorder<C>(Pack<T>::restore(from + slot)).store(is_direct ? &to.at<C>(0) : buffer);
      if (!is_direct) copy_elements(to, {reinterpret_cast<std::byte*>(buffer), sizeof(C)}, count, sizeof(C));
    }
  }
};

template <class T, class Visit>
HWY_INLINE void with_converter([[maybe_unused]] DType dtype, const Visit& visit) {
  if constexpr (std::is_same_v<T, double>) {
    visit(Converter<T, double>());
  } else if (dtype == DType::Float16) {
    visit(Converter<T, Float16>());
  } else if (dtype == DType::BFloat16) {
    visit(Converter<T, BFloat16>());
  } else {
    visit(Converter<T, float>());
  }
}

// Arithmetic on scratch rows, which the compiler vectorises.

template <class Number>
void clear(Number* const (&rows)[2], int64_t count) {
  for (Number* row : rows) {
    if (row != nullptr) std::memset(row, 0, count * sizeof(Number));
  }
}

template <class W>
HWY_NOINLINE void add(double* HWY_RESTRICT total, const W* HWY_RESTRICT values, int64_t count) {
  for (int64_t i = 0; i < count; ++i) total[i] += values[i];
}

template <class Total, class W>
HWY_NOINLINE void add_products(Total* HWY_RESTRICT total, const W* left, const W* right, int64_t count) {
  for (int64_t i = 0; i < count; ++i) total[i] += left[i] * right[i];
}

template <class W>
HWY_NOINLINE void multiply(W* HWY_RESTRICT values, const W* HWY_RESTRICT factors, int64_t count) {
  for (int64_t i = 0; i < count; ++i) values[i] *= factors[i];
}

template <class W>
HWY_NOINLINE void round_totals(W* const (&sums)[2], double* const (&totals)[2], int64_t count) {
  for (int sum = 0; sum < 2; ++sum) {
    if (totals[sum] == nullptr) continue;
    for (int64_t i = 0; i < count; ++i) sums[sum][i] = static_cast<W>(totals[sum][i]);
  }
}

}  // namespace

template <class T>
Tile<T>::Tile(const ModulateJob& job, const ModulateMemory& memory)
    : job_(job), memory_(memory), factor_(reinterpret_cast<W*>(memory.scratch)), spare_(factor_ + job.tile_columns) {
  const int64_t length = job.tile_columns;
  // The shift shares its row with a sum, since it is used only going forward.
  if (job.shift || (job.bias && !job.norm->is_backward)) shift_ = factor_ + 2 * length;
  auto* const doubles = reinterpret_cast<double*>(factor_ + 4 * length);
  for (int sum = 0; sum < 2; ++sum) {
    if (!job.needs_sum(sum)) continue;
    sums_[sum] = factor_ + (2 + sum) * length;
    totals_[sum] = doubles + sum * length;
    if (job.sums_over_batch()) group_totals_[sum] = doubles + (2 + sum) * length;
  }
}

// An absent row counts as zero.
template <class T>
void Tile<T>::load(const Coefficients& from, W offset, W* to) const {
  if (!from) {
    for (int64_t slot = 0; slot < slots_; slot += Pack<T>::kSize) Pack<T>::all(offset).save(to + slot);
    return;
  }
  const Row row = from.at(memory_.addresses, matrix_).from(first_column_);
  with_converter<T>(from.dtype(), [&](auto converter) HWY_ATTR { converter.load(row, columns_, offset, to); });
}

template <class T>
void Tile<T>::store(const W* from, const Coefficients& to) const {
  if (!to) return;
  const Row row = to.at(memory_.addresses, matrix_).from(first_column_);
  with_converter<T>(to.dtype(), [&](auto converter) HWY_ATTR { converter.store(from, row, columns_); });
}

template <class T>
void Tile<T>::load_coefficients() {
  if (!job_.result) return;
  load(job_.scale, job_.scale ? job_.scale_offset : 1, factor_);
  if (shift_ != nullptr) load(job_.shift, 0, shift_);
  if (shift_ != nullptr && job_.bias) {
    load(job_.bias, 0, spare_);
    add_products(shift_, spare_, factor_, slots_);
  }
  if (job_.weight) {
    load(job_.weight, 0, spare_);
    multiply(factor_, spare_, slots_);
  }
}

template <class T>
void Tile<T>::begin_group() {
  clear(group_totals_, slots_);
}

template <class T>
void Tile<T>::begin_rows() {
  load_coefficients();
  clear(sums_, slots_);
  block_rows_ = 0;
  has_totals_ = false;
}

template <class T>
void Tile<T>::end_block() {
  if (!has_totals_) clear(totals_, slots_);
  for (int sum = 0; sum < 2; ++sum) {
    if (sums_[sum] != nullptr) add(totals_[sum], sums_[sum], slots_);
  }
  clear(sums_, slots_);
  block_rows_ = 0;
  has_totals_ = true;
}

template <class T>
void Tile<T>::end_rows(int64_t task) {
  if (has_totals_) {
    end_block();
    round_totals(sums_, totals_, slots_);
  }
  if (job_.segments > 1) {
    save_partials(task);
  } else {
    end_matrix();
  }
}

// Turns the sums over a whole matrix into gradients.
template <class T>
void Tile<T>::end_matrix() {
  // A sum over no rows is zero even if a coefficient is not finite.
  if (job_.sums_over_batch() && job_.rows > 0) {
    load(job_.scale, 1, spare_);
    for (int sum = 0; sum < 2; ++sum) {
      if (sums_[sum] != nullptr) add_products(group_totals_[sum], sums_[sum], spare_, slots_);
    }
  }
  if (job_.grad_scale && job_.weight && job_.rows > 0) {
    load(job_.weight, 0, spare_);
    multiply(sums_[0], spare_, slots_);
  }
  if (job_.grad_scale && job_.bias && job_.rows > 0) {
    load(job_.bias, 0, spare_);
    add_products(sums_[0], sums_[1], spare_, slots_);
  }
  store(sums_[0], job_.grad_scale);
  store(sums_[1], job_.grad_shift);
}

template <class T>
void Tile<T>::end_group(int64_t task) {
  if (!job_.sums_over_batch()) return;
  round_totals(sums_, group_totals_, slots_);
  if (job_.groups > 1) return save_partials(task);
  store(sums_[0], job_.grad_weight);
  store(sums_[1], job_.grad_bias);
}

template <class T>
void Tile<T>::add_segments(int64_t item) {
  select(item / job_.tiles, item % job_.tiles);
  const int64_t first_task = item * job_.segments;
  add_partials(first_task, 1, job_.segments);
  begin_group();
  end_matrix();
  end_group(first_task);
}

template <class T>
void Tile<T>::add_groups(int64_t tile) {
  select(0, tile);
  add_partials(tile * job_.segments, job_.tiles * job_.segments, job_.groups);
  store(sums_[0], job_.grad_weight);
  store(sums_[1], job_.grad_bias);
}

template <class T>
void Tile<T>::add_partials(int64_t first_task, int64_t step, int64_t count) {
  clear(totals_, slots_);
  for (int64_t i = 0; i < count; ++i) {
    for (int sum = 0; sum < 2; ++sum) {
      if (sums_[sum] != nullptr) add(totals_[sum], partial(first_task + i * step, sum), slots_);
    }
  }
  round_totals(sums_, totals_, slots_);
}

template <class T>
void Tile<T>::save_partials(int64_t task) const {
  for (int sum = 0; sum < 2; ++sum) {
    if (sums_[sum] != nullptr) std::copy_n(sums_[sum], slots_, partial(task, sum));
  }
}

template <class T>
Wide<T>* Tile<T>::partial(int64_t task, int sum) const {
  return reinterpret_cast<W*>(memory_.partials + task * job_.partial_bytes()) +
         (sums_[0] != nullptr ? sum : 0) * job_.tile_columns;
}

template class Tile<Float16>;
template class Tile<BFloat16>;
template class Tile<float>;
template class Tile<double>;

namespace {

template <class T>
void add_items(const ModulateJob& job, const ModulateMemory& memory, bool are_groups, int64_t first, int64_t last) {
  Tile<T> tile(job, memory);
  for (int64_t item = first; item < last; ++item) are_groups ? tile.add_groups(item) : tile.add_segments(item);
}

}  // namespace

void add_modulate_sums(const ModulateJob& job, const ModulateMemory& memory, bool are_groups, int64_t first,
                       int64_t last) {
  PULLBACK_FOR_FLOAT(job.dtype, add_items)(job, memory, are_groups, first, last);
}

}  // namespace pullback::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace pullback {

HWY_EXPORT(add_modulate_sums);

void add_segments(const ModulateJob& job, const ModulateMemory& memory, int64_t first, int64_t last) {
  HWY_DYNAMIC_DISPATCH(add_modulate_sums)(job, memory, false, first, last);
}

void add_groups(const ModulateJob& job, const ModulateMemory& memory, int64_t first, int64_t last) {
  HWY_DYNAMIC_DISPATCH(add_modulate_sums)(job, memory, true, first, last);
}

}  // namespace pullback
#endif
