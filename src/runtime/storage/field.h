#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "compiler/ir/ir.h"
#include "core/memory.h"
#include "runtime/storage/box.h"

namespace pullback::runtime {

using compiler::Plane;
using compiler::Scalar;
using compiler::Type;

/// A dense array of scalars, vectors or matrices that kernels read and write, with an optional gradient. All zero at
/// first. The host changes it through `Runtime`, which keeps the tape informed.
class Field {
 public:
  Field(std::string name, Type type, compiler::Layout layout);
  /// A field over someone else's memory, which `memory` keeps alive. If `exclusive`, only kernels change that memory
  /// while a tape needs it, so the tape need not copy what they read.
  Field(std::string name, Type type, compiler::Layout layout, std::shared_ptr<std::byte> memory,
        bool exclusive = false);

  /// How kernels declare it.
  const compiler::Buffer& buffer() const { return buffer_; }
  const std::string& name() const { return buffer_.name; }
  Type type() const { return buffer_.type; }
  const compiler::Layout& layout() const { return buffer_.layout; }
  bool has_gradient() const { return buffer_.has_gradient; }
  bool is_external() const { return is_external_; }
  size_t plane_bytes() const { return layout().elements() * size_of(type()); }

  void rename(std::string name) { buffer_.name = std::move(name); }
  /// Kernels that were built before do not see it.
  void add_gradient();
  /// Puts the gradient in someone else's memory, which is laid out like the field.
  void borrow_gradient(std::shared_ptr<std::byte> memory);
  void clear_gradient();
  /// Lets go of someone else's memory, and keeps a copy of these cells only.
  void detach(std::span<const Box> boxes);
  /// Throws unless the field can have `plane`. A field with a gradient gets its dual or shadow here, on first use.
  void require_plane(Plane plane);

  /// The cell for indices as users write them. Throws `OutOfRange` if it is outside the field, or, if `strict`, if any
  /// index is outside its axis.
  int64_t locate(std::span<const int64_t> indices, bool strict) const;
  /// Says which of the zero-based indices is out of range, in the user's terms.
  std::string describe_bad_index(std::span<const int64_t> indices) const;

  /// For borrowed memory this is empty, unless something stands in for it.
  Memory& memory(Plane plane) { return planes_[static_cast<int>(plane)]; }
  std::byte* data(Plane plane) const {
    std::byte* own = planes_[static_cast<int>(plane)].data();
    return own != nullptr ? own : borrowed_[static_cast<int>(plane)].get();
  }
  std::byte* address(Plane plane, int64_t cell, int component) const {
    return data(plane) + (component * layout().plane() + cell) * size_of(type());
  }

  /// To and from a dense array of the field's type, with its axes in order and then the components, unless only one
  /// `component` is asked for.
  void copy_out(Plane plane, std::byte* target, int component = -1) const;
  void copy_in(Plane plane, const std::byte* source, int component = -1);

  /// Something that needs the field's present values later.
  class Dependant {
   public:
    virtual void save(Field& field) = 0;

   protected:
    ~Dependant() = default;
  };
  void add_dependant(std::weak_ptr<Dependant> dependant);
  /// Must come before any change to the values.
  void prepare_to_change() {
    if (!dependants_.empty()) release_dependants();
  }

  /// What may be in the gradient plane besides zeros.
  struct GradientState {
    BoxSet computed;         ///< What a backward pass left.
    std::vector<Box> seeds;  ///< What the user has written since.
    std::string doubt;       ///< A warning, if the seeds may take in computed cells that nothing wrote.

    void add_seed(const Box& box);
  };
  GradientState gradient_state;
  /// An array is an argument of kernels. As in Taichi and PyTorch, only its owner clears its gradient.
  bool is_array = false;

 private:
  void allocate(Plane plane);
  void release_dependants();

  compiler::Buffer buffer_;
  Memory planes_[compiler::kPlanes];
  std::shared_ptr<std::byte> borrowed_[compiler::kPlanes];
  bool is_external_ = false;
  std::vector<std::weak_ptr<Dependant>> dependants_;
};

/// Calls `visit(address, bytes)` for each contiguous stretch of `box`, always in the same order. `component` is
/// negative for all of them.
template <class Visit>
void for_each_stretch(const Field& field, Plane plane, const Box& box, int component, const Visit& visit) {
  box.for_each_run(field.layout(), [&](int64_t cell, int64_t count) {
    const int end = component < 0 ? field.layout().components() : component + 1;
    for (int each = component < 0 ? 0 : component; each < end; ++each)
      visit(field.address(plane, cell, each), count * size_of(field.type()));
  });
}

bool is_zero(const std::byte* start, size_t bytes);
void fill_with_zeros(const Field& field, Plane plane, const Box& box, int component = -1);

/// Calls `visit` with a zero of the C++ type that has the size and arithmetic of `type`.
template <class Visit>
void with_element_type(Type type, const Visit& visit) {
  if (type == Type::F32) return visit(float{});
  if (type == Type::F64) return visit(double{});
  switch (size_of(type)) {
    case 1: return visit(uint8_t{});
    case 2: return visit(uint16_t{});
    case 4: return visit(uint32_t{});
    default: return visit(uint64_t{});
  }
}

/// Adds `count` elements of `source` to `target`, and zeroes them.
void drain_into(Type type, std::byte* source, std::byte* target, int64_t count);

}  // namespace pullback::runtime
