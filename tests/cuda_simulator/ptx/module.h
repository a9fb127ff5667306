// A module between parsing and linking.
//
// Nothing recurses, so each function has one fixed frame of registers, predicates and local memory, which lies beyond
// those of all its callers. The arguments of a call are copied into the callee's local memory. An address that only
// the linker knows is a constant that it fills in.
#pragma once

#include <cstddef>
#include <deque>
#include <memory>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "machine/memory.h"
#include "machine/program.h"

namespace pullback::simulator {

enum class PlantedFault : uint8_t { None, Arithmetic, Atomics };

struct Target {
  int ptx_version = 80;
  int capability = 75;
  PlantedFault fault = PlantedFault::None;
};

struct Frame {
  uint32_t registers = 0;
  uint32_t predicates = 0;
  uint32_t local_bytes = 0;
};

// A function, or a variable that does not belong to one thread.
struct Symbol {
  std::string_view name;
  bool defined = false;
  bool used = false;
  bool weak = false;
  Slot address;  // For a function, that of its local memory.
};

struct Variable : Symbol {
  struct Pointer {
    size_t offset;
    const Variable* target;
    int64_t addend;
  };

  Space space = Space::Global;
  uint32_t size = 0;
  bool dynamic = false;  // Shared memory whose size the launch gives.
  std::vector<std::byte> initial;
  std::vector<Pointer> pointers;
};

struct Function : Symbol {
  bool is_kernel = false;
  Kernel kernel;
  std::vector<Extent> results;
  std::vector<Extent> parameters;
  Frame size;
  // Branches count from the function's start, and a call's offset is an index into `callees`.
  std::vector<Instruction> code;
  std::vector<Function*> callees;
  std::vector<const Variable*> shared;
};

// A function's first register holds the address that it returns to.
inline constexpr Slot kReturnAddress{.index = 0, .bank = Slot::Register};

struct Module {
  // A constant that is not shared, and so can be filled in later.
  Slot new_constant(uint64_t bits = 0) {
    program->constants.emplace_back().fill(bits);
    return {.index = static_cast<uint32_t>(program->constants.size() - 1), .bank = Slot::Constant};
  }

  Slot constant(uint64_t bits) {
    const auto [entry, added] = literals.try_emplace(bits);
    if (added) entry->second = new_constant(bits);
    return entry->second;
  }

  Target target;
  std::shared_ptr<Program> program = std::make_shared<Program>();
  std::deque<Function> functions;
  std::deque<Variable> variables;
  std::unordered_map<uint64_t, Slot> literals;
};

// Reads one PTX text, or several with kUnitSeparator between them. Throws an Error whose message is the JIT's log.
Module parse(std::string text, const Target& target);

// Throws unless all that is used is defined, and nothing recurses.
void check_links(Module& module);

// Lays out the code and the frames, and gives the variables their memory.
std::shared_ptr<Program> link(Module module, Memory& memory);

// Lets registers with short lives share a slot, so that a warp's registers fit the host's cache. `labels` are the
// positions at which control can arrive from elsewhere.
void pack_registers(Function& function, const std::vector<uint32_t>& labels);

}  // namespace pullback::simulator
