#pragma once

#include <functional>
#include <unordered_map>

#include "device/graphs.h"

namespace pullback::device {

/// Work on the default stream, which is PyTorch's too unless its user has chosen another.
///
/// Short launches of kernels that keep coming back are held until there are enough for a graph. Whatever else is asked
/// sends those first, so the order never changes.
class Stream {
 public:
  explicit Stream(const Context& context) : context_(context), graphs_(context) {}
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream();

  void launch(KernelCall call, bool may_hold);
  /// Calls `meanwhile` about once a millisecond. That must not throw.
  void wait(const std::function<void()>& meanwhile);

  /// These two wait, and cannot be interrupted.
  void upload(Address target, const void* source, size_t bytes);
  void download(void* target, Address source, size_t bytes);
  void clear(Address target, size_t bytes);

  /// Later work here waits for what is on the `other` stream now, or the other way round.
  void follow(uintptr_t other) { order(other, /*ours_first=*/false); }
  void lead(uintptr_t other) { order(other, /*ours_first=*/true); }

 private:
  void send_held(const Context::Scope& cuda);
  void order(uintptr_t other, bool ours_first);

  const Context& context_;
  Graphs graphs_;
  std::vector<KernelCall> held_;
  std::unordered_map<const Module*, int> launch_counts_;
  Handle event_ = nullptr;
};

/// A word of the host's memory that running kernels can read.
class MappedWord {
 public:
  explicit MappedWord(const Context& context);
  MappedWord(const MappedWord&) = delete;
  MappedWord& operator=(const MappedWord&) = delete;
  ~MappedWord();

  void set(uint32_t value) const { *static_cast<volatile uint32_t*>(word_) = value; }
  Address address() const { return address_; }

 private:
  const Context& context_;
  void* word_ = nullptr;
  Address address_ = 0;
};

}  // namespace pullback::device
