#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "compiler/ir/ir.h"
#include "runtime/storage/memory_space.h"

namespace pullback::runtime {

using compiler::Plane;

class PageTable;

/// A dense array of scalars, vectors or matrices, on the host or a device. All zero at first.
///
/// Its gradient, dual and shadow are fields too, in the same space, so whatever can be done to a field can be done to
/// them. Front ends change a field through `Session`, which keeps the modes informed. All shares in a field
/// count together, even those that a binding makes, so a weak pointer tells whether it is alive.
class Field : public std::enable_shared_from_this<Field> {
 public:
  Field(std::string name, Type type, compiler::Layout layout, std::shared_ptr<MemorySpace> space);
  /// A field over someone else's memory. If `exclusive`, only kernels change that memory while a tape needs it, so the
  /// tape need not copy what they read.
  Field(std::string name, Type type, compiler::Layout layout, std::shared_ptr<MemorySpace> space,
        std::shared_ptr<std::byte> memory, bool exclusive = false);

  /// An *outline* of a field: it shares that field's `buffer` and has no memory.
  explicit Field(std::shared_ptr<compiler::Buffer> buffer) : buffer_(std::move(buffer)) {}
  std::shared_ptr<Field> outline() const { return std::make_shared<Field>(buffer_); }

  /// How kernels declare it.
  const compiler::Buffer& buffer() const { return *buffer_; }
  /// The same, for a message that may come after the field has gone.
  std::shared_ptr<const compiler::Buffer> share_buffer() const { return buffer_; }
  const std::string& name() const { return buffer_->name; }
  Type type() const { return buffer_->type; }
  Type type_on(Plane plane) const { return buffer_->type_on(plane); }
  const compiler::Layout& layout() const { return buffer_->layout; }
  bool has_gradient() const { return buffer_->has_gradient; }
  bool is_external() const { return is_external_; }
  size_t bytes() const { return layout().elements() * size_of(type()); }
  void rename(std::string name) { buffer_->name = std::move(name); }

  /// Kernels that were built before do not see it.
  void add_gradient();
  /// Puts the gradient in someone else's memory, which is laid out like the field.
  void borrow_gradient(std::shared_ptr<std::byte> memory);
  void clear_gradient();
  /// This field or one of its derivatives, or null.
  Field* find(Plane plane) { return plane == Plane::Primal ? this : derivatives_[static_cast<int>(plane) - 1].get(); }
  /// Throws unless the field can have `plane`. A field with a gradient gets its dual or shadow here, on first use.
  Field& require(Plane plane);
  /// Only if it has one.
  Field& gradient() const { return *derivatives_[0]; }
  /// Puts another field, or none, in the place of a derivative. Gives what was there.
  std::shared_ptr<Field> exchange(Plane plane, std::shared_ptr<Field> other) {
    return std::exchange(derivatives_[static_cast<int>(plane) - 1], std::move(other));
  }
  void drop_shadow() { exchange(Plane::Shadow, nullptr); }
  /// Zeros that can serve as one of its derivatives.
  std::shared_ptr<Field> make_alike(std::string name) const;

  /// Lets `resize` change its first axis, which must be the outermost of its only component. Fields that are made alike
  /// from now on change with it.
  void make_resizable();
  bool is_resizable() const { return family_ != nullptr; }
  /// All of them or, without the memory, none. New cells are zero.
  static void resize(std::span<Field* const> fields, int32_t extent);
  /// Does the same to memory that was laid out like the field when that was smaller.
  void fit(Block& block) const;
  /// While anyone holds this, the cells of a resizable field keep their meaning, and it only grows.
  std::shared_ptr<const void> pin() const { return family_ ? family_->pin : nullptr; }
  bool is_pinned() const { return family_ && family_->pin.use_count() > 1; }

  /// For a field that is the runtime's own state, such as a derivative that is differentiated again. Nobody looks at
  /// its gradient, which gets memory only when it is required.
  void make_internal(bool has_gradient);
  bool is_internal() const { return is_internal_; }

  /// The cell for indices as users write them. Throws `OutOfRange` if it is outside the field, or, if `strict`, if any
  /// index is outside its axis.
  int64_t locate(std::span<const int64_t> indices, bool strict) const;

  MemorySpace& space() const { return *space_; }
  const std::shared_ptr<MemorySpace>& share_space() const { return space_; }
  /// May be swapped with another of the same size and space.
  Block& memory() { return memory_; }
  std::byte* data() const { return memory_.data(); }
  Block allocate_alike(MemorySpace::Contents contents) const { return space_->allocate(bytes(), contents); }

  /// `component` is negative for all of them.
  Region region(const Box& box, int component = -1) const { return region_in(memory_, box, component); }
  /// The same elements of other memory that is laid out like the field.
  Region region_in(const Block& memory, const Box& box, int component = -1) const;
  Region run_at(int64_t element, int64_t count) const;
  /// All its memory, with the gaps between components.
  Region whole() const { return run_at(0, layout().elements()); }

  Scalar read(int64_t cell, int component) const;
  void write(int64_t cell, int component, Scalar value);
  /// To and from a dense array of the field's type on the host, with its axes in order and then the components, unless
  /// only one `component` is asked for.
  void copy_out(std::byte* target, int component = -1) const;
  void copy_in(const std::byte* source, int component = -1);
  /// Each element of `whole()`.
  std::vector<double> numbers() const;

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
    version_ = 0;
    if (!dependants_.empty()) release_dependants();
  }
  /// Stays the same until the next `prepare_to_change`, and no other field ever has it.
  uint64_t version();

  /// What may be in the gradient besides zeros.
  struct GradientState {
    BoxSet computed;         ///< What a backward pass left.
    std::vector<Box> seeds;  ///< What the user has written since.
    BoxSet read;             ///< What the host has read of the computed cells.
    /// Cells where seeds and computed gradients may be mixed, and the error if a tape would carry them back.
    BoxSet mixed;
    std::string mixed_by;

    bool is_inner = false;  ///< A tape has hidden its own gradient, and this one belongs to what runs inside it.

    void add_seed(const Box& box);
    /// These cells are seeds no longer.
    void use_seeds(const Box& box);
    /// Forgets all. Gives a box around the cells that may not be zero.
    std::optional<Box> clear();
  };
  GradientState gradient_state;
  /// The user has said that it has no gradient, so chains that end in it are meant to.
  bool stops_gradient = false;
  /// For the pool of a sparse field.
  std::shared_ptr<PageTable> pages;
  /// For a sparse field: launches a kernel that zeroes the gradients of its inactive cells, which a reverse adds to
  /// where they were read.
  std::function<void()> clear_inactive_gradients;
  /// It is a part of a `PageTable`. What it once had stays true, so it is never wound back.
  bool only_gains = false;

 private:
  struct Family {
    std::vector<std::weak_ptr<Field>> members;
    std::shared_ptr<const void> pin = std::make_shared<char>();
  };

  void add_derivative(Plane plane);
  void release_dependants();

  std::shared_ptr<compiler::Buffer> buffer_;
  std::shared_ptr<MemorySpace> space_;
  Block memory_;
  std::shared_ptr<Field> derivatives_[compiler::kPlanes - 1];
  std::shared_ptr<Family> family_;
  bool is_external_ = false;
  bool is_internal_ = false;
  uint64_t version_ = 0;  ///< Zero until it is asked for.
  std::vector<std::weak_ptr<Dependant>> dependants_;
};

/// Says which of the zero-based indices is out of range, in the user's terms.
std::string describe_bad_index(const compiler::Buffer& buffer, std::span<const int64_t> indices);

}  // namespace pullback::runtime
