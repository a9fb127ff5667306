// A task packs its columns of `fn` once, with each pack beside the sum that will be its gradient. A *tile* of tokens
// then holds a pack of each token's `x` and `grad_x` in registers while it passes over the outputs, where one factor
// serves both products. Everything packed is in the order of `Pack<T>`.
//
// Columns do not interact, so a ragged end is simply a pack that repeats some columns of its neighbour.

#include <algorithm>
#include <utility>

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

constexpr int kTileTokens = kHasManyRegisters ? Job::kTallestTile : 2;

// One stream of a few tokens. An absent operand has null pieces.
template <class T>
struct Tile {
  const T* x[kTileTokens];
  const T* grad_in[kTileTokens];
  const T* residual[kTileTokens];
  T* grad_x[kTileTokens];
  const Wide<T>* mixed;  // For each pack, one for each token.
  const Wide<T>* records;
  int64_t record_size, outputs;
  int64_t pre;  // Where a record has this stream's weight.
  Wide<T>* parameters;
  const Wide<T>* gamma;
  int64_t count;
  bool streams;
  Upcoming upcoming;
};

// Adds the terms of `grad_x` that do not pass through the projection, and writes it.
template <int kTokens, class T>
HWY_INLINE void finish(const Tile<T>& tile, int64_t start, int64_t column, const Pack<T>* x, Pack<T>* sums) {
  using P = Pack<T>;
  const auto factor = [&](int token, int64_t at) HWY_ATTR
      __attribute__((always_inline)) { return P::all(tile.records[token * tile.record_size + at]); };
  if (tile.gamma != nullptr) {
#pragma GCC unroll 6
    for (int token = 0; token < kTokens; ++token) sums[token] = sums[token].times(P::restore(tile.gamma + start));
  }
#pragma GCC unroll 6
  for (int token = 0; token < kTokens; ++token)
    sums[token] = sums[token].plus_product(factor(token, tile.outputs), x[token]);
  if (tile.grad_in[0] != nullptr) {
#pragma GCC unroll 6
    for (int token = 0; token < kTokens; ++token)
      sums[token] = sums[token].plus_product(factor(token, tile.pre), P::load(tile.grad_in[token] + column));
  }
  if (tile.mixed != nullptr) {
#pragma GCC unroll 6
    for (int token = 0; token < kTokens; ++token)
      sums[token] = sums[token].plus(P::restore(tile.mixed + start * kTileTokens + token * P::kSize));
  }
  if (tile.residual[0] != nullptr) {
#pragma GCC unroll 6
    for (int token = 0; token < kTokens; ++token)
      sums[token] = sums[token].plus(P::load(tile.residual[token] + column));
  }
  if (tile.streams) {
#pragma GCC unroll 6
    for (int token = 0; token < kTokens; ++token) sums[token].stream(tile.grad_x[token] + column);
  } else {
#pragma GCC unroll 6
    for (int token = 0; token < kTokens; ++token) sums[token].store(tile.grad_x[token] + column);
  }
}

template <int kTokens, bool kGradX, bool kProducts, class T>
HWY_NOINLINE void run_tile(const Tile<T>& tile) {
  using P = Pack<T>;
  const int64_t record_size = tile.record_size;
  // A burst of prefetches would stall the arithmetic, so each output issues one row's.
  const int64_t spread = std::min(tile.upcoming.count, tile.outputs);
  const Upcoming surplus{tile.upcoming.rows + spread, tile.upcoming.count - spread};
  Wide<T>* parameters = tile.parameters;
  for (int64_t start = 0; start < tile.count; start += P::kSize) {
    const int64_t column = std::min(start, tile.count - P::kSize);
    surplus.prefetch<T>(column);
    P x[kTokens], sums[kTokens];
#pragma GCC unroll 6
    for (int token = 0; token < kTokens; ++token) {
      x[token] = P::load(tile.x[token] + column);
      sums[token] = P::all(0);
    }
    const Wide<T>* factors = tile.records;
    for (int64_t output = 0; output < tile.outputs; ++output, ++factors, parameters += 2 * P::kSize) {
      if (output < spread) prefetch_pack<T>(tile.upcoming.rows[output], column);
      P weight = kGradX ? P::restore(parameters).in_registers() : P::all(0);
      P product = kProducts ? P::restore(parameters + P::kSize) : P::all(0);
#pragma GCC unroll 6
      for (int token = 0; token < kTokens; ++token) {
        P factor = P::all(factors[token * record_size]);
        if constexpr (kGradX) sums[token] = sums[token].plus_product(factor, weight);
        if constexpr (kProducts) product = product.plus_product(factor, x[token]);
      }
      if constexpr (kProducts) product.save(parameters + P::kSize);
    }
    if constexpr (kGradX) finish<kTokens>(tile, start, column, x, sums);
  }
}

