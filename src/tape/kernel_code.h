#pragma once

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "compiler/autodiff/reverse.h"
#include "tape/runnable.h"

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

/// A lowered kernel, with each form of each task made when it is first needed.
class KernelCode {
 public:
  /// `kernel` comes from the builder. Unless `optimised`, each access keeps its own source line.
  KernelCode(std::shared_ptr<compiler::Backend> backend, compiler::Kernel kernel, bool optimised);
  KernelCode(const KernelCode&) = delete;
  KernelCode& operator=(const KernelCode&) = delete;

  const compiler::Kernel& kernel() const { return kernel_; }
  const compiler::Signature& signature() const { return kernel_.signature; }
  size_t task_count() const { return kernel_.tasks.size(); }
  /// The buffers whose gradients the kernel itself writes.
  const std::vector<int>& seeded_buffers() const { return seeded_buffers_; }
  /// Where the kernel computes what it returns, if a gradient would be lost there.
  std::optional<int32_t> varied_result_position() const { return varied_result_position_; }

  Range range_of(size_t task, std::span<const Scalar> parameters, const Scalar* locals) const;
  Runnable& plain(size_t task);
  Runnable& tangent(size_t task);
  TapedForm& taped(size_t task);
  Runnable& reverse(size_t task, const std::vector<compiler::StoreRule>& rules);

 private:
  struct Forms {
    std::unique_ptr<Runnable> plain;
    std::unique_ptr<Runnable> tangent;
    std::unique_ptr<TapedForm> taped;
  };

  std::unique_ptr<Runnable> finish(compiler::Task task);

  std::shared_ptr<compiler::Backend> backend_;
  compiler::Kernel kernel_;
  bool optimised_;
  std::vector<int> seeded_buffers_;
  std::optional<int32_t> varied_result_position_;
  std::vector<Forms> forms_;
};

}  // namespace pullback::tape
