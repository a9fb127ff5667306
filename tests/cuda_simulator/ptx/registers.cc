#include <vector>

#include "ptx/module.h"

namespace pullback::simulator {
namespace {

constexpr uint32_t kNone = UINT32_MAX;

struct Life {
  uint32_t stretch = kNone;  // The number of labels before its first mention.
  uint32_t last = 0;
  bool is_short = false;  // Written first, and never mentioned beyond the next label.
  uint32_t slot = kNone;
};

std::vector<Life> find_lives(const Function& function, const std::vector<uint32_t>& labels) {
  std::vector<Life> lives(function.size.registers);
  uint32_t stretch = 0;
  for (uint32_t position = 0; position < function.code.size(); ++position) {
    while (stretch < labels.size() && labels[stretch] <= position) ++stretch;
    const Instruction& instruction = function.code[position];
    const bool always = instruction.guard.index == kTrue.index && instruction.guard_flip == 0;
    for (const Slot slot : instruction.slots) {
      if (slot.bank != Slot::Register) continue;
      Life& life = lives[slot.index];
      if (life.stretch == kNone) {
        life = {.stretch = stretch, .last = position, .is_short = always && slot.written != 0};
      } else if (life.stretch != stretch) {
        life.is_short = false;
      }
      life.last = position;
    }
  }
  return lives;
}

}  // namespace

void pack_registers(Function& function, const std::vector<uint32_t>& labels) {
  std::vector<Life> lives = find_lives(function, labels);
  lives[kReturnAddress.index] = {.slot = kReturnAddress.index};
  uint32_t count = 1;
  std::vector<uint32_t> spare;
  std::vector<uint32_t> ending;
  for (uint32_t position = 0; position < function.code.size(); ++position) {
    for (Slot& slot : function.code[position].slots) {
      if (slot.bank != Slot::Register) continue;
      Life& life = lives[slot.index];
      if (life.slot == kNone && life.is_short && !spare.empty()) {
        life.slot = spare.back();
        spare.pop_back();
      } else if (life.slot == kNone) {
        life.slot = count++;
      }
      slot.index = life.slot;
      if (life.is_short && life.last == position) {
        ending.push_back(life.slot);
        life.is_short = false;  // The instruction may name it again.
      }
    }
    spare.insert(spare.end(), ending.begin(), ending.end());
    ending.clear();
  }
  function.size.registers = count;
}

}  // namespace pullback::simulator
