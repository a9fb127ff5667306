// Runs a program with the checks of the aclnn library on.
//
// The library prints what it finds. It also notes that in a log, which holds every process that the program starts, so
// a script that drops a status cannot hide a fault, and a program that never loads it cannot pass.
#include <fmt/ranges.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>

#include "cli/commands.h"
#include "cli/libraries.h"
#include "core/fail.h"
#include "core/scope_exit.h"

namespace pullback::cli {
namespace {

constexpr int kSignalBase = 128;  // As shells report a signal.

// Returns the status as waitpid gives it. A time limit that ends this process must end the program too, so such signals
// are held from before it starts, and passed on.
int spawn_and_wait(std::vector<std::string> words) {
  sigset_t awaited;
  sigset_t usual;
  sigemptyset(&awaited);
  for (const int signal : {SIGCHLD, SIGINT, SIGTERM, SIGHUP}) sigaddset(&awaited, signal);
  std::signal(SIGCHLD, SIG_DFL);
  sigprocmask(SIG_BLOCK, &awaited, &usual);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  const ScopeExit destroy_attributes([&] { posix_spawnattr_destroy(&attributes); });
  posix_spawnattr_setsigmask(&attributes, &usual);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);

  std::vector<char*> arguments(words.size() + 1);
  std::ranges::transform(words, arguments.begin(), [](std::string& word) { return word.data(); });
  pid_t child = 0;
  if (const int error = posix_spawnp(&child, arguments[0], nullptr, &attributes, arguments.data(), environ)) {
    const bool is_here = words[0].find('/') == std::string::npos && std::filesystem::is_regular_file(words[0]);
    fail("cannot run {}: {}{}", words[0], std::strerror(error), is_here ? "; write ./ before a file's name" : "");
  }
  int status = 0;
  while (waitpid(child, &status, WNOHANG) == 0) {
    siginfo_t event;
    const int signal = sigwaitinfo(&awaited, &event);
    // One from the terminal has reached the program already.
    if (signal > 0 && signal != SIGCHLD && event.si_code != SI_KERNEL) kill(child, signal);
  }
  return status;
}

}  // namespace

int check(const Options& options) {
  if (options.words.empty()) fail("check needs a program to run");
  const std::string& program = options.words.front();
  std::string log = std::filesystem::absolute(std::filesystem::temp_directory_path() / "pullback-check-XXXXXX");
  const int descriptor = mkstemp(log.data());
  if (descriptor < 0) fail("cannot write {}: {}", log, std::strerror(errno));
  close(descriptor);
  const ScopeExit remove_log([&] { unlink(log.c_str()); });

  std::vector<std::string> folders = library_folders();
  if (const char* others = std::getenv("LD_LIBRARY_PATH"); others != nullptr && *others != '\0') {
    folders.emplace_back(others);
  }
  setenv("LD_LIBRARY_PATH", fmt::to_string(fmt::join(folders, ":")).c_str(), 1);
  setenv("PULLBACK_CHECK", "1", 1);
  setenv("PULLBACK_CHECK_LOG", log.c_str(), 1);
  const int status = spawn_and_wait(options.words);

  bool was_checked = false;
  int64_t findings = 0;
  std::ifstream lines(log);
  for (std::string line; std::getline(lines, line);) {
    was_checked = was_checked || line == "checking";
    findings += line == "finding" ? 1 : 0;
  }
  if (findings > 0) {
    fmt::print(stderr, "pullback: {} fault{} in {}\n", findings, findings == 1 ? "" : "s", program);
    return kFoundFaults;
  }
  if (WIFSIGNALED(status)) {
    fmt::print(stderr, "pullback: no fault found, but {} was ended by a signal: {}\n", program,
               strsignal(WTERMSIG(status)));
    return kSignalBase + WTERMSIG(status);
  }
  if (WEXITSTATUS(status) != 0) {
    fmt::print(stderr, "pullback: no fault found, but {} exited with status {}\n", program, WEXITSTATUS(status));
    return WEXITSTATUS(status);
  }
  if (!was_checked) fail("nothing was checked, because {} did not use Pullback's libascendcl.so", program);
  fmt::print(stderr, "pullback: no fault in {}\n", program);
  return kSuccess;
}

}  // namespace pullback::cli
