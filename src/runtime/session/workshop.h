#pragma once

#include <deque>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "compiler/autodiff/copies.h"
#include "runtime/programs/program.h"
#include "runtime/storage/field_pool.h"

namespace pullback::runtime {

/// The fields and programs that derivatives of derivatives need, beside the user's own. All but compiled code is let
/// go of when the outermost mode ends.
class Workshop {
 public:
  /// Fields in place of a kernel's locals. They lie in `memory` just where a launch's locals would.
  struct LocalFields {
    Block memory;
    std::vector<std::shared_ptr<Field>> by_buffer;
    std::shared_ptr<KernelCode> code;
  };

  explicit Workshop(Device& device) : device_(device) {}

  Device& device() const { return device_; }
  void clear();

  /// For what the tape at that depth saves, or with a negative one for what all the open modes see. A tape may wind
  /// back any field that it has seen, so the two must not mix.
  FieldPool& pool(int depth);
  const LocalFields& locals_of(KernelCode& code);
  /// Lets the derivative of a field have derivatives itself.
  Field& make_state(Field& derivative);
  /// All the fields that it has made, or made state of.
  std::vector<std::shared_ptr<Field>> fields();

  /// The same for the same arguments, since a tape does less for a program that it knows. There is a field for each
  /// buffer, or null for a local.
  std::shared_ptr<Program> bind(const std::shared_ptr<KernelCode>& code, std::span<Field* const> fields);
  const std::shared_ptr<KernelCode>& compile(const compiler::BulkKernel& kernel);
  const std::shared_ptr<KernelCode>& compile(const compiler::NumberKernel& kernel);
  std::shared_ptr<Field> borrow(int depth, Type type, const compiler::Layout& layout, bool has_gradient);

 private:
  template <class Description>
  const std::shared_ptr<KernelCode>& compile(std::map<Description, std::shared_ptr<KernelCode>>& known,
                                             const Description& kernel);

  Device& device_;
  std::deque<FieldPool> pools_;
  std::map<const KernelCode*, LocalFields> locals_;
  std::vector<std::weak_ptr<Field>> state_;
  std::map<std::vector<const void*>, std::shared_ptr<Program>> programs_;
  std::vector<const void*> key_;
  std::map<compiler::BulkKernel, std::shared_ptr<KernelCode>> bulk_kernels_;
  std::map<compiler::NumberKernel, std::shared_ptr<KernelCode>> number_kernels_;
};

compiler::Part part_of(const Field& field, int component);
/// Those that both of the compiler's copying kernels begin with.
std::vector<Scalar> parameters_for(double value, const Box& box);

}  // namespace pullback::runtime
