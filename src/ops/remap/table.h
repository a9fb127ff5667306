// Short rows would cost a loop and a few scalar moves each. Instead a small dense block of the output, a tile, is
// worked out once, vector by vector: which windows of the input to load, and where their bytes go.

#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "ops/remap/remap.h"

namespace pullback {

/// In a list of byte indices, marks a byte that takes nothing from the window.
inline constexpr uint8_t kNoByte = 0x80;

/// Every vector, and every window, has the same size. Offsets are in bytes, from the start of the tile.
struct TileTable {
  struct Vector {
    int32_t offset;
    int16_t windows;  ///< How many of the next windows it uses.
    bool sums;        ///< Whether any element takes more than one.
  };
  struct alignas(64) Bytes {
    uint8_t bytes[64];
  };

  std::vector<Vector> vectors;  ///< The last may overlap its neighbour.
  std::vector<int64_t> windows;
  std::vector<Bytes> indices;  ///< For each window, the place in it of each byte of its vector.
  /// For each vector, where its sums start: -0, which changes nothing that is added to it, but 0 for an empty sum.
  std::vector<Bytes> zeros;
};

/// The table of the tile that `axes` span, or nothing if it would not pay. An element's addends keep their order, and
/// no window reaches beyond the lowest or the highest of all of them.
std::optional<TileTable> make_table(std::span<const Axis> axes, int64_t element_size, int64_t window_bytes);

}  // namespace pullback
