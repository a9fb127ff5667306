#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "bindings.h"
#include "core/scope_exit.h"
#include "numbers.h"
#include "runtime/diagnostics/chain_watch.h"
#include "runtime/diagnostics/journal.h"

namespace pullback::python {

/// At its exit Python unwinds a daemon thread that asks for the GIL, which our frames do not survive. It sleeps
/// instead.
[[noreturn]] void sleep_for_good();
void restore_thread(PyThreadState* thread);

/// A runtime that Python's threads take turns with.
///
/// A short call keeps the GIL, so a turn is a counter that the GIL protects. A call that lasts until the first poll
/// gives the GIL up: other threads then run, and wait here if they need the runtime.
class SharedRuntime {
 public:
  explicit SharedRuntime(const runtime::Options& options);

  /// Calls `action(runtime)`, which may find the GIL gone and so must not touch Python, and then shows its warnings.
  template <class Action>
  void use(const Action& action) {
    if (interrupted_ && owner_ == this_thread()) refuse_interruption();
    look(action);
  }
  /// The same for an action that only reads, which even a signal handler may do.
  template <class Action>
  void look(const Action& action) {
    {
      begin_turn();
      const ScopeExit finish([&] { end_turn(); });
      action(runtime_);
    }
    if (!interrupted_ && runtime_.warnings().any()) show_warnings();
  }

  /// Turns nest.
  void begin_turn() {
    if (before_turn.is_valid() && (depth_ == 0 || owner_ != this_thread())) before_turn();
    if (depth_ != 0 ? owner_ != this_thread() : waiting_ != 0) wait_for_turn();
    owner_ = this_thread();
    ++depth_;
  }
  void end_turn() {
    take_gil();
    --depth_;
  }

  /// In a forked child, the threads that were waiting no longer exist.
  void forget_other_threads() { waiting_ = 0; }

  /// As `Device::follow_stream`, within a turn. Gives the stream that was followed until now.
  std::optional<uintptr_t> follow_stream(std::optional<uintptr_t> stream) {
    runtime_.device().follow_stream(stream);
    return std::exchange(followed_stream_, stream);
  }

  /// These need no turn, and may run Python code. As in `Handovers`.
  Handed take(nb::handle value, bool is_float, size_t slot, const std::string& receiver) {
    return handovers_.take(runtime_, value, is_float, slot, receiver);
  }
  nb::object suspicion() { return handovers_.suspicion(runtime_); }
  void suspect(nb::object suspicion) { handovers_.suspect(runtime_, std::move(suspicion)); }
  /// For questions that change nothing.
  const runtime::Session& session() const { return runtime_; }

  /// A Python function in a form that the runtime may call, copy and destroy. Empty for None.
  std::function<void()> callback(nb::object function);

  /// A Python function that waits for the work that this thread has left to others, such as XLA's callbacks.
  static inline nb::handle before_turn;

  const compiler::IndexChecks index_checks;
  const bool uses_cuda;
  /// Whether a kernel has run or an element has been used since Python last cleared this.
  bool used = false;
  /// The names of the fields that Python has been warned of indexing off an axis.
  std::set<std::string> strayed;
  /// Programs from before its last change must not be launched.
  uint64_t epoch = 0;
  /// While set, a kernel that writes a float field without a gradient is left to Python, which gives it one.
  bool wants_gradients = false;

  /// Has the end of the tape that was just begun compare its gradients with finite differences.
  void check_at_end(runtime::GradcheckOptions options);
  void end_tape(bool differentiate);
  void close_region();
  void end_forward_mode(const std::vector<std::shared_ptr<runtime::Field>>& results);

 private:
  static PyThreadState* this_thread() { return PyThreadState_Get(); }
  [[noreturn]] static void refuse_interruption();
  runtime::Options with_hooks(runtime::Options options);
  void interrupt(const std::function<void()>& action);
  void wait_for_turn();
  void take_gil() {
    if (without_gil_ != nullptr) restore_thread(std::exchange(without_gil_, nullptr));
  }
  void show_warnings();

  runtime::Session runtime_;
  runtime::ChainWatch chains_{runtime_};
  Handovers handovers_;
  std::unique_ptr<runtime::Journal> journal_;
  std::optional<uintptr_t> followed_stream_;
  PyThreadState* owner_ = nullptr;  ///< Of the present turn, or else of the last.
  int depth_ = 0;
  int waiting_ = 0;
  bool turn_was_long_ = false;
  bool interrupted_ = false;  ///< Python code is running in the middle of a kernel.
  PyThreadState* without_gil_ = nullptr;
};

/// A program with what it takes to call it from Python.
struct BoundProgram : std::enable_shared_from_this<BoundProgram> {
  std::shared_ptr<SharedRuntime> runtime;
  std::shared_ptr<runtime::Program> program;
  std::shared_ptr<const std::vector<std::string>> labels;  ///< Of the arguments, for messages.

  /// If it borrows CUDA memory: gives the owner's stream, or None. That may change between launches that run no other
  /// Python code.
  nb::object find_stream;
  bool waits = false;  ///< Some of that memory has an owner whose stream is unknown.

  /// Gives None, or a list of what the kernel returns.
  nb::object launch(std::span<PyObject* const> arguments, bool reverse) const;
};

/// Whether this thread is translating a kernel. Fields and kernels then mean something else, which Python handles.
bool& is_building();

void bind_fields(nb::module_& module);
void bind_dispatch(nb::module_& module);
void bind_isolation(nb::module_& module);
void bind_sparse(nb::module_& module);

}  // namespace pullback::python
