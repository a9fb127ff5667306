// Turns a function of one thread's values into a Handler. The result goes to the first slot, which is a predicate if
// the function gives a bool, and the arguments come from the slots after it.
#pragma once

#include <bit>
#include <cstdint>
#include <type_traits>
#include <utility>

#include "machine/warp.h"
#include "ptx/types.h"

namespace pullback::simulator {

template <class T>
T from_bits(uint64_t bits) {
  if constexpr (std::is_same_v<T, float>) {
    return std::bit_cast<float>(static_cast<uint32_t>(bits));
  } else if constexpr (std::is_same_v<T, double>) {
    return std::bit_cast<double>(bits);
  } else {
    return static_cast<T>(bits);
  }
}

// Extends a signed value, as a load or a conversion into a wider register must.
template <class T>
uint64_t to_bits(T value) {
  if constexpr (std::is_same_v<T, float>) {
    return std::bit_cast<uint32_t>(value);
  } else if constexpr (std::is_same_v<T, double>) {
    return std::bit_cast<uint64_t>(value);
  } else {
    return static_cast<uint64_t>(value);
  }
}

template <class Function, class... Arguments>
struct Lanewise {
  template <size_t... index>
  static void apply(const Instruction& instruction, Warp& warp, Mask lanes, std::index_sequence<index...>) {
    const std::array<const uint64_t*, sizeof...(index)> inputs = {warp.input(instruction.slots[index + 1]).data()...};
    const auto result = [&](int lane) { return Function{}(from_bits<Arguments>(inputs[index][lane])...); };
    if constexpr (std::is_same_v<decltype(result(0)), bool>) {
      Mask value = 0;
      for_each_lane(lanes, [&](int lane) { value |= Mask{result(lane)} << lane; });
      warp.set_predicate(instruction.slots[0], value, lanes);
    } else if (Lanes& output = warp.output(instruction.slots[0]); lanes == kAllLanes) {
      Lanes values;  // This cannot overlap the inputs, so the loop becomes vector code.
      for (int lane = 0; lane < kWarpSize; ++lane) values[lane] = to_bits(result(lane));
      output = values;
    } else {
      for_each_lane(lanes, [&](int lane) { output[lane] = to_bits(result(lane)); });
    }
  }

  static void run(const Instruction& instruction, Warp& warp, Mask lanes) {
    apply(instruction, warp, lanes, std::index_sequence_for<Arguments...>{});
  }
};

template <class... Arguments, class Function>
Handler lanewise(Function /*function*/) {
  return Lanewise<Function, Arguments...>::run;
}

template <class T, class Function>
Handler unary(Function function) {
  return lanewise<T>(function);
}

template <class T, class Function>
Handler binary(Function function) {
  return lanewise<T, T>(function);
}

template <class T, class Function>
Handler ternary(Function function) {
  return lanewise<T, T, T>(function);
}

// These call `make` with a value of the C++ type for `type`. Untyped bits count as unsigned.
template <class Make>
Handler for_word(Type type, Make make) {
  if (size_of(type) == 4) return type == S32 ? make(int32_t{}) : make(uint32_t{});
  return type == S64 ? make(int64_t{}) : make(uint64_t{});
}

template <class Make>
Handler for_integer(Type type, Make make) {
  if (size_of(type) == 2) return type == S16 ? make(int16_t{}) : make(uint16_t{});
  return for_word(type, make);
}

template <class Make>
Handler for_integer_or_byte(Type type, Make make) {
  if (size_of(type) == 1) return type == S8 ? make(int8_t{}) : make(uint8_t{});
  return for_integer(type, make);
}

template <class Make>
Handler for_float(Type type, Make make) {
  return type == F32 ? make(float{}) : make(double{});
}

template <class T>
inline constexpr uint32_t kWidth = sizeof(T) * 8;

inline Handler copy_bits() {
  return unary<uint64_t>([](uint64_t a) { return a; });
}

inline Handler add_bits() {
  return binary<uint64_t>([](uint64_t a, uint64_t b) { return a + b; });
}

}  // namespace pullback::simulator
