// Integers add alike in any order, so an exact sum is made in fixed point. Each element has its own scale, so that a
// large gradient never erases a small one elsewhere. Let its largest term have exponent e, and let the launch have
// fewer than 2^h terms. Each is rounded to units of 2^(e + h - 61), so the sum stays within 2^62. A double's remainder
// goes into a second integer, in units that are 2^(h - 61) of the first's.
#include "compiler/backends/llvm/gpu/sums.h"

#include <bit>
#include <limits>

#include "compiler/backends/llvm/halves.h"

namespace pullback::compiler::llvm_backend {
namespace {

using Atomic = ThreadBuilder::Atomic;
using gpu::PendingSum;
using gpu::Store;
using Words = std::span<const Word>;

constexpr int kWarpThreads = 32;
constexpr int kSumBits = 61;
constexpr int kFractionBits = 52;
constexpr uint64_t kBias = 1023;
constexpr uint64_t kMagnitude = ~uint64_t{0} >> 1;
constexpr uint64_t kInfinity = std::bit_cast<uint64_t>(std::numeric_limits<double>::infinity());

// Where the largest term is not finite, the first integer collects these instead.
constexpr uint64_t kPlusInfinity = 1;
constexpr uint64_t kMinusInfinity = 2;
constexpr uint64_t kNotANumber = kPlusInfinity | kMinusInfinity;

llvm::Value* as_double(Word bits) { return bits.builder->from_word(bits, bits.builder->getDoubleTy()); }
llvm::Value* is_float_key(Word key) { return (key & gpu::kFloatBit).is_not(0); }
llvm::Value* is_wide_key(Word key) { return (key >> gpu::kSizeShift & 3).is(3); }

Word add(Word a, Word b, llvm::Value* is_float) {
  ThreadBuilder& builder = *a.builder;
  return builder.choose(is_float, builder.word(builder.CreateFAdd(as_double(a), as_double(b))), a + b);
}

// Only the block's first thread gets the right answer.
Word sum_over_block(Word own, llvm::Value* floats) {
  return own.builder->call_shared(
      "sum_over_block", {own, own.builder->word(floats)}, [](ThreadBuilder& builder, Words given) {
        llvm::Value* is_float = given[1].is_not(0);
        Word sum = given[0];
        for (int distance = kWarpThreads / 2; distance > 0; distance /= 2)
          sum = add(sum, builder.shuffle_down(sum, distance), is_float);
        const Word thread = builder.thread_in_block();
        builder.when((thread & (kWarpThreads - 1)).is(0),
                     [&] { builder.CreateStore(sum.value, builder.shared_word(thread / kWarpThreads)); });
        builder.barrier();
        for (uint64_t warp = 1; warp < gpu::kBlockThreads / kWarpThreads; ++warp) {
          sum =
              add(sum, builder.word(builder.CreateLoad(builder.getInt64Ty(), builder.shared_word(builder.word(warp)))),
                  is_float);
        }
        builder.barrier();
        return sum;
      });
}

// A float element takes a double, and is rounded once.
void add_to_element(Word key, Word sum) {
  ThreadBuilder& builder = *key.builder;
  const Word old = load_by_key(key);
  llvm::Value* is_half = (key >> gpu::kSizeShift & 3).is(1);
  llvm::Value* element =
      builder.CreateSelect(is_half, from_half_bits(builder, builder.from_word(old, builder.getInt16Ty())),
                           builder.from_word(old, builder.getFloatTy()));
  llvm::Value* total = builder.CreateFAdd(builder.CreateFPExt(element, builder.getDoubleTy()), as_double(sum));
  const Word rounded = builder.choose(is_half, builder.word(to_half_bits(builder, total)),
                                      builder.word(builder.CreateFPTrunc(total, builder.getFloatTy())));
  llvm::Value* is_narrow = builder.CreateAnd(is_float_key(key), builder.CreateNot(is_wide_key(key)));
  store_by_key(key, builder.choose(is_narrow, rounded, add(old, sum, is_float_key(key))));
}

// `exponent` is signed. In two steps, since it can be beyond what one double holds.
llvm::Value* times_power_of_two(llvm::Value* number, Word exponent) {
  ThreadBuilder& builder = *exponent.builder;
  const Word half = builder.word(builder.CreateAShr(exponent.value, 1));
  for (const Word part : {half, exponent - half})
    number = builder.CreateFMul(number, as_double((part + kBias) << kFractionBits));
  return number;
}

// Of the first integer's unit.
Word unit_exponent(Word largest, Word term_bits) { return (largest >> kFractionBits) + term_bits - (kBias + kSumBits); }

}  // namespace

void leave_partial_sum(ThreadBuilder& outer, size_t reduction, Word sum, Word key, bool is_float) {
  const auto body = [](ThreadBuilder& builder, Words given) {
    builder.when(given[3].is_not(0), [&] { builder.store(given[1], given[3]); });
    const Word total = sum_over_block(given[2], given[4].is_not(0));
    builder.when(builder.thread_in_block().is(0),
                 [&] { builder.store(given[0] + builder.block() * sizeof(uint64_t), total); });
    return total;
  };
  const size_t offset = reduction * sizeof(uint64_t);
  outer.call_shared("leave_partial_sum",
                    {outer.address_of(Store::Partials) + outer.blocks() * offset,
                     outer.address_of(Store::SumKeys) + offset, sum, key, outer.word(is_float ? 1 : 0)},
                    body);
}

void finish_reductions(ThreadBuilder& builder, size_t count) {
  const Word status = builder.address_of(Store::Status);
  const Word zero = builder.word(0);
  llvm::Value* is_first = builder.thread_in_block().is(0);
  builder.fence();
  builder.barrier();
  builder.when(is_first, [&] {
    const Word earlier = builder.atomic(Atomic::Add, PULLBACK_STATUS(status, blocks_done), builder.word(1));
    builder.CreateStore(earlier.value, builder.shared_word(zero));
  });
  builder.barrier();
  const Word earlier = builder.word(builder.CreateLoad(builder.getInt64Ty(), builder.shared_word(zero)));
  builder.barrier();

  const auto finish = [&](Word reduction) {
    const Word key_address = builder.address_of(Store::SumKeys) + reduction * sizeof(uint64_t);
    const Word key = builder.load_fresh(key_address);
    const Word partials = builder.address_of(Store::Partials) + reduction * builder.blocks() * sizeof(uint64_t);
    const ThreadBuilder::Variable own = builder.variable(zero);
    builder.for_range(builder.thread_in_block(), builder.blocks(), builder.word(gpu::kBlockThreads), [&](Word block) {
      own.set(add(own.get(), builder.load_fresh(partials + block * sizeof(uint64_t)), is_float_key(key)));
    });
    const Word total = sum_over_block(own.get(), is_float_key(key));
    builder.when(builder.CreateAnd(is_first, key.is_not(0)), [&] {
      builder.store(key_address, zero);
      builder.when(builder.CreateNot(is_held_up(builder)), [&] { add_to_element(key, total); });
    });
  };
  builder.when((earlier + 1).is(builder.blocks()), [&] {
    builder.fence();
    builder.for_range(zero, builder.word(count), builder.word(1), finish);
    builder.when(is_first, [&] { builder.store(PULLBACK_STATUS(status, blocks_done), zero); });
  });
}

llvm::Value* add_widened(ThreadBuilder& builder, Word key, llvm::Value* term) {
  const Word entry = find_entry(builder.address_of(Store::Sums), builder.room_in(Store::Sums), sizeof(PendingSum), key);
  builder.when(entry.is_not(0), [&] {
    builder.atomic(Atomic::FAdd, (entry & ~uint64_t{1}) + offsetof(PendingSum, high),
                   builder.CreateFPExt(term, builder.getDoubleTy()));
  });
  return entry.is_not(0);
}

void spill(ThreadBuilder& outer, Word address) {
  const auto body = [](ThreadBuilder& builder, Words given) {
    const Word entry = find_entry(given[0], given[1], sizeof(PendingSum), key_of_element(given[2], Type::F32));
    builder.when(entry.is_not(0), [&] {
      llvm::Value* bits = builder.atomic(Atomic::Xchg, given[2], builder.getInt32(0));
      builder.atomic(Atomic::FAdd, (entry & ~uint64_t{1}) + offsetof(PendingSum, high),
                     builder.CreateFPExt(builder.CreateBitCast(bits, builder.getFloatTy()), builder.getDoubleTy()));
    });
    return entry;
  };
  outer.call_shared("spill", {outer.address_of(Store::Sums), outer.room_in(Store::Sums), address}, body);
}

llvm::Value* list_term(ThreadBuilder& outer, RecordEmitter& records, Word key, llvm::Value* term) {
  enum Outcome : uint8_t { kListed, kTableFull, kListFull };
  const auto body = [](ThreadBuilder& builder, Words given) {
    const auto outcome = builder.variable(builder.word(+kTableFull));
    const Word entry = find_entry(given[1], given[2], sizeof(PendingSum), given[5]) & ~uint64_t{1};
    builder.when(entry.is_not(0), [&] {
      const Word offset =
          builder.atomic(Atomic::Add, PULLBACK_STATUS(given[0], terms), builder.word(1)) * sizeof(gpu::PendingTerm);
      outcome.set(builder.choose(offset.below(given[4]), builder.word(+kListed), builder.word(+kListFull)));
      builder.when(offset.below(given[4]), [&] {
        builder.atomic(Atomic::UMax, entry + offsetof(PendingSum, largest), given[6] & kMagnitude);
        builder.store(given[3] + offset, entry);
        builder.store(given[3] + offset + offsetof(gpu::PendingTerm, value), given[6]);
      });
    });
    return outcome.get();
  };
  const Word bits = outer.word(outer.CreateFPExt(term, outer.getDoubleTy()));
  const auto outcome = outer.variable(outer.word(+kListed));
  outer.when((bits & kMagnitude).is_not(0), [&] {
    outcome.set(
        outer.call_shared("list_term",
                          {outer.address_of(Store::Status), outer.address_of(Store::Sums), outer.room_in(Store::Sums),
                           outer.address_of(Store::Terms), outer.room_in(Store::Terms), key, bits},
                          body));
  });
  records.require_room(Store::Terms, outcome.get().is_not(kListFull));
  return outcome.get().is(kListed);
}

void round_term(ThreadBuilder& builder, Word term, Word terms) {
  const Word record = builder.address_of(Store::Terms) + term * sizeof(gpu::PendingTerm);
  const Word entry = builder.load(record);
  const Word bits = builder.load(record + offsetof(gpu::PendingTerm, value));
  const Word largest = builder.load(entry + offsetof(PendingSum, largest));
  const Word term_bits = builder.word(64) - builder.word(builder.CreateBinaryIntrinsic(
                                                llvm::Intrinsic::ctlz, terms.value, builder.getFalse()));
  builder.when(term.is(0),
               [&] { builder.store(PULLBACK_STATUS(builder.address_of(Store::Status), term_bits), term_bits); });

  const auto add_whole = [&](size_t member, llvm::Value* number) {
    llvm::Value* whole = builder.CreateUnaryIntrinsic(llvm::Intrinsic::rint, number);
    builder.atomic(Atomic::Add, entry + member, builder.CreateFPToSI(whole, builder.getInt64Ty()));
    return whole;
  };
  const auto finite = [&] {
    llvm::Value* units = times_power_of_two(as_double(bits), builder.word(0) - unit_exponent(largest, term_bits));
    llvm::Value* remainder = builder.CreateFSub(units, add_whole(offsetof(PendingSum, high), units));
    builder.when(is_wide_key(builder.load(entry)), [&] {
      add_whole(offsetof(PendingSum, low), times_power_of_two(remainder, builder.word(kSumBits) - term_bits));
    });
  };
  const auto special = [&] {
    const Word magnitude = bits & kMagnitude;
    const Word infinite = builder.choose(bits.is(magnitude), builder.word(kPlusInfinity), builder.word(kMinusInfinity));
    builder.when(magnitude.above(kInfinity - 1), [&] {
      builder.atomic(Atomic::Or, entry + offsetof(PendingSum, high),
                     builder.choose(magnitude.is(kInfinity), infinite, builder.word(kNotANumber)));
    });
  };
  builder.branch(largest.below(kInfinity), finite, special);
}

void add_pending_sum(ThreadBuilder& builder, Word entry, bool is_exact) {
  const Word key = builder.load(entry);
  builder.when(key.is_not(0), [&] {
    Word sum = builder.load(entry + offsetof(PendingSum, high));
    if (is_exact) {
      const Word largest = builder.load(entry + offsetof(PendingSum, largest));
      const Word term_bits = builder.load(PULLBACK_STATUS(builder.address_of(Store::Status), term_bits));
      const auto number = [&](Word whole) { return builder.CreateSIToFP(whole.value, builder.getDoubleTy()); };
      llvm::Value* low =
          times_power_of_two(number(builder.load(entry + offsetof(PendingSum, low))), term_bits - kSumBits);
      const Word finite =
          builder.word(times_power_of_two(builder.CreateFAdd(number(sum), low), unit_exponent(largest, term_bits)));
      const Word special =
          builder.choose(sum.is(kNotANumber), builder.word(kMagnitude), (sum & kMinusInfinity) << 62 | kInfinity);
      sum = builder.choose(largest.below(kInfinity), finite, special);
    }
    add_to_element(key, sum);
    for (size_t offset = 0; offset < sizeof(PendingSum); offset += sizeof(uint64_t))
      builder.store(entry + offset, builder.word(0));
  });
}

}  // namespace pullback::compiler::llvm_backend
