#include "runtime/storage/cell_copy.h"

namespace pullback::runtime {

CellCopy CellCopy::of(const Field& field, const Region& region, const Box& box) {
  CellCopy copy{box, field.space().allocate(region.bytes(), MemorySpace::Contents::Unset)};
  field.space().apply(BulkOp::Save, region, Counterpart::packed(copy.contents.data()));
  return copy;
}

void CellCopy::put_in(const Field& field, const Block& memory) const {
  field.space().apply(BulkOp::Restore, field.region_in(memory, box), Counterpart::packed(contents.data()));
}

const CellCopy& CellCopies::take(const Field& array, const Box& box) {
  // A whole copy serves all later requests, and can be used without being unpacked.
  const Box whole = Box::whole(array.layout());
  const Box& wanted = 2 * box.cells() > whole.cells() || copies_.contains(whole) ? whole : box;
  const auto known = copies_.find(wanted);
  return (known != copies_.end() ? known : copies_.emplace(wanted, CellCopy::of(array, wanted)).first)->second;
}

const CellCopy& take_copy(ArrayCopies& copies, const Field& array, const Box& box) {
  std::shared_ptr<CellCopies>& own = copies[&array];
  if (!own) own = std::make_shared<CellCopies>();
  return own->take(array, box);
}

}  // namespace pullback::runtime
