#include "acl/base/environment.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <string_view>

namespace pullback::acl {
namespace {

bool logs_to_standard_output() {
  const std::string_view choice = variable("ASCEND_LOG_PRINT_TO_STDOUT");
  return (choice.empty() ? variable("ASCEND_SLOG_PRINT_TO_STDOUT") : choice) == "1";
}

std::FILE* open_log_file() {
  const char* folder = std::getenv("ASCEND_PROCESS_LOG_PATH");
  if (folder == nullptr || *folder == '\0') return nullptr;
  mkdir(folder, 0750);
  std::array<char, PATH_MAX> path;
  std::snprintf(path.data(), path.size(), "%s/pullback-%d.log", folder, getpid());
  return std::fopen(path.data(), "ae");
}

}  // namespace

std::string_view variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

bool is_switched_on(const char* name) { return !variable(name).empty() && variable(name) != "0"; }

bool launches_block() { return variable("ASCEND_LAUNCH_BLOCKING") == "1"; }

int32_t device_count() {
  std::string_view list = variable("ASCEND_RT_VISIBLE_DEVICES");
  if (list.empty()) return 1;
  int32_t count = 0;
  for (int32_t previous = -1; !list.empty(); ++count) {
    const std::string_view entry = list.substr(0, list.find(','));
    int32_t id = -1;
    const char* end = std::from_chars(entry.data(), entry.data() + entry.size(), id).ptr;
    if (end != entry.data() + entry.size() || id <= previous) break;
    previous = id;
    list.remove_prefix(std::min(entry.size() + 1, list.size()));
  }
  return count;
}

void log_error(const char* line) noexcept {
  if (variable("ASCEND_GLOBAL_LOG_LEVEL") == "4") return;
  std::FILE* log = logs_to_standard_output() ? stdout : open_log_file();
  if (log == nullptr) return;
  std::fprintf(log, "[ERROR] %s\n", line);
  std::fflush(log);
  if (log != stdout) std::fclose(log);
}

}  // namespace pullback::acl
