#include "shared_runtime.h"

#include <nanobind/stl/optional.h>

#include <chrono>
#include <thread>

#include "core/fail.h"

namespace pullback::python {
namespace {

using compiler::Scalar;
using compiler::Type;

constexpr std::chrono::microseconds kPause{100};

void check_signals() {
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

Scalar to_argument(Type type, PyObject* number, const std::string& label) {
  if (type == Type::I32 && PyLong_CheckExact(number) != 0) {
    int overflow = 0;
    const int64_t whole = PyLong_AsLongLongAndOverflow(number, &overflow);
    if (overflow == 0 && std::in_range<int32_t>(whole)) return Scalar::of_int(type, whole);
  }
  return to_exact_scalar(type, number, label);
}

}  // namespace

void sleep_for_good() {
  for (;;) std::this_thread::sleep_for(std::chrono::hours(1));
}

void restore_thread(PyThreadState* thread) {
  try {
    PyEval_RestoreThread(thread);
  } catch (...) {
    sleep_for_good();
  }
}

bool& is_building() {
  thread_local bool building = false;
  return building;
}

SharedRuntime::SharedRuntime(const runtime::Options& options)
    : index_checks(options.index_checks()),
      uses_cuda(options.device == runtime::DeviceKind::Cuda),
      runtime_(with_hooks(options)) {}

runtime::Options SharedRuntime::with_hooks(runtime::Options options) {
  options.print = [this](std::string_view text) {
    interrupt([&] {
      const nb::handle stream = PySys_GetObject("stdout");
      if (stream.is_valid() && !stream.is_none()) stream.attr("write")(nb::str(text.data(), text.size()));
    });
  };
  options.poll = [this] {
    interrupt(check_signals);
    turn_was_long_ = true;
    without_gil_ = PyEval_SaveThread();
  };
  return options;
}

void SharedRuntime::interrupt(const std::function<void()>& action) {
  take_gil();
  interrupted_ = true;
  const ScopeExit finish([&] { interrupted_ = false; });
  action();
}

void SharedRuntime::refuse_interruption() {
  fail<Unsupported>("a kernel is running, so a signal handler or sys.stdout may read fields but do nothing else");
}

// After a long turn the others go first, or a thread that launches in a loop would never let them.
void SharedRuntime::wait_for_turn() {
  ++waiting_;
  const ScopeExit finish([&] { --waiting_; });
  while (depth_ != 0 || (turn_was_long_ && owner_ == this_thread() && waiting_ > 1)) {
    PyThreadState* thread = PyEval_SaveThread();
    std::this_thread::sleep_for(kPause);
    restore_thread(thread);
    check_signals();
  }
  turn_was_long_ = false;
}

void SharedRuntime::check_at_end(runtime::GradcheckOptions options) {
  use([&](runtime::Session& core) { journal_ = std::make_unique<runtime::Journal>(core, std::move(options)); });
}

void SharedRuntime::end_forward_mode(const std::vector<std::shared_ptr<runtime::Field>>& results) {
  if (!runtime_.is_nested()) handovers_.enter(0);
  use([&](runtime::Session& core) { core.end_forward_mode(results); });
}

void SharedRuntime::close_region() {
  handovers_.enter(0);
  use([&](runtime::Session& core) { core.close_region(); });
}

void SharedRuntime::end_tape(bool differentiate) {
  if (!runtime_.is_nested()) handovers_.enter(0);
  use([&](runtime::Session& core) {
    const std::unique_ptr<runtime::Journal> journal = std::move(journal_);
    core.end_tape(differentiate);
    if (journal && differentiate) journal->check();
  });
}

void SharedRuntime::show_warnings() {
  for (const std::string& message : runtime_.warnings().take()) warn(message);
}

std::function<void()> SharedRuntime::callback(nb::object function) {
  if (function.is_none()) return {};
  const std::shared_ptr<PyObject> held(function.release().ptr(), [](PyObject* object) {
    if (!nb::is_alive()) return;
    const nb::gil_scoped_acquire gil;
    Py_DECREF(object);
  });
  return [this, held] {
    take_gil();
    nb::handle(held.get())();
  };
}

nb::object BoundProgram::launch(std::span<PyObject* const> arguments, bool reverse) const {
  const compiler::Signature& signature = program->signature();
  if (arguments.size() != labels->size())
    fail<InternalError>("wrong number of arguments for kernel {}", signature.name);
  std::array<Scalar, 8> few;
  std::vector<Scalar> many(arguments.size() > few.size() ? arguments.size() : 0);
  const std::span<Scalar> values(many.empty() ? few.data() : many.data(), arguments.size());
  runtime::CallNumbers tracked;
  for (size_t i = 0; i < values.size(); ++i) {
    const Type type = signature.parameters[i];
    Handed handed = runtime->take(arguments[i], is_float(type), i, (*labels)[i]);
    values[i] = to_argument(type, handed.plain.ptr(), (*labels)[i]);
    if (handed.number) tracked.arguments.push_back({static_cast<int>(i), std::move(handed.number)});
  }
  std::vector<Scalar> results;
  runtime->used = true;
  const auto run = [&](runtime::Session& core) {
    if (reverse) return core.launch_reverse(*program, values, &tracked);
    results = core.launch(program, values, tracked.arguments.empty() && signature.results.empty() ? nullptr : &tracked);
  };
  if (find_stream.is_valid()) {
    const auto stream = nb::cast<std::optional<uintptr_t>>(find_stream());
    runtime->use([&](runtime::Session& core) {
      // This may be a custom gradient's launch, in a backward pass that follows another stream.
      const ScopeExit restore([&, outer = runtime->follow_stream(stream)] { runtime->follow_stream(outer); });
      run(core);
      if (waits) core.device().wait();
    });
  } else {
    runtime->use(run);
  }
  if (results.empty()) return nb::none();
  nb::list numbers;
  for (size_t i = 0; i < results.size(); ++i) {
    const Type type = signature.buffers[signature.results[i]].type;
    const bool has_number = i < tracked.results.size() && tracked.results[i];
    numbers.append(has_number ? to_tracked(results[i].as_double(type), tracked.results[i])
                              : to_python(type, results[i]));
  }
  return numbers;
}

}  // namespace pullback::python
