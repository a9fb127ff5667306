// Calls as the aclnn library records them: lines of a trace, and folders of a dump.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "cli/operator.h"

namespace pullback::cli {

using NamedArguments = std::map<std::string, std::string>;

/// Takes NAME=VALUE words apart. Refuses a name that the operator lacks, and one that comes twice.
NamedArguments name_arguments(const Operator& callee, std::span<const std::string> words);

/// Whether this word opens a line of a trace. Refuses one of another version.
bool is_trace_mark(std::string_view word);

struct TracedCall {
  std::vector<std::string> words;  ///< The operator and its arguments.
  int64_t line;
  std::optional<double> microseconds;
};

/// The calls in a file, or in the standard input for "-", among whatever else was printed. There is at least one.
std::vector<TracedCall> read_trace(const std::string& path);

/// A folder with the line of one call, and a file for each of its tensors.
struct SavedCall {
  /// With each input's file in place of its layout.
  NamedArguments arguments_with_files() const;

  std::filesystem::path folder;
  const Operator* callee;
  NamedArguments arguments;
};

bool is_saved_call(const std::filesystem::path& folder);
SavedCall load_call(const std::filesystem::path& folder);

/// The .npy or the .bin file of that name. Refuses to choose between the two.
std::optional<std::filesystem::path> find_tensor_file(const std::filesystem::path& without_extension);

}  // namespace pullback::cli
