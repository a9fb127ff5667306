#include "core/memory.h"

#include <sys/mman.h>

#include <cstdint>
#include <cstdlib>

#include "core/fail.h"
#include "core/machine.h"

namespace pullback {
namespace {

constexpr size_t kHugePage = size_t{2} << 20;
constexpr size_t kLargestBlock = size_t{1} << 47;

bool is_mapped(size_t bytes) { return bytes >= kHugePage; }

// Maps a huge page too much and trims both ends, since only aligned ranges get huge pages.
std::byte* map_pages(size_t bytes, Memory::Use use) {
  const size_t length = align_up(bytes, kHugePage);
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | (use == Memory::Use::Sparse ? MAP_NORESERVE : 0);
  void* mapping = mmap(nullptr, length + kHugePage, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (mapping == MAP_FAILED) return nullptr;
  const auto address = reinterpret_cast<uintptr_t>(mapping);
  const size_t lead = align_up(address, kHugePage) - address;
  std::byte* block = static_cast<std::byte*>(mapping) + lead;
  if (lead != 0) munmap(mapping, lead);
  munmap(block + length, kHugePage - lead);
  madvise(block, length, use == Memory::Use::Dense ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
  return block;
}

// glibc's `aligned_alloc` cannot reuse a freed block for another of the same size, so a loop would grow the heap.
// The byte before the block says how far it lies from the allocation's start.
std::byte* allocate_zeroed(size_t bytes) {
  auto* start = static_cast<std::byte*>(std::calloc(align_up(bytes, kCacheLine) + kCacheLine, 1));
  if (start == nullptr) return nullptr;
  const size_t lead = kCacheLine - reinterpret_cast<uintptr_t>(start) % kCacheLine;
  start[lead - 1] = static_cast<std::byte>(lead);
  return start + lead;
}

}  // namespace

Memory::Memory(size_t bytes, Use use) : block_(nullptr, Release{bytes}) {
  if (bytes == 0) return;
  if (bytes <= kLargestBlock) block_.reset(is_mapped(bytes) ? map_pages(bytes, use) : allocate_zeroed(bytes));
  if (!block_) fail<OutOfMemory>("cannot allocate {} bytes", bytes);
}

void Memory::Release::operator()(std::byte* block) const {
  if (is_mapped(bytes)) {
    munmap(block, align_up(bytes, kHugePage));
  } else {
    std::free(block - std::to_integer<size_t>(block[-1]));
  }
}

}  // namespace pullback
