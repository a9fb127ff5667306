#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "pullback/kernels/field.h"
#include "pullback/kernels/kernel.h"

namespace pullback::kernels {

enum class Device : uint8_t { Cpu, Cuda };

struct RuntimeOptions {
  /// Make errors of indices that leave their axis, data races and gradients that are not finite.
  bool debug = false;
  /// The same bits on every run and at every thread count, scatter-adds included.
  bool deterministic = false;
  uint64_t random_seed = 0;
  /// The most that a kernel uses. Zero for `thread_count()`, which operators always follow.
  int threads = 0;
  /// Gets each warning once, at the latest when the runtime is destroyed. Without it they go to stderr.
  std::function<void(const std::string&)> on_warning = {};
  /// Without it, the GPU if TI_ARCH is `cuda`, and otherwise the CPU. If the GPU that TI_ARCH asks for cannot be used,
  /// the CPU takes its place with a warning, unless TI_ENABLE_FALLBACK is 0.
  std::optional<Device> device = {};
  /// Without it, an index outside its field or vector throws `OutOfRange`. If true, so does one that only leaves its
  /// axis. If false, such a load gives zero and such a store is dropped.
  std::optional<bool> check_out_of_bound = {};
};

struct FieldOptions {
  /// Gives a float field `grad()` and `dual()`. With false, derivatives stop at it. If it is left out, it is an
  /// error for a loss to depend on a derivative that would have to pass through the field.
  std::optional<bool> needs_grad = {};
};

struct TapeOptions {
  /// Otherwise the gradients that earlier tapes left are added to.
  bool clear_gradients = true;
  /// An element's gradient is by the value that was first read from it, so computed state has one. Otherwise it is by
  /// its value on entry.
  bool retain_grad = true;
  /// In bytes. Beyond it the tape takes checkpoints and recomputes.
  std::optional<size_t> memory_limit = {};
};

struct GradcheckOptions {
  /// Empty for every field with a gradient but the loss.
  std::vector<AnyField> inputs = {};
  /// Relative to the size of an input's values, and to that of the derivative. The defaults suit the types.
  std::optional<double> step = {};
  std::optional<double> tolerance = {};
};

struct Explanation {
  bool reaches_loss = false;
  std::string text;
};

namespace detail {

struct TapeState;

}  // namespace detail

/// What `Runtime::tape` recorded.
class PULLBACK_API Tape {
 public:
  Tape(const Tape&) = default;
  Tape& operator=(const Tape&) = default;

  /// The most that saved values and checkpoints took at once: what `memory_limit` bounds.
  size_t peak_bytes() const;
  /// Says whether `field` reaches the loss and, if not, at which kernel and line the chain ends.
  Explanation explain(const AnyField& field) const;

 private:
  friend class Runtime;
  explicit Tape(std::shared_ptr<const detail::TapeState> state) : state_(std::move(state)) {}

  std::shared_ptr<const detail::TapeState> state_;
};

/// Makes fields and kernels, and differentiates programs of them. It is a handle, as they are. One thread at a time
/// may use a runtime and what it made.
class PULLBACK_API Runtime {
 public:
  /// Throws `Unsupported`, with the cause, if the device cannot be used.
  explicit Runtime(const RuntimeOptions& options = {});
  Runtime(const Runtime&) = default;
  Runtime& operator=(const Runtime&) = default;

  /// `name` is for messages. The shape `{}` has one element.
  template <class T>
  Field<T> field(const std::string& name, const Shape& shape, const FieldOptions& options = {}) const {
    return Field<T>(make_field(name, shape, detail::kind_of<T>.dtype, detail::element_shape<T>(), options));
  }

  /// Builds a kernel by calling `body` once, now, so the plain values that it captures become constants. It takes
  /// `Var`s and `Array`s, and returns a `Var` or nothing.
  template <class Body>
  auto kernel(const std::string& name, Body&& body, detail::Where where = detail::Where::current()) const {
    return define(name, body, static_cast<decltype(std::function(body))*>(nullptr), where);
  }

