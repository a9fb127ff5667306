// The order in which a task's elements go by.
//
// The rows are cut into a few stretches, and a *band* is one row of each. The coefficients and running sums of a pack
// of columns are then loaded once for the band, and the memory system sees several long streams in each tensor. On
// Zen 5 that moves up to a quarter more bytes than one stream does, or than neighbouring rows. A band goes by in
// *pieces*, and each piece prefetches its successor.

#if defined(PULLBACK_OPS_MODULATE_BANDS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PULLBACK_OPS_MODULATE_BANDS_INL_H
#undef PULLBACK_OPS_MODULATE_BANDS_INL_H
#else
#define PULLBACK_OPS_MODULATE_BANDS_INL_H
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <cstdint>

#include "ops/common/rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pullback::HWY_NAMESPACE {

/// The size of a piece in one tensor, all its rows together.
inline constexpr int64_t kPieceBytes = 4 * kBurstBytes;

struct Band {
  int64_t top = 0;
  int64_t gap = 0;
  int64_t size = 0;        ///< The number of stretches, one for a row that is left over, or zero past the end.
  int64_t rows_ahead = 0;  ///< From each row to the one that it prefetches.

  int64_t row(int64_t index) const { return top + index * gap; }
};

struct Piece {
  int64_t column;
  int64_t count;  ///< Less than a pack only if the whole row is.
  bool is_last;
};

/// Rows [first, last) of a tile.
template <class T, int64_t kBandRows>
class Bands {
 public:
  static constexpr int64_t kPiece = kPieceBytes / kBandRows / sizeof(T);
  static constexpr int64_t kLongestPiece = kPiece + kWidestPack;

  Bands(int64_t first, int64_t last, int64_t columns)
      : first_(first),
        rows_(last - first),
        gap_(rows_ / kBandRows),
        columns_(columns),
        piece_(round_up(divide_up(columns, divide_up(columns, kPiece)), kWidestPack)),
        rows_ahead_(divide_up(kPiece, columns)) {}

  int64_t count() const { return gap_ + rows_ % kBandRows; }

  HWY_INLINE Band operator[](int64_t index) const {
    if (index >= gap_) return {first_ + index + (kBandRows - 1) * gap_, 0, index < count() ? 1 : 0, rows_ahead_};
    // At its end a stretch looks to its place in the rows that follow, which are likely to be this thread's next.
    return {first_ + index, gap_, kBandRows, rows_ahead_ + (index + rows_ahead_ < gap_ ? 0 : rows_ - gap_)};
  }

  template <class Visit>
  HWY_INLINE void for_each_piece(const Visit& visit) const {
    for (Piece piece{0, 0, false}; !piece.is_last; piece.column += piece_) {
      piece.is_last = columns_ - piece.column < piece_ + kWidestPack;
      piece.count = piece.is_last ? columns_ - piece.column : piece_;
      visit(piece);
    }
  }

 private:
  int64_t first_, rows_, gap_, columns_, piece_, rows_ahead_;
};

/// A piece of each row of a band, dense and at least a pack long.
template <class T>
struct BandInput {
  const std::byte* first = nullptr;
  int64_t pitch = 0;
  int64_t ahead = 0;  ///< From each element to the one that is prefetched with it, in bytes.

  explicit operator bool() const { return first != nullptr; }
  HWY_INLINE const T* address(int64_t row, int64_t at) const {
    return reinterpret_cast<const T*>(first + at * sizeof(T) + row * pitch);
  }
  HWY_INLINE Pack<T> load(int64_t row, int64_t at) const { return Pack<T>::load(address(row, at)); }

  HWY_INLINE Pack<T> load_and_prefetch(int64_t row, int64_t at) const {
    for (size_t line = 0; line < Pack<T>::kSize * sizeof(T); line += kCacheLine) {
      prefetch(address(row, at), ahead + static_cast<int64_t>(line));
    }
    return load(row, at);
  }
};

template <class T, int64_t kBandRows>
class BandReader {
 public:
  // Not defaulted, lest the buffer be zeroed.
  BandReader() {}

  void select(const Matrix& matrix) { matrix_ = matrix; }

  /// Valid until the next call. Absent if the matrix is.
  HWY_INLINE BandInput<T> read(const Band& band, const Piece& piece) {
    if (!matrix_) return {};
    if (HWY_UNLIKELY(matrix_.first.stride != kSize || piece.count < Pack<T>::kSize)) return gather(band, piece);
    return {matrix_.row(band.top).from(piece.column).data, band.gap * matrix_.pitch, ahead(band, piece)};
  }

