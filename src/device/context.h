#pragma once

#include <string>
#include <string_view>

#include "device/driver.h"

namespace pullback::device {

/// The first GPU of a driver, through the primary context, which PyTorch and JAX use too. It lasts for the process.
class Context {
 public:
  /// Loads `libcuda.so.1`, or the file that PULLBACK_CUDA_DRIVER names. Throws `Unsupported` with the cause.
  static const Context& open();

  /// In a child of the process that opened it, nothing may be called or freed.
  static bool is_forked();
  static void require_unforked();

  /// Makes the context current on this thread for as long as it lives, and gives the driver's calls.
  class Scope {
   public:
    explicit Scope(const Context& context);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

    const Driver* operator->() const { return &context_.driver_; }
    /// Throws `OutOfMemory` or `Error`. `action` completes "the GPU could not".
    void check(Result result, std::string_view action, std::string_view log = {}) const {
      if (result != kSuccess) context_.refuse(result, action, log);
    }

   private:
    const Context& context_;
  };

  /// For destructors, which can do nothing about a failure.
  template <class Action>
  void clean_up(const Action& action) const noexcept {
    if (is_forked() || driver_.cuCtxPushCurrent_v2(handle_) != kSuccess) return;
    action(driver_);
    Handle popped = nullptr;
    driver_.cuCtxPopCurrent_v2(&popped);
  }

  std::string name;
  /// Of the device and the driver together.
  std::string identity;
  size_t memory_bytes = 0;

 private:
  explicit Context(const std::string& path);
  void load(const std::string& path, int& version);
  std::string describe(Result result) const;
  [[noreturn]] void refuse(Result result, std::string_view action, std::string_view log) const;

  Driver driver_;
  Handle handle_ = nullptr;
};

}  // namespace pullback::device
