#pragma once

#include <functional>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "runtime/programs/kernel_code.h"

namespace pullback::runtime {

/// A kernel's code bound to fields. One code can serve many programs.
class Program {
 public:
  /// `fields` has one for each buffer that is not a local, in order. They must be distinct and as the kernel declared.
  /// `settings` has a value for each of the signature's.
  Program(std::shared_ptr<KernelCode> code, std::vector<std::shared_ptr<Field>> fields,
          std::span<const Scalar> settings = {});

  /// For the runtime's own use, with a field for each buffer or null for a local. It cannot `bind`.
  static std::shared_ptr<Program> of_buffers(std::shared_ptr<KernelCode> code,
                                             std::vector<std::shared_ptr<Field>> fields);

  KernelCode& code() const { return *code_; }
  const compiler::Signature& signature() const { return code_->signature(); }
  /// By buffer; null for a local.
  std::span<Field* const> fields() const { return fields_; }
  const std::shared_ptr<Field>& field(int buffer) const { return owned_fields_[buffer]; }
  bool has_resizable_fields() const { return has_resizable_fields_; }

  /// A launch's parameters, from the `arguments` that the front end declared and the key to its random numbers. The
  /// settings, the lengths of the fields and the derived bounds are added.
  void bind(std::span<const Scalar> arguments, uint64_t random_key, std::vector<Scalar>& parameters) const;
  /// Brings those up to date, after the pools of sparse fields have been resized.
  void update_lengths(std::span<Scalar> parameters) const;
  /// The same on the outlines of its fields. It can be analysed but not launched.
  Program on_outlines(const std::function<std::shared_ptr<Field>(const Field&)>& outline_of) const;
  /// Gives each field that has a gradient its dual or its shadow.
  void require(Plane plane) const;

  /// As those of `KernelCode`, on the same fields.
  const std::shared_ptr<Program>& validating() { return derive(code_->validating()); }
  const std::shared_ptr<Program>& clearing() { return derive(code_->clearing()); }
  const std::shared_ptr<Program>& tangent() { return derive(code_->tangent()); }
  const std::shared_ptr<Program>& tracking(const std::vector<int>& which) { return derive(code_->tracking(which)); }
  const std::shared_ptr<Program>& with_only_cuts(const std::vector<bool>& cutting) {
    return derive(code_->with_only_cuts(cutting));
  }
  const std::shared_ptr<Program>& in_order(size_t task) { return derive(code_->in_order(task)); }

 private:
  Program() = default;
  const std::shared_ptr<Program>& derive(const std::shared_ptr<KernelCode>& code);

  std::shared_ptr<KernelCode> code_;
  std::vector<std::shared_ptr<Field>> owned_fields_;
  std::vector<Field*> fields_;
  std::vector<Scalar> parameters_;  ///< With the settings and the lengths of the fields filled in.
  bool has_resizable_fields_ = false;
  std::map<const KernelCode*, std::shared_ptr<Program>> derived_;
};

}  // namespace pullback::runtime
