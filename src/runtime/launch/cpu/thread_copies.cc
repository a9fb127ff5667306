#include "runtime/launch/cpu/thread_copies.h"

#include <algorithm>

#include "core/machine.h"
#include "core/parallel.h"
#include "runtime/storage/host_space.h"

namespace pullback::runtime {
namespace {

// Fewer elements are merged sooner than threads can be started on them.
constexpr double kSmallestSharedMerge = 8192;

}  // namespace

void ThreadCopies::choose(const Runnable& runnable, std::span<const Box> boxes, std::span<Field* const> fields) {
  sinks_.clear();
  for (size_t i = 0; i < boxes.size(); ++i) {
    const Footprint& footprint = runnable.footprints()[i];
    if (!footprint.scatters) continue;
    const int array = compiler::Place{footprint.buffer, 0, footprint.plane}.array();
    if (const auto same = std::ranges::find(sinks_, array, &Sink::array); same != sinks_.end()) {
      same->box = same->box.hull(boxes[i]);
    } else {
      sinks_.push_back({array, fields[footprint.buffer]->find(footprint.plane), boxes[i]});
    }
  }
}

double ThreadCopies::elements() const {
  double total = 0;
  for (const Sink& sink : sinks_) total += static_cast<double>(sink.box.cells()) * sink.field->layout().components();
  return total;
}

// A copy is laid out like its field, within a reservation of twice the size. It is placed so that the box starts at
// the middle: runs on successive time steps then use the same few pages, and a stray still lands inside.
std::byte* ThreadCopies::place_copy(Memory& reservation, const Sink& sink) {
  const Field& field = *sink.field;
  const size_t middle = align_up(field.bytes(), kCacheLine);
  if (reservation.size() < 2 * middle) reservation = Memory(2 * middle, Memory::Use::Sparse);
  return reservation.data() + middle - sink.box.span_in(field.layout()).first * size_of(field.type());
}

std::byte* const* ThreadCopies::sinks_for(int worker, const std::vector<std::byte*>& arrays) {
  if (worker == 0 || sinks_.empty()) return arrays.data();
  if (std::ssize(workers_) <= worker) workers_.resize(worker + 1);
  Worker& own = workers_[worker];
  own.arrays = arrays;
  own.copies.resize(std::max(own.copies.size(), sinks_.size()));
  for (size_t i = 0; i < sinks_.size(); ++i) own.arrays[sinks_[i].array] = place_copy(own.copies[i], sinks_[i]);
  return own.arrays.data();
}

// In shares like those of the iterations, so that each thread mostly finds what it added in its own cache.
void ThreadCopies::merge(int workers, bool anywhere) {
  if (sinks_.empty()) return;
  const int64_t shares = elements() * (workers - 1) > kSmallestSharedMerge ? workers : 1;
  parallel_for(shares, workers, [&](int64_t share, int) {
    for (const Sink& sink : sinks_) {
      merge_share(sink, anywhere ? Box::whole(sink.field->layout()) : sink.box, workers, share, shares);
    }
  });
}

void ThreadCopies::merge_share(const Sink& sink, const Box& box, int workers, int64_t share, int64_t shares) const {
  const Field& field = *sink.field;
  const compiler::Layout& layout = field.layout();
  int64_t skipped = box.cells() * share / shares;
  int64_t wanted = box.cells() * (share + 1) / shares - skipped;
  const Region region = field.region(box, 0);
  region.for_each_run([&](int64_t distance) {
    const int64_t first = (region.start + distance - field.data()) / size_of(field.type());
    const int64_t cell = first + std::min(skipped, region.run);
    const int64_t count = std::min(first + region.run - cell, wanted);
    skipped -= cell - first;
    wanted -= count;
    for (int component = 0; component < layout.components(); ++component) {
      const int64_t offset = (component * layout.plane() + cell) * size_of(field.type());
      for (int worker = 1; worker < workers; ++worker) {
        drain_into(field.type(), workers_[worker].arrays[sink.array] + offset, field.data() + offset, count);
      }
    }
  });
}

}  // namespace pullback::runtime
