#pragma once

#include <map>

#include "runtime/session/session.h"

namespace pullback::runtime {

/// The kernels that move values and derivatives to and from the contents of ports, which are dense arrays. Being
/// ordinary launches, they can be differentiated to any order. Each is compiled once for all shapes.
class PortKernels {
 public:
  using Pointer = std::shared_ptr<Field>;

  explicit PortKernels(Session& session) : session_(session) {}

  void unpack(const Pointer& contents, const Pointer& field, const Box& box);
  void pack(const Pointer& field, const Box& box, const Pointer& contents);
  void copy(const Pointer& source, Plane from, const Pointer& target, Plane to);
  /// Adds the sum of their products to `total`, which has no axes.
  void add_dot(const Pointer& a, const Pointer& b, const Pointer& total);

 private:
  enum class Job : uint8_t { Unpack, Pack, Copy, Dot };
  struct Kind {
    Job job;
    Plane from = Plane::Primal;
    Plane to = Plane::Primal;
  };

  /// The first field is an array of the contents of a port. `box` is of the second.
  void launch(Kind kind, std::vector<Pointer> fields, const Box& box);
  static std::vector<int> nesting(Kind kind, std::span<const Pointer> fields, size_t which);
  static compiler::Kernel build(Kind kind, std::span<const Pointer> fields);

  Session& session_;
  std::map<std::vector<int>, std::shared_ptr<KernelCode>> codes_;
};

}  // namespace pullback::runtime
