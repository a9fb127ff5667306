#pragma once

#include <memory>
#include <string>
#include <vector>

#include "device/context.h"

namespace pullback::device {

/// One kernel, which the driver has compiled from PTX.
class Module {
 public:
  /// The driver's time grows with the square of a kernel's size unless it compiles the functions `apart`.
  Module(const Context& context, const std::string& ptx, const char* entry, bool apart);
  Module(const Module&) = delete;
  Module& operator=(const Module&) = delete;
  /// Waits for its launches.
  ~Module();

  Handle function() const { return function_; }

 private:
  const Context& context_;
  Handle handle_ = nullptr;
  Handle function_ = nullptr;
};

/// A launch of a kernel whose only parameter is an array of words.
struct KernelCall {
  std::shared_ptr<const Module> module;
  unsigned blocks = 1;
  unsigned threads = 1;  ///< In each block.
  std::vector<uint64_t> words;

  bool operator==(const KernelCall&) const = default;
};

}  // namespace pullback::device
