#include "cli/saved_call.h"

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <iostream>

#include "acl/operators/trace_format.h"
#include "cli/text.h"
#include "core/fail.h"

namespace pullback::cli {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kMarkStem = acl::kTraceMark.substr(0, acl::kTraceMark.find('/') + 1);

std::optional<TracedCall> parse_line(std::string line, int64_t number) {
  // A trace is ASCII, so this is all that it takes to read one that PowerShell has saved as UTF-16.
  std::erase(line, '\0');
  // A logger may have put something before the mark.
  const size_t start = line.find(kMarkStem);
  if (start == std::string::npos) return std::nullopt;
  const size_t comment = std::min(line.find('#', start), line.size());
  TracedCall call = {words_of(line.substr(start, comment - start)), number};
  if (!is_trace_mark(call.words.front())) return std::nullopt;
  call.words.erase(call.words.begin());
  // Without this, a line that was cut between two arguments would pass for a call that leaves them out.
  if (comment == line.size()) fail("the line is cut short: it must end in a comment that begins with #");
  if (call.words.empty()) fail("the line names no operator");
  for (const std::string& word : words_of(line.substr(comment))) {
    if (word.starts_with(acl::kTraceTime)) call.microseconds = parse_real(word.substr(acl::kTraceTime.size()));
  }
  return call;
}

}  // namespace

NamedArguments name_arguments(const Operator& callee, std::span<const std::string> words) {
  NamedArguments arguments;
  for (const std::string& word : words) {
    const size_t sign = word.find('=');
    if (sign == std::string::npos) {
      fail("'{}' must have the form NAME=VALUE; `pullback list {}` shows the names", word, callee.name);
    }
    const std::string& name = callee.parameter(word.substr(0, sign)).name;
    if (!arguments.emplace(name, word.substr(sign + 1)).second) fail("{} is given twice", name);
  }
  return arguments;
}

bool is_trace_mark(std::string_view word) {
  if (word == acl::kTraceMark) return true;
  const bool has_version = word.starts_with(kMarkStem) && word.size() > kMarkStem.size() &&
                           word.find_first_not_of("0123456789", kMarkStem.size()) == std::string_view::npos;
  if (has_version) fail("the trace has the format {} but this version reads {}", word, acl::kTraceMark);
  return false;
}

std::vector<TracedCall> read_trace(const std::string& path) {
  std::ifstream file;
  if (path != "-") file.open(path, std::ios::binary);
  std::istream& stream = path == "-" ? std::cin : file;
  std::vector<TracedCall> calls;
  int64_t number = 1;
  for (std::string line; std::getline(stream, line); ++number) {
    try {
      if (auto call = parse_line(line, number)) calls.push_back(std::move(*call));
    } catch (const InvalidArgument& error) {
      fail("{}:{}: {}", path, number, error.what());
    }
  }
  if (!stream.eof()) fail("cannot read {}: {}", path, std::strerror(errno));
  if (calls.empty()) {
    fail("{} has no line with {}; a program prints them to its standard error under PULLBACK_TRACE=1", path,
         acl::kTraceMark);
  }
  return calls;
}

NamedArguments SavedCall::arguments_with_files() const {
  NamedArguments result = arguments;
  for (auto& [name, text] : result) {
    const Parameter& parameter = callee->parameter(name);
    if (parameter.kind != Kind::Input || parameter.is_unread || text == "none") continue;
    // The file is dense, whatever the strides were.
    const fs::path file = find_tensor_file(folder / name).value_or(folder / (name + ".npy"));
    text = fmt::format("{}:{}", file.string(), text.substr(0, text.find('@')));
  }
  return result;
}

bool is_saved_call(const fs::path& folder) {
  std::error_code ignored;
  return fs::exists(folder / acl::kCallFile, ignored);
}

SavedCall load_call(const fs::path& folder) {
  const std::string path = folder / acl::kCallFile;
  const std::vector<TracedCall> calls = read_trace(path);
  try {
    if (calls.size() > 1) fail("it has {} calls but must have one", calls.size());
    const std::vector<std::string>& words = calls.front().words;
    const Operator& callee = find_operator(words.front());
    return {folder, &callee, name_arguments(callee, std::span(words).subspan(1))};
  } catch (const InvalidArgument& error) {
    fail("{}: {}", path, error.what());
  }
}

std::optional<fs::path> find_tensor_file(const fs::path& without_extension) {
  std::optional<fs::path> found;
  for (const char* extension : {".npy", ".bin"}) {
    const fs::path path = fs::path(without_extension) += extension;
    if (std::error_code ignored; !fs::exists(path, ignored)) continue;
    if (found) fail("there are both {} and {}; remove the one that is out of date", found->string(), path.string());
    found = path;
  }
  return found;
}

}  // namespace pullback::cli
