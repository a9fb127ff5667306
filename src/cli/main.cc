#include <CLI/CLI.hpp>
#include <cmath>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <string>

#include "cli/commands.h"
#include "cli/operator.h"
#include "core/fail.h"
#include "core/parallel.h"
#include "pullback/threads.h"

namespace pullback::cli {
namespace {

constexpr const char* kExitStatuses = R"(Exit status:
  0  success
  1  compare found a difference, or check found a fault
  2  a mistake in the command line or in a file
  3  the operator refused its arguments)";

constexpr const char* kCalls =
    R"(A call is an operator, or the folder of a saved call, and NAME=VALUE for its arguments.
`pullback list OPERATOR` shows their names. A tensor is one of:
  x.npy               a NumPy file; bfloat16 is saved as two-byte void
  x.npy:bfloat16      the same, with its uint16 bits or its floats read as that dtype
  x.bin:float16:2x3   raw elements in row-major order
  float16:2x3         random values; float16:2x3@1,2 has strides
  none                an optional tensor that is left out
The shapes and dtypes of outputs follow from the inputs. If no input is a file, so do those of the other inputs.

Examples:
)";

using Command = int (*)(const Options&);

class CommandLine {
 public:
  CommandLine() {
    app_.set_version_flag("--version", "pullback " PULLBACK_VERSION);
    app_.require_subcommand(0, 1);
    app_.footer(kExitStatuses);

    CLI::App* it = add("list", list, "Name the operators, or show the arguments of some");
    it->add_option("operator", options_.words, "Our name for it, or its aclnn name");
    it->add_flag("--json", options_.json, "Print JSON");

    it = add_with_call("run", run, "Run an operator and save its outputs",
                       "  pullback run aclnnModulate self=x.npy scaleOptional=scale.npy out=y.npy\n"
                       "  pullback run aclnnMhcPost x=bfloat16:16x4x128 -o case --format bin");
    it->add_option("-o,--output", options_.folder, "The folder for tensors that are given no file of their own");
    it->add_option("--format", options_.format, "Of the files in that folder")->check(CLI::IsMember({"npy", "bin"}));
    it->add_option("--seed", options_.seed, "For random inputs");

    it = add_with_call("compare", compare, "Compare your results with an operator's, or with files",
                       "  pullback compare aclnnModulate self=x.npy scaleOptional=scale.npy out=yours.bin\n"
                       "  pullback compare yours.bin expected.npy\n"
                       "  pullback compare your-folder expected-folder");
    it->add_option("--rtol", options_.tolerance.rtol, "The error allowed, relative to each element");
    it->add_option("--atol", options_.tolerance.atol, "The error allowed besides");
    it->add_option("--worst", options_.worst, "How many elements to show")->check(CLI::Range(0, 1000000));

    it = add_with_call("bench", bench, "Time a call beside the limit of this machine",
                       "  pullback bench mhc_post_backward grad_y=bfloat16:1024x4x5120\n"
                       "  PULLBACK_TRACE=1 ./program 2> trace.txt; pullback bench --trace trace.txt");
    it->add_option("--trace", options_.trace, "Replay each distinct call in this file, or - for the standard input");
    it->add_flag("--json", options_.json, "Print JSON");

    add("check", check, "Run an aclnn program and report its mistakes")
        ->add_option("program", options_.words, "The program and its own arguments");
    add("info", info, "Show the version, the vector target and the threads");
  }

  int execute(int count, char** words) {
    // Whatever follows a program's name is the program's, even --help.
    if (count > 2 && words[1] == std::string_view("check") && words[2][0] != '-') {
      return check({.words = {words + 2, words + count}});
    }
    try {
      app_.parse(count, words);
    } catch (const CLI::ParseError& error) {
      return app_.exit(error) == 0 ? kSuccess : kCannotProceed;
    }
    if (command_ == nullptr) {
      std::fputs(app_.help().c_str(), stderr);
      return kCannotProceed;
    }
    for (const auto& bound : {options_.tolerance.rtol, options_.tolerance.atol}) {
      if (bound && (!std::isfinite(*bound) || *bound < 0))
        fail("a tolerance is {} but must be finite and not negative", *bound);
    }
    // Each library has its own copy of the setting, and they all read this.
    if (threads_ != 0) setenv("PULLBACK_THREADS", std::to_string(threads_).c_str(), 1);
    thread_count();  // A bad value must not pass for an operator's refusal.
    // A file that outgrows its limit then fails to be written, and is cleaned up.
    if (command_ == run) std::signal(SIGXFSZ, SIG_IGN);
    return command_(options_);
  }

 private:
  CLI::App* add(const char* name, Command command, const char* description) {
    return app_.add_subcommand(name, description)->callback([this, command] { command_ = command; });
  }

  CLI::App* add_with_call(const char* name, Command command, const char* description, const char* examples) {
    CLI::App* it = add(name, command, description)->footer(std::string(kCalls) + examples);
    it->add_option("call", options_.words, "See below")->required(command != bench);
    it->add_option("--threads", threads_, "In place of PULLBACK_THREADS")->check(CLI::Range(1, kMaxThreads));
    return it;
  }

  CLI::App app_{"The golden reference for an NPU kernel: runs, compares and times Pullback's operators.", "pullback"};
  Options options_;
  int threads_ = 0;
  Command command_ = nullptr;
};

}  // namespace
}  // namespace pullback::cli

int main(int count, char** words) {
  using namespace pullback::cli;
  try {
    const int status = CommandLine().execute(count, words);
    if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0) pullback::fail("cannot write to the standard output");
    return status;
  } catch (const std::exception& error) {
    std::fflush(stdout);
    std::fprintf(stderr, "pullback: %s\n", error.what());
    return dynamic_cast<const Refused*>(&error) != nullptr ? kRefused : kCannotProceed;
  }
}
