#include "runtime/storage/host_space.h"

#include <algorithm>
#include <cstring>
#include <new>

#include "core/fail.h"
#include "core/memory.h"
#include "core/parallel.h"

namespace pullback::runtime {
namespace {

// Below this size `Memory` would spend time on zeros that nobody needs.
constexpr size_t kSmallestMapping = size_t{2} << 20;

// Calls `work(offset, length)` for pieces of a run, on several threads if it is long.
template <class Work>
void in_pieces(size_t bytes, const Work& work) {
  constexpr size_t kChunk = size_t{1} << 20;
  if (bytes <= kChunk) return work(0, bytes);
  parallel_for(static_cast<int64_t>((bytes + kChunk - 1) / kChunk), threads_here(),
               [&](size_t chunk, int) { work(chunk * kChunk, std::min(kChunk, bytes - chunk * kChunk)); });
}

void clear_in_parallel(std::byte* start, size_t bytes) {
  in_pieces(bytes, [&](size_t offset, size_t length) { std::memset(start + offset, 0, length); });
}

void copy_in_parallel(std::byte* target, const std::byte* source, size_t bytes) {
  in_pieces(bytes, [&](size_t offset, size_t length) { std::memcpy(target + offset, source + offset, length); });
}

bool is_zero(const std::byte* start, size_t bytes) {
  return start[0] == std::byte{} && std::memcmp(start, start + 1, bytes - 1) == 0;
}

// Calls `visit(run, its counterpart, bytes)`.
template <class Visit>
void for_each_pair(const Region& region, Counterpart other, const Visit& visit) {
  const size_t bytes = region.run * size_of(region.type);
  size_t packed = 0;
  region.for_each_run([&](int64_t offset) {
    visit(region.start + offset, other.start + (other.is_packed ? packed : offset), bytes);
    packed += bytes;
  });
}

template <class T>
void apply_to_run(BulkOp op, T* a, T* b, int64_t count, T value) {
  if (op == BulkOp::Fill) return void(std::fill_n(a, count, value));
  for (int64_t i = 0; i < count && op == BulkOp::Retire; ++i) {
    if (b[i] == value || a[i] != 0) b[i] = a[i];
    a[i] = 0;
  }
  for (int64_t i = 0; i < count && op == BulkOp::Reveal; ++i) {
    if (b[i] != value) a[i] += std::exchange(b[i], value);
  }
}

void drain_halves(std::byte* source, std::byte* target, int64_t count) {
  for (; count > 0; --count, source += size_of(Type::F16), target += size_of(Type::F16)) {
    const Scalar term = Scalar::read(Type::F16, source);
    if (term.bits == 0) continue;
    const double sum = Scalar::read(Type::F16, target).as_double(Type::F16) + term.as_double(Type::F16);
    Scalar::of_float(Type::F16, sum).write(Type::F16, target);
    Scalar{}.write(Type::F16, source);
  }
}

class HostSpace final : public MemorySpace {
 public:
  HostSpace() : MemorySpace(/*on_host=*/true) {}

  Block allocate(size_t bytes, Contents contents) override {
    if (bytes == 0) return {};
    if (contents != Contents::Zeros && bytes < kSmallestMapping) {
      auto* start = new (std::nothrow) std::byte[bytes];
      if (start == nullptr) fail<OutOfMemory>("cannot allocate {} bytes", bytes);
      return {{start, std::default_delete<std::byte[]>()}, bytes};
    }
    const auto memory =
        std::make_shared<Memory>(bytes, contents == Contents::Sparse ? Memory::Use::Sparse : Memory::Use::Dense);
    return {{memory, memory->data()}, bytes};
  }

  void apply(BulkOp op, const Region& region, Counterpart other, Scalar value) noexcept override {
    if (op == BulkOp::Fill) other = Counterpart::alike(region);
    for_each_pair(region, other, [&](std::byte* a, std::byte* b, size_t bytes) {
      if (op == BulkOp::Fill && value.bits == 0) return clear_in_parallel(a, bytes);
      if (op == BulkOp::Save) return copy_in_parallel(b, a, bytes);
      if (op == BulkOp::Swap) return void(std::swap_ranges(a, a + bytes, b));
      if (op == BulkOp::Drain) return drain_into(region.type, b, a, region.run);
      if (op == BulkOp::Restore) {
        if (!region.is_borrowed || std::memcmp(a, b, bytes) != 0) copy_in_parallel(a, b, bytes);
        return;
      }
      with_element_type(region.type, [&]<class T>(T number) {
        std::memcpy(&number, &value.bits, sizeof(T));
        apply_to_run(op, reinterpret_cast<T*>(a), reinterpret_cast<T*>(b), region.run, number);
      });
    });
  }

  bool differs(const Region& region, Counterpart other) override {
    const bool from_zero = other.start == nullptr;
    bool found = false;
    for_each_pair(region, from_zero ? Counterpart::alike(region) : other,
                  [&](const std::byte* a, const std::byte* b, size_t bytes) {
                    found = found || (from_zero ? !is_zero(a, bytes) : std::memcmp(a, b, bytes) != 0);
                  });
    return found;
  }

  void download(const Region& source, std::byte* target) override { std::copy_n(source.start, source.bytes(), target); }
  void upload(const Region& target, const std::byte* source) override {
    std::copy_n(source, target.bytes(), target.start);
  }
};

}  // namespace

const std::shared_ptr<MemorySpace>& host_space() {
  // Never destroyed, since a daemon thread may still be launching when the process exits.
  static const auto* const kSpace = new std::shared_ptr<MemorySpace>(std::make_shared<HostSpace>());
  return *kSpace;
}

void drain_into(Type type, std::byte* source, std::byte* target, int64_t count) {
  if (type == Type::F16) return drain_halves(source, target, count);
  with_element_type(type, [&]<class T>(T) {
    T* from = reinterpret_cast<T*>(source);
    T* to = reinterpret_cast<T*>(target);
    // A thread adds into only part of its copy. Skipping the rest spares the cache lines of both a trip between cores.
    constexpr int64_t kStretch = 256 / sizeof(T);
    static constexpr T kZeros[kStretch] = {};
    for (int64_t start = 0; start < count; start += kStretch) {
      const int64_t end = std::min(count, start + kStretch);
      if (std::memcmp(from + start, kZeros, (end - start) * sizeof(T)) == 0)
        continue;  // NOLINT(bugprone-suspicious-memory-comparison)
      for (int64_t i = start; i < end; ++i) to[i] += from[i];
      std::fill(from + start, from + end, T{});
    }
  });
}

}  // namespace pullback::runtime
