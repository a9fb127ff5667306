#include <fmt/ranges.h>

#include <algorithm>
#include <filesystem>
#include <set>

#include "cli/commands.h"
#include "cli/problem.h"
#include "cli/saved_call.h"
#include "core/fail.h"

namespace pullback::cli {
namespace {

namespace fs = std::filesystem;

bool is_folder(const std::string& path) {
  std::error_code ignored;
  return fs::is_directory(path, ignored);
}

bool judge(std::string_view label, const TensorText& file, const npy::Array& expected, const Options& options) {
  const npy::Array actual = npy::read_file(file.path, file.contents, {expected.dtype, expected.shape});
  const Difference difference = compare_arrays(actual, expected, options.tolerance, options.worst);
  fmt::print("{} {}", label, difference.report);
  return difference.passes;
}

bool compare_with_operator(Options options) {
  Problem problem(options.words, {.outputs_exist = true});
  if (const auto random = problem.random_inputs(); !random.empty()) {
    fail("{} must be a file, since the results to compare come from its values", random.front()->name);
  }
  std::vector<std::string> chosen;
  std::vector<std::string> others;
  for (const Parameter* output : problem.given(Kind::Output)) {
    (problem.file(output->name) != nullptr ? chosen : others).push_back(output->name);
  }
  if (chosen.empty()) fail("there is nothing to compare; give your file for any of {}", fmt::join(others, ", "));
  if (problem.callee().only_copies()) {
    options.tolerance = {options.tolerance.rtol.value_or(0), options.tolerance.atol.value_or(0)};
  }

  const std::unique_ptr<Runner> runner = problem.callee().prepare(problem);
  runner->run();
  runner->fetch();
  bool passes = true;
  for (const std::string& name : chosen) {
    passes = judge(name, *problem.file(name), npy::gather(problem.tensor(name)), options) && passes;
  }
  if (!others.empty()) fmt::print("not compared: {}\n", fmt::join(others, ", "));
  return passes;
}

bool compare_files(const Options& options) {
  const TensorText actual = parse_tensor(options.words[0]);
  const TensorText expected = parse_tensor(options.words[1]);
  for (size_t i = 0; i < 2; ++i) {
    if ((i == 0 ? actual : expected).path.empty()) fail("'{}' names no file", options.words[i]);
  }
  npy::Contents known = actual.contents;
  // A raw file takes what it does not say from the other.
  if (!expected.path.ends_with(".npy") && !expected.contents.shape && actual.path.ends_with(".npy")) {
    const npy::Array other = npy::read_file(actual.path, actual.contents, expected.contents);
    known = {other.dtype, other.shape};
  }
  return judge(actual.path, actual, npy::read_file(expected.path, expected.contents, known), options);
}

// Relative to the folder, and without extensions.
std::set<fs::path> tensors_under(const fs::path& folder) {
  std::set<fs::path> names;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder)) {
    const fs::path& path = entry.path();
    // Hidden files are the litter of editors and file managers.
    if (entry.is_directory() || path.filename().string().starts_with('.')) continue;
    if (path.extension() == ".npy" || path.extension() == ".bin") {
      names.insert(path.lexically_relative(folder).replace_extension());
    }
  }
  return names;
}

bool compare_folders(const fs::path& actual, const fs::path& expected, const Options& options) {
  int64_t compared = 0;
  int64_t failed = 0;
  for (const fs::path& name : tensors_under(expected)) {
    bool is_input = false;
    Options rules = options;
    npy::Contents contents;
    if (const fs::path folder = (expected / name).parent_path(); is_saved_call(folder)) {
      const SavedCall call = load_call(folder);
      const auto found = call.arguments.find(name.filename());
      // What an earlier call left in the folder is no part of this one.
      if (found == call.arguments.end() || found->second == "none") continue;
      is_input = call.callee->parameter(found->first).kind == Kind::Input;
      contents = parse_tensor(found->second).contents;
      if (call.callee->only_copies()) {
        rules.tolerance = {options.tolerance.rtol.value_or(0), options.tolerance.atol.value_or(0)};
      }
    }
    const std::optional<fs::path> file = find_tensor_file(actual / name);
    if (!file && is_input) continue;
    ++compared;
    if (!file) fmt::print("{} DIFFERS: {} has no such .npy or .bin file\n", name.string(), actual.string());
    const fs::path ours = find_tensor_file(expected / name).value_or(expected / name);
    if (!file || !judge(name.string(), {*file}, npy::read_file(ours, {}, contents), rules)) ++failed;
  }
  if (compared == 0) fail("there is nothing to compare: {} has no results in .npy or .bin files", expected.string());
  fmt::print("{} of {} tensors differ\n", failed, compared);
  return failed == 0;
}

bool compare_any(const Options& options) {
  const std::vector<std::string>& words = options.words;
  const bool is_pair = words.size() == 2;
  if (is_pair && is_folder(words[0]) && is_folder(words[1])) return compare_folders(words[0], words[1], options);
  if (is_operator(words[0]) || is_saved_call(words[0])) return compare_with_operator(options);
  if (words.size() == 1) fail("compare needs two files, two folders, or an operator and its arguments");
  const bool names_argument = words[1].find('=') != std::string::npos && !fs::exists(parse_tensor(words[0]).path);
  if (is_pair && !names_argument) return compare_files(options);
  if (words[1].find('=') == std::string::npos) fail("compare takes two files but was given {}", words.size());
  return compare_with_operator(options);
}

}  // namespace

int compare(const Options& options) { return compare_any(options) ? kSuccess : kFoundFaults; }

}  // namespace pullback::cli
