// A task widens its columns of `fn` once, and then takes the tokens in blocks. Both products of a block are sums of
// rows with scalar factors, so one tile serves both. Everything in the scratch memory is in the order of `Pack<T>`.

#include <algorithm>

#include "ops/mhc/projection_kernel.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/mhc/projection_backward_kernel.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "ops/mhc/packs-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pullback::HWY_NAMESPACE {
namespace {

using Job = mhc::ProjectionBackward;

// The pieces of rows that the next block will read. They are far apart, where the hardware cannot foresee them, so
// each tile prefetches a few.
class Upcoming {
 public:
  // Drops what is left, and expects `tiles` calls of `advance`.
  void reset(int64_t bytes, int64_t tiles) {
    bytes_ = bytes;
    tiles_ = tiles;
    count_ = done_ = credit_ = 0;
  }

  HWY_INLINE void add(Row row) {
    if (count_ < kMost && row) rows_[count_++] = row.data;
  }

  HWY_INLINE void advance() {
    for (credit_ += count_; credit_ > 0 && done_ < count_; credit_ -= tiles_, ++done_) {
      for (int64_t at = 0; at < bytes_; at += kCacheLine) prefetch_far(rows_[done_], at);
    }
  }

 private:
  static constexpr int64_t kMost = 4 * Job::kBlock;
  int64_t bytes_ = 0, tiles_ = 0, count_ = 0, done_ = 0, credit_ = 0;
  const std::byte* rows_[kMost];
};

// results[r] = sum over k < depth of factors[r * row_step + k * depth_step] * sources[k], for rows of `count` columns.
template <class W>
struct Product {
  const W* factors;
  int64_t row_step, depth_step, depth;
  const W* sources;
  W* results;
  int64_t pitch, count;
  bool adds;  // To what the results hold.
};

constexpr int kTileVectors = kHasManyRegisters ? 4 : 2;

template <int kRows, int kVectors, class W>
HWY_NOINLINE void multiply_tile(const Product<W>& it, int64_t column) {
  const WideTag<W> d;
  WideVector<W> sums[kRows][kVectors];
#pragma GCC unroll 6
  for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
    for (int part = 0; part < kVectors; ++part) sums[row][part] = hn::Zero(d);
  }
  const int64_t pitch = it.pitch;
  const W* factors = it.factors;
  const W* sources = it.sources + column;
  for (int64_t left = it.depth; left > 0; --left, factors += it.depth_step, sources += pitch) {
    WideVector<W> values[kVectors];
#pragma GCC unroll 4
    for (int part = 0; part < kVectors; ++part) values[part] = in_register(hn::Load(d, sources + part * kLanes<W>));
#pragma GCC unroll 6
    for (int row = 0; row < kRows; ++row) {
      const auto factor = hn::Set(d, factors[row * it.row_step]);
#pragma GCC unroll 4
      for (int part = 0; part < kVectors; ++part) sums[row][part] = hn::MulAdd(factor, values[part], sums[row][part]);
    }
  }
  W* const results = it.results + column;
  if (it.adds) {
#pragma GCC unroll 6
    for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
      for (int part = 0; part < kVectors; ++part)
        sums[row][part] = hn::Add(sums[row][part], hn::Load(d, results + row * pitch + part * kLanes<W>));
    }
  }
#pragma GCC unroll 6
  for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
    for (int part = 0; part < kVectors; ++part) hn::Store(sums[row][part], d, results + row * pitch + part * kLanes<W>);
  }
}

template <int kRows, class W>
HWY_NOINLINE void multiply_rows(const Product<W>& it, Upcoming& upcoming) {
  constexpr int64_t kWidth = kTileVectors * kLanes<W>;
  int64_t column = 0;
  for (; column + kWidth <= it.count; column += kWidth) {
    upcoming.advance();
    multiply_tile<kRows, kTileVectors>(it, column);
  }
  if (column < it.count) {
    upcoming.advance();
    multiply_tile<kRows, 2>(it, column);
  }
}

template <class W>
HWY_INLINE void multiply(const Product<W>& it, int64_t rows, Upcoming& upcoming) {
  (rows == 6 ? multiply_rows<6, W> : rows == 4 ? multiply_rows<4, W> : multiply_rows<1, W>)(it, upcoming);
}

