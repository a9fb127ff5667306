// What an instruction can see while it runs.
#pragma once

#include <bit>
#include <cstddef>
#include <memory>
#include <vector>

#include "machine/memory.h"
#include "machine/program.h"

namespace pullback::simulator {

struct Launch {
  std::shared_ptr<const Program> program;
  const Kernel* kernel = nullptr;
  Dimensions grid{};
  Dimensions block{};
  uint32_t dynamic_shared_bytes = 0;
  std::vector<std::byte> parameters;
};

struct Block {
  Dimensions index{};
  std::vector<std::byte> shared;
  int live_threads = 0;
  int waiting_threads = 0;
  int64_t barrier = 0;
  int votes = 0;  // Of the waiting threads.
  int tally = 0;  // Of the last barrier that they passed.
};

struct Warp {
  Launch* launch = nullptr;
  Memory* memory = nullptr;
  Block* block = nullptr;
  uint32_t first_thread = 0;

  Lanes* registers = nullptr;
  const Lanes* constants = nullptr;
  Mask* predicates = nullptr;
  std::byte* local = nullptr;  // Kernel::local_bytes for each lane.

  int first_lane = 0;  // Where stores and atomics start. Each turn draws it anew.
  Mask live = 0;
  Mask carry = 0;
  Mask used_local = 0;  // Local memory is poisoned at first use, since many threads exit before they need it.
  Mask wrote_global = 0;

  const Lanes& input(Slot slot) const { return (slot.bank == Slot::Constant ? constants : registers)[slot.index]; }
  Lanes& output(Slot slot) const { return registers[slot.index]; }
  Mask predicate(Slot slot) const { return predicates[slot.index]; }
  void set_predicate(Slot slot, Mask value, Mask lanes) const {
    predicates[slot.index] = (predicates[slot.index] & ~lanes) | (value & lanes);
  }
};

inline Mask lane_bit(int lane) { return Mask{1} << lane; }

template <class Visit>
void for_each_lane(Mask lanes, const Visit& visit) {
  for (; lanes != 0; lanes &= lanes - 1) visit(std::countr_zero(lanes));
}

}  // namespace pullback::simulator
