#include "driver/queue.h"

#include <algorithm>

namespace pullback::simulator {
namespace {

Mark end_of(const std::shared_ptr<Stream>& stream) { return {stream, stream->finished + stream->pending.size()}; }

}  // namespace

bool Mark::reached() const { return stream == nullptr || stream->finished >= count; }

void Queue::forget_idle_streams() {
  std::erase_if(busy_, [](const auto& stream) { return stream->pending.empty(); });
}

Mark Queue::add(const std::shared_ptr<Stream>& stream, Work work, Marks after) {
  forget_idle_streams();
  for (const auto& other : busy_) {
    const bool ordered = stream->blocking && other->blocking && (stream == legacy_) != (other == legacy_);
    if (ordered) after.push_back(end_of(other));
  }
  if (stream->pending.empty()) busy_.push_back(stream);
  stream->pending.push_back({std::move(after), std::move(work)});
  return end_of(stream);
}

Marks Queue::ends_of(const std::shared_ptr<Stream>& stream) {
  if (stream != legacy_) return {end_of(stream)};
  Marks ends = all_ends();
  std::erase_if(ends, [](const Mark& end) { return !end.stream->blocking; });
  return ends;
}

Marks Queue::all_ends() {
  forget_idle_streams();
  Marks ends(busy_.size());
  std::ranges::transform(busy_, ends.begin(), end_of);
  return ends;
}

// An operation depends only on older ones, so this recurses at most once for each stream.
bool Queue::advance(const Mark& mark, int64_t& budget) {
  while (!mark.reached()) {
    if (budget <= 0) return false;
    const Stream::Operation& operation = mark.stream->pending.front();
    for (const Mark& earlier : operation.after) {
      if (!advance(earlier, budget)) return false;
    }
    if (operation.work && !operation.work(budget)) return false;
    mark.stream->pending.pop_front();
    ++mark.stream->finished;
  }
  return true;
}

void Queue::abandon() {
  for (const auto& stream : busy_) {
    stream->finished += stream->pending.size();
    stream->pending.clear();
  }
  busy_.clear();
}

int64_t Queue::pending() const {
  int64_t count = 0;
  for (const auto& stream : busy_) count += static_cast<int64_t>(stream->pending.size());
  return count;
}

}  // namespace pullback::simulator