// A row of streams, and then zeros up to a whole pack.
template <class T>
HWY_NOINLINE void widen(Row from, int64_t count, Wide<T>* to) {
  const int64_t direct = direct_count<T>(from, count);
  const T* const data = &from.at<T>(0);
  int64_t column = 0;
  for (; column < direct; column += Pack<T>::kSize) Pack<T>::load(data + column).save(to + column);
  for (; column < count; column += Pack<T>::kSize) gather_pack<T>(from, column, count).save(to + column);
}

// Puts the packs of a row of the wide dtype into the order of `Pack<T>`, or back.
template <class T, bool kToPacks>
HWY_INLINE void reorder([[maybe_unused]] Wide<T>* row, [[maybe_unused]] int64_t count) {
  using P = Pack<T>;
  if constexpr (P::kIsInterleaved) {
    for (int64_t column = 0; column < count; column += P::kSize) {
      P pack = P::restore(row + column);
      if constexpr (kToPacks) {
        hn::LoadInterleaved2(P::d, row + column, pack.first, pack.second);
        pack.save(row + column);
      } else {
        hn::StoreInterleaved2(pack.first, pack.second, P::d, row + column);
      }
    }
  }
}

template <class T>
class Task {
 public:
  Task(const Job& job, Addresses addresses, int64_t task, const void* records, std::byte* scratch)
      : job_(job),
        addresses_(addresses),
        outputs_(job.forward.outputs),
        streams_(job.forward.streams),
        first_stream_(task % (streams_ / job.task_streams) * job.task_streams),
        column_(task / (streams_ / job.task_streams) * job.task_columns),
        count_(std::min(job.task_columns, job.forward.columns - column_)),
        padded_(round_up(count_, P::kSize)),
        pitch_(job.pitch_bytes() / int64_t{sizeof(W)}),
        record_size_(job.record_size()),
        wants_products_(job.grad_fn || job.grad_gamma),
        records_(static_cast<const W*>(records)),
        fn_(reinterpret_cast<W*>(scratch)),
        products_(fn_ + job.product_rows() * pitch_),
        gamma_(products_ + job.product_rows() * pitch_),
        x_(gamma_ + job.task_streams * pitch_),
        grad_in_(x_ + Job::kBlock * pitch_),
        residual_(grad_in_ + Job::kBlock * pitch_),
        spare_(residual_ + Job::kBlock * job.residual_rows() * pitch_),
        totals_(reinterpret_cast<double*>(spare_ + Job::kSpareRows * pitch_)) {}

  void run(int64_t first, int64_t count) {
    read_parameters();
    const int64_t size = job_.product_rows() * pitch_;
    if (job_.needs_totals) std::fill_n(totals_, size, 0.0);
    for (int64_t done = 0; done < count;) {
      const int64_t end = std::min(done + Job::kBlock * Job::kBlocksInFloat, count);
      for (bool adds = false; done < end; done += Job::kBlock, adds = true) {
        run_block(first + done, std::min(Job::kBlock, count - done), count - done, records_ + done * record_size_,
                  adds);
      }
      if (job_.needs_totals) for_each_product([&](int64_t at) { totals_[at] += products_[at]; });
    }
    if (job_.needs_totals) for_each_product([&](int64_t at) { products_[at] = static_cast<W>(totals_[at]); });
    if (wants_products_) write_parameters(first != 0);
    if (job_.streams_results) hwy::FlushStream();
  }

 private:
  using W = Wide<T>;
  using P = Pack<T>;

  template <class Body>
  void for_each_product(const Body& body) const {
    for (int64_t row = 0; wants_products_ && row < job_.product_rows(); ++row) {
      for (int64_t column = 0; column < padded_; ++column) body(row * pitch_ + column);
    }
  }

  Row piece(const Matrices& matrices, int64_t index, int64_t row) const {
    return matrices.at(addresses_, index).row(row).from(column_);
  }
  Row flat_piece(const Matrices& matrices, int64_t row, int64_t stream) const {
    return piece(matrices, 0, row).from(stream * job_.forward.columns);
  }

