// `list` and `info`, which only tell.
#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "acl/acl.h"
#include "cli/commands.h"
#include "cli/libraries.h"
#include "cli/operator.h"
#include "pullback/plan.h"
#include "pullback/threads.h"

namespace pullback::cli {
namespace {

std::string_view name_of_kind(Kind kind) {
  constexpr std::array kNames = {"input", "output", "int", "float", "bool", "ints", "scalar", "subscript", "choice"};
  return kNames.at(static_cast<size_t>(kind));
}

std::string remarks_on(const Parameter& parameter) {
  std::vector<std::string> remarks;
  if (parameter.is_optional) remarks.emplace_back("optional");
  if (parameter.fallback) remarks.push_back("default " + *parameter.fallback);
  if (parameter.is_unread) remarks.emplace_back("its values are not read");
  if (!parameter.conditions.empty()) {
    remarks.push_back(fmt::format("computed with {}", fmt::join(parameter.conditions, " and ")));
  }
  return fmt::to_string(fmt::join(remarks, "; "));
}

void describe(const Operator& it) {
  fmt::print("{}: {}\n\n", it.name, it.summary);
  size_t name_width = 0;
  size_t type_width = 0;
  for (const Parameter& parameter : it.parameters) {
    name_width = std::max(name_width, parameter.name.size());
    type_width = std::max(type_width, parameter.type.size());
  }
  for (const Parameter& parameter : it.parameters) {
    const std::string row =
        fmt::format("  {:<6}  {:<{}}  {:<{}}  {}", parameter.is_tensor() ? name_of_kind(parameter.kind) : "",
                    parameter.name, name_width, parameter.type, type_width, remarks_on(parameter));
    fmt::print("{}\n", row.substr(0, row.find_last_not_of(' ') + 1));
  }
  fmt::print(
      "\nA capital before brackets is a dtype: W is float32, or float64 if T is, and the others default to T.\n"
      "A name with ... stands for any number of axes.\n");
}

std::string to_json(const Operator& it) {
  std::vector<std::string> parameters;
  parameters.reserve(it.parameters.size());
  for (const Parameter& parameter : it.parameters) {
    parameters.push_back(fmt::format(R"({{"name": "{}", "kind": "{}", "type": "{}", "optional": {}, "default": {}}})",
                                     parameter.name, name_of_kind(parameter.kind), parameter.type,
                                     parameter.is_optional,
                                     parameter.fallback ? fmt::format("\"{}\"", *parameter.fallback) : "null"));
  }
  return fmt::format("  {{\"name\": \"{}\", \"summary\": \"{}\", \"arguments\": [\n    {}]}}", it.name, it.summary,
                     fmt::join(parameters, ",\n    "));
}

}  // namespace

int list(const Options& options) {
  std::vector<const Operator*> chosen(options.words.size());
  std::ranges::transform(options.words, chosen.begin(), [](const std::string& name) { return &find_operator(name); });
  if (options.words.empty()) {
    for (const Operator& it : all_operators()) chosen.push_back(&it);
  }
  if (options.json) {
    std::vector<std::string> entries(chosen.size());
    std::ranges::transform(chosen, entries.begin(), [](const Operator* it) { return to_json(*it); });
    fmt::print("{{\"version\": 1, \"operators\": [\n{}]}}\n", fmt::join(entries, ",\n"));
    return kSuccess;
  }
  for (const Operator* it : chosen) {
    if (options.words.empty()) {
      fmt::print("{:<31}{}\n", it->name, it->summary);
    } else {
      describe(*it);
    }
  }
  return kSuccess;
}

int info(const Options& /*options*/) {
  const char* chip = aclrtGetSocName();
  fmt::print("version: {}\ntarget: {}\nthreads: {}\nchip: {}\nlibraries: {}\n", PULLBACK_VERSION, vector_target(),
             thread_count(), chip != nullptr ? chip : "unknown", fmt::join(library_folders(), ":"));
  return kSuccess;
}

}  // namespace pullback::cli