template <int kTokens, class T>
auto tile_function(bool grad_x, bool products) {
  return !grad_x    ? run_tile<kTokens, false, true, T>
         : products ? run_tile<kTokens, true, true, T>
                    : run_tile<kTokens, true, false, T>;
}

// One token's residual, mixed for some of the streams. Were the tiles to do this, each would read all of its rows, and
// so many rows overflow the sets of a cache.
template <class T>
struct Mixture {
  const T* residual;
  int64_t residual_rows, residual_pitch;
  const Wide<T>* weights;
  Wide<T>* mixed;
  int64_t mixed_pitch;
  int64_t count;
};

template <int kRows, class T>
HWY_NOINLINE void mix(Mixture<T> it) {
  using P = Pack<T>;
  for (int64_t start = 0; start < it.count; start += P::kSize) {
    const T* from = it.residual + std::min(start, it.count - P::kSize);
    P sums[kRows];
#pragma GCC unroll 4
    for (P& sum : sums) sum = P::all(0);
    for (int64_t j = 0; j < it.residual_rows; ++j) {
      P source = P::load(from + j * it.residual_pitch).in_registers();
#pragma GCC unroll 4
      for (int row = 0; row < kRows; ++row)
        sums[row] = sums[row].plus_product(P::all(it.weights[row * it.residual_rows + j]), source);
    }
#pragma GCC unroll 4
    for (int row = 0; row < kRows; ++row) sums[row].save(it.mixed + row * it.mixed_pitch + start * kTileTokens);
  }
}

template <class T>
class Task {
 public:
  Task(const Job& job, Addresses addresses, int64_t task, std::byte* scratch)
      : job_(job),
        addresses_(addresses),
        outputs_(job.forward.outputs),
        streams_(job.forward.streams),
        first_stream_(task % (streams_ / job.task_streams) * job.task_streams),
        column_(task / (streams_ / job.task_streams) * job.task_columns),
        count_(job.forward.columns - column_ < job.room() ? job.forward.columns - column_ : job.task_columns),
        packed_(round_up(count_, P::kSize)),
        room_(job.room()),
        wants_products_(job.grad_fn || job.grad_gamma),
        parameters_(reinterpret_cast<W*>(scratch)),
        gamma_(parameters_ + 2 * job.product_rows() * room_),
        spare_(gamma_ + job.task_streams * room_),
        mixed_(spare_ + room_),
        buffers_(reinterpret_cast<T*>(mixed_ + job.mixed_rows() * room_)),
        totals_(reinterpret_cast<double*>(buffers_ + job.buffer_rows() * room_)) {}

  void run(int64_t first, int64_t count, const Wide<T>* records) {
    read_parameters();
    if (job_.needs_totals) std::fill_n(totals_, job_.product_rows() * packed_, 0.0);
    for (int64_t done = 0; done < count;) {
      for (const int64_t end = std::min(done + Job::kLongestSum, count); done < end;) {
        const int64_t height = done + kTileTokens <= end ? kTileTokens : 1;
        run_tokens(first + done, height, records + done * job_.record_size());
        done += height;
      }
      for_each_total([](double& total, W& product) { total += std::exchange(product, 0); });
    }
    for_each_total([](double& total, W& product) { product = static_cast<W>(total); });
    if (wants_products_) write_parameters(first != 0);
  }

 private:
  using W = Wide<T>;
  using P = Pack<T>;

  // A token's pieces, in the task's first stream or in all.
  struct Token {
    Matrix x, residual, grad_x;
    Row grad_in;
  };

  Matrix pieces(const Matrices& matrices, int64_t index) const {
    const Matrix matrix = matrices.at(addresses_, index);
    return {matrix.first.from(column_), matrix.pitch};
  }
  Row flat_piece(const Matrices& matrices, int64_t row, int64_t stream) const {
    return pieces(matrices, 0).row(row).from(stream * job_.forward.columns);
  }

  // The pack of `fn` that starts at `start` of the packed columns. That of the products follows it.
  W* slot(int64_t local, int64_t start, int64_t output) const {
    return parameters_ + 2 * ((local * packed_ + start) * outputs_ + output * P::kSize);
  }

  template <class Body>
  void for_each_total(const Body& body) const {
    for (int64_t at = 0; job_.needs_totals && at < job_.product_rows() * packed_; at += P::kSize) {
      for (int64_t lane = 0; lane < P::kSize; ++lane) body(totals_[at + lane], parameters_[2 * at + P::kSize + lane]);
    }
  }

