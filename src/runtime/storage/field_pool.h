#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "runtime/storage/field.h"

namespace pullback::runtime {

/// Fields for the runtime's own use. A tape keeps each field that it meets, so they are used again and again: to the
/// tape they are then state that is overwritten, which checkpoints bound.
class FieldPool {
 public:
  explicit FieldPool(std::shared_ptr<MemorySpace> space) : space_(std::move(space)) {}

  /// It comes back when the last copy of this pointer goes, which may be in any thread and after the pool.
  std::shared_ptr<Field> borrow(Type type, const compiler::Layout& layout, bool has_gradient);
  /// Lets go of the idle fields if they have come to outweigh those that were ever in use at once, as when boxes keep
  /// changing their shape. Gives whether it did.
  bool trim();
  /// Those that are still alive.
  const std::vector<std::weak_ptr<Field>>& fields() const { return all_; }

 private:
  using Kind = std::tuple<Type, compiler::Layout, bool>;
  struct Shelf {
    std::mutex mutex;
    std::map<Kind, std::vector<std::shared_ptr<Field>>> idle;
    size_t idle_bytes = 0;
    size_t busy_bytes = 0;
    size_t most_busy_bytes = 0;
  };

  std::shared_ptr<MemorySpace> space_;
  std::shared_ptr<Shelf> shelf_ = std::make_shared<Shelf>();
  std::vector<std::weak_ptr<Field>> all_;
};

}  // namespace pullback::runtime
