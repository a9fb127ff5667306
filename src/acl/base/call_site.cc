// Names come from addr2line, which is installed with the compiler. A process of its own keeps a reader of debug
// information out of every program that links us, and out of the signal handler.
#include "acl/base/call_site.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <fmt/core.h>
#include <link.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>
#include <unwind.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <filesystem>
#include <map>
#include <mutex>
#include <sstream>
#include <vector>

#include "acl/base/immortal.h"
#include "acl/base/report.h"

namespace pullback::acl {
namespace {

constexpr size_t kMaxLines = 8;

// Their frames say nothing about the user's mistake.
constexpr std::array<std::string_view, 10> kSkippedLibraries = {
    "libascendcl.", "libacl_rt.", "libnnopbase.", "libopapi", "libc.so",
    "libstdc++.",   "libasan.",   "libtsan.",     "ld-linux", "linux-vdso"};

// Empty if it cannot be run.
std::string output_of(std::vector<std::string> words) {
  std::array<int, 2> ends;
  if (pipe2(ends.data(), O_CLOEXEC) != 0) return {};
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, "/dev/null", O_WRONLY, 0);
  std::vector<char*> arguments(words.size() + 1);
  std::ranges::transform(words, arguments.begin(), [](std::string& word) { return word.data(); });
  pid_t child = 0;
  const bool started = posix_spawnp(&child, arguments[0], &actions, nullptr, arguments.data(), environ) == 0;
  posix_spawn_file_actions_destroy(&actions);
  close(ends[1]);
  std::string output;
  std::array<char, 256> buffer;
  for (ssize_t count = 0; (count = TEMP_FAILURE_RETRY(read(ends[0], buffer.data(), buffer.size()))) > 0;) {
    output.append(buffer.data(), count);
  }
  close(ends[0]);
  if (started) TEMP_FAILURE_RETRY(waitpid(child, nullptr, 0));
  return output;
}

// Drops the return type, the parameters and the template arguments, which can fill a screen.
std::string short_name(std::string_view function) {
  std::string name;
  int depth = 0;
  for (const char letter : function) {
    const bool closes = depth > 0 && (letter == ')' || letter == '>');
    depth += letter == '(' || letter == '<' ? 1 : 0;
    if (depth == 0) name += letter;
    depth -= closes ? 1 : 0;
  }
  using Change = std::pair<std::string_view, std::string_view>;
  for (const auto& [from, to] : {Change(" const", ""), Change("::::", "::"), Change("}::operator", "}")}) {
    for (size_t at = 0; (at = name.find(from, at)) != std::string::npos;) name.replace(at, from.size(), to);
  }
  name.erase(0, name.rfind(' ', name.find("operator")) + 1);
  return name.starts_with("::") ? name.substr(2) : name;
}

// The lines of each instruction: several if functions were inlined there, and none for a frame that is not the user's.
using Lines = std::map<uintptr_t, std::vector<std::string>>;

// One process serves all the instructions of a module, since reading its debug information is what takes the time.
void look_up(const link_map& module, const std::vector<uintptr_t>& instructions, Lines& lines) {
  std::error_code ignored;
  const std::filesystem::path path =
      *module.l_name == '\0' ? std::filesystem::read_symlink("/proc/self/exe", ignored) : module.l_name;
  const std::string file = path.filename();
  if (std::ranges::any_of(kSkippedLibraries, [&](auto prefix) { return file.starts_with(prefix); })) return;

  std::vector<std::string> command = {"addr2line", "-aCfi", "-e", path};
  for (const uintptr_t instruction : instructions) command.push_back(fmt::format("{:#x}", instruction - module.l_addr));
  std::istringstream answer(output_of(command));
  // Each address is echoed, and followed by pairs of a function and its place.
  std::string function;
  std::getline(answer, function);
  for (const uintptr_t instruction : instructions) {
    const std::string binary = fmt::format("({}+{:#x})", file, instruction - module.l_addr);
    if (!answer) lines[instruction].push_back(binary);
    for (std::string place;
         std::getline(answer, function) && !function.starts_with("0x") && std::getline(answer, place);) {
      function = short_name(function);
      if (function == "_start" || function.starts_with("std::")) continue;
      place = std::filesystem::path(place.substr(0, place.find(" (discriminator"))).lexically_normal();
      if (place.starts_with("??") || place.ends_with('?')) place = binary;
      lines[instruction].push_back(function == "??" ? place : fmt::format("{} {}", function, place));
    }
  }
}

void look_up_new(const Frames& frames, Lines& lines) {
  std::map<const link_map*, std::vector<uintptr_t>> by_module;
  for (const uintptr_t instruction : frames) {
    if (!lines.try_emplace(instruction).second) continue;
    Dl_info symbol;
    void* module = nullptr;
    if (dladdr1(std::bit_cast<void*>(instruction), &symbol, &module, RTLD_DL_LINKMAP) != 0) {
      by_module[static_cast<const link_map*>(module)].push_back(instruction);
    }
  }
  for (const auto& [module, instructions] : by_module) look_up(*module, instructions, lines);
}

struct Names {
  std::mutex mutex;
  Lines lines;
};

}  // namespace

CallSite call_site() {
  if (!is_checking()) return nullptr;
  struct Walk {
    Frames frames = {};
    size_t count = 0;
  } walk;
  _Unwind_Backtrace(
      [](_Unwind_Context* context, void* closure) {
        auto& [frames, count] = *static_cast<Walk*>(closure);
        int was_interrupted = 0;
        const uintptr_t address = _Unwind_GetIPInfo(context, &was_interrupted);
        if (address == 0) return _URC_END_OF_STACK;
        // A return address may already belong to the next line.
        frames[count++] = was_interrupted != 0 ? address : address - 1;
        return count < frames.size() ? _URC_NO_REASON : _URC_END_OF_STACK;
      },
      &walk);
  return std::make_shared<const Frames>(walk.frames);
}

std::string describe(const Frames& frames) {
  Names& names = immortal<Names>();
  const std::scoped_lock lock(names.mutex);
  look_up_new(frames, names.lines);
  std::string text;
  size_t count = 0;
  for (const uintptr_t instruction : frames) {
    for (const std::string& line : names.lines[instruction]) {
      if (count++ < kMaxLines) text += fmt::format("    {}\n", line);
    }
  }
  return text;
}

}  // namespace pullback::acl
