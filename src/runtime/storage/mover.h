#pragma once

#include <memory>

#include "runtime/storage/field.h"

namespace pullback::runtime {

/// Does to fields what `MemorySpace::apply` does to memory, but so that the open modes differentiate it.
class Mover {
 public:
  /// A field for the cells of `box`, with unset contents. It is used again once it has been let go of.
  virtual std::shared_ptr<Field> borrow(const Field& like, const Box& box) = 0;
  /// `other` is laid out like `field`, or was borrowed for this box. An error is thrown by a later launch, since much
  /// of this is done while cleaning up.
  virtual void apply(BulkOp op, Field& field, const Box& box, Field* other, int component, double value) noexcept = 0;

  void apply(BulkOp op, Field& field, const Box& box, Field& other) noexcept { apply(op, field, box, &other, -1, 0); }
  std::shared_ptr<Field> save(Field& field, const Box& box) {
    std::shared_ptr<Field> copy = borrow(field, box);
    apply(BulkOp::Save, field, box, *copy);
    return copy;
  }

 protected:
  ~Mover() = default;
};

/// By `mover`, or without one on the memory itself. `other` is laid out like `field`.
inline void apply(Mover* mover, BulkOp op, Field& field, const Box& box, Field* other, int component = -1,
                  double value = 0) {
  if (mover != nullptr) return mover->apply(op, field, box, other, component, value);
  field.space().apply(op, field.region(box, component),
                      other != nullptr ? Counterpart::alike(other->region(box, component)) : Counterpart{},
                      Scalar::of_float(field.type(), value));
}

}  // namespace pullback::runtime
