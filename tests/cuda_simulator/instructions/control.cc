// Branches, calls, barriers, and the instructions that a warp runs together.
#include <fmt/core.h>

#include <cstring>

#include "instructions/lanes.h"
#include "machine/access.h"
#include "machine/error.h"
#include "ptx/statement.h"

namespace pullback::simulator {
namespace {

Instruction& emit_branch(Statement& s, std::string_view label) {
  s.scope().branches.push_back({static_cast<uint32_t>(s.scope().function.code.size()), label});
  return s.emit(Flow::Branch);
}

void decode_bra(Statement& s) {
  s.take("uni");
  emit_branch(s, s.operand().identifier());
}

void clear_predicate(const Instruction& instruction, Warp& warp, Mask lanes) {
  warp.set_predicate(instruction.slots[0], 0, lanes);
}

// Becomes a chain of comparisons.
void decode_brx(Statement& s) {
  s.take_one({"idx"});
  s.take("uni");
  const Slot index = s.input(U32);
  const auto table = s.scope().branch_tables.find(s.operand().identifier());
  if (table == s.scope().branch_tables.end()) s.fail("unknown list of branch targets");
  const Slot chosen = s.temporary(Pred);
  Instruction& clear = s.emit(clear_predicate, {chosen});
  clear.guard = kTrue;  // The branches test only `chosen`, so it must be false where the guard is.
  clear.guard_flip = 0;
  for (size_t entry = 0; entry < table->second.size(); ++entry) {
    s.emit(binary<uint32_t>([](uint32_t a, uint32_t b) { return a == b; }), {chosen, index, s.constant(entry)});
    Instruction& branch = emit_branch(s, table->second[entry]);
    branch.guard = chosen;
    branch.guard_flip = 0;
  }
  s.emit([](const Instruction&, Warp&, Mask) { throw Error(CUDA_ERROR_INVALID_PC, "the index is beyond the list"); },
         {});
}

// Copies `offset` bytes. Each end is a frame's address and an offset from it.
void copy_local(const Instruction& instruction, Warp& warp, Mask lanes) {
  const uint64_t to = warp.input(instruction.slots[0])[0] + warp.input(instruction.slots[1])[0];
  const uint64_t from = warp.input(instruction.slots[2])[0] + warp.input(instruction.slots[3])[0];
  for_each_lane(lanes, [&](int lane) {
    std::byte* const local = local_memory(warp, lane);
    std::memcpy(local + to, local + from, instruction.offset);
  });
}

std::vector<Extent> read_arguments(Statement& s) {
  std::vector<Extent> list;
  if (!s.open("(")) return list;
  if (s.operand().peek() != ")") {
    do {
      list.push_back(s.parameter().extent);
    } while (s.has_operand());
  }
  s.close(")");
  return list;
}

void copy_arguments(Statement& s, Slot to_frame, const std::vector<Extent>& to, Slot from_frame,
                    const std::vector<Extent>& from) {
  if (to.size() != from.size()) s.fail("the call has the wrong number of arguments or results");
  for (size_t index = 0; index < to.size(); ++index) {
    if (to[index].size != from[index].size) s.fail("an argument or a result has the wrong size");
    s.emit(copy_local, {to_frame, s.constant(to[index].offset), from_frame, s.constant(from[index].offset)}).offset =
        to[index].size;
  }
}

void decode_call(Statement& s) {
  s.take("uni");
  const std::vector<Extent> results = read_arguments(s);
  const std::string_view name = s.operand().identifier();
  s.end_operand();
  const auto found = s.scope().unit.functions.find(name);
  if (found == s.scope().unit.functions.end() || found->second->is_kernel) {
    s.fail(fmt::format("unknown function '{}'", name));
  }
  Function& caller = s.scope().function;
  Function& callee = *found->second;
  callee.used = true;
  const std::vector<Extent> arguments = s.has_operand() ? read_arguments(s) : std::vector<Extent>{};
  copy_arguments(s, callee.address, callee.parameters, caller.address, arguments);
  s.emit(Flow::Call).offset = static_cast<int64_t>(caller.callees.size());
  caller.callees.push_back(&callee);
  copy_arguments(s, caller.address, results, callee.address, callee.results);
}

void decode_ret(Statement& s) {
  s.take("uni");
  s.emit(s.scope().function.is_kernel ? Flow::Exit : Flow::Return, {kReturnAddress});
}

void decode_trap(Statement& s) {
  s.emit([](const Instruction&, Warp&, Mask) { throw Error(CUDA_ERROR_LAUNCH_FAILED, "a thread trapped"); }, {});
}

void cast_votes(const Instruction& instruction, Warp& warp, Mask lanes) {
  warp.block->votes += std::popcount(lanes & warp.predicate(instruction.slots[0]));
}

void read_tally(const Instruction& instruction, Warp& warp, Mask lanes) {
  for_each_lane(lanes, [&](int lane) { warp.output(instruction.slots[0])[lane] = warp.block->tally; });
}

void decode_bar(Statement& s) {
  if (s.opcode() == "bar" && s.take("warp")) {
    s.take_one({"sync"});
    s.emit(Flow::Converge, {s.input(B32)});
    return;
  }
  s.take("cta");
  const bool counts = s.take_one({"sync", "red"}) == 1;
  if (counts) s.take_one({"popc"});
  if (s.opcode() == "barrier") s.take("aligned");
  const Slot tally = counts ? s.output(s.take_type(U32)) : Slot{};
  const uint32_t number = s.operand().count();
  if (number > 15) s.fail("there are only 16 barriers");
  if (counts) s.end_operand();
  if (counts) s.emit(cast_votes, {s.condition()});
  s.emit(Flow::Barrier).offset = number;
  if (counts) s.emit(read_tally, {tally});
}

enum Shuffle : uint8_t { kUp, kDown, kButterfly, kIndex };

// The slots are the members, the two results, the value, the lane or distance, and the bounds.
void shuffle(const Instruction& instruction, Warp& warp, Mask lanes) {
  const Lanes values = warp.input(instruction.slots[3]);
  Mask in_range = 0;
  for_each_lane(lanes, [&](int lane) {
    const auto field = [&](int slot, int shift) {
      return static_cast<int>(warp.input(instruction.slots[slot])[lane] >> shift & 31);
    };
    const int b = field(4, 0);
    const int segment = field(5, 8);
    const int bound = (lane & segment) | (field(5, 0) & ~segment);
    int source = std::array{lane - b, lane + b, lane ^ b, (lane & segment) | (b & ~segment)}[instruction.mode];
    if (instruction.mode == kUp ? source >= bound : source <= bound) {
      in_range |= lane_bit(lane);
    } else {
      source = lane;
    }
    const bool present = (lanes & warp.input(instruction.slots[0])[lane] & lane_bit(source)) != 0;
    warp.output(instruction.slots[1])[lane] = present ? values[source] : kPoisonWord;
  });
  if (instruction.slots[2].bank != Slot::None) warp.set_predicate(instruction.slots[2], in_range, lanes);
}

void decode_shfl(Statement& s) {
  s.take_one({"sync"});
  const int mode = s.take_one({"up", "down", "bfly", "idx"});
  const Type type = s.take_type(B32);
  const std::array slots = {s.output(type), s.second_output(), s.input(type), s.input(type), s.input(type)};
  Instruction& instruction = s.emit(shuffle, {s.input(type), slots[0], slots[1], slots[2], slots[3], slots[4]});
  instruction.flow = Flow::Converge;
  instruction.mode = mode;
}

enum Vote : uint8_t { kAll, kAny, kUniform, kBallot };

void vote(const Instruction& instruction, Warp& warp, Mask lanes) {
  const Mask votes = warp.predicate(instruction.slots[2]);
  for_each_lane(lanes, [&](int lane) {
    const Mask members = lanes & static_cast<Mask>(warp.input(instruction.slots[0])[lane]);
    const Mask yes = votes & members;
    if (instruction.mode == kBallot) {
      warp.output(instruction.slots[1])[lane] = yes;
    } else {
      const bool holds = std::array{yes == members, yes != 0, yes == members || yes == 0}[instruction.mode];
      warp.set_predicate(instruction.slots[1], holds ? kAllLanes : 0, lane_bit(lane));
    }
  });
}

void decode_vote(Statement& s) {
  s.take_one({"sync"});
  const int mode = s.take_one({"all", "any", "uni", "ballot"});
  const Slot d = s.output(s.take_type(mode == kBallot ? B32 : Pred));
  const Slot condition = s.condition();
  Instruction& instruction = s.emit(vote, {s.input(B32), d, condition});
  instruction.flow = Flow::Converge;
  instruction.mode = mode;
}

void active_mask(const Instruction& instruction, Warp& warp, Mask lanes) {
  for_each_lane(lanes, [&](int lane) { warp.output(instruction.slots[0])[lane] = lanes; });
}

}  // namespace

void add_control_decoders(Decoders& decoders) {
  decoders.insert({{"bra", decode_bra},
                   {"brx", decode_brx},
                   {"call", decode_call},
                   {"ret", decode_ret},
                   {"exit", [](Statement& s) { s.emit(Flow::Exit); }},
                   {"trap", decode_trap},
                   {"bar", decode_bar},
                   {"barrier", decode_bar},
                   {"shfl", decode_shfl},
                   {"vote", decode_vote},
                   {"activemask", [](Statement& s) { s.emit(active_mask, {s.output(s.take_type(B32))}); }}});
}

}  // namespace pullback::simulator
