// A loaded module. Each instruction is decoded once, into a function that applies it to the chosen threads of a warp.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

namespace pullback::simulator {

inline constexpr int kWarpSize = 32;
inline constexpr uint32_t kMaxBlockThreads = 1024;
inline constexpr uint32_t kMaxSharedBytes = 48 * 1024;
inline constexpr uint32_t kMaxParameterBytes = 4096;

// One bit for each thread of a warp.
using Mask = uint32_t;
inline constexpr Mask kAllLanes = ~Mask{0};

// A register of each thread of a warp. Bits beyond a value's width mean nothing, so whoever reads it truncates it.
using Lanes = std::array<uint64_t, kWarpSize>;

using Dimensions = std::array<uint32_t, 3>;
inline constexpr Dimensions kMaxBlock = {1024, 1024, 64};
inline constexpr Dimensions kMaxGrid = {0x7fffffff, 65535, 65535};

inline uint64_t volume(const Dimensions& size) { return uint64_t{size[0]} * size[1] * size[2]; }

// An operand. A predicate is one Mask for the whole warp.
struct Slot {
  enum Bank : uint8_t { None, Register, Constant, Predicate };
  uint32_t index : 29 = 0;
  uint32_t bank : 2 = None;
  uint32_t written : 1 = 0;
};

// Predicate 0 holds in every thread.
inline constexpr Slot kTrue{.index = 0, .bank = Slot::Predicate};

enum class Space : uint8_t { Generic, Global, Constant, Shared, Local, Parameter };

// What the scheduler does about an instruction.
enum class Flow : uint8_t {
  Next,
  Access,  // Other threads can see it or change its result, so this is a good place to switch between them.
  Branch,  // To `offset`.
  Call,    // To `offset`, leaving the way back in the first slot.
  Return,  // To the address in the first slot.
  Exit,
  Barrier,   // Waits for the block, at barrier number `offset`.
  Converge,  // Waits for the lanes that the first slot names, and then runs.
};

struct Instruction;
struct Warp;
using Handler = void (*)(const Instruction&, Warp&, Mask);

struct Instruction {
  Handler run = nullptr;
  Handler inner = nullptr;  // For a `run` that only sets the rounding mode.
  int64_t offset = 0;
  std::array<Slot, 6> slots{};
  Slot guard = kTrue;
  Mask guard_flip = 0;
  uint32_t source = 0;  // Where its text starts in Program::text.
  Flow flow = Flow::Next;
  Space space = Space::Generic;
  uint8_t mode = 0;  // Each handler gives this its own meaning.
};

struct Extent {
  uint32_t offset = 0;
  uint32_t size = 0;
};

// Shared variable n has the address (n + 1) << kSharedShift, so an overrun never lands in another. Variable 0 is the
// memory whose size the launch gives.
inline constexpr int kSharedShift = 17;

struct Kernel {
  std::string name;
  uint32_t entry = 0;
  std::vector<Extent> parameters;
  uint32_t parameter_bytes = 0;
  // These count the functions that it calls, too.
  uint32_t registers = 0;
  uint32_t predicates = 0;
  uint32_t local_bytes = 0;
  uint32_t shared_bytes = 0;
  std::vector<Extent> shared_variables;
  uint64_t max_threads = kMaxBlockThreads;
  Dimensions required_block{};  // Zeros if any will do.
};

struct Program {
  std::string text;
  std::vector<Instruction> code;
  std::vector<Lanes> constants;
  std::vector<Kernel> kernels;
  std::vector<uint64_t> variables;  // The allocations of its global and constant variables.
  bool unloaded = false;
};

}  // namespace pullback::simulator
