#include "runtime/storage/region.h"

namespace pullback::runtime {

Region::Region(std::byte* base, Type element, const compiler::Layout& layout, const Box& box, int component)
    : Region(base, element, box.empty() ? 0 : 1) {
  if (run == 0) return;
  std::array<Axis, compiler::kMaxAxes> sorted;  // NOLINT(*-member-init)
  int count = 0;
  int64_t first = component < 0 ? 0 : component * layout.plane();
  for (int axis = 0; axis < box.rank; ++axis) {
    const Axis next{box.sides[axis].end - box.sides[axis].begin, layout.axes()[axis].stride};
    first += next.stride * box.sides[axis].begin;
    int place = count++;
    for (; place > 0 && sorted[place - 1].stride > next.stride; --place) sorted[place] = sorted[place - 1];
    sorted[place] = next;
  }
  start += first * size_of(type);
  for (int i = 0; i < count; ++i) add_axis(sorted[i]);
  if (component < 0) add_axis({layout.components(), layout.plane()});
}

// An axis that carries on where the last one ends only makes that longer.
void Region::add_axis(Axis axis) {
  if (axis.count == 1) return;
  if (rank == 0 && axis.stride == run) {
    run *= axis.count;
  } else if (rank != 0 && axis.stride == axes[rank - 1].count * axes[rank - 1].stride) {
    axes[rank - 1].count *= axis.count;
  } else {
    axes[rank++] = axis;
  }
}

int64_t Region::elements() const {
  int64_t count = run;
  for (int axis = 0; axis < rank; ++axis) count *= axes[axis].count;
  return count;
}

}  // namespace pullback::runtime
