// Finds the host's bytes for the addresses that one instruction uses, and faults where a device would.
#pragma once

#include "machine/warp.h"

namespace pullback::simulator {

// What cvta adds to an address in this space. Global and constant addresses are generic already.
constexpr uint64_t generic_base(Space space) { return space >= Space::Shared ? static_cast<uint64_t>(space) << 50 : 0; }

constexpr Space space_of_generic(uint64_t address) {
  for (const Space space : {Space::Shared, Space::Local, Space::Parameter}) {
    if (address >> 32 == generic_base(space) >> 32) return space;
  }
  return Space::Global;
}

// The lane's local memory, poisoned if this is its first use.
std::byte* local_memory(Warp& warp, int lane);

class Access {
 public:
  enum Kind : uint8_t { Read, Write, Atomic };

  Access(Warp& warp, Space space, Kind kind, uint64_t bytes) : warp_(warp), space_(space), kind_(kind), bytes_(bytes) {}

  std::byte* at(int lane, uint64_t address) {
    // Neighbouring lanes mostly use the same window.
    if (!window_.holds(address, bytes_) || (address & (bytes_ - 1)) != 0) find_window(lane, address);
    if (found_ == Space::Local) return local(lane) + (address - window_.start);
    if (kind_ != Read && found_ == Space::Global) warp_.wrote_global |= lane_bit(lane);
    return window_.at(address);
  }

  // The space of the last address.
  Space found() const { return found_; }

 private:
  void find_window(int lane, uint64_t address);
  std::byte* local(int lane) {
    return (warp_.used_local & lane_bit(lane)) != 0 ? warp_.local + window_.size * lane : local_memory(warp_, lane);
  }

  Warp& warp_;
  Space space_;
  Kind kind_;
  uint64_t bytes_;
  Window window_;
  Space found_ = Space::Generic;
};

}  // namespace pullback::simulator
