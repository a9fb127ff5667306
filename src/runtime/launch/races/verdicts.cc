#include "runtime/launch/races/verdicts.h"

#include <algorithm>

namespace pullback::runtime {
namespace {

// One kernel may take turns with a few arrays of indices.
constexpr size_t kVerdictsPerKey = 4;
constexpr size_t kMaxKeys = 1 << 14;
constexpr size_t kFewBytes = size_t{4} << 20;

}  // namespace

bool Verdicts::still_holds(Verdict& verdict, std::span<const Input> inputs) {
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Input& input = inputs[i];
    Seen& seen = verdict.inputs[i];
    if (input.version != 0 && input.version == seen.version) continue;
    if (input.space->differs(input.region, Counterpart::packed(seen.contents.data()))) return false;
    seen.version = input.version;
  }
  return true;
}

std::optional<bool> Verdicts::find(const Key& key, std::span<const Input> inputs) {
  const auto known = by_key_.find(key);
  if (known == by_key_.end()) return std::nullopt;
  std::deque<Verdict>& verdicts = known->second;
  // Versions first, since to compare contents waits for the device.
  auto found = std::ranges::find_if(verdicts, [&](const Verdict& verdict) {
    return std::ranges::equal(inputs, verdict.inputs, [](const Input& input, const Seen& seen) {
      return input.version != 0 && input.version == seen.version;
    });
  });
  if (found == verdicts.end())
    found = std::ranges::find_if(verdicts, [&](Verdict& verdict) { return still_holds(verdict, inputs); });
  return found != verdicts.end() ? std::optional(found->races) : std::nullopt;
}

void Verdicts::add(const Key& key, std::span<const Input> inputs, bool races) {
  Verdict verdict{.races = races};
  size_t budget = kFewBytes;
  for (const Input& input : inputs) {
    verdict.bytes += input.region.bytes();
    budget += kVerdictsPerKey * input.whole_bytes;
  }
  if (const auto known = by_key_.find(key); known != by_key_.end() && known->second.size() == kVerdictsPerKey) {
    bytes_ -= known->second.back().bytes;
    known->second.pop_back();
  }
  if (by_key_.size() >= kMaxKeys || bytes_ + verdict.bytes > budget) *this = {};
  for (const Input& input : inputs) {
    Block contents = input.space->allocate(input.region.bytes(), MemorySpace::Contents::Unset);
    input.space->apply(BulkOp::Save, input.region, Counterpart::packed(contents.data()));
    verdict.inputs.push_back({input.version, std::move(contents)});
  }
  bytes_ += verdict.bytes;
  by_key_[key].push_front(std::move(verdict));
}

}  // namespace pullback::runtime
