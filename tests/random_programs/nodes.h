// Shorthands for building trees, and the dice that choose them.
#pragma once

#include <initializer_list>
#include <random>
#include <utility>

#include "program.h"

namespace pullback::random_programs {

/// Only the engine is standard across libraries, so no distribution is used.
class Dice {
 public:
  explicit Dice(uint64_t seed) : engine_(seed) {}

  int below(int64_t count) { return static_cast<int>(engine_() % count); }
  int between(int low, int high) { return low + below(high - low + 1); }
  bool chance(int percent) { return below(100) < percent; }
  /// In (-2, 2), and exact in single precision.
  double real() { return between(-32767, 32767) / 16384.0; }
  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[below(std::ssize(choices))];
  }

 private:
  std::mt19937_64 engine_;
};

inline Node leaf(Kind kind, Sort sort, int id = 0) { return {.kind = kind, .sort = sort, .id = id}; }
inline Node real(double number) { return {.kind = Kind::Number, .sort = Sort::Real, .number = number}; }
inline Node whole(int64_t number) {
  return {.kind = Kind::Number, .sort = Sort::Whole, .number = static_cast<double>(number)};
}
inline Node index(int level) { return leaf(Kind::Index, Sort::Whole, level); }
inline Node fixed(Node child) { return {Kind::Fixed, child.sort, {std::move(child)}}; }
inline Node wrap(Node child, int64_t extent) {
  return {.kind = Kind::Wrap, .sort = Sort::Whole, .children = {std::move(child)}, .id = static_cast<int>(extent)};
}
inline Node apply(Op op, std::vector<Node> operands) {
  const Sort sort = is_comparison(op) ? Sort::Truth : operands[0].sort;
  return {Kind::Apply, sort, std::move(operands), op};
}
inline Node statement(Kind kind, std::vector<Node> children = {}, Op op = Op::Add) {
  return {kind, Sort::Statement, std::move(children), op};
}

}  // namespace pullback::random_programs
