#include "runtime/launch/gpu/needs.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <map>
#include <set>
#include <utility>

#include "runtime/launch/gpu/kernels.h"

namespace pullback::runtime::gpu {
namespace {

using compiler::Access;
using compiler::Concurrency;
using compiler::Instruction;
using compiler::Op;
using compiler::Repeats;
using compiler::Sharing;

// A float that many terms are added to one by one drifts, so from this many for each element they are summed wider.
constexpr double kTermsThatDrift = 1024;
// Spills need one more kernel to add them back, which only a launch with this many terms does not notice.
constexpr double kTermsWorthSpilling = 0x1p18;
// The stacks of all threads together. Fewer threads take more iterations each to stay within it.
constexpr double kStackBytes = 0x1p29;
// Where the number of slots is not known, this many are interleaved, and a pool has at least this many bytes.
constexpr double kFirstSlots = 8;
constexpr double kSmallestPool = 1024;
// Slots double as they move, and a pool grows fourfold.
constexpr double kPoolWaste = 16;
constexpr double kFewStrays = 0x1p20;
constexpr double kManyStrays = 0x1p26;
// In the units of `Cost` times iterations: some tens of microseconds on a large GPU.
constexpr double kLongWork = 0x1p30;
constexpr size_t kMaxRivals = 4096;
// More than any device has, and little enough not to overflow.
constexpr double kTooManyBytes = 0x1p56;

// Whether room for the most that can happen is not too wasteful.
bool is_bounded(Repeats::Count count) { return count.most <= std::max(32.0, 4 * count.likely); }

size_t whole_bytes(double bytes) { return static_cast<size_t>(std::ceil(std::min(bytes, kTooManyBytes) / 16)) * 16; }

bool is_term(const compiler::AnalysedTask& task, const Access& access) {
  const Sharing sharing = task.sharing[access.number];
  return access.only_adds() && is_float(task.buffer_of(access).type) &&
         (sharing == Sharing::Scatter || sharing == Sharing::Contended);
}

// Atomics of one kind whose results nobody takes give the same in any order, given that float sums are exact.
void find_rivals(const Runnable& runnable, Traits& traits) {
  const compiler::AnalysedTask& task = runnable.analysed();
  using Use = std::pair<int, Op>;  // A footprint, and its kind of atomic or `Load`.
  std::map<compiler::Place, std::pair<std::set<Use>, std::set<Use>>> contended_and_all;
  for (const Access& access : task.accesses.all()) {
    const Instruction& instruction = *access.instruction;
    const bool commutes = instruction.op == Op::Atomic && instruction.results.empty() &&
                          (instruction.combine != Op::Mul || !is_float(task.buffer_of(access).type));
    const Use use{runnable.footprint_of(access.number), commutes ? instruction.combine : Op::Load};
    auto& [contended, all] = contended_and_all[access.place()];
    all.insert(use);
    if (task.sharing[access.number] != Sharing::Contended) continue;
    contended.insert(use);
    traits.order_shows = traits.order_shows || !commutes;
  }
  std::set<std::pair<int, int>> rivals;
  for (const auto& [place, uses] : contended_and_all) {
    traits.order_shows = traits.order_shows || rivals.size() + uses.first.size() * uses.second.size() > kMaxRivals;
    if (traits.order_shows) return;
    for (const auto& [footprint, kind] : uses.first) {
      for (const auto& [other, other_kind] : uses.second) {
        if (kind != other_kind) rivals.emplace(footprint, other);
      }
    }
  }
  traits.rivals.assign(rivals.begin(), rivals.end());
}

// How many elements to make room for, or zero if the launch should not spill. Those that get most terms come first.
double count_spills(const Runnable& runnable, const Traits& traits, compiler::Variant variant,
                    std::span<const Box> boxes, std::span<const compiler::Interval> bounds, double iterations) {
  const Concurrency concurrency = variant.concurrency;
  if (concurrency == Concurrency::Exact) return 0;
  const bool widens_all = concurrency == Concurrency::Widened && (variant.unobserved || !traits.has_contended_terms);
  const Repeats::Count owned = traits.owned_piled.in(bounds);
  const Repeats::Count all = widens_all ? owned : traits.piled.in(bounds);
  const double terms = (is_bounded(all) ? all.most : kFirstSlots * all.likely) * iterations;
  const double in_one_thread = concurrency == Concurrency::Exclusive ? all.most * iterations : owned.most;
  if (terms < kTermsWorthSpilling && in_one_thread <= compiler::Pile::kTermsPerSpill) return 0;
  size_t widest = 0;
  for (const auto& [last, pile] : runnable.piles()) {
    if (runnable.is_observed(pile, boxes)) return 0;
    widest = std::max(widest, pile.additions.size());
  }
  return kTermsThatDrift + terms * static_cast<double>(widest) / compiler::Pile::kTermsPerSpill;
}

}  // namespace

Traits::Traits(const Runnable& runnable) {
  const compiler::AnalysedTask& task = runnable.analysed();
  const auto count = [&](const Repeats::Counted& counted) { return Repeats(task.task, task.ranges, counted); };
  const auto count_accesses = [&](const auto& counted) {
    return count([&](const Instruction& each) { return is_access(each.op) && counted(task.accesses.of(each)); });
  };
  keeps = count([](const Instruction& each) { return each.op == Op::Keep; });
  printed = count(
      [&](const Instruction& each) { return each.op == Op::Report && !task.signature.messages[each.immediate].fatal; });
  writes = count_accesses([](const Access& access) { return access.writes(); });
  terms = count_accesses([&](const Access& access) { return is_term(task, access); });
  const auto ends_pile = [&](const Access& access) {
    return runnable.piles().contains(access.number) && task.sharing[access.number] != Sharing::Reduction;
  };
  piled = count_accesses(ends_pile);
  owned_piled = count_accesses([&](const Access& access) { return ends_pile(access) && !is_term(task, access); });
  strayable = count_accesses([](const Access& access) { return access.indices.size() > 1; });

  const compiler::ValueMap<const Instruction*> definitions = find_definitions(task.task);
  walk(task.task.body, [&](const Instruction& instruction) {
    if (instruction.op == Op::Report) {
      asserts = asserts || task.signature.messages[instruction.immediate].fatal;
      longest_print =
          std::max(longest_print, sizeof(compiler::gpu::PrintRecord) + instruction.operands.size() * sizeof(Scalar));
    }
    if (instruction.op != Op::Keep) return;
    const Instruction* slot = definitions.at(instruction.operands[1]);
    const bool is_constant = slot != nullptr && slot->op == Op::Const;
    if (is_constant) constant_slots = std::max(constant_slots, slot->immediate + 1);
    has_variable_slots = has_variable_slots || !is_constant;
  });

  std::set<int> footprints;
  for (const Access& access : task.accesses.all()) {
    const Sharing sharing = task.sharing[access.number];
    if (is_term(task, access)) footprints.insert(runnable.footprint_of(access.number));
    has_contended_terms = has_contended_terms || (is_term(task, access) && sharing == Sharing::Contended);
    owns_sums =
        owns_sums || (access.indices.size() > 1 && access.instruction->op == Op::Atomic && sharing == Sharing::Owned);
  }
  term_footprints.assign(footprints.begin(), footprints.end());
  find_rivals(runnable, *this);
}

bool Traits::forget_pools() {
  const auto forget = [&](compiler::gpu::Store store) { return std::exchange(learnt[static_cast<size_t>(store)], 0); };
  return forget(compiler::gpu::Store::StackPool) + forget(compiler::gpu::Store::KeptPool) != 0;
}

size_t Needs::table_bytes(double entries, size_t entry_size) {
  return std::bit_ceil(whole_bytes(2 * std::max(entries, 4.0) * static_cast<double>(entry_size)));
}

Needs::Needs(Runnable& runnable, const Traits& traits, const Launch& launch, bool deterministic, size_t stack_room)
    : iterations(launch.range.iterations()) {
  using namespace compiler::gpu;
  const compiler::AnalysedTask& task = runnable.analysed();
  const std::span<const Box> boxes = runnable.find_boxes(launch.parameters, launch.range);
  const std::span<const compiler::Interval> bounds = runnable.find_bounds(launch.parameters, launch.range);
  const Repeats::Count pushes = runnable.pushes().in(bounds);
  const Repeats::Count writes = traits.writes.in(bounds);
  const Repeats::Count terms = traits.terms.in(bounds);
  const bool strays = launch.strays || runnable.has_strayed;
  const auto set = [&](Store store, size_t size, bool is_enough) {
    bytes[static_cast<size_t>(store)] = size;
    may_outgrow[static_cast<size_t>(store)] = !is_enough;
    variant.undoable = variant.undoable || !is_enough;
  };
  const auto learnt = [&](Store store) { return traits.learnt[static_cast<size_t>(store)] * iterations; };

  // The elements that the float additions can reach, and the fewest `F32` ones that any of them does.
  double reached = 0;
  double narrowest = std::numeric_limits<double>::infinity();
  for (const int number : traits.term_footprints) {
    const Field* field = launch.fields[runnable.footprints()[number].buffer];
    if (field == nullptr) continue;
    const auto cells = static_cast<double>(strays ? field->layout().cells() : boxes[number].cells());
    reached += cells * field->layout().components();
    if (field->type_on(runnable.footprints()[number].plane) == Type::F32)
      narrowest = std::min(narrowest, cells * field->layout().components());
  }
  const auto meet = [&](const std::pair<int, int>& pair) {
    return strays || boxes[pair.first].meets(boxes[pair.second]);
  };
  const bool order_shows =
      traits.order_shows || (strays && traits.owns_sums) || std::ranges::any_of(traits.rivals, meet);
  if (task.task.axes.empty() || task.task.ordered || (deterministic && order_shows)) {
    variant.concurrency = Concurrency::Exclusive;
  } else if (traits.terms.any() && (deterministic || terms.likely * iterations >= kTermsThatDrift * narrowest)) {
    variant.concurrency = deterministic ? Concurrency::Exact : Concurrency::Widened;
    variant.unobserved = traits.has_contended_terms && !order_shows;
    set(Store::Sums, table_bytes(std::min(reached + 1, terms.most * iterations), sizeof(PendingSum)), true);
  } else {
    variant.concurrency = Concurrency::Shared;
  }
  if (const double spills = count_spills(runnable, traits, variant, boxes, bounds, iterations); spills != 0) {
    variant.spills = true;
    const size_t others = bytes[static_cast<size_t>(Store::Sums)] / sizeof(PendingSum) / 2;
    set(Store::Sums, table_bytes(spills + static_cast<double>(others), sizeof(PendingSum)), true);
  }
  if (variant.concurrency == Concurrency::Exact) {
    const double guess =
        (is_bounded(terms) ? terms.most : kFirstSlots * terms.likely) * iterations * sizeof(PendingTerm);
    set(Store::Terms, whole_bytes(std::max(guess, learnt(Store::Terms))), is_bounded(terms));
  }

  // Where a pool might outgrow its room, fewer threads get all that they can need.
  const double free_slots = std::floor(static_cast<double>(stack_room) / sizeof(uint64_t));
  const bool is_tight = stack_room != SIZE_MAX && kPoolWaste * pushes.most * iterations > free_slots;
  const bool has_pool = !is_bounded(pushes) && (!is_tight || pushes.most > free_slots);
  stack_slots = static_cast<uint64_t>(has_pool ? kFirstSlots * pushes.likely : pushes.most);
  if (const int block_size = task.task.block_size; block_size != 0) {
    blocks = static_cast<unsigned>(std::min<double>(iterations / block_size, kMaxBlocks));
    threads = uint64_t{blocks} * block_size;
  } else if (variant.concurrency != Concurrency::Exclusive) {
    const auto slots = static_cast<double>(stack_slots);
    const double fitting = slots == 0 ? iterations : std::floor(free_slots / (has_pool ? kPoolWaste : 1) / slots);
    const double wanted = std::clamp(fitting, 1.0, iterations);
    blocks = count_blocks(std::min(wanted, kStackBytes / sizeof(uint64_t) / (slots + 1)));
    threads = static_cast<uint64_t>(std::min(wanted, 1.0 * blocks * kBlockThreads));
  }
  is_long = iterations * task.cost.operations > kLongWork;
  set(Store::Stack, whole_bytes(static_cast<double>(stack_slots) * static_cast<double>(threads) * sizeof(uint64_t)),
      true);
  if (has_pool) {
    const double left = static_cast<double>(stack_room) - static_cast<double>(bytes[static_cast<size_t>(Store::Stack)]);
    set(Store::StackPool, whole_bytes(std::max(kSmallestPool, std::min(learnt(Store::StackPool), left))), false);
  }

  if (traits.keeps.any()) {
    const Repeats::Count keeps = traits.has_variable_slots ? traits.keeps.in(bounds) : Repeats::Count{};
    kept_slots = std::max(traits.constant_slots,
                          static_cast<uint64_t>(is_bounded(keeps) ? keeps.most : kFirstSlots * keeps.likely));
    set(Store::Kept, whole_bytes(static_cast<double>(kept_slots) * iterations * task.task.slot_size), true);
    if (!is_bounded(keeps)) {
      const size_t guess = whole_bytes(std::max(kSmallestPool, learnt(Store::KeptPool)));
      set(Store::KeptPool, launch.kept->room != 0 ? launch.kept->room : guess, false);
      set(Store::KeptMoves, whole_bytes(iterations * sizeof(uint64_t)), true);
    }
  }

  const auto log_bytes = [&](Store store) {
    const double entries = (is_bounded(writes) ? writes.most : writes.likely) * iterations;
    return table_bytes(std::max(entries, learnt(store) / 2 / sizeof(LoggedCell)), sizeof(LoggedCell));
  };
  if (!launch.watches.empty()) set(Store::WatchLog, log_bytes(Store::WatchLog), is_bounded(writes));
  if (variant.undoable) {
    // Many writes may go to the same few elements.
    double elements = 0;
    for (size_t i = 0; i < boxes.size(); ++i) {
      const Field* field = launch.fields[runnable.footprints()[i].buffer];
      if (runnable.footprints()[i].writes)
        elements += field == nullptr ? 1 : static_cast<double>(boxes[i].cells()) * field->layout().components();
    }
    const size_t most =
        table_bytes(std::max(elements, learnt(Store::UndoLog) / 2 / sizeof(LoggedCell)), sizeof(LoggedCell));
    set(Store::UndoLog, std::min(log_bytes(Store::UndoLog), most), false);
    set(Store::Cursors, 2 * sizeof(uint64_t), true);
  }

  const double listed = std::min(traits.strayable.in(bounds).most * iterations, strays ? kManyStrays : kFewStrays);
  set(Store::Strays, whole_bytes(listed * sizeof(StrayRecord)), true);
  if (!launch.muted)
    printed_bytes = traits.printed.in(bounds).likely * iterations * static_cast<double>(traits.longest_print);
}

}  // namespace pullback::runtime::gpu
