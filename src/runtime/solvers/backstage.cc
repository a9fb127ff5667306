#include "runtime/solvers/backstage.h"

#include <array>
#include <utility>

#include "core/parallel.h"

namespace pullback::runtime {
namespace {

// In the units of `Cost` times iterations. A solver's other steps are too short for threads, so one that has them must
// also repay moving the vectors between their caches.
constexpr double kLeastWorkToShare = 4e6;

}  // namespace

void Backstage::run(Runnable& runnable, const Launch& launch) {
  Launch quiet = launch;
  quiet.muted = true;
  quiet.deterministic = quiet.deterministic || repeatable_;
  const double work = runnable.cost().operations * static_cast<double>(launch.range.iterations());
  const ThreadCountScope threads(work < kLeastWorkToShare ? 1 : threads_here());
  device_.run(runnable, quiet);
}

Launch Backstage::begin(const KernelCode& code, std::span<Field* const> fields, std::span<const Scalar> parameters) {
  const size_t bytes = code.local_bytes();
  if (locals_.size < 2 * bytes) locals_ = space().allocate(2 * bytes, MemorySpace::Contents::Unset);
  if (bytes != 0) space().clear(locals_.data(), 2 * bytes);
  return {.fields = fields,
          .parameters = parameters,
          .locals = locals_.data(),
          .local_derivatives = locals_.data() + bytes};
}

SharedField alias_of(Field& owner, compiler::Layout layout) {
  // The owner keeps the space alive, and the alias does not outlive it.
  const std::shared_ptr<MemorySpace> space(std::shared_ptr<void>(), &owner.space());
  auto alias = std::make_shared<Field>(owner.name(), owner.type(), std::move(layout), space, nullptr,
                                       /*exclusive=*/!owner.buffer().is_borrowed);
  alias->memory() = owner.memory();
  return alias;
}

void copy_cells(Field& target, Field& source, const Box& box) {
  target.space().apply(BulkOp::Save, source.region(box), Counterpart::alike(target.region(box)));
}

void copy_memory(Field& target, Field& source) {
  target.space().apply(BulkOp::Save, source.whole(), Counterpart::packed(target.data()));
}

Loan::Loan(Field& borrower, Field& lender) : borrower_(borrower), own_(borrower.memory()) {
  borrower.prepare_to_change();
  borrower.memory() = lender.memory();
}

compiler::Layout flat_layout(int64_t length, int components) {
  return {std::array{length}, std::array<int64_t, 1>{}, std::array{0}, components};
}

}  // namespace pullback::runtime
