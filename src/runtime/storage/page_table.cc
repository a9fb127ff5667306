#include "runtime/storage/page_table.h"

#include <algorithm>
#include <cstring>
#include <limits>

#include "core/fail.h"

namespace pullback::runtime {
namespace {

using compiler::kFirstSlot;
using compiler::Radix;

constexpr int32_t kFewestSlots = kFirstSlot + 1;
// A pool that is this many times as large as what is in use is given up when it is cleared.
constexpr size_t kSlack = 8;
// Up to this many rows are sent one by one.
constexpr size_t kFewRows = 8;

std::shared_ptr<Field> make_part(std::string name, Type type, compiler::Layout layout,
                                 const std::shared_ptr<MemorySpace>& space) {
  auto part = std::make_shared<Field>(std::move(name), type, std::move(layout), space);
  part->make_resizable();
  part->only_gains = true;
  return part;
}

int64_t elements_per_slot(const Field& pool) { return pool.layout().axes()[0].stride; }

// Leaves those of `slots` in which the array is zero.
void keep_zeros(const Field& array, std::vector<int32_t>& slots) {
  if (slots.empty()) return;
  std::vector<std::byte> copy(array.space().is_host ? 0 : array.bytes());
  if (!array.space().is_host) array.space().download(array.whole(), copy.data());
  const std::byte* image = array.space().is_host ? array.data() : copy.data();
  const size_t bytes = elements_per_slot(array) * size_of(array.type());
  std::erase_if(slots, [&](int32_t slot) {
    const std::byte* page = image + slot * bytes;
    return page[0] != std::byte{} || std::memcmp(page, page + 1, bytes - 1) != 0;
  });
}

// `slots` are sorted.
void clear(Field& array, std::span<const int32_t> slots) {
  array.prepare_to_change();
  const int64_t elements = elements_per_slot(array);
  for (size_t first = 0, end = 0; first < slots.size(); first = end) {
    for (end = first + 1; end < slots.size() && slots[end] == slots[end - 1] + 1;) ++end;
    array.space().fill(array.run_at(slots[first] * elements, static_cast<int64_t>(end - first) * elements));
  }
}

}  // namespace

PageTable::PageTable(std::string name, int64_t keys, const std::shared_ptr<MemorySpace>& space)
    : name_(std::move(name)),
      key_count_(keys),
      radix_(keys),
      table_(make_part("the table of " + name_, Type::I32, compiler::table_layout(1 + radix_.root_rows), space)),
      keys_(make_part("the keys of " + name_, Type::I64, compiler::keys_layout(kFewestSlots), space)),
      entries_(table_->layout().cells()),
      key_of_(kFewestSlots, -1),
      free_{kFirstSlot} {}

int32_t PageTable::find(int64_t key) const {
  int32_t entry = entries_[Radix::kRowLength + (key >> radix_.shift(0))];
  for (int level = 1; level < radix_.levels; ++level)
    entry = entries_[int64_t{entry} * Radix::kRowLength + (key >> radix_.shift(level)) % Radix::kRowLength];
  return entry;
}

void PageTable::add_neighbours(std::vector<int64_t>& keys, int64_t reach) const {
  int64_t next = 0;
  for (const int64_t key : std::exchange(keys, {})) {
    for (next = std::max(next, key - reach); next < key_count_ && next - key <= reach; ++next) {
      if (find(next) == compiler::kZeroSlot) keys.push_back(next);
    }
  }
}

void PageTable::attach(const std::shared_ptr<Field>& pool, bool is_scratch) {
  std::erase_if(pools_, [](const Pool& old) { return old.field.expired(); });
  pools_.push_back({pool, is_scratch});
  pool->make_resizable();
  pool->pages = shared_from_this();
}

bool PageTable::is_pinned() const {
  return keys_->is_pinned() || std::ranges::any_of(pools_, [](const Pool& pool) {
           const std::shared_ptr<Field> field = pool.field.lock();
           return field && field->is_pinned();
         });
}

std::vector<int32_t> PageTable::used_slots() const {
  std::vector<int32_t> used;
  for (int32_t slot = kFirstSlot; slot < slots(); ++slot) {
    if (key_of_[slot] >= 0) used.push_back(slot);
  }
  return used;
}

void PageTable::resize(int64_t slots) {
  std::vector<std::shared_ptr<Field>> alive = {keys_};
  std::vector<Field*> fields = {keys_.get()};
  for (const Pool& pool : pools_) {
    if (alive.emplace_back(pool.field.lock())) fields.push_back(alive.back().get());
  }
  key_of_.reserve(slots);
  free_.reserve(slots);
  Field::resize(fields, static_cast<int32_t>(slots));
  key_of_.resize(slots, -1);
  free_.clear();
  for (int32_t slot = this->slots(); slot-- > kFirstSlot;) {
    if (key_of_[slot] < 0) free_.push_back(slot);
  }
}

// At most one row on each level for each run of keys that share it.
void PageTable::reserve_rows(std::span<const int64_t> keys) {
  int64_t rows = std::ssize(entries_) / Radix::kRowLength;
  for (int level = 0; level + 1 < radix_.levels; ++level) {
    int64_t last = -1;
    for (const int64_t key : keys) rows += std::exchange(last, key >> radix_.shift(level)) != last ? 1 : 0;
  }
  if (rows <= table_->layout().axes()[0].extent) return;
  rows += rows / 2;
  if (rows > std::numeric_limits<int32_t>::max() / Radix::kRowLength)
    fail<OutOfMemory>("the active blocks of {} are too many and too scattered for its table", name_);
  entries_.reserve(rows * Radix::kRowLength);
  Field* const table = table_.get();
  Field::resize({&table, 1}, static_cast<int32_t>(rows));
}

void PageTable::enter(int64_t key, int32_t slot) {
  int64_t entry = Radix::kRowLength + (key >> radix_.shift(0));
  const auto set = [&](int64_t value) {
    entries_[entry] = static_cast<int32_t>(value);
    changed_rows_.push_back(static_cast<int32_t>(entry / Radix::kRowLength));
  };
  for (int level = 1; level < radix_.levels; ++level) {
    if (entries_[entry] == 0) {
      set(std::ssize(entries_) / Radix::kRowLength);
      entries_.resize(entries_.size() + Radix::kRowLength);
    }
    entry = int64_t{entries_[entry]} * Radix::kRowLength + (key >> radix_.shift(level)) % Radix::kRowLength;
  }
  set(slot);
}

void PageTable::upload() {
  if (changed_rows_.empty()) return;
  const auto send = [&](int64_t first, int64_t last) {
    table_->space().upload(table_->run_at(first * Radix::kRowLength, (last + 1 - first) * Radix::kRowLength),
                           reinterpret_cast<const std::byte*>(&entries_[first * Radix::kRowLength]));
  };
  table_->prepare_to_change();
  const std::vector<int32_t> rows = std::exchange(changed_rows_, {});
  if (rows.size() > kFewRows) return send(std::ranges::min(rows), std::ranges::max(rows));
  for (const int32_t row : rows) send(row, row);
}

void PageTable::add(std::span<const int64_t> keys) {
  if (keys.empty()) return;
  // A pool that is nearly full after a collection would soon need the next.
  const int64_t needed = slots() - std::ssize(free_) + std::ssize(keys);
  if (needed + (std::exchange(has_collected_, false) ? needed / 4 : 0) > slots()) {
    int64_t most = std::numeric_limits<int32_t>::max();
    for (const Pool& pool : pools_) {
      if (const std::shared_ptr<Field> field = pool.field.lock())
        most = std::min(most, std::numeric_limits<int32_t>::max() / elements_per_slot(*field));
    }
    if (needed > most)
      fail<OutOfMemory>("the active blocks of {} have more than 2^31 - 1 numbers in one field, the limit", name_);
    resize(std::min(most, needed + needed / 3));
  }
  reserve_rows(keys);
  const int32_t lowest = free_.back();
  int32_t slot = lowest;
  for (const int64_t key : keys) {
    slot = free_.back();
    free_.pop_back();
    key_of_[slot] = key;
    enter(key, slot);
  }
  upload();
  keys_->prepare_to_change();
  keys_->space().upload(keys_->run_at(lowest, slot + 1 - lowest), reinterpret_cast<const std::byte*>(&key_of_[lowest]));
}

void PageTable::rebuild() {
  entries_.assign(int64_t{1 + radix_.root_rows} * Radix::kRowLength, 0);
  table_->prepare_to_change();
  table_->space().fill(table_->whole());
  free_.clear();
  for (int32_t slot = slots(); slot-- > kFirstSlot;)
    key_of_[slot] < 0 ? free_.push_back(slot) : enter(key_of_[slot], slot);
  upload();
}

bool PageTable::collect() {
  if (is_pinned()) return false;
  has_collected_ = true;
  std::vector<int32_t> idle = used_slots();
  for (const auto& [weak, is_scratch] : pools_) {
    const std::shared_ptr<Field> pool = weak.lock();
    if (!pool || is_scratch) continue;
    keep_zeros(*pool, idle);
    if (pool->has_gradient()) keep_zeros(pool->gradient(), idle);
    if (const Field* dual = pool->find(Plane::Dual)) keep_zeros(*dual, idle);
  }
  if (idle.empty()) return false;
  for (const auto& [weak, is_scratch] : pools_) {
    if (const std::shared_ptr<Field> pool = weak.lock(); pool && is_scratch) clear(*pool, idle);
  }
  for (const int32_t slot : idle) key_of_[slot] = -1;
  rebuild();
  return true;
}

// The first pool has the flags of a pointer node. For a list it is only a guess.
bool PageTable::is_oversized() const {
  const std::shared_ptr<Field> first = pools_.empty() ? nullptr : pools_.front().field.lock();
  if (!first || std::cmp_less_equal(slots(), kSlack * kFewestSlots) || is_pinned()) return false;
  std::vector<int32_t> idle = used_slots();
  const size_t used = idle.size();
  keep_zeros(*first, idle);
  return std::cmp_less((used - idle.size()) * kSlack, slots());
}

void PageTable::reset() {
  if (is_pinned()) return;
  resize(kFewestSlots);
  collect();
  rebuild();
}

}  // namespace pullback::runtime
