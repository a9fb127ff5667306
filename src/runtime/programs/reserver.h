#pragma once

#include <map>
#include <memory>
#include <span>

#include "compiler/sparse/demands.h"
#include "runtime/launch/device.h"

namespace pullback::runtime {

class Program;

/// Gives slots to the pages that a kernel's tasks are about to need, as their surveys find them.
class Reserver : public std::enable_shared_from_this<Reserver> {
 public:
  using Purpose = compiler::Demands::Purpose;

  struct Call {
    Device& device;
    const Program& program;
    /// The lengths among them follow the pools.
    std::span<Scalar> parameters;
    Purpose purpose;
    bool may_collect;
  };

  Reserver(std::shared_ptr<compiler::Backend> backend, compiler::Demands demands)
      : backend_(std::move(backend)), demands_(std::move(demands)) {}

  void reserve(const Call& call, size_t task, std::byte* locals);

 private:
  /// By pager, sorted.
  using Missing = std::vector<std::vector<int64_t>>;
  struct Findings {
    Findings(int32_t room, const std::shared_ptr<MemorySpace>& space);

    Field count;
    Field list;
    Field filter;
  };

  Runnable* survey_of(size_t task, Purpose purpose, bool in_order);
  void settle(const Call& call, size_t task, std::byte* locals, Runnable& survey);
  /// Gives whether the survey had to make writes.
  bool run(const Call& call, const Launch& launch, Runnable& survey, Findings& findings) const;
  Missing sort_out(const Findings& findings, int64_t count) const;

  std::shared_ptr<compiler::Backend> backend_;
  const compiler::Demands demands_;
  std::map<std::tuple<size_t, Purpose, bool>, std::unique_ptr<Runnable>> surveys_;
  std::unique_ptr<Findings> clean_;
};

}  // namespace pullback::runtime
