#include "runtime/storage/moment.h"

#include "pullback/error.h"

namespace pullback::runtime {

std::shared_ptr<Moment> Moment::make(std::span<const std::shared_ptr<Field>> fields, size_t budget) {
  auto moment = std::make_shared<Moment>();
  moment->budget_ = budget;
  for (const std::shared_ptr<Field>& field : fields) field->add_dependant(moment);
  return moment;
}

void Moment::save(Field& field) {
  if (is_closed_) return;
  has_passed_ = true;
  if (field.bytes() > budget_ - bytes_) return;
  Block values;
  if (field.space().differs(field.whole(), {})) {
    try {
      values = field.allocate_alike(MemorySpace::Contents::Unset);
    } catch (const OutOfMemory&) {
      if (budget_ == kUnlimited) throw;
      return;
    }
    field.space().apply(BulkOp::Save, field.whole(), Counterpart::packed(values.data()));
  }
  bytes_ += values.size;
  saved_.push_back({field.weak_from_this(), std::move(values)});
}

void Moment::restore() const {
  for (const auto& [weak, values] : saved_) {
    const std::shared_ptr<Field> field = weak.lock();
    if (!field) continue;
    field->prepare_to_change();
    if (values.size == 0) {
      field->space().fill(field->whole());
    } else {
      field->space().apply(BulkOp::Restore, field->whole(), Counterpart::packed(values.data()));
    }
  }
}

}  // namespace pullback::runtime