  void read_parameter(Row from, W* to) const {
    widen<W>(from, count_, to);
    reorder<T, true>(to, padded_);
  }

  // Spoils `from`.
  void write_parameter(W* from, Row to, bool adds) const {
    using Plain = Pack<W>;
    reorder<T, false>(from, padded_);
    const int64_t direct = direct_count<W>(to, count_);
    write_direct<W>(to, 0, direct, false, [&](int64_t column) HWY_ATTR {
      return adds ? Plain::restore(from + column).plus(Plain::load(&to.at<W>(column))) : Plain::restore(from + column);
    });
    for (int64_t column = direct; column < count_; ++column)
      to.at<W>(column) = adds ? from[column] + to.at<W>(column) : from[column];
  }

  void read_parameters() const {
    for (int64_t local = 0; local < job_.task_streams; ++local) {
      const int64_t stream = first_stream_ + local;
      if (job_.forward.gamma) read_parameter(piece(job_.forward.gamma, 0, stream), gamma_ + local * pitch_);
      for (int64_t output = 0; (job_.grad_x || job_.grad_gamma) && output < outputs_; ++output)
        read_parameter(flat_piece(job_.forward.fn, output, stream), fn_ + (local * outputs_ + output) * pitch_);
    }
  }

  void write_parameters(bool adds) const {
    for (int64_t local = 0; local < job_.task_streams; ++local) {
      const int64_t stream = first_stream_ + local;
      const int64_t start = local * outputs_ * pitch_;
      for (int64_t column = 0; job_.forward.gamma && column < padded_; column += P::kSize) {
        P sum = P::all(0);
        for (int64_t at = start + column; at < start + outputs_ * pitch_; at += pitch_) {
          P product = P::restore(products_ + at);
          if (job_.grad_gamma) sum = sum.plus_product(product, P::restore(fn_ + at));
          product.times(P::restore(gamma_ + local * pitch_ + column)).save(products_ + at);
        }
        sum.save(spare_ + column);
      }
      if (job_.grad_gamma) write_parameter(spare_, piece(job_.grad_gamma, 0, stream), adds);
      for (int64_t output = 0; job_.grad_fn && output < outputs_; ++output)
        write_parameter(products_ + start + output * pitch_, flat_piece(job_.grad_fn, output, stream), adds);
    }
  }

  // `left` tokens remain in the run, these included.
  void run_block(int64_t first, int64_t count, int64_t left, const W* records, bool adds) {
    for (int64_t token = 0; job_.grad_x && token < count; ++token) {
      if (job_.grad_in) widen<T>(piece(job_.grad_in, first + token, 0), count_, grad_in_ + token * pitch_);
      for (int64_t stream = 0; job_.mixes && stream < streams_; ++stream)
        widen<T>(piece(job_.residual, first + token, stream), count_, residual_ + (token * streams_ + stream) * pitch_);
    }
    for (int64_t local = 0; local < job_.task_streams; ++local) {
      const int64_t stream = first_stream_ + local;
      for (int64_t token = 0; token < count; ++token) {
        widen<T>(piece(job_.forward.x, first + token, stream), count_, x_ + token * pitch_);
        if (job_.residual && !job_.mixes)
          widen<T>(piece(job_.residual, first + token, stream), count_, residual_ + token * pitch_);
      }
      plan_prefetches(first, count, std::min(Job::kBlock, left - count), local);

      for (int64_t token = 0; job_.grad_x && token < count;) {
        const int64_t rows = tile_height(count - token);
        multiply<W>({records + token * record_size_, record_size_, 1, outputs_, fn_ + local * outputs_ * pitch_, spare_,
                     pitch_, padded_, false},
                    rows, upcoming_);
        for (int64_t row = 0; row < rows; ++row, ++token)
          write_grad_x(first, token, local, records + token * record_size_, spare_ + row * pitch_);
      }
      for (int64_t output = 0; wants_products_ && output < outputs_;) {
        const int64_t rows = tile_height(outputs_ - output);
        multiply<W>({records + output, 1, record_size_, count, x_, products_ + (local * outputs_ + output) * pitch_,
                     pitch_, padded_, adds},
                    rows, upcoming_);
        output += rows;
      }
    }
  }