  // Calls `body(start, pack)` for each pack of a piece of a parameter.
  template <class Body>
  HWY_INLINE void read_parameter(Row row, const Body& body) const {
    const W* const from = read_piece(row, count_, spare_);
    const int64_t last = padded_count<T>(count_) - P::kSize;
    for (int64_t start = 0; start < packed_; start += P::kSize) {
      const W* const at = from + std::min(start, last);
      P pack{hn::LoadU(P::d, at), hn::LoadU(P::d, at + kLanes<T>)};
      if constexpr (P::kIsInterleaved) hn::LoadInterleaved2(P::d, at, pack.first, pack.second);
      body(start, pack);
    }
  }

  // Writes or adds `pack_at(start)` for each pack.
  template <class PackAt>
  HWY_INLINE void write_parameter(Row to, bool adds, const PackAt& pack_at) const {
    const bool is_direct = !adds && to.stride == sizeof(W) && count_ >= P::kSize;
    W* const plain = is_direct ? &to.at<W>(0) : spare_;
    const int64_t last = padded_count<T>(count_) - P::kSize;
    for (int64_t start = 0; start < packed_; start += P::kSize) {
      P pack = pack_at(start);
      if constexpr (P::kIsInterleaved) {
        hn::StoreInterleaved2(pack.first, pack.second, P::d, plain + std::min(start, last));
      } else {
        Pack<W>{pack.first, pack.second}.store(plain + std::min(start, last));
      }
    }
    if (is_direct) return;
    const int64_t direct = direct_count<W>(to, count_);
    for (int64_t column = 0; column < direct; column += P::kSize)
      Pack<W>::restore(plain + column).plus(Pack<W>::load(&to.at<W>(column))).store(&to.at<W>(column));
    for (int64_t column = direct; column < count_; ++column)
      to.at<W>(column) = adds ? plain[column] + to.at<W>(column) : plain[column];
  }

  void prefetch_parameter(const Matrices& matrices, int64_t output, int64_t stream) const {
    constexpr int64_t kRowsAhead = 2;
    if (output + kRowsAhead >= outputs_) return;
    const std::byte* row = flat_piece(matrices, output + kRowsAhead, stream).data;
    for (int64_t column = 0; column < count_; column += P::kSize) prefetch_pack<W>(row, column);
  }

  void read_parameters() const {
    for (int64_t local = 0; local < job_.task_streams; ++local) {
      const int64_t stream = first_stream_ + local;
      if (job_.forward.gamma) {
        read_parameter(pieces(job_.forward.gamma, 0).row(stream),
                       [&](int64_t start, P pack) HWY_ATTR { pack.save(gamma_ + local * room_ + start); });
      }
      for (int64_t output = 0; output < outputs_; ++output) {
        prefetch_parameter(job_.forward.fn, output, stream);
        read_parameter(flat_piece(job_.forward.fn, output, stream), [&](int64_t start, P pack) HWY_ATTR {
          pack.save(slot(local, start, output));
          P::all(0).save(slot(local, start, output) + P::kSize);
        });
      }
    }
  }

  void write_parameters(bool adds) const {
    for (int64_t local = 0; local < job_.task_streams; ++local) {
      const int64_t stream = first_stream_ + local;
      if (job_.grad_gamma) {
        write_parameter(pieces(job_.grad_gamma, 0).row(stream), adds, [&](int64_t start) HWY_ATTR {
          P sum = P::all(0);
          for (int64_t output = 0; output < outputs_; ++output) {
            const W* at = slot(local, start, output);
            sum = sum.plus_product(P::restore(at), P::restore(at + P::kSize));
          }
          return sum;
        });
      }
      for (int64_t output = 0; job_.grad_fn && output < outputs_; ++output) {
        prefetch_parameter(job_.grad_fn, output, stream);
        write_parameter(flat_piece(job_.grad_fn, output, stream), adds, [&](int64_t start) HWY_ATTR {
          P product = P::restore(slot(local, start, output) + P::kSize);
          return job_.forward.gamma ? product.times(P::restore(gamma_ + local * room_ + start)) : product;
        });
      }
    }
  }

