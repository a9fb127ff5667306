#pragma once

#include <memory>
#include <span>

#include "runtime/launch/device.h"
#include "runtime/programs/kernel_code.h"

namespace pullback::runtime {

using SharedField = std::shared_ptr<Field>;

/// Runs code on a device behind the back of all modes, and prints nothing.
class Backstage final : public Launcher {
 public:
  /// If `repeatable`, each run gives the same bits.
  Backstage(Device& device, bool repeatable) : device_(device), repeatable_(repeatable) {}

  void run(Runnable& runnable, const Launch& launch) override;
  /// A launch of `code` that lacks only its range. Its locals are zeros, and last until the next call.
  Launch begin(const KernelCode& code, std::span<Field* const> fields, std::span<const Scalar> parameters);

  Device& device() const { return device_; }
  MemorySpace& space() const { return *device_.space(); }

 private:
  Device& device_;
  bool repeatable_;
  Block locals_;
};

/// A field that no session knows, on the memory that `owner` has now.
SharedField alias_of(Field& owner, compiler::Layout layout);
void copy_cells(Field& target, Field& source, const Box& box);
/// All their memory, whatever their layouts.
void copy_memory(Field& target, Field& source);

/// While it lives, a field has the memory of another.
class Loan {
 public:
  Loan(Field& borrower, Field& lender);
  Loan(const Loan&) = delete;
  Loan& operator=(const Loan&) = delete;
  ~Loan() { borrower_.memory() = std::move(own_); }

 private:
  Field& borrower_;
  Block own_;
};

compiler::Layout flat_layout(int64_t length, int components = 1);

}  // namespace pullback::runtime
