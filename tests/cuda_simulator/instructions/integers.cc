// Integer arithmetic. The low bits of a sum or a product do not depend on the high bits of its operands, so one 64-bit
// handler serves every width.
#include <algorithm>
#include <limits>

#include "instructions/lanes.h"
#include "ptx/statement.h"

namespace pullback::simulator {
namespace {

template <class T>
using Wide = std::conditional_t<(sizeof(T) < 8), std::conditional_t<std::is_signed_v<T>, int64_t, uint64_t>,
                                std::conditional_t<std::is_signed_v<T>, __int128_t, __uint128_t>>;

int32_t saturate(int64_t value) { return static_cast<int32_t>(std::clamp<int64_t>(value, INT32_MIN, INT32_MAX)); }

enum CarryMode : uint8_t { kSubtract = 1, kReadCarry = 2, kWriteCarry = 4 };

template <class T>
void add_with_carry(const Instruction& instruction, Warp& warp, Mask lanes) {
  for_each_lane(lanes, [&](int lane) {
    const __uint128_t a = from_bits<T>(warp.input(instruction.slots[1])[lane]);
    __uint128_t b = from_bits<T>(warp.input(instruction.slots[2])[lane]);
    if ((instruction.mode & kReadCarry) != 0) b += warp.carry >> lane & 1;
    const __uint128_t result = (instruction.mode & kSubtract) != 0 ? a - b : a + b;
    warp.output(instruction.slots[0])[lane] = static_cast<T>(result);
    if ((instruction.mode & kWriteCarry) == 0) return;
    warp.carry = (warp.carry & ~lane_bit(lane)) | (result >> kWidth<T> != 0 ? lane_bit(lane) : 0);
  });
}

// Emits the addition or subtraction that ends add, sub, mad and their forms with a carry.
void emit_sum(Statement& s, Type type, bool subtract, Slot d, Slot a, Slot b) {
  const int carry = (s.opcode().ends_with('c') ? kReadCarry : 0) | (s.take("cc") ? kWriteCarry : 0);
  if (carry != 0) {
    if (size_of(type) < 4) s.fail("only 32 and 64 bits have a carry");
    s.emit(size_of(type) == 4 ? add_with_carry<uint32_t> : add_with_carry<uint64_t>, {d, a, b}).mode =
        carry | (subtract ? kSubtract : 0);
  } else if (type == S32 && s.take("sat")) {
    s.emit(subtract ? binary<int32_t>([](int64_t x, int64_t y) { return saturate(x - y); })
                    : binary<int32_t>([](int64_t x, int64_t y) { return saturate(x + y); }),
           {d, a, b});
  } else {
    s.emit(subtract ? binary<uint64_t>([](uint64_t x, uint64_t y) { return x - y; }) : add_bits(), {d, a, b});
  }
}

void decode_sum(Statement& s) {
  const Type type = s.take_type(kIntegers);
  const Slot d = s.output(type);
  const Slot a = s.input(type);
  emit_sum(s, type, s.opcode().starts_with("sub"), d, a, s.input(type));
}

void decode_product(Statement& s) {
  enum { kLow, kHigh, kWide };
  const int part = s.take_one({"lo", "hi", "wide"});
  const Type type = s.take_type(part == kWide ? U16 | S16 | U32 | S32 : kIntegers);
  const Type result = part == kWide ? static_cast<Type>(type << 1) : type;
  const Handler multiply = for_integer(type, [&]<class T>(T) {
    if (part == kHigh) return binary<T>([](T a, T b) { return static_cast<T>(Wide<T>{a} * b >> kWidth<T>); });
    if (part == kWide) return binary<T>([](T a, T b) { return to_bits(a) * to_bits(b); });
    return binary<uint64_t>(std::multiplies<uint64_t>{});
  });
  const Slot d = s.output(result);
  const Slot a = s.input(type);
  const Slot b = s.input(type);
  if (s.opcode() == "mul") {
    s.emit(multiply, {d, a, b});
  } else {
    if (part != kHigh && s.take("sat")) s.fail("only mad.hi saturates");
    const Slot product = s.compute(multiply, a, b);
    emit_sum(s, result, false, d, product, s.input(result));
  }
}

// PTX leaves division by zero open. All ones is no value that correct code could be relying on.
struct Quotient {
  template <class T>
  T operator()(T a, T b) const {
    if (b == 0) return static_cast<T>(-1);
    return static_cast<T>(std::is_signed_v<T> && b == static_cast<T>(-1) ? 0 - to_bits(a) : to_bits(a / b));
  }
};

struct Remainder {
  template <class T>
  T operator()(T a, T b) const {
    if (b == 0) return static_cast<T>(-1);
    return static_cast<T>(std::is_signed_v<T> && b == static_cast<T>(-1) ? 0 : a % b);
  }
};

template <class Function>
void decode_binary(Statement& s) {
  const Type type = s.take_type(kIntegers);
  s.emit(for_integer(type, []<class T>(T) { return binary<T>(Function{}); }),
         {s.output(type), s.input(type), s.input(type)});
}

struct Minimum {
  template <class T>
  T operator()(T a, T b) const {
    return std::min(a, b);
  }
};

struct Maximum {
  template <class T>
  T operator()(T a, T b) const {
    return std::max(a, b);
  }
};

void decode_neg(Statement& s) {
  const Type type = s.take_type(kSigned);
  s.emit(unary<uint64_t>([](uint64_t a) { return 0 - a; }), {s.output(type), s.input(type)});
}

void decode_abs(Statement& s) {
  const Type type = s.take_type(kSigned);
  const Handler run = for_integer(type, []<class T>(T) {
    return unary<std::make_signed_t<T>>([](int64_t a) { return a < 0 ? 0 - to_bits(a) : to_bits(a); });
  });
  s.emit(run, {s.output(type), s.input(type)});
}

}  // namespace

void add_integer_decoders(Decoders& decoders) {
  decoders.insert({{"add", decode_sum},
                   {"addc", decode_sum},
                   {"sub", decode_sum},
                   {"subc", decode_sum},
                   {"mul", decode_product},
                   {"mad", decode_product},
                   {"madc", decode_product},
                   {"div", decode_binary<Quotient>},
                   {"rem", decode_binary<Remainder>},
                   {"min", decode_binary<Minimum>},
                   {"max", decode_binary<Maximum>},
                   {"neg", decode_neg},
                   {"abs", decode_abs}});
}

}  // namespace pullback::simulator
