#include <fmt/core.h>

#include <algorithm>
#include <cstring>
#include <ranges>

#include "machine/error.h"
#include "ptx/module.h"

namespace pullback::simulator {
namespace {

constexpr uint32_t kFrameAlignment = 16;
constexpr uint32_t kMaxLocalBytes = 512 * 1024;

uint32_t aligned(uint32_t bytes) { return (bytes + kFrameAlignment - 1) / kFrameAlignment * kFrameAlignment; }

[[noreturn]] void refuse(const Symbol& symbol, std::string_view reason) {
  throw Error(CUDA_ERROR_INVALID_PTX, fmt::format("'{}' {}", symbol.name, reason));
}

// Functions in an order that has each after all that it calls.
class CallOrder {
 public:
  void add(Function& function) {
    const auto [entry, added] = finished_.try_emplace(&function, false);
    if (!added && !entry->second) refuse(function, "is recursive, which the simulator does not model");
    if (!added) return;
    for (Function* callee : function.callees) add(*callee);
    finished_[&function] = true;
    functions.push_back(&function);
  }

  std::vector<Function*> functions;

 private:
  std::unordered_map<const Function*, bool> finished_;
};

class Linker {
 public:
  explicit Linker(Module& module) : module_(module), program_(*module.program) {}

  void place_code() {
    CallOrder order;
    for (Function& function : module_.functions) {
      if (function.is_kernel && function.defined) order.add(function);
    }
    for (const Function* caller : std::views::reverse(order.functions)) {
      const Frame end = end_of(*caller);
      for (const Function* callee : caller->callees) extend(places_[callee].frame, end);
    }
    // With callees first, the threads inside a call are the furthest behind, so those beyond it wait for them.
    for (const Function* function : order.functions) append(*function);
    number_shared_variables();
    for (Function* function : order.functions) {
      if (function->is_kernel) program_.kernels.push_back(describe(*function));
    }
  }

  void place_variables(Memory& memory) {
    for (const Variable& variable : module_.variables) {
      if (variable.space == Space::Shared || !variable.defined) continue;
      const auto kind = variable.space == Space::Constant ? Allocation::Kind::Constant : Allocation::Kind::Variable;
      program_.variables.push_back(memory.allocate(kind, variable.size).whole().start);
      address_of(variable).fill(program_.variables.back());
    }
    for (Variable& variable : module_.variables) {
      if (variable.space == Space::Shared || !variable.defined) continue;
      for (const Variable::Pointer& pointer : variable.pointers) {
        const uint64_t value = address_of(*pointer.target)[0] + pointer.addend;
        std::memcpy(&variable.initial[pointer.offset], &value, sizeof(value));
      }
      const uint64_t address = address_of(variable)[0];
      Allocation& allocation = *memory.find(address);
      allocation.fill(address, 0, variable.size);
      if (!variable.initial.empty()) allocation.write(address, variable.initial.data(), variable.initial.size());
    }
  }

 private:
  struct Place {
    Frame frame{.predicates = kTrue.index + 1};
    uint32_t entry = 0;
  };

  static void extend(Frame& frame, const Frame& other) {
    frame = {std::max(frame.registers, other.registers), std::max(frame.predicates, other.predicates),
             std::max(frame.local_bytes, other.local_bytes)};
  }

  Lanes& address_of(const Symbol& symbol) { return program_.constants[symbol.address.index]; }

  Frame end_of(const Function& function) {
    const Frame& start = places_[&function].frame;
    return {start.registers + function.size.registers, start.predicates + function.size.predicates,
            aligned(start.local_bytes + function.size.local_bytes)};
  }

  void append(const Function& function) {
    Place& place = places_[&function];
    place.entry = static_cast<uint32_t>(program_.code.size());
    address_of(function).fill(place.frame.local_bytes);
    const auto relocate = [&](Slot& slot) {
      if (slot.bank == Slot::Register) slot.index += place.frame.registers;
      if (slot.bank == Slot::Predicate && slot.index != kTrue.index) slot.index += place.frame.predicates - 1;
    };
    for (Instruction instruction : function.code) {
      std::ranges::for_each(instruction.slots, relocate);
      relocate(instruction.guard);
      if (instruction.flow == Flow::Branch) instruction.offset += place.entry;
      if (instruction.flow == Flow::Call) {
        const Place& callee = places_[function.callees[instruction.offset]];
        instruction.offset = callee.entry;
        instruction.slots[0] = {.index = callee.frame.registers + kReturnAddress.index, .bank = Slot::Register};
      }
      program_.code.push_back(instruction);
    }
  }

  void number_shared_variables() {
    for (const Variable& variable : module_.variables) {
      if (variable.space != Space::Shared) continue;
      const uint64_t number = variable.dynamic ? 0 : shared_count_++;
      address_of(variable).fill((number + 1) << kSharedShift);
    }
  }

  Kernel describe(Function& function) {
    Kernel kernel = function.kernel;
    kernel.name = function.name;
    kernel.entry = places_[&function].entry;
    kernel.shared_variables.resize(shared_count_);
    CallOrder reached;
    reached.add(function);
    Frame end;
    for (const Function* part : reached.functions) {
      extend(end, end_of(*part));
      for (const Variable* variable : part->shared) {
        Extent& extent = kernel.shared_variables[(address_of(*variable)[0] >> kSharedShift) - 1];
        if (variable->dynamic || extent.size != 0) continue;
        extent = {kernel.shared_bytes, variable->size};
        kernel.shared_bytes += variable->size;
        if (kernel.shared_bytes > kMaxSharedBytes) refuse(function, "uses too much shared memory");
      }
    }
    if (end.local_bytes > kMaxLocalBytes) refuse(function, "uses too much local memory");
    kernel.registers = end.registers;
    kernel.predicates = end.predicates;
    kernel.local_bytes = end.local_bytes;
    return kernel;
  }

  Module& module_;
  Program& program_;
  std::unordered_map<const Function*, Place> places_;
  uint64_t shared_count_ = 1;
};

}  // namespace

void check_links(Module& module) {
  CallOrder order;
  for (Function& function : module.functions) {
    if (function.used && !function.defined) refuse(function, "is called but never defined");
    order.add(function);
  }
  for (const Variable& variable : module.variables) {
    if (variable.used && !variable.defined && !variable.dynamic) refuse(variable, "is used but never defined");
  }
}

std::shared_ptr<Program> link(Module module, Memory& memory) {
  check_links(module);
  Linker linker(module);
  linker.place_code();
  linker.place_variables(memory);
  return module.program;
}

}  // namespace pullback::simulator
