#include "acl/runtime/region.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <cstdint>
#include <cstring>

#include "acl/base/report.h"
#include "acl/runtime/host_access.h"
#include "core/fail.h"
#include "core/machine.h"
#include "core/memory.h"
#include "core/scope_exit.h"

namespace pullback::acl {
namespace {

// Below this, faulting the pages in again would cost more than keeping them.
constexpr size_t kLargeRegion = size_t{256} << 10;

std::byte* map(size_t bytes, int rights, int flags, int descriptor) {
  void* mapping = mmap(nullptr, bytes, rights, flags, descriptor, 0);
  if (mapping == MAP_FAILED) fail<OutOfMemory>("cannot map {} bytes: {}", bytes, std::strerror(errno));
  return static_cast<std::byte*>(mapping);
}

}  // namespace

// Four sizes to each doubling: few enough to be used again, and at most a quarter is wasted.
size_t Region::capacity_for(size_t size) {
  return align_up(size, std::max<size_t>(std::bit_floor(size) / 4, kCacheLine));
}

Region::Region(Place place, size_t capacity) : capacity_(capacity) {
  if (is_checking()) watch_host_accesses();
  if (is_checking() && place == Place::PinnedHost) {
    const int file = memfd_create("pullback-pinned", MFD_CLOEXEC);
    if (file < 0) fail<OutOfMemory>("cannot make pinned memory: {}", std::strerror(errno));
    const ScopeExit close_file([&] { close(file); });
    if (ftruncate(file, static_cast<off_t>(capacity)) != 0) fail<OutOfMemory>("cannot allocate {} bytes", capacity);
    storage_ = map(capacity, PROT_READ | PROT_WRITE, MAP_SHARED, file);
    address_ = map(capacity, PROT_READ | PROT_WRITE, MAP_SHARED, file);
    return;
  }
  memory_ = Memory(capacity);
  storage_ = memory_.data();
  address_ = is_checking() ? map(capacity, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1) : storage_;
}

void Region::clear(size_t size) {
  size_t head = size;
  size_t pages = 0;
  if (capacity_ >= kLargeRegion) {
    const auto start = std::bit_cast<uintptr_t>(storage_);
    head = align_up(start, page_size()) - start;
    pages = (capacity_ - head) / page_size() * page_size();
    if (madvise(storage_ + head, pages, memory_.size() == 0 ? MADV_REMOVE : MADV_DONTNEED) != 0) pages = 0;
  }
  std::memset(storage_, 0, head);
  if (head + pages < size) std::memset(storage_ + head + pages, 0, size - head - pages);
}

}  // namespace pullback::acl
