#pragma once

#include <exception>

#include "runtime/programs/outer.h"
#include "runtime/session/cuts.h"
#include "runtime/session/derivatives.h"
#include "runtime/session/direct_mode.h"

namespace pullback::runtime {

/// What all that works with derivatives of derivatives shares.
struct Nesting {
  Nesting(Device& device, DirectMode& direct, Cuts& outermost)
      : workshop(device), derivatives(workshop, outermost), bottom(direct) {}

  /// `code` on `fields`, and on the derivatives that its further buffers stand for.
  std::shared_ptr<Program> bind(const FlatCode& flat, std::span<Field* const> fields, int duals);
  /// For all the open modes, as `Cuts::set`.
  void cut(const std::shared_ptr<Field>& field, const Box& box, int component, const Cut& cause);
  Cut find_cut(const Field& field, const Box& box, int component);

  Workshop workshop;
  Derivatives derivatives;
  DirectMode& bottom;
  std::vector<Cuts*> cuts;  ///< One for each open mode.
};

/// Hands the work of an inner derivative to a mode, as launches like any other.
class Lifter final : public Outer {
 public:
  /// `depth` chooses the pool of `Workshop`.
  Lifter(Nesting& nesting, Mode& target, int depth) : nesting_(nesting), target_(target), depth_(depth) {}

  void run(Runnable& runnable, const Launch& launch) override;
  std::shared_ptr<Field> borrow(const Field& like, const Box& box) override;
  using Mover::apply;
  void apply(BulkOp op, Field& field, const Box& box, Field* other, int component, double value) noexcept override;
  std::unique_ptr<KeptStore> make_kept_store() override;
  void operate(Operation operation) override;
  void without_gradient(const std::function<void()>& replay) override;
  void check() override;
  size_t copies() const override { return size_t{1} << nesting_.derivatives.forward_modes(); }

  Nesting& nesting() const { return nesting_; }
  /// A kernel of the runtime's own.
  void launch(const std::shared_ptr<KernelCode>& code, std::span<Field* const> fields,
              std::span<const Scalar> parameters);
  /// Has `record` hand over the tasks of `call`, which keep its shield.
  void pass_on(const KernelCall& call, const std::function<void()>& record);
  void begin_call(const CustomCall& call);
  void end_call(const CustomCall& call, bool succeeded);

 private:
  void hand_over(const KernelCall& call);
  void add_spills(const compiler::AnalysedTask& task, const FlatCode& flat, const Launch& launch,
                  std::vector<Field*>& fields, std::vector<Scalar>& parameters,
                  std::vector<std::shared_ptr<Field>>& stack);
  int count_slots(const FlatCode& flat, const Launch& launch, std::vector<Field*> fields,
                  std::span<const Scalar> parameters);

  Nesting& nesting_;
  Mode& target_;
  int depth_;
  Shield shield_ = Shield::None;
  bool cuts_ = false;
  bool in_call_ = false;
  std::exception_ptr failure_;
};

}  // namespace pullback::runtime
