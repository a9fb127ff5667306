#pragma once

#include <functional>
#include <optional>
#include <string>

#include "program.h"
#include "reference.h"

namespace pullback::random_programs {

enum class Engine : uint8_t { Interpreter, Llvm, Cuda };

/// How much of what `check` can do it really did.
struct Tally {
  int64_t programs = 0;
  int64_t redrawn = 0;  ///< Too sensitive to rounding to compare.
  int64_t with_gradient = 0;
  int64_t with_neutral_code = 0;
  int64_t with_finite_differences = 0;
  int64_t with_checkpoints = 0;
};

/// Runs reverse mode on `engine`, and compares it with the reference, with forward mode in the interpreter and with
/// finite differences. `seed` picks the lanes, the neutral code and the direction. Gives what is wrong, if anything.
std::optional<std::string> check(const Program& program, Engine engine, uint64_t seed, Tally& tally);

/// The same for second derivatives, by each pair of modes: against one another and finite differences of the first.
std::optional<std::string> check_second_order(const Program& program, Engine engine, uint64_t seed, Tally& tally);

/// Nothing for a program that cannot be judged.
std::optional<Expectation> expect_steadily(const Program& program);

/// A small program for which `fails` still holds.
Program shrink(Program program, const std::function<bool(const Program&)>& fails);

/// Checks the program of a seed. On a failure, gives a report with the shrunk program.
std::optional<std::string> check_seed(uint64_t seed, Engine engine, Tally& tally, decltype(&check) judge = check);

}  // namespace pullback::random_programs
