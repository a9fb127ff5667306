#include "runtime/storage/moment.h"

#include "pullback/error.h"

namespace pullback::runtime {

std::shared_ptr<Moment> Moment::make(std::span<const std::shared_ptr<Field>> fields, size_t budget) {
  auto moment = std::make_shared<Moment>();
  moment->budget_ = budget;
  for (const std::shared_ptr<Field>& field : fields) {
    field->add_dependant(moment);
    if (field->is_resizable()) moment->pins_.push_back(field->pin());
  }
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
    // It may have grown.
    const auto kept = static_cast<int64_t>(std::min(values.size, field->bytes()) / size_of(field->type()));
    if (kept != 0) field->space().apply(BulkOp::Restore, field->run_at(0, kept), Counterpart::packed(values.data()));
    if (kept != field->layout().elements()) field->space().fill(field->run_at(kept, field->layout().elements() - kept));
  }
}

}  // namespace pullback::runtime
