#include "runtime/programs/draws.h"

#include <array>
#include <string_view>

namespace pullback::runtime {
namespace {

constexpr size_t kMaxEntries = 1 << 15;

// Someone else's array gets a new field at each launch.
size_t hash_of(std::span<Field* const> fields, std::span<const Scalar> arguments) {
  uint64_t hash = 0;
  const auto absorb = [&](uint64_t word) {
    const std::array words{hash, word};
    hash = std::hash<std::string_view>()({reinterpret_cast<const char*>(words.data()), sizeof(words)});
  };
  for (const Scalar argument : arguments) absorb(argument.bits);
  for (const Field* field : fields) {
    if (field == nullptr) continue;
    absorb(field->is_external() ? reinterpret_cast<uintptr_t>(field->data()) : reinterpret_cast<uintptr_t>(field));
  }
  return hash;
}

}  // namespace

Draws::Entry* Draws::find(size_t launch) {
  for (auto* entries : {&newer_, &older_}) {
    if (const auto found = entries->find(launch); found != entries->end()) return &found->second;
  }
  return nullptr;
}

void Draws::note(std::span<Field* const> fields, std::span<const Scalar> arguments, uint64_t key) {
  const size_t launch = hash_of(fields, arguments);
  const Entry* earlier = find(launch);
  const Entry entry{key, earlier != nullptr && !earlier->is_taken, false};
  if (newer_.size() == kMaxEntries) older_ = std::exchange(newer_, {});
  newer_[launch] = entry;
}

std::optional<uint64_t> Draws::take(std::span<Field* const> fields, std::span<const Scalar> arguments) {
  Entry* entry = find(hash_of(fields, arguments));
  if (entry == nullptr || (std::exchange(entry->is_taken, true) && entry->is_repeat)) return std::nullopt;
  return entry->key;
}

}  // namespace pullback::runtime