  /// For a band that follows `leader`, which has brought it into the cache. It prefetches for the leader instead, a
  /// piece beyond the leader's own prefetches, or for the rows to come if the leader is past the end.
  HWY_INLINE BandInput<T> read_behind(const Band& band, const Band& leader, const Piece& piece) {
    BandInput<T> input = read(band, piece);
    if (input.ahead == 0) return input;
    input.ahead = leader.size == 0 ? band.rows_ahead * matrix_.pitch
                                   : (leader.top - band.top) * matrix_.pitch + ahead(leader, piece);
    input.ahead += piece.count * kSize;
    return input;
  }

 private:
  static constexpr int64_t kSize = sizeof(T);
  static constexpr int64_t kPitch = Bands<T, kBandRows>::kLongestPiece;

  HWY_INLINE int64_t ahead(const Band& band, const Piece& piece) const {
    return piece.is_last ? band.rows_ahead * matrix_.pitch - piece.column * kSize : piece.count * kSize;
  }

  HWY_NOINLINE BandInput<T> gather(Band band, Piece piece) {
    const int64_t rows = matrix_.pitch == 0 ? 1 : band.size;
    for (int64_t row = 0; row < rows; ++row) {
      read_piece(matrix_.row(band.row(row)).from(piece.column), piece.count, buffer_ + row * kPitch);
    }
    return {reinterpret_cast<const std::byte*>(buffer_), rows == 1 ? 0 : kPitch * kSize, 0};
  }

  Matrix matrix_;
  alignas(kCacheLine) T buffer_[kBandRows * kPitch];
};

/// Streaming stores may alternate between rows only if each pack fills its cache lines at once.
inline constexpr bool kBandsCanStream = kLanes<float> * sizeof(float) >= kCacheLine;

template <class T, int64_t kRows>
struct BandOutput {
  T* rows[kRows] = {};
  bool streams = false;

  explicit operator bool() const { return rows[0] != nullptr; }

  HWY_INLINE void store(Pack<T> (&packs)[kRows], int64_t at) const {
    if (kBandsCanStream && streams) {
#pragma GCC unroll 4
      for (int64_t row = 0; row < kRows; ++row) packs[row].stream(rows[row] + at);
    } else {
#pragma GCC unroll 4
      for (int64_t row = 0; row < kRows; ++row) packs[row].store(rows[row] + at);
    }
  }
};

template <class T, int64_t kBandRows>
class BandWriter {
 public:
  explicit BandWriter(bool streams) : streams_(streams) {}

  void select(const Matrix& matrix, int64_t columns) {
    matrix_ = matrix;
    is_direct_ = streams_ ? kBandsCanStream && matrix.pitch % kCacheLine == 0 &&
                                writers_[0].template lets_stream<T>(matrix.first, columns)
                          : matrix.first.stride == sizeof(T) && columns >= Pack<T>::kSize;
  }

  /// Must be filled before the next call. Absent if the matrix is.
  template <int64_t kRows>
  HWY_INLINE BandOutput<T, kRows> open(const Band& band, const Piece& piece) {
    BandOutput<T, kRows> output;
    if (!matrix_) return output;
    output.streams = is_direct_ && streams_;
#pragma GCC unroll 4
    for (int64_t row = 0; row < kRows; ++row) {
      const Row to = matrix_.row(band.row(row)).from(piece.column);
      // Rows that are left over continue the last stretch.
      output.rows[row] = is_direct_ ? &to.at<T>(0) : stage(kBandRows - kRows + row, to, piece.count);
    }
    return output;
  }

 private:
  HWY_NOINLINE T* stage(int64_t writer, Row to, int64_t count) {
    return writers_[writer].template open<T>(to, count, streams_);
  }

  Matrix matrix_;
  bool streams_;
  bool is_direct_ = false;
  Writer writers_[kBandRows];
};

/// Calls `visit(slot, at)` for each pack of a piece: its place in a scratch row, and in the piece itself.
template <class T, class Visit>
HWY_INLINE void for_each_pack(const Piece& piece, const Visit& visit) {
  const int64_t last = padded_count<T>(piece.count) - Pack<T>::kSize;
  for (int64_t slot = 0; slot < piece.count; slot += Pack<T>::kSize) visit(piece.column + slot, std::min(slot, last));
}

}  // namespace pullback::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
