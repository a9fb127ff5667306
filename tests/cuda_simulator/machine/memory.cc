#include "machine/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "machine/error.h"

namespace pullback::simulator {
namespace {

constexpr uint64_t kChunk = uint64_t{64} * 1024;
constexpr int16_t kFilled = -1;
constexpr uint64_t kAlignment = 256;
// A freed address stays invalid until this many others have been freed.
constexpr size_t kQuarantine = 50000;

// Mapped memory goes straight back to the system when it is freed, which malloc does not promise.
bool is_mapped(Allocation::Kind kind, uint64_t size) { return size > kChunk || kind == Allocation::Kind::Pinned; }

}  // namespace

Allocation::Allocation(Kind kind, uint64_t start, uint64_t size) : kind_(kind) {
  const bool lazy = size > kChunk && kind != Kind::Pinned;
  if (lazy) owed_.assign((size + kChunk - 1) / kChunk, kPoison);
  unfilled_ = owed_.size();
  void* data = is_mapped(kind, size)
                   ? mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)
                   : std::malloc(size);
  require(data != nullptr && data != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
  whole_ = {kind == Kind::Pinned ? reinterpret_cast<uintptr_t>(data) : start, size, static_cast<std::byte*>(data)};
  if (!lazy) std::memset(data, kPoison, size);
}

Allocation::~Allocation() {
  if (is_mapped(kind_, whole_.size)) {
    munmap(whole_.data, whole_.size);
  } else {
    std::free(whole_.data);
  }
}

Window Allocation::chunk(uint64_t address) {
  const uint64_t index = (address - whole_.start) / kChunk;
  const uint64_t offset = index * kChunk;
  const Window part{whole_.start + offset, std::min(kChunk, whole_.size - offset), whole_.data + offset};
  if (owed_[index] != kFilled) {
    std::memset(part.data, owed_[index], part.size);
    owed_[index] = kFilled;
    --unfilled_;
  }
  return part;
}

void Allocation::read(uint64_t address, void* to, uint64_t bytes) {
  for (uint64_t done = 0; done < bytes;) {
    const uint64_t offset = address + done - whole_.start;
    const uint64_t step = std::min(bytes - done, kChunk - offset % kChunk);
    if (unfilled_ != 0 && owed_[offset / kChunk] != kFilled) {
      std::memset(static_cast<std::byte*>(to) + done, owed_[offset / kChunk], step);
    } else {
      std::memcpy(static_cast<std::byte*>(to) + done, whole_.data + offset, step);
    }
    done += step;
  }
}

void Allocation::write(uint64_t address, const void* from, uint64_t bytes) {
  for (uint64_t next = address; next < address + bytes;) {
    const Window part = window(next);
    next = part.start + part.size;
  }
  std::memcpy(whole_.at(address), from, bytes);
}

void Allocation::fill(uint64_t address, uint8_t value, uint64_t bytes) {
  for (uint64_t done = 0; done < bytes;) {
    const uint64_t offset = address + done - whole_.start;
    const uint64_t step = std::min(bytes - done, kChunk - offset % kChunk);
    if (step == kChunk && unfilled_ != 0 && owed_[offset / kChunk] != kFilled) {
      owed_[offset / kChunk] = value;
    } else {
      std::memset(window(address + done).at(address + done), value, step);
    }
    done += step;
  }
}

Allocation& Memory::allocate(Allocation::Kind kind, uint64_t bytes) {
  require(bytes <= (uint64_t{1} << kOffsetBits) - kChunk, CUDA_ERROR_OUT_OF_MEMORY);
  if (kind == Allocation::Kind::Pinned) {
    auto allocation = std::make_unique<Allocation>(kind, 0, bytes);
    const uint64_t start = allocation->whole().start;
    return *(pinned_[start] = std::move(allocation));
  }
  const bool reuse = free_numbers_.size() > kQuarantine || (allocations_.size() == kNumbers && !free_numbers_.empty());
  const uint64_t number = reuse ? free_numbers_.front() : allocations_.size();
  require(number < kNumbers, CUDA_ERROR_OUT_OF_MEMORY);
  // An odd multiple, so that nothing gets more alignment than the driver promises.
  const uint64_t start = prefix_ << kPrefixShift | number << kOffsetBits | (number % 64 * 2 + 1) * kAlignment;
  auto allocation = std::make_unique<Allocation>(kind, start, bytes);
  if (reuse) {
    free_numbers_.pop_front();
  } else {
    allocations_.emplace_back();
  }
  if (kind == Allocation::Kind::Device) {
    bytes_in_use_ += static_cast<int64_t>(bytes);
    ++allocations_in_use_;
  }
  return *(allocations_[number] = std::move(allocation));
}

void Memory::release(const Allocation& allocation) {
  const Window whole = allocation.whole();
  if (allocation.kind() == Allocation::Kind::Pinned) {
    pinned_.erase(whole.start);
    return;
  }
  if (allocation.kind() == Allocation::Kind::Device) {
    bytes_in_use_ -= static_cast<int64_t>(whole.size);
    --allocations_in_use_;
  }
  allocations_[number_of(whole.start)].reset();
  free_numbers_.push_back(number_of(whole.start));
}

Allocation* Memory::find_pinned(uint64_t address) const {
  const auto after = pinned_.upper_bound(address);
  return after == pinned_.begin() ? nullptr : std::prev(after)->second.get();
}

}  // namespace pullback::simulator
