// Runs one launch.
//
// For speed, the threads of a warp that are at the same instruction run it together, as a *strand*. The strand that is
// furthest behind goes first, which brings them together again after a branch. For unkindness, a random resident warp
// gets each turn, a turn lasts only a few memory accesses, and some turns go to a random part of a random strand. That
// last rule breaks lockstep, and also lets a thread release a lock on which the rest of its warp spins.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "machine/random.h"
#include "machine/warp.h"

namespace pullback::simulator {

inline constexpr int kMultiprocessors = 2;
inline constexpr int kThreadsPerMultiprocessor = 1024;

class Grid {
 public:
  Grid(Launch launch, Memory& memory, uint64_t seed);

  // Runs for about `budget` instructions of a warp, and subtracts what it used. Returns whether the launch has ended.
  // Throws an Error, which names the kernel and the instruction, for a fault.
  bool run(int64_t& budget);

  // Threads that have written to global memory and ended.
  int64_t writers() const { return writers_; }
  // Instructions run, counted once for each warp.
  int64_t instructions() const { return instructions_; }

 private:
  struct Strand {
    uint32_t position;
    Mask lanes;
  };

  // In falling order of position, with no position twice.
  class Strands {
   public:
    void add(uint32_t position, Mask lanes);
    void take_all(Strands& other);
    Strand take(int index);
    Strand take_first() { return strands_[--size_]; }
    Mask take_at(uint32_t position);
    uint32_t first_position() const { return size_ == 0 ? UINT32_MAX : strands_[size_ - 1].position; }
    int size() const { return size_; }

   private:
    int size_ = 0;
    std::array<Strand, kWarpSize> strands_;
  };

  struct ResidentWarp : Warp {
    Strands ready;
    Strands at_barrier;
    Strands converging;
    bool listed = false;  // In `runnable_`.
  };

  void start_block(Block& block);
  void take_turn(ResidentWarp& warp);
  void run_strands(ResidentWarp& warp, Strands& strands, int accesses);
  void redirect(ResidentWarp& warp, Strands& strands, const Instruction& instruction, Mask lanes);
  void converge(ResidentWarp& warp, Strands& strands, const Instruction& instruction, Mask lanes);
  void release_barrier(Block& block);
  void list(ResidentWarp& warp);
  uint32_t position_of(const Instruction& instruction) const;
  [[noreturn]] void report_deadlock();

  Launch launch_;
  Random random_;
  size_t warps_per_block_;
  // Blocks start in the order of a random arithmetic progression, which needs no list.
  uint64_t unstarted_blocks_;
  uint64_t next_block_;
  uint64_t block_step_;

  std::vector<Block> blocks_;
  std::vector<ResidentWarp> warps_;
  std::vector<ResidentWarp*> runnable_;
  std::unique_ptr<Lanes[]> registers_;
  std::vector<Mask> predicates_;
  std::unique_ptr<std::byte[]> local_;

  const Instruction* current_ = nullptr;
  int64_t writers_ = 0;
  int64_t instructions_ = 0;
};

}  // namespace pullback::simulator
