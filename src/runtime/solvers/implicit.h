// Derivatives of a solution, by the implicit function theorem.
//
// The solution x of F(x, p) = 0 is found behind the modes' backs, and enters as a constant. Then the modes see one step
// of the chord method, x -= M F(x, p), in which M is the inverse of dF/dx at the solution and is a constant too. The
// step's value is taken as zero, but it gives x its first derivative by p, and each further step makes one more order
// exact. F is ordinary launches, so the only rule that a mode needs is for M: one solve with dF/dx, or its transpose.
//
// A later step's residual nearly cancels, which a singular matrix could not solve for. So each step starts again from
// the solution, with the sum of the residuals so far.
#pragma once

#include <functional>

#include "runtime/solvers/solvers.h"

namespace pullback::runtime {

/// The fields that solves work in, which all have one type and layout. Solves may take turns with them.
class Workspace {
 public:
  Workspace(Solvers& solvers, Type type, const compiler::Layout& layout);
  /// Of one axis, and leased.
  Workspace(Solvers& solvers, Type type, int64_t length);

  SharedField solution;  ///< The only one without a gradient.
  SharedField load;      ///< The right-hand side.
  SharedField operand;   ///< The user's function takes this...
  SharedField result;    ///< ...and writes this.
  SharedField total;     ///< Of the residuals.
  SharedField step;

 private:
  template <class Make>
  void make_fields(const Make& make);

  std::vector<std::shared_ptr<const Lease>> leases_;
};

/// F(x) = f(x) - load, where `evaluate` has the modes compute `result` = f(`operand`).
struct Equation {
  /// Empty if f depends on nothing else with a derivative, and F is linear.
  std::function<void()> evaluate;
  bool has_load = true;
  /// As `Operation::linear`, for M, and what that reads.
  std::function<void(Field& source, Field& target, bool transposed)> inverse;
  std::vector<Operation::Cells> constants;
};

/// Stores the workspace's solution in `x`, with its derivatives for all open modes.
void deliver_solution(Solvers& solvers, const Site& site, const Workspace& workspace, const Equation& equation,
                      const View& x);

/// Throws `GradientError` if the solve is being differentiated, and otherwise warns, once for each site.
void report_failure(Session& session, const Site& site, const std::string& what, const std::string& cure);

}  // namespace pullback::runtime
