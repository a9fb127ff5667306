#include "runtime/storage/field_pool.h"

#include <algorithm>

namespace pullback::runtime {

std::shared_ptr<Field> FieldPool::borrow(Type type, const compiler::Layout& layout, bool has_gradient) {
  std::unique_lock lock(shelf_->mutex);
  Kind kind{type, layout, has_gradient};
  std::vector<std::shared_ptr<Field>>& idle = shelf_->idle[kind];
  std::shared_ptr<Field> field;
  if (idle.empty()) {
    field = std::make_shared<Field>("a saved value", type, layout, space_);
    field->make_internal(has_gradient);
    all_.push_back(field);
  } else {
    field = std::move(idle.back());
    idle.pop_back();
    shelf_->idle_bytes -= field->bytes();
  }
  shelf_->busy_bytes += field->bytes();
  shelf_->most_busy_bytes = std::max(shelf_->most_busy_bytes, shelf_->busy_bytes);
  lock.unlock();
  Field* const address = field.get();
  return {address, [field = std::move(field), kind = std::move(kind), home = std::weak_ptr(shelf_)](Field*) mutable {
            const std::shared_ptr<Shelf> shelf = home.lock();
            if (!shelf) return field.reset();
            const std::scoped_lock guard(shelf->mutex);
            shelf->busy_bytes -= field->bytes();
            shelf->idle_bytes += field->bytes();
            shelf->idle[kind].push_back(std::move(field));
          }};
}

bool FieldPool::trim() {
  const std::scoped_lock lock(shelf_->mutex);
  if (shelf_->idle_bytes <= 2 * shelf_->most_busy_bytes) return false;
  shelf_->idle.clear();
  shelf_->idle_bytes = 0;
  std::erase_if(all_, [](const std::weak_ptr<Field>& field) { return field.expired(); });
  return true;
}

}  // namespace pullback::runtime
