#pragma once

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "compiler/autodiff/reverse.h"
#include "tape/launcher.h"

namespace pullback::tape {

/// What a tape needs to know about one task.
struct TapedForm {
  /// A write of a varied value to a float field without a gradient.
  struct Cut {
    int buffer;
    int32_t position;
  };

  compiler::Task task;  ///< What reverses are made from.
  Runnable* forward;    ///< The plain task, unless `own_forward` is needed.
  std::unique_ptr<Runnable> own_forward;
  std::unique_ptr<Runnable> widest_reverse;  ///< Never run: its loads are those that the tape must keep valid.
  /// Pairs of footprints of `forward`: an access, and a store that may follow it on the same element.
  std::vector<std::pair<int, int>> possible_overwrites;
  std::vector<Cut> cuts;
  std::vector<int> varied_writes;  ///< The buffers that receive a value that depends on some gradient's field.
  std::map<std::vector<compiler::StoreRule>, std::unique_ptr<Runnable>> reverses;
};

/// A kernel bound to its fields, with each form of each task made when it is first needed.
class Program {
 public:
  /// `kernel` comes from the builder. `fields` has the field of each buffer that is not a local, in order.
  Program(std::shared_ptr<compiler::Backend> backend, compiler::Kernel kernel,
          std::vector<std::shared_ptr<Field>> fields);
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;

  const compiler::Signature& signature() const { return kernel_.signature; }
  /// By buffer; null for a local.
  std::span<Field* const> fields() const { return fields_; }
  size_t task_count() const { return kernel_.tasks.size(); }
  /// The fields whose gradients the kernel itself writes.
  const std::vector<Field*>& seeded_fields() const { return seeded_fields_; }
  /// Where the kernel computes what it returns, if a gradient would be lost there.
  std::optional<int32_t> varied_result_position() const { return varied_result_position_; }

  Range range_of(size_t task, std::span<const Scalar> parameters, const Scalar* locals) const;
  Runnable& plain(size_t task);
  TapedForm& taped(size_t task);
  Runnable& reverse(size_t task, const std::vector<compiler::StoreRule>& rules);

  /// The lowered IR, for people.
  std::string to_string() const;

 private:
  std::unique_ptr<Runnable> finish(compiler::Task task);

  std::shared_ptr<compiler::Backend> backend_;
  compiler::Kernel kernel_;
  std::vector<std::shared_ptr<Field>> owned_fields_;
  std::vector<Field*> fields_;
  std::vector<Field*> seeded_fields_;
  std::optional<int32_t> varied_result_position_;
  std::vector<std::unique_ptr<Runnable>> plain_;
  std::vector<std::unique_ptr<TapedForm>> taped_;
};

}  // namespace pullback::tape
