#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "compiler/sparse/node.h"
#include "runtime/storage/field.h"

namespace pullback::runtime {

/// Which slot of its pools each page of a pointer or dynamic node has (compiler/sparse/node.h). Only the host changes
/// it, between tasks, and the device must be idle then.
class PageTable : public std::enable_shared_from_this<PageTable> {
 public:
  PageTable(std::string name, int64_t keys, const std::shared_ptr<MemorySpace>& space);

  /// What kernels read: the radix tree, and the key of each slot.
  const std::shared_ptr<Field>& table() const { return table_; }
  const std::shared_ptr<Field>& keys() const { return keys_; }
  int32_t slots() const { return static_cast<int32_t>(key_of_.size()); }
  /// Negative if the slot is free.
  int64_t key_of(int32_t slot) const { return key_of_[slot]; }
  /// `kZeroSlot` if the page has none.
  int32_t find(int64_t key) const;
  /// Adds to `keys` the pages without a slot that are at most `reach` from one of them. They stay sorted.
  void add_neighbours(std::vector<int64_t>& keys, int64_t reach) const;

  /// The pool has `slots()` slots, and follows them from now on. No page is kept for what is in a scratch pool.
  void attach(const std::shared_ptr<Field>& pool, bool is_scratch = false);

  bool has_room(size_t pages) const { return pages <= free_.size(); }
  /// Gives slots to these pages, which are sorted and have none. Throws `OutOfMemory`, and then adds none.
  void add(std::span<const int64_t> keys);
  /// Takes back the slots whose values and derivatives are all zero, unless a pool is pinned. Gives whether there
  /// were any.
  bool collect();
  /// For when all its pools are about to be cleared: whether it has so much more room than is used that it should
  /// `reset`.
  bool is_oversized() const;
  /// Takes back all slots and their memory, unless a pool is pinned.
  void reset();

 private:
  struct Pool {
    std::weak_ptr<Field> field;
    bool is_scratch;
  };

  bool is_pinned() const;
  std::vector<int32_t> used_slots() const;
  void resize(int64_t slots);
  void reserve_rows(std::span<const int64_t> keys);
  void enter(int64_t key, int32_t slot);
  void rebuild();
  void upload();

  std::string name_;
  int64_t key_count_;
  compiler::Radix radix_;
  std::shared_ptr<Field> table_;
  std::shared_ptr<Field> keys_;
  std::vector<Pool> pools_;
  std::vector<int32_t> entries_;  ///< The rows of the table that are in use.
  std::vector<int64_t> key_of_;
  std::vector<int32_t> free_;  ///< The lowest last.
  std::vector<int32_t> changed_rows_;
  bool has_collected_ = false;  ///< Since the last `add`.
};

}  // namespace pullback::runtime