  /// Zeroes `loss`, records what `compute` runs, and then fills in the gradients. Fields keep their forward values. If
  /// `compute` throws there is no backward pass.
  Tape tape(const AnyField& loss, const std::function<void()>& compute, const TapeOptions& options = {}) const;

  /// Runs `compute`, and leaves in each field's `dual()` its derivative as `parameter` moves along `seed`.
  template <class T>
  void forward_mode(const Field<T>& parameter, const std::vector<std::type_identity_t<T>>& seed,
                    const std::function<void()>& compute) const {
    run_forward_mode(parameter, seed.data(), seed.size(), compute);
  }

  /// Runs `compute` without derivatives. What it reads is a constant, and so is what it stores, unless that updates the
  /// element.
  void no_grad(const std::function<void()>& compute) const;

  /// Gives `function` a gradient of its own. It and `partner` are kernels or host functions, and take the same
  /// arguments. The partner adds to the gradients of what the function reads, from those of what it writes.
  template <class Function, class Partner>
  // NOLINTNEXTLINE(performance-unnecessary-value-param): a kernel is only copied, but a lambda may move.
  CustomGradient<Function, Partner> custom_gradient(const std::string& name, Function function, Partner partner,
                                                    detail::Where where = detail::Where::current()) const {
    return CustomGradient<Function, Partner>({state_, name, std::move(function), std::move(partner), where});
  }

  /// Compares the tape's gradients with finite differences, and throws `GradientError`, naming the input and the first
  /// launch that disagrees, if they differ. `compute` runs many times. Fields and gradients end as they began.
  void gradcheck(const AnyField& loss, const std::function<void()>& compute,
                 const GradcheckOptions& options = {}) const;

  void clear_gradients() const;

  /// Waits for all launches, and gives their warnings and errors. So do `get`, `to_vector`, a kernel that returns a
  /// value, and the end of a tape or forward mode.
  void sync() const;
  /// "CPU", or the GPU's name.
  std::string device_name() const;

 private:
  using Build = std::function<std::optional<detail::Local>(std::span<const detail::Local>)>;

  template <class Body, class Result, class... Parameters>
  auto define(const std::string& name, Body& body, std::function<Result(Parameters...)>*, detail::Where where) const {
    static_assert((!detail::Plain<std::remove_cvref_t<Parameters>> && ...),
                  "a kernel's parameters must be Vars or Arrays");
    return record<Result, detail::Passing<std::remove_cvref_t<Parameters>>...>(name, body, where);
  }

  template <class Result, class... Passings, class Body>
  auto record(const std::string& name, Body& body, detail::Where where) const {
    static_assert(std::is_void_v<Result> || detail::RunTime<std::remove_cvref_t<Result>>,
                  "a kernel must return a Var or nothing");
    const auto trace = [&]([[maybe_unused]] std::span<const detail::Local> locals) {
      return [&]<size_t... kIndices>(std::index_sequence<kIndices...>) -> std::optional<detail::Local> {
        if constexpr (std::is_void_v<Result>) {
          body(typename Passings::Seen(locals[kIndices])...);
          return std::nullopt;
        } else {
          return *detail::operand(body(typename Passings::Seen(locals[kIndices])...)).local;
        }
      }(std::index_sequence_for<Passings...>());
    };
    auto state = make_kernel(name, {Passings::parameter()...}, trace, where);
    if constexpr (std::is_void_v<Result>) {
      return Kernel<void(typename Passings::Declared...)>(std::move(state));
    } else {
      return Kernel<detail::PlainOf<Result>(typename Passings::Declared...)>(std::move(state));
    }
  }

  AnyField make_field(const std::string& name, const Shape& shape, DType dtype, const Shape& element,
                      const FieldOptions& options) const;
  std::shared_ptr<const detail::KernelState> make_kernel(const std::string& name,
                                                         std::initializer_list<detail::Parameter> parameters,
                                                         const Build& build, detail::Where where) const;
  void run_forward_mode(const AnyField& parameter, const void* seed, size_t count,
                        const std::function<void()>& compute) const;

  std::shared_ptr<detail::RuntimeState> state_;
};

}  // namespace pullback::kernels