  // The next stream's rows, and this stream's share of the rows that all streams of the next block use.
  void plan_prefetches(int64_t first, int64_t count, int64_t next_count, int64_t local) {
    const int64_t tile_rows = (job_.grad_x ? divide_up(count, 6) : 0) + (wants_products_ ? divide_up(outputs_, 6) : 0);
    upcoming_.reset(count_ * int64_t{sizeof(T)}, tile_rows * divide_up(padded_, kTileVectors * kLanes<W>));
    const bool is_last = local + 1 == job_.task_streams;
    const int64_t next_stream = first_stream_ + (is_last ? 0 : local + 1);
    const int64_t start = is_last ? first + count : first;
    for (int64_t token = start; token < start + (is_last ? next_count : count); ++token) {
      upcoming_.add(piece(job_.forward.x, token, next_stream));
      if (job_.residual && !job_.mixes) upcoming_.add(piece(job_.residual, token, next_stream));
    }
    for (int64_t token = local; job_.grad_x && token < next_count; token += job_.task_streams) {
      upcoming_.add(piece(job_.grad_in, first + count + token, 0));
      for (int64_t stream = 0; job_.mixes && stream < streams_; ++stream)
        upcoming_.add(piece(job_.residual, first + count + token, stream));
    }
  }

  HWY_NOINLINE void write_grad_x(int64_t first, int64_t token, int64_t local, const W* record, const W* product) const {
    const int64_t stream = first_stream_ + local;
    const int64_t pitch = pitch_;
    const int64_t residual_rows = job_.residual_rows();
    const W one = 1;
    const W* const weights = job_.mixes ? record + outputs_ + 1 + streams_ * (1 + stream) : &one;
    const W* const residual = residual_ + token * residual_rows * pitch;
    const W* const gamma = job_.forward.gamma ? gamma_ + local * pitch : nullptr;
    const W* const grad_in = job_.grad_in ? grad_in_ + token * pitch : nullptr;
    const W* const x = x_ + token * pitch;
    const W own = record[outputs_];
    const W pre = record[outputs_ + 1 + stream];
    const auto compute = [=](int64_t column) HWY_ATTR __attribute__((always_inline)) {
      P sum = P::restore(product + column);
      if (gamma != nullptr) sum = sum.times(P::restore(gamma + column));
      sum = sum.plus_product(P::all(own), P::restore(x + column));
      if (grad_in != nullptr) sum = sum.plus_product(P::all(pre), P::restore(grad_in + column));
      for (int64_t row = 0; row < residual_rows; ++row)
        sum = sum.plus_product(P::all(weights[row]), P::restore(residual + row * pitch + column));
      return sum;
    };
    const Row to = piece(job_.grad_x, first + token, stream);
    const int64_t direct = direct_count<T>(to, count_);
    write_direct<T>(to, 0, direct, job_.streams_results, compute);
    write_rest<T>(to, direct, count_, compute);
  }

  const Job& job_;
  const Addresses addresses_;
  const int64_t outputs_, streams_, first_stream_, column_, count_, padded_, pitch_, record_size_;
  const bool wants_products_;
  const W* const records_;
  W *const fn_, *const products_, *const gamma_, *const x_, *const grad_in_, *const residual_, *const spare_;
  double* const totals_;
  Upcoming upcoming_;
};

template <class T>
void run_task(const Job& job, Addresses addresses, int64_t task, int64_t first, int64_t count, const void* records,
              std::byte* scratch) {
  Task<T>(job, addresses, task, records, scratch).run(first, count);
}

}  // namespace

void run_projection_backward(const Job& job, Addresses addresses, int64_t task, int64_t first, int64_t count,
                             const void* records, std::byte* scratch) {
  PULLBACK_FOR_FLOAT(job.forward.dtype, run_task)(job, addresses, task, first, count, records, scratch);
}

}  // namespace pullback::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace pullback {

HWY_EXPORT(run_projection_backward);

void mhc::ProjectionBackward::run(Addresses addresses, int64_t task, int64_t first, int64_t count, const void* records,
                                  std::byte* scratch) const {
  HWY_DYNAMIC_DISPATCH(run_projection_backward)(*this, addresses, task, first, count, records, scratch);
}

}  // namespace pullback
#endif
