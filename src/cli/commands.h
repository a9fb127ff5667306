// The subcommands. Each returns the exit status, or throws.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "cli/difference.h"

namespace pullback::cli {

inline constexpr int kSuccess = 0;
inline constexpr int kFoundFaults = 1;
inline constexpr int kCannotProceed = 2;
inline constexpr int kRefused = 3;

/// Everything that a command line can say. A subcommand looks at its own part.
struct Options {
  std::vector<std::string> words;
  bool json = false;
  uint64_t seed = 0;
  std::string folder;
  std::string format = "npy";
  Tolerance tolerance;
  int64_t worst = 10;
  std::string trace;
};

int list(const Options& options);
int info(const Options& options);
int run(const Options& options);
int compare(const Options& options);
int bench(const Options& options);
int check(const Options& options);

}  // namespace pullback::cli
