// The memory of one device. An address is not a pointer: bit 55 is set, which no host maps, and the bits below hold
// the device, the number of the allocation and the offset. So a look-up is one index, and allocations lie far apart.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <vector>

namespace pullback::simulator {

// Repeated, this is a huge negative number in every type. All ones would be NaN, but also the -1 that marks free cells.
inline constexpr uint8_t kPoison = 0xfb;
inline constexpr uint64_t kPoisonWord = 0x0101010101010101 * uint64_t{kPoison};
inline constexpr int kMaxDevices = 4;

// Device addresses that lie together on the host.
struct Window {
  uint64_t start = 0;
  uint64_t size = 0;
  std::byte* data = nullptr;

  bool holds(uint64_t address, uint64_t bytes) const {
    return address - start < size && bytes <= size - (address - start);
  }
  std::byte* at(uint64_t address) const { return data + (address - start); }
};

class Allocation {
 public:
  enum class Kind : uint8_t { Device, Variable, Constant, Pinned };

  // Pinned memory has its host address, whatever `start` is.
  Allocation(Kind kind, uint64_t start, uint64_t size);
  ~Allocation();
  Allocation(const Allocation&) = delete;
  Allocation& operator=(const Allocation&) = delete;

  Kind kind() const { return kind_; }
  const Window& whole() const { return whole_; }

  // The part around `address` whose bytes are ready for use.
  Window window(uint64_t address) { return unfilled_ == 0 ? whole_ : chunk(address); }

  void read(uint64_t address, void* to, uint64_t bytes);
  void write(uint64_t address, const void* from, uint64_t bytes);
  void fill(uint64_t address, uint8_t value, uint64_t bytes);

 private:
  Window chunk(uint64_t address);

  Kind kind_;
  Window whole_;
  // A large allocation is filled chunk by chunk, at first use. This holds the byte that each chunk is still owed.
  std::vector<int16_t> owed_;
  size_t unfilled_ = 0;
};

class Memory {
 public:
  explicit Memory(int device) : prefix_(uint64_t{kMaxDevices} + device) {}

  Allocation& allocate(Allocation::Kind kind, uint64_t bytes);
  void release(const Allocation& allocation);

  // The allocation that holds all of these bytes, or null.
  Allocation* find(uint64_t address, uint64_t bytes = 1) const {
    Allocation* found = nullptr;
    if (address >> kPrefixShift != prefix_) {
      found = find_pinned(address);
    } else if (number_of(address) < allocations_.size()) {
      found = allocations_[number_of(address)].get();
    }
    return found != nullptr && found->whole().holds(address, bytes) ? found : nullptr;
  }

  // These two count only what cuMemAlloc gave.
  int64_t bytes_in_use() const { return bytes_in_use_; }
  int64_t allocations_in_use() const { return allocations_in_use_; }

 private:
  static constexpr int kOffsetBits = 34;
  static constexpr int kPrefixShift = 53;
  static constexpr uint64_t kNumbers = uint64_t{1} << (kPrefixShift - kOffsetBits);

  static uint64_t number_of(uint64_t address) { return (address >> kOffsetBits) % kNumbers; }
  Allocation* find_pinned(uint64_t address) const;

  uint64_t prefix_;
  std::vector<std::unique_ptr<Allocation>> allocations_;
  std::deque<uint64_t> free_numbers_;
  std::map<uint64_t, std::unique_ptr<Allocation>> pinned_;
  int64_t bytes_in_use_ = 0;
  int64_t allocations_in_use_ = 0;
};

}  // namespace pullback::simulator
