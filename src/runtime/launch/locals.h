#pragma once

#include <array>

#include "compiler/ir/ir.h"
#include "runtime/storage/memory_space.h"

namespace pullback::runtime {

/// The host's way to single floats among the locals of a launch, or among their derivatives.
struct Locals {
  MemorySpace& space;
  const compiler::Signature& signature;
  std::byte* start;

  void set(int buffer, double value) const {
    space.fill(region(buffer), Scalar::of_float(signature.buffers[buffer].type, value));
  }
  /// Waits for the device.
  double get(int buffer) const {
    std::array<std::byte, sizeof(Scalar)> image{};
    const Region source = region(buffer);
    space.download(source, image.data());
    return Scalar::read(source.type, image.data()).as_double(source.type);
  }

 private:
  Region region(int buffer) const { return {start + buffer * sizeof(Scalar), signature.buffers[buffer].type, 1}; }
};

}  // namespace pullback::runtime
