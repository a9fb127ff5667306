// Logic, shifts and bit fields.
#include <algorithm>
#include <functional>

#include "instructions/lanes.h"
#include "ptx/statement.h"

namespace pullback::simulator {
namespace {

uint64_t low_ones(uint32_t count) { return count >= 64 ? ~uint64_t{0} : (uint64_t{1} << count) - 1; }

template <class Function>
void combine_predicates(const Instruction& instruction, Warp& warp, Mask lanes) {
  const Mask value = Function{}(warp.predicate(instruction.slots[1]), warp.predicate(instruction.slots[2]));
  warp.set_predicate(instruction.slots[0], value, lanes);
}

template <class Function>
void decode_logic(Statement& s) {
  const Type type = s.take_type(kBits | Pred);
  s.emit(type == Pred ? combine_predicates<Function> : binary<uint64_t>(Function{}),
         {s.output(type), s.input(type), s.input(type)});
}

void decode_not(Statement& s) {
  const Type type = s.take_type(kBits | Pred);
  s.emit(type == Pred ? combine_predicates<std::bit_xor<>> : binary<uint64_t>(std::bit_xor<>{}),
         {s.output(type), s.input(type), type == Pred ? kTrue : s.constant(~uint64_t{0})});
}

// Unlike the host's, these shifts do not wrap their distance.
void decode_shl(Statement& s) {
  const Type type = s.take_type(kBits);
  s.emit(lanewise<uint64_t, uint32_t>([](uint64_t a, uint32_t by) { return by < 64 ? a << by : 0; }),
         {s.output(type), s.input(type), s.input(U32)});
}

void decode_shr(Statement& s) {
  const Type type = s.take_type(kBits | kIntegers);
  const Handler run = for_integer(type, []<class T>(T) {
    return lanewise<T, uint32_t>([](T a, uint32_t by) {
      return static_cast<T>(std::is_signed_v<T> || by < kWidth<T> ? a >> std::min(by, kWidth<T> - 1) : 0);
    });
  });
  s.emit(run, {s.output(type), s.input(type), s.input(U32)});
}

void decode_shf(Statement& s) {
  const bool left = s.take_one({"l", "r"}) == 0;
  const bool wrap = s.take_one({"wrap", "clamp"}) == 0;
  const Type type = s.take_type(B32);
  const Slot d = s.output(type);
  const Slot low = s.input(type);
  const Slot high = s.input(type);
  const Slot distance = s.compute(wrap ? unary<uint32_t>([](uint32_t by) { return by % 32; })
                                       : unary<uint32_t>([](uint32_t by) { return std::min(by, 32U); }),
                                  s.input(U32));
  s.emit(left ? ternary<uint32_t>([](uint64_t a, uint64_t b, uint32_t by) { return (b << 32 | a) << by >> 32; })
              : ternary<uint32_t>([](uint64_t a, uint64_t b, uint32_t by) { return (b << 32 | a) >> by; }),
         {d, low, high, distance});
}

void decode_bfe(Statement& s) {
  const Type type = s.take_type(U32 | U64 | S32 | S64);
  const Handler run = for_word(type, []<class T>(T) {
    return lanewise<T, uint8_t, uint8_t>([](T a, uint32_t start, uint32_t length) -> uint64_t {
      if (length == 0) return 0;
      const uint64_t field = low_ones(start < kWidth<T> ? std::min(length, kWidth<T> - start) : 0);
      const bool negative = std::is_signed_v<T> && (to_bits(a) >> std::min(start + length - 1, kWidth<T> - 1) & 1) != 0;
      return (to_bits(a) >> start % 64 & field) | (negative ? ~field : 0);
    });
  });
  s.emit(run, {s.output(type), s.input(type), s.input(U32), s.input(U32)});
}

void decode_bfi(Statement& s) {
  const Type type = s.take_type(B32 | B64);
  const Handler run = lanewise<uint64_t, uint64_t, uint8_t, uint8_t>(
      [](uint64_t field, uint64_t into, uint32_t start, uint32_t length) {
        if (start >= 64) return into;
        const uint64_t place = low_ones(length) << start;
        return (into & ~place) | (field << start & place);
      });
  s.emit(run, {s.output(type), s.input(type), s.input(type), s.input(U32), s.input(U32)});
}

void decode_prmt(Statement& s) {
  const Type type = s.take_type(B32);
  const Handler run = ternary<uint32_t>([](uint64_t a, uint64_t b, uint32_t selectors) {
    uint64_t result = 0;
    for (int index = 0; index < 4; ++index, selectors >>= 4) {
      const uint64_t byte = (b << 32 | a) >> (selectors & 7) * 8 & 0xff;
      const bool only_sign = (selectors & 8) != 0;
      result |= (only_sign ? (byte >> 7) * 0xff : byte) << index * 8;
    }
    return result;
  });
  s.emit(run, {s.output(type), s.input(type), s.input(type), s.input(type)});
}

template <class Function>
Handler for_unsigned(Type type, Function function) {
  return type == B32 ? unary<uint32_t>(function) : unary<uint64_t>(function);
}

void decode_clz(Statement& s) {
  const Type type = s.take_type(B32 | B64);
  s.emit(for_unsigned(type, [](auto a) { return std::countl_zero(a); }), {s.output(U32), s.input(type)});
}

void decode_popc(Statement& s) {
  const Type type = s.take_type(B32 | B64);
  s.emit(for_unsigned(type, [](auto a) { return std::popcount(a); }), {s.output(U32), s.input(type)});
}

void decode_brev(Statement& s) {
  const Type type = s.take_type(B32 | B64);
  const Handler run = for_unsigned(type, []<class T>(T a) {
    T result = 0;
    for (uint32_t bit = 0; bit < kWidth<T>; ++bit) result = result << 1 | (a >> bit & 1);
    return result;
  });
  s.emit(run, {s.output(type), s.input(type)});
}

}  // namespace

void add_bit_decoders(Decoders& decoders) {
  decoders.insert({{"and", decode_logic<std::bit_and<>>},
                   {"or", decode_logic<std::bit_or<>>},
                   {"xor", decode_logic<std::bit_xor<>>},
                   {"not", decode_not},
                   {"shl", decode_shl},
                   {"shr", decode_shr},
                   {"shf", decode_shf},
                   {"bfe", decode_bfe},
                   {"bfi", decode_bfi},
                   {"prmt", decode_prmt},
                   {"clz", decode_clz},
                   {"popc", decode_popc},
                   {"brev", decode_brev}});
}

}  // namespace pullback::simulator
