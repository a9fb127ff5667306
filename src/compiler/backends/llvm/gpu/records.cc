#include "compiler/backends/llvm/gpu/records.h"

#include <bit>

namespace pullback::compiler::llvm_backend {
namespace {

using Atomic = ThreadBuilder::Atomic;
using gpu::Status;
using gpu::Store;
using Words = std::span<const Word>;

// In a table that is at most half full, a search goes further once in 2^64 times.
constexpr uint64_t kMaxProbes = 64;
constexpr uint64_t kScatter = 0x9E3779B97F4A7C15;

void pause(Word status, Word launch) {
  status.builder->store(PULLBACK_STATUS(status, paused), launch, sizeof(uint32_t));
}

// Calls `visit(bytes)` under the branch for the size that `key` has.
template <class Visit>
void by_size(Word key, const Visit& visit) {
  const Word logarithm = key >> gpu::kSizeShift & 3;
  for (int size = 0; size < 4; ++size) key.builder->when(logarithm.is(size), [&] { visit(1 << size); });
}

}  // namespace

Word key_of_element(Word address, Type type) {
  const uint64_t logarithm = std::countr_zero(static_cast<unsigned>(size_of(type)));
  return address | (logarithm << gpu::kSizeShift | (is_float(type) ? gpu::kFloatBit : 0));
}

Word load_by_key(Word key) {
  const ThreadBuilder::Variable bits = key.builder->variable(key.builder->word(0));
  by_size(key, [&](int bytes) { bits.set(key.builder->load_fresh(key & gpu::kAddressMask, bytes)); });
  return bits.get();
}

void store_by_key(Word key, Word bits) {
  by_size(key, [&](int bytes) { key.builder->store(key & gpu::kAddressMask, bits, bytes); });
}

// Elements that share 128 bytes start at neighbouring entries, so that a warp's searches share cache lines too.
Word find_entry(Word table, Word bytes, size_t entry_size, Word key) {
  ThreadBuilder& outer = *table.builder;
  const Word shift = outer.word(std::countr_zero(entry_size));
  return outer.call_shared("find_entry", {table, bytes, shift, key}, [](ThreadBuilder& builder, Words given) {
    const Word wanted = given[3];
    const Word mask = (given[1] >> given[2]) - 1;
    const Word step = wanted * kScatter >> 32 | 1;
    const auto place = builder.variable(((wanted >> 7) * kScatter >> 28) + (wanted >> 2 & 31));
    const auto probes = builder.variable(builder.word(0));
    const auto found = builder.variable(builder.word(0));
    const auto probe = [&] {
      const Word entry = given[0] + ((place.get() & mask) << given[2]);
      const auto seen = builder.variable(builder.load_fresh(entry));
      builder.when(seen.get().is(0),
                   [&] { seen.set(builder.word(builder.exchange_if(entry, builder.getInt64(0), wanted.value))); });
      found.set(builder.choose(seen.get().is(0), entry + 1, builder.choose(seen.get().is(wanted), entry, found.get())));
      place.set(place.get() + step);
      probes.set(probes.get() + 1);
    };
    builder.repeat_while([&] { return builder.CreateAnd(found.get().is(0), probes.get().below(kMaxProbes)); }, probe);
    return found.get();
  });
}

llvm::Value* is_held_up(ThreadBuilder& builder) {
  const Word status = builder.address_of(Store::Status);
  const Word paused = builder.load_fresh(PULLBACK_STATUS(status, paused), sizeof(uint32_t));
  const ThreadBuilder::Variable held = builder.variable(builder.word(0));
  const auto look_closer = [&] {
    const Word full = builder.load_fresh(PULLBACK_STATUS(status, full), sizeof(uint32_t));
    held.set(builder.word(paused.is_not(builder.argument(ThreadBuilder::Kind::Launch))) | full);
  };
  builder.when(paused.is_not(0), look_closer, Odds::Rare);
  return held.get().is_not(0);
}

RecordEmitter::RecordEmitter(ThreadBuilder& builder)
    : builder_(builder),
      iteration_(builder.variable(builder.word(0))),
      has_failed_(builder.variable(builder.word(0))) {}

void RecordEmitter::require_room(Store store, llvm::Value* has_room) {
  const auto give_up = [&] {
    builder_.atomic(Atomic::Or, PULLBACK_STATUS(status(), full), builder_.getInt32(1U << static_cast<int>(store)));
    pause(status(), launch());
  };
  builder_.when(builder_.CreateNot(has_room), give_up, Odds::Rare);
  builder_.return_unless(has_room);
}

llvm::Value* RecordEmitter::look_for_interrupt() {
  llvm::Value* is_quiet = builder_.load_fresh(builder_.address_of(Store::Interrupt), sizeof(uint32_t)).is(0);
  const auto stop = [&] { builder_.store(PULLBACK_STATUS(status(), failed), builder_.getInt32(Status::kInterrupted)); };
  builder_.when(builder_.CreateNot(is_quiet), stop, Odds::Rare);
  return is_quiet;
}

// Each writer reads, claims and then writes. So the first to claim has read before any write, and it alone logs.
void RecordEmitter::log_cell(Store log, int index, Word address, Type type) {
  const Word old = builder_.load_fresh(address, size_of(type));
  const auto body = [](ThreadBuilder& builder, Words given) {
    builder.fence();
    const Word entry = find_entry(given[0], given[1], sizeof(gpu::LoggedCell), given[2]);
    builder.when((entry & 1).is(1), [&] { builder.store(entry - 1 + offsetof(gpu::LoggedCell, old), given[3]); });
    builder.fence();
    return entry;
  };
  const Word entry = builder_.call_shared(
      "log_cell", {builder_.address_of(log, index), builder_.room_in(log, index), key_of_element(address, type), old},
      body);
  require_room(log, entry.is_not(0));
}

// As with a log, the first in the list has read before any write.
void RecordEmitter::note_stray(const Access& access, Word cell, Word old) {
  const auto body = [](ThreadBuilder& builder, Words given) {
    builder.when(given[3].is_not(0), [&] {
      builder.fence();
      const Word offset =
          builder.atomic(Atomic::Add, PULLBACK_STATUS(given[0], strays), builder.word(1)) * sizeof(gpu::StrayRecord);
      builder.when(offset.below(given[3]), [&] {
        builder.store(given[2] + offset, given[4]);
        builder.store(given[2] + offset + offsetof(gpu::StrayRecord, old), given[5]);
      });
      builder.when(offset.is(0), [&] { pause(given[0], given[1]); });
      builder.fence();
    });
    return given[0];
  };
  builder_.call_shared("note_stray",
                       {status(), launch(), builder_.address_of(Store::Strays), builder_.room_in(Store::Strays),
                        cell << 32 | access.number, old},
                       body);
}

void RecordEmitter::note_warning(Word access, llvm::ArrayRef<Word> indices) {
  const auto body = [](ThreadBuilder& builder, Words given) {
    const Word key = given[2] << 32 | (given[1] >> 32) | gpu::kFloatBit;
    const Word entry = find_entry(given[0] + offsetof(Status, warnings), builder.word(sizeof(Status::warnings)),
                                  sizeof(gpu::WarningRecord), key);
    builder.when((entry & 1).is(1), [&] {
      builder.store(entry - 1 + offsetof(gpu::WarningRecord, launch), given[1]);
      builder.for_range(builder.word(0), given[4], builder.word(1), [&](Word axis) {
        builder.store(entry - 1 + offsetof(gpu::WarningRecord, indices) + axis * sizeof(int32_t),
                      builder.private_word(given[3], axis), sizeof(int32_t));
      });
      builder.store(PULLBACK_STATUS(given[0], any_warning), builder.getInt32(1));
    });
    return entry;
  };
  builder_.call_shared("note_warning",
                       {status(), launch() | access << 32, builder_.argument(ThreadBuilder::Kind::Site),
                        builder_.private_array(indices), builder_.word(indices.size())},
                       body);
}

// A thread reports once, so each word's maximum comes from the same one: that with the lowest iteration.
void RecordEmitter::fail(uint32_t code, llvm::ArrayRef<Word> words) {
  const auto body = [](ThreadBuilder& builder, Words given) {
    const Word rank = (builder.word(UINT32_MAX) - builder.smaller(given[2], builder.word(UINT32_MAX - 1))) << 32;
    builder.for_range(builder.word(0), given[4], builder.word(1), [&](Word i) {
      builder.atomic(Atomic::UMax, given[0] + offsetof(Status, fault) + i * sizeof(uint64_t),
                     rank | (builder.private_word(given[3], i) & UINT32_MAX));
    });
    builder.exchange_if(PULLBACK_STATUS(given[0], failed), builder.getInt32(0),
                        builder.from_word(given[1], builder.getInt32Ty()));
    return builder.word(1);
  };
  builder_.when(has_failed_.get().is(0), [&] {
    std::vector<Word> all = {builder_.word(code)};
    all.insert(all.end(), words.begin(), words.end());
    has_failed_.set(builder_.call_shared(
        "fail", {status(), launch(), iteration(), builder_.private_array(all), builder_.word(all.size())}, body));
  });
}

void RecordEmitter::print(int message, llvm::ArrayRef<Word> values) {
  const auto body = [](ThreadBuilder& builder, Words given) {
    const Word bytes = given[4] * sizeof(uint64_t);
    const Word start = builder.atomic(Atomic::Add, PULLBACK_STATUS(given[0], print_cursor), bytes);
    const auto write = [&] {
      builder.for_range(builder.word(0), given[4], builder.word(1), [&](Word i) {
        builder.store(given[1] + start + i * sizeof(uint64_t), builder.private_word(given[3], i));
      });
      builder.atomic(Atomic::UMax, PULLBACK_STATUS(given[0], print_end), start + bytes);
    };
    builder.branch((start + bytes).above(given[2]),
                   [&] { builder.atomic(Atomic::Add, PULLBACK_STATUS(given[0], lost_lines), builder.word(1)); }, write);
    return start;
  };
  const Word room = builder_.room_in(Store::Prints);
  builder_.when(builder_.CreateAnd(room.is_not(0), has_failed_.get().is(0)), [&] {
    std::vector<Word> all = {launch() | static_cast<uint64_t>(message) << 32, iteration()};
    all.insert(all.end(), values.begin(), values.end());
    builder_.call_shared(
        "print",
        {status(), builder_.address_of(Store::Prints), room, builder_.private_array(all), builder_.word(all.size())},
        body);
  });
}

}  // namespace pullback::compiler::llvm_backend