  void run_tokens(int64_t first, int64_t height, const W* records) {
    for (int64_t token = 0; token < height; ++token) {
      tokens_[token] = {pieces(job_.forward.x, first + token), pieces(job_.residual, first + token),
                        pieces(job_.grad_x, first + token), pieces(job_.grad_in, first + token).first};
    }
    const auto run = height == 1 ? tile_function<1, T>(static_cast<bool>(job_.grad_x), wants_products_)
                                 : tile_function<kTileTokens, T>(static_cast<bool>(job_.grad_x), wants_products_);
    Tile<T> tile{
        .records = records, .record_size = job_.record_size(), .outputs = outputs_, .count = padded_count<T>(count_)};
    T* buffer = buffers_;
    for (int64_t token = 0; token < height; ++token) {
      if (job_.grad_in) tile.grad_in[token] = read(tokens_[token].grad_in, buffer);
      if (job_.mixes) mix_residual(token, records + token * tile.record_size, buffer);
    }
    for (int64_t local = 0; local < job_.task_streams; ++local) {
      const int64_t stream = first_stream_ + local;
      tile.pre = outputs_ + 1 + stream;
      if (job_.mixes) tile.mixed = mixed_ + local * kTileTokens * room_;
      tile.parameters = slot(local, 0, 0);
      tile.gamma = job_.forward.gamma ? gamma_ + local * room_ : nullptr;
      T* own_buffer = buffer;
      for (int64_t token = 0; token < height; ++token) {
        tile.x[token] = read(tokens_[token].x.row(stream), own_buffer);
        if (job_.residual && !job_.mixes) tile.residual[token] = read(tokens_[token].residual.row(stream), own_buffer);
      }
      if (job_.grad_x) open_results(tile, height, stream);
      tile.upcoming = height == 1 ? Upcoming() : list_upcoming(local);
      run(tile);
    }
  }

  // Takes the next buffer, whether or not it is needed.
  HWY_INLINE const T* read(Row row, T*& buffer) const {
    return read_piece(row, count_, std::exchange(buffer, buffer + room_));
  }

  HWY_INLINE void mix_residual(int64_t token, const W* record, T* buffer) const {
    const Matrix rows = tokens_[token].residual;
    const T* const first = read(rows.first, buffer);
    const bool is_in_place = first == &rows.first.at<T>(0);
    for (int64_t row = 1; !is_in_place && row < streams_; ++row) read(rows.row(row), buffer);
    for (int64_t local = 0; local < job_.task_streams;) {
      const int64_t height = local + 4 <= job_.task_streams ? 4 : 1;
      (height == 4 ? mix<4, T> : mix<1, T>)({first, streams_, is_in_place ? rows.pitch / int64_t{sizeof(T)} : room_,
                                             record + outputs_ + 1 + streams_ * (1 + first_stream_ + local),
                                             mixed_ + local * kTileTokens * room_ + token * P::kSize,
                                             kTileTokens * room_, padded_count<T>(count_)});
      local += height;
    }
  }

  HWY_INLINE void open_results(Tile<T>& tile, int64_t height, int64_t stream) {
    tile.streams = job_.streams_results && kStreamsRowsInTurn;
    for (int64_t token = 0; token < height && tile.streams; ++token) {
      const Row to = tokens_[token].grad_x.row(stream);
      tile.streams = writers_[token].template lets_stream<T>(to, count_);
      tile.grad_x[token] = &to.at<T>(0);
    }
    // The ends of a piece share their lines with other pieces, which makes a short one not worth streaming.
    const bool is_staged = job_.streams_results && count_ * int64_t{sizeof(T)} >= kBurstBytes;
    for (int64_t token = 0; token < height && !tile.streams; ++token)
      tile.grad_x[token] = writers_[token].template open<T>(tokens_[token].grad_x.row(stream), count_, is_staged);
  }

  // The next tile's `x`, and a share of the other rows of the next tokens, which are taken to be spaced as these are.
  HWY_INLINE Upcoming list_upcoming(int64_t local) {
    const int64_t stream = first_stream_ + local;
    const std::byte** next = upcoming_;
    const auto add = [&](Row first, Row second, int64_t token) HWY_ATTR {
      *next++ = offset_by(first.data, (second.data - first.data) * (kTileTokens + token));
    };
    for (int64_t token = 0; token < kTileTokens; ++token) {
      if (local + 1 < job_.task_streams) {
        *next++ = tokens_[token].x.row(stream + 1).data;
      } else {
        add(tokens_[0].x.row(first_stream_), tokens_[1].x.row(first_stream_), token);
      }
      if (job_.residual) add(tokens_[0].residual.row(stream), tokens_[1].residual.row(stream), token);
    }
    for (int64_t token = local; job_.grad_in && token < kTileTokens; token += job_.task_streams)
      add(tokens_[0].grad_in, tokens_[1].grad_in, token);
    return {upcoming_, next - upcoming_};
  }

  const Job& job_;
  const Addresses addresses_;
  const int64_t outputs_, streams_, first_stream_, column_, count_, packed_, room_;
  const bool wants_products_;
  W *const parameters_, *const gamma_, *const spare_, *const mixed_;
  T* const buffers_;
  double* const totals_;
  Token tokens_[kTileTokens];
  const std::byte* upcoming_[3 * kTileTokens];
  Writer writers_[kTileTokens];
};

template <class T>
void run_task(const Job& job, Addresses addresses, int64_t task, int64_t first, int64_t count, const void* records,
              std::byte* scratch) {
  Task<T>(job, addresses, task, scratch).run(first, count, static_cast<const Wide<T>*>(records));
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
