#include "machine/grid.h"

#include <fmt/core.h>

#include <algorithm>
#include <cfenv>
#include <cstring>
#include <numeric>
#include <utility>

#include "machine/error.h"
#include "machine/source.h"

namespace pullback::simulator {
namespace {

constexpr uint64_t kBlocksPerMultiprocessor = 16;
constexpr int kTurnInstructions = 400;
constexpr int kTurnAccesses = 6;
constexpr int kTurnsPerSplit = 8;

// The caller may flush subnormal numbers or round another way, and the device must not.
class DefaultFloatEnvironment {
 public:
  DefaultFloatEnvironment() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatEnvironment() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
};

}  // namespace

void Grid::Strands::add(uint32_t position, Mask lanes) {
  if (lanes == 0) return;
  int index = size_;
  while (index > 0 && strands_[index - 1].position < position) --index;
  if (index > 0 && strands_[index - 1].position == position) {
    strands_[index - 1].lanes |= lanes;
    return;
  }
  for (int later = size_++; later > index; --later) strands_[later] = strands_[later - 1];
  strands_[index] = {position, lanes};
}

void Grid::Strands::take_all(Strands& other) {
  while (other.size_ > 0) {
    const Strand strand = other.take_first();
    add(strand.position, strand.lanes);
  }
}

Grid::Strand Grid::Strands::take(int index) {
  const Strand strand = strands_[index];
  for (--size_; index < size_; ++index) strands_[index] = strands_[index + 1];
  return strand;
}

Mask Grid::Strands::take_at(uint32_t position) {
  for (int index = 0; index < size_; ++index) {
    if (strands_[index].position == position) return take(index).lanes;
  }
  return 0;
}

Grid::Grid(Launch launch, Memory& memory, uint64_t seed)
    : launch_(std::move(launch)),
      random_(seed),
      warps_per_block_((volume(launch_.block) + kWarpSize - 1) / kWarpSize),
      unstarted_blocks_(volume(launch_.grid)),
      next_block_(random_.next() % unstarted_blocks_),
      block_step_(random_.next() % unstarted_blocks_) {
  while (std::gcd(block_step_, unstarted_blocks_) != 1) ++block_step_;

  const Kernel& kernel = *launch_.kernel;
  const uint64_t fitting = std::min(kBlocksPerMultiprocessor, kThreadsPerMultiprocessor / kWarpSize / warps_per_block_);
  blocks_.resize(std::min(unstarted_blocks_, kMultiprocessors * fitting));
  warps_.resize(blocks_.size() * warps_per_block_);
  const size_t local_bytes = size_t{kernel.local_bytes} * kWarpSize;
  registers_ = std::make_unique_for_overwrite<Lanes[]>(warps_.size() * kernel.registers);
  predicates_.assign(warps_.size() * kernel.predicates, kAllLanes);
  local_ = std::make_unique_for_overwrite<std::byte[]>(warps_.size() * local_bytes);
  for (size_t index = 0; index < warps_.size(); ++index) {
    static_cast<Warp&>(warps_[index]) = {.launch = &launch_,
                                         .memory = &memory,
                                         .block = &blocks_[index / warps_per_block_],
                                         .first_thread = static_cast<uint32_t>(index % warps_per_block_ * kWarpSize),
                                         .registers = registers_.get() + index * kernel.registers,
                                         .constants = launch_.program->constants.data(),
                                         .predicates = predicates_.data() + index * kernel.predicates,
                                         .local = local_.get() + index * local_bytes};
  }
  for (Block& block : blocks_) start_block(block);
}

void Grid::start_block(Block& block) {
  const Dimensions& grid = launch_.grid;
  block.index = {static_cast<uint32_t>(next_block_ % grid[0]), static_cast<uint32_t>(next_block_ / grid[0] % grid[1]),
                 static_cast<uint32_t>(next_block_ / grid[0] / grid[1])};
  next_block_ = (next_block_ + block_step_) % volume(grid);
  --unstarted_blocks_;
  block.shared.assign(launch_.kernel->shared_bytes + launch_.dynamic_shared_bytes, std::byte{kPoison});
  block.live_threads = static_cast<int>(volume(launch_.block));
  for (size_t index = 0; index < warps_per_block_; ++index) {
    ResidentWarp& warp = warps_[(&block - blocks_.data()) * warps_per_block_ + index];
    const uint32_t threads = block.live_threads - warp.first_thread;
    warp.live = threads >= kWarpSize ? kAllLanes : lane_bit(static_cast<int>(threads)) - 1;
    warp.used_local = warp.wrote_global = 0;
    warp.ready.add(launch_.kernel->entry, warp.live);
    list(warp);
  }
}

void Grid::list(ResidentWarp& warp) {
  if (warp.listed || warp.ready.size() == 0) return;
  warp.listed = true;
  runnable_.push_back(&warp);
}

bool Grid::run(int64_t& budget) {
  const DefaultFloatEnvironment environment;
  const int64_t before = instructions_;
  try {
    if (launch_.program->unloaded) throw Error(CUDA_ERROR_INVALID_PC, "its module was unloaded before it ended");
    while (!runnable_.empty() && instructions_ - before < budget) {
      const size_t index = random_.below(runnable_.size());
      ResidentWarp& warp = *runnable_[index];
      take_turn(warp);
      Block& block = *warp.block;
      if (block.live_threads == 0 && unstarted_blocks_ > 0) start_block(block);
      if (block.waiting_threads > 0 && block.waiting_threads == block.live_threads) release_barrier(block);
      if (warp.ready.size() == 0) {
        warp.listed = false;
        runnable_[index] = runnable_.back();
        runnable_.pop_back();
      }
    }
    if (runnable_.empty() && std::ranges::any_of(blocks_, &Block::live_threads)) report_deadlock();
  } catch (const Error& error) {
    const std::string place = current_ == nullptr ? "" : ", at " + quote_line(launch_.program->text, current_->source);
    throw Error(error.code, fmt::format("kernel {}: {}{}", launch_.kernel->name, error.what(), place));
  }
  budget -= instructions_ - before;
  return runnable_.empty();
}

void Grid::take_turn(ResidentWarp& warp) {
  const uint64_t dice = random_.next();
  const int accesses = 1 + static_cast<int>((dice >> 8 & 0xffff) % kTurnAccesses);
  warp.first_lane = static_cast<int>((dice >> 24) % kWarpSize);
  if (dice % kTurnsPerSplit != 0) {
    run_strands(warp, warp.ready, accesses);
    return;
  }
  const Strand strand = warp.ready.take(static_cast<int>(random_.below(warp.ready.size())));
  const Mask part = strand.lanes & static_cast<Mask>(dice >> 32);
  Strands ahead;
  ahead.add(strand.position, part != 0 ? part : strand.lanes);
  if (part != 0) warp.ready.add(strand.position, strand.lanes & ~part);
  run_strands(warp, ahead, accesses);
  warp.ready.take_all(ahead);
}

void Grid::run_strands(ResidentWarp& warp, Strands& strands, int accesses) {
  const Instruction* const code = launch_.program->code.data();
  int steps = 0;
  while (strands.size() > 0 && accesses > 0 && steps < kTurnInstructions) {
    auto [position, active] = strands.take_first();
    const uint32_t meeting = strands.first_position();
    do {
      const Instruction& instruction = code[position++];
      const Mask lanes = active & (warp.predicate(instruction.guard) ^ instruction.guard_flip);
      ++steps;
      if (lanes == 0) continue;
      current_ = &instruction;
      if (instruction.flow <= Flow::Access) {
        instruction.run(instruction, warp, lanes);
        if (instruction.flow == Flow::Access && --accesses == 0) break;
      } else {
        redirect(warp, strands, instruction, lanes);
        active &= ~lanes;
        break;
      }
    } while (position != meeting);
    strands.add(position, active);
  }
  instructions_ += steps;
}

uint32_t Grid::position_of(const Instruction& instruction) const {
  return static_cast<uint32_t>(&instruction - launch_.program->code.data());
}

void Grid::redirect(ResidentWarp& warp, Strands& strands, const Instruction& instruction, Mask lanes) {
  Block& block = *warp.block;
  switch (instruction.flow) {
    case Flow::Call:
      for_each_lane(lanes, [&](int lane) { warp.output(instruction.slots[0])[lane] = position_of(instruction) + 1; });
      [[fallthrough]];
    case Flow::Branch: strands.add(static_cast<uint32_t>(instruction.offset), lanes); break;
    case Flow::Return:
      for_each_lane(lanes, [&](int lane) {
        strands.add(static_cast<uint32_t>(warp.input(instruction.slots[0])[lane]), lane_bit(lane));
      });
      break;
    case Flow::Exit:
      warp.live &= ~lanes;
      block.live_threads -= std::popcount(lanes);
      writers_ += std::popcount(lanes & warp.wrote_global);
      strands.take_all(warp.converging);  // They may have been waiting for these.
      break;
    case Flow::Barrier:
      if (block.waiting_threads > 0 && block.barrier != instruction.offset) {
        throw Error(CUDA_ERROR_LAUNCH_FAILED, "deadlock, since the threads of a block wait at different barriers");
      }
      block.barrier = instruction.offset;
      block.waiting_threads += std::popcount(lanes);
      warp.at_barrier.add(position_of(instruction) + 1, lanes);
      break;
    default: converge(warp, strands, instruction, lanes);
  }
}

void Grid::converge(ResidentWarp& warp, Strands& strands, const Instruction& instruction, Mask lanes) {
  const uint32_t position = position_of(instruction);
  const Mask arrived = lanes | warp.converging.take_at(position);
  Mask complete = 0;
  for_each_lane(arrived, [&](int lane) {
    const auto members = static_cast<Mask>(warp.input(instruction.slots[0])[lane]);
    if ((members & lane_bit(lane)) == 0) {
      throw Error(CUDA_ERROR_ILLEGAL_INSTRUCTION, fmt::format("lane {} is not in its own mask", lane));
    }
    if ((members & warp.live & ~arrived) == 0) complete |= lane_bit(lane);
  });
  if (complete != 0 && instruction.run != nullptr) instruction.run(instruction, warp, complete);
  strands.add(position + 1, complete);
  warp.converging.add(position, arrived & ~complete);
}

void Grid::release_barrier(Block& block) {
  block.waiting_threads = 0;
  block.tally = std::exchange(block.votes, 0);
  for (size_t index = 0; index < warps_per_block_; ++index) {
    ResidentWarp& warp = warps_[(&block - blocks_.data()) * warps_per_block_ + index];
    warp.ready.take_all(warp.at_barrier);
    list(warp);
  }
}

void Grid::report_deadlock() {
  for (const ResidentWarp& warp : warps_) {
    if (warp.converging.size() > 0) current_ = &launch_.program->code[warp.converging.first_position()];
  }
  throw Error(CUDA_ERROR_LAUNCH_FAILED, "deadlock, since lanes wait for others that never come");
}

}  // namespace pullback::simulator
