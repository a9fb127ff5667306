#include "runtime/solvers/solvers.h"

#include <algorithm>

namespace pullback::runtime {

Lease::~Lease() {
  try {
    const std::scoped_lock lock(shelf_->mutex);
    if (field.use_count() > 1) shelf_->fields.push_back(field);
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): the field is merely not used again.
  }
}

std::shared_ptr<const Lease> Solvers::lease(const std::string& name, Type type, int64_t length, bool has_gradient) {
  if (shelves_.size() + patterns_.size() > next_sweep_) {
    std::erase_if(patterns_, [](const auto& entry) { return entry.second.expired(); });
    std::erase_if(shelves_, [](const auto& entry) {
      return entry.second.use_count() == 1 && std::ranges::all_of(entry.second->fields, &std::weak_ptr<Field>::expired);
    });
    next_sweep_ = 2 * (shelves_.size() + patterns_.size());
  }
  std::shared_ptr<Lease::Shelf>& shelf = shelves_[{name, type, length, has_gradient}];
  if (!shelf) shelf = std::make_shared<Lease::Shelf>();
  SharedField field;
  for (const std::scoped_lock lock(shelf->mutex); !field && !shelf->fields.empty(); shelf->fields.pop_back())
    field = shelf->fields.back().lock();
  if (!field) {
    field = session.make_field(name, type, flat_layout(std::max<int64_t>(length, 1)));
    if (has_gradient) field->add_gradient();
  }
  return std::make_shared<const Lease>(std::move(field), shelf);
}

std::shared_ptr<Pattern> Solvers::intern(Sparsity sparsity) {
  const size_t hash = sparsity.hash();
  for (auto [entry, end] = patterns_.equal_range(hash); entry != end; ++entry) {
    if (std::shared_ptr<Pattern> known = entry->second.lock(); known && known->sparsity == sparsity) return known;
  }
  auto pattern = std::make_shared<Pattern>(std::move(sparsity), session.device().space());
  patterns_.emplace(hash, pattern);
  return pattern;
}

bool Solvers::is_varied(const View& view) const {
  const Field& field = *view.field;
  return session.tracks() &&
         (field.has_gradient() || session.cuts().find(field, view.plane, Box::whole(field.layout()), view.component));
}

}  // namespace pullback::runtime
