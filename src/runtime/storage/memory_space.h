// The memory half of the seam between the runtime and a device. Above it nothing looks behind an address.
#pragma once

#include <algorithm>
#include <memory>

#include "compiler/ir/bulk.h"
#include "runtime/storage/region.h"

namespace pullback::runtime {

using compiler::BulkOp;

/// A share in some memory of a device.
struct Block {
  std::shared_ptr<std::byte> memory;
  size_t size = 0;
  bool is_borrowed = false;

  std::byte* data() const { return memory.get(); }
};

/// Where the counterparts of a region's elements are.
struct Counterpart {
  static Counterpart packed(std::byte* start) { return {start, true}; }
  /// In another array with the same layout.
  static Counterpart alike(const Region& region) { return {region.start, false, region.is_borrowed}; }

  std::byte* start = nullptr;
  bool is_packed = false;  ///< One after another, in the order of the region's runs.
  bool is_borrowed = false;
};

/// The memory of one device. All that is asked of it, and all launches there, take effect in the order of the calls,
/// though maybe later. Only the calls that give something to the host wait, and may throw what a launch has raised.
class MemorySpace {
 public:
  enum class Contents : uint8_t {
    Zeros,
    Unset,
    Sparse,  ///< Unset, and little of it will be touched.
  };

  virtual ~MemorySpace() = default;

  /// Throws `OutOfMemory`.
  virtual Block allocate(size_t bytes, Contents contents) = 0;
  virtual void apply(BulkOp op, const Region& region, Counterpart other, Scalar value) noexcept = 0;
  /// Whether any bit differs from the counterpart's, or from zero if that has no address.
  virtual bool differs(const Region& region, Counterpart other) = 0;
  /// Between consecutive elements and the host's memory.
  virtual void download(const Region& source, std::byte* target) = 0;
  virtual void upload(const Region& target, const std::byte* source) = 0;

  void fill(const Region& region, Scalar value = {}) noexcept { apply(BulkOp::Fill, region, {}, value); }
  void apply(BulkOp op, const Region& region, Counterpart other) noexcept { apply(op, region, other, {}); }
  /// These two are for the locals of a launch, whose cost on the host shows in that of the launch.
  void copy(std::byte* target, std::byte* source, size_t bytes) noexcept {
    if (is_host) return void(std::copy_n(source, bytes, target));
    apply(BulkOp::Save, scalars(source, bytes), Counterpart::packed(target));
  }
  void clear(std::byte* target, size_t bytes) noexcept {
    if (is_host) return void(std::fill_n(target, bytes, std::byte{}));
    fill(scalars(target, bytes));
  }

  /// Whether the host can use its addresses.
  const bool is_host;

 protected:
  explicit MemorySpace(bool on_host) : is_host(on_host) {}

 private:
  static Region scalars(std::byte* start, size_t bytes) {
    return {start, Type::U64, static_cast<int64_t>(bytes / sizeof(Scalar))};
  }
};

}  // namespace pullback::runtime
