// Sparse fields are dense ones behind a page table.
//
// Each cell of a pointer node, and each chunk of a list, is a *page*. Its *key* numbers it among all that the node
// could have, and its *slot* is where it lies in the *pool* of each field below. Which cells are active is a separate
// matter: that is held in ordinary fields, which a tape saves and restores like any other. An inactive cell holds zero,
// so a page may keep its slot for as long as a tape needs it.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "compiler/ir/layout.h"
#include "compiler/ir/type.h"

namespace pullback::compiler {

/// The slot of all pages that have none. It holds zeros.
constexpr int32_t kZeroSlot = 0;
/// Takes the writes that are dropped. Nothing reads it.
constexpr int32_t kWasteSlot = 1;
constexpr int32_t kFirstSlot = 2;

/// A page table is a radix tree in rows of one array. Row 0 is empty, and the root takes the rows after it.
struct Radix {
  static constexpr int kRowBits = 9;
  static constexpr int32_t kRowLength = 1 << kRowBits;

  explicit Radix(int64_t keys);
  /// A key's entry on a level is `key >> shift(level)`: in the root as a whole, and below that modulo the row.
  int shift(int level) const { return kRowBits * (levels - 1 - level); }

  int levels = 1;
  int32_t root_rows = 1;
};

/// The geometry of one node of a tree. Its coordinates count from zero, in its own cells.
class Node {
 public:
  enum class Kind : uint8_t { Dense, Bitmasked, Pointer, Dynamic };

  struct Axis {
    int letter;
    int32_t extent;
    // If it has a pager.
    int32_t page = 1;         ///< Its cells in one page.
    int32_t cell_stride = 0;  ///< Within the page.
    int64_t key_stride = 0;
    int32_t pages = 1;

    bool operator==(const Axis&) const = default;
  };

  /// The root.
  Node() = default;
  /// `parent` must outlive it. `chunk` is a hint for how much a list grows at a time. Throws beyond the limits on size.
  Node(const Node& parent, Kind kind, std::span<const int> letters, std::span<const int64_t> lengths, int64_t chunk);
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;

  Kind kind() const { return kind_; }
  const Node* parent() const { return parent_; }
  /// In the order of their letters.
  const std::vector<Axis>& axes() const { return axes_; }
  int rank() const { return static_cast<int>(axes_.size()); }
  /// For a dynamic node, the axis along which its lists run.
  int list_axis() const { return list_axis_; }
  /// The nearest pointer or dynamic node at or above it, or null. Without one, its fields are dense arrays.
  const Node* pager() const { return pager_; }
  /// The nearest node at or above it that is not dense, or null. That one says which of its cells are active.
  const Node* gate() const { return gate_; }
  int32_t page_cells() const { return page_cells_; }
  /// For a pager.
  int64_t keys() const { return keys_; }
  Type key_type() const { return keys_ <= INT32_MAX ? Type::I32 : Type::I64; }

  /// For each axis of `ancestor`: which of ours it is, and how many of our cells are one of its.
  std::vector<std::pair<int, int32_t>> scales_to(const Node& ancestor) const;
  /// Of a field here, as users index it. With a pager, that says nothing of memory.
  Layout layout(std::span<const int64_t> first, int components) const;
  /// Indexed by slot, cell and component, so that it can grow without changing a stride.
  Layout pool_layout(int32_t slots, int components) const;

 private:
  void add_axis(int letter, int64_t length);
  void cut_into_pages(int64_t chunk);
  void lay_out_page();

  Kind kind_ = Kind::Dense;
  const Node* parent_ = nullptr;
  const Node* pager_ = nullptr;
  const Node* gate_ = nullptr;
  std::vector<Axis> axes_;
  std::vector<int> nesting_;  ///< The letters, from the outermost in memory to the innermost.
  int list_axis_ = -1;
  int32_t page_cells_ = 1;
  int64_t keys_ = 1;
};

/// Of a page table with that many rows, and of the array that has the key of each slot.
Layout table_layout(int32_t rows);
Layout keys_layout(int32_t slots);

}  // namespace pullback::compiler
