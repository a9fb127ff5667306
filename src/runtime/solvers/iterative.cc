#include "runtime/solvers/iterative.h"

#include <algorithm>
#include <cmath>

#include "core/fail.h"
#include "runtime/solvers/general_solve.h"
#include "runtime/solvers/seclusion.h"

namespace pullback::runtime {
namespace {

// The solves for derivatives have a relative tolerance, since an adjoint may be of any size. It is at most this.
constexpr double kLoosestTolerance = 1e-5;

// They also start from zero, where the solve itself may have had a good guess.
int64_t iterations_for_derivative(int64_t allowed, int64_t unknowns) {
  return std::min(2 * std::min(allowed, int64_t{1} << 40) + 5000, 50 * unknowns + 200);
}

Krylov::Map map_of(Rehearsal& rehearsal, void (Rehearsal::*method)(const SharedField&, const SharedField&)) {
  return [&rehearsal, method](const SharedField& in, const SharedField& out) { (rehearsal.*method)(in, out); };
}

// The user's function, for a solver to call many times. Outside all modes it may do anything at all.
class Function {
 public:
  Function(Solvers& solvers, const Site& site, const Workspace& workspace, const std::function<void()>& function)
      : solvers_(&solvers), repeatable_(solvers.session.recording() == Recording::Replayed) {
    Session& session = solvers.session;
    if (session.tracks() || session.recording() != Recording::None) {
      routine_ = std::make_shared<const Routine>(session, site, workspace.operand, workspace.result, function);
      if (routine_->holds_values())
        session.observers().tell(&Observer::on_decision, "gives a solve's operator a number or a NumPy array");
      return;
    }
    direct_ = [&workspace, &function](const SharedField& operand, const SharedField& result) {
      result->space().fill(result->whole());
      const Loan in(*workspace.operand, *operand);
      const Loan out(*workspace.result, *result);
      function();
    };
  }

  const Routine* routine() const { return routine_.get(); }
  std::vector<Operation::Cells> reads() const { return routine_ ? routine_->reads() : std::vector<Operation::Cells>(); }

  // What one solve needs.
  struct Run {
    Run(const Function& function, const Field& model, const IterativeOptions& options)
        : backstage(function.solvers_->session.device(), function.repeatable_),
          krylov(function.solvers_->formulas, backstage, model),
          weights(options.precondition ? krylov.zeros() : nullptr) {
      if (function.routine_) rehearsal.emplace(*function.routine_, backstage, function.solvers_->specialisations);
      evaluate = rehearsal ? map_of(*rehearsal, &Rehearsal::evaluate) : function.direct_;
      if (weights) options.precondition(backstage, weights);
    }

    Backstage backstage;
    Krylov krylov;
    SharedField weights;
    std::optional<Rehearsal> rehearsal;
    Krylov::Map evaluate;
  };

 private:
  Solvers* solvers_;
  bool repeatable_;
  std::shared_ptr<const Routine> routine_;
  Krylov::Map direct_;
};

// The inverse of a function's Jacobian, as an `Operation::linear`.
struct Inverse {
  Function function;
  Site site;
  IterativeOptions options;  // With a relative tolerance.
  bool is_linear;

  void operator()(Field& source, Field& target, bool transposed) const {
    Function::Run run(function, source, options);
    Krylov& krylov = run.krylov;
    const SharedField b = krylov.vector_of(source);
    const SharedField x = krylov.vector_of(target);
    const double size = krylov.norm(b);
    // Zeros give zeros, and what is not finite spreads.
    if (size == 0 || !std::isfinite(size)) {
      for (int component = 0; component < target.layout().components(); ++component)
        target.space().fill(target.region(Box::whole(target.layout()), component),
                            Scalar::of_float(target.type(), size - size));
      return;
    }

    // A linear operator may skip zeros, of which a solution has many.
    if (is_linear) run.rehearsal->linearise_at(krylov.noise());
    const Krylov::Map plain = is_linear ? run.evaluate : map_of(*run.rehearsal, &Rehearsal::multiply);
    const Krylov::Map flipped = map_of(*run.rehearsal, &Rehearsal::multiply_transposed);
    const int64_t iterations = iterations_for_derivative(options.max_iterations, source.layout().elements());
    const GeneralSystem system{.matrix = transposed ? flipped : plain,
                               .transpose = transposed ? plain : flipped,
                               .if_symmetric = options.method == Method::ConjugateGradients ? plain : nullptr,
                               .weights = run.weights,
                               .tolerance = std::clamp(options.tolerance, krylov.epsilon(), kLoosestTolerance),
                               .max_iterations = iterations};
    if (solve_general(krylov, system, b, x)) return;
    fail<GradientError>(
        "{}: the solve for its derivative does not converge in {} iterations, so the {} is singular or nearly so. Give "
        "every unknown an equation, fix whatever is free to drift, as by holding one pressure at zero, or use "
        "ti.f64.\n{}",
        site.name, iterations, is_linear ? "operator" : "Jacobian of the residual", site.position.to_string());
  }
};

// A launch would count as the first read of `x`, whose `.grad` should be by the solution.
void start_from(Solvers& solvers, const Site& site, const Workspace& workspace, const View& x) {
  const SharedField field = solvers.session.shown(*x.field, x.plane).shared_from_this();
  const auto copy = [solvers = &solvers, target = workspace.solution,
                     source = View(field, Plane::Primal, x.component)] {
    Backstage backstage(solvers->session.device(), /*repeatable=*/false);
    solvers->formulas.run(backstage, {{target, source}}, [](Formula& f) {
      const auto [to, from] = f.arrays<2>();
      f.for_each([&](const Formula::Index& i) { to.store(i, from[i]); });
    });
  };
  solvers.session.run({.name = site.name,
                       .outputs = {workspace.solution},
                       .forward = copy,
                       .position = site.position,
                       .constants = {{field, Box::whole(field->layout())}}});
}

// `evaluate` is as in `Equation`.
void deliver(Solvers& solvers, const Site& site, const Workspace& workspace, const std::function<void()>& evaluate,
             const Inverse& inverse, const View& x) {
  const Routine& routine = *inverse.function.routine();
  Equation equation{evaluate, /*has_load=*/inverse.is_linear, inverse, routine.reads()};
  equation.constants.push_back({workspace.operand, Box::whole(workspace.operand->layout())});
  deliver_solution(solvers, site, workspace, equation, x);
  // Until now, what it left in its scratch fields has lacked the derivative that comes through the solution.
  if (evaluate && !routine.scratch().empty()) evaluate();
}

}  // namespace

Outcome solve_linear(Solvers& solvers, const Site& site, const Workspace& workspace,
                     const std::function<void()>& function, const View& b, const View& guess, const View& x,
                     const IterativeOptions& options) {
  Session& session = solvers.session;
  const Function matrix(solvers, site, workspace, function);
  solvers.formulas.assign(site, workspace.load, b);
  start_from(solvers, site, workspace, guess);

  struct Found {
    Outcome outcome;
    double size = 0;  // Of the right-hand side.
  };
  const auto found = std::make_shared<Found>();
  Operation operation{
      .name = site.name, .outputs = {workspace.solution}, .position = site.position, .constants = matrix.reads()};
  for (const SharedField& field : {workspace.load, workspace.solution})
    operation.constants.push_back({field, Box::whole(field->layout())});
  operation.forward = [matrix, site, options, found, load = workspace.load, solution = workspace.solution] {
    Function::Run run(matrix, *solution, options);
    const SharedField right = run.krylov.vector_of(*load);
    const SharedField unknown = run.krylov.vector_of(*solution);
    found->size = run.krylov.norm(right);
    if (options.is_relative && found->size == 0) run.krylov.clear(unknown);
    const double tolerance = options.tolerance * (options.is_relative ? found->size : 1);
    const Outcome outcome = run.krylov.solve(
        {options.method, run.evaluate, tolerance, options.max_iterations, run.weights}, right, unknown);
    // A replay has no caller to tell.
    if (found->outcome.converged && !outcome.converged) {
      fail<GradientError>(
          "{}: on other values it did not converge, but left a residual of {:.3g}; allow more iterations.\n{}",
          site.name, outcome.residual, site.position.to_string());
    }
    found->outcome = outcome;
  };
  // A function that is called directly makes launches of its own, so it cannot be inside an operation.
  if (matrix.routine() != nullptr) {
    session.run(std::move(operation));
  } else {
    operation.forward();
  }

  const Outcome outcome = found->outcome;
  if (!outcome.converged) {
    const char* kind = options.method == Method::BiCgStab ? "regular" : "symmetric and positive definite";
    report_failure(session, site,
                   fmt::format("it did not converge, but left a residual of {:.3g} after {} iterations",
                               outcome.residual, outcome.iterations),
                   fmt::format("allow more iterations, loosen the tolerance, or check that the matrix is {}", kind));
  }
  const bool matrix_is_varied = session.tracks() && matrix.routine()->is_varied(session.cuts());
  if (matrix_is_varied || solvers.is_varied(b)) {
    Inverse inverse{matrix, site, options, /*is_linear=*/true};
    if (!options.is_relative) inverse.options.tolerance /= std::max(found->size, 1.0);
    deliver(solvers, site, workspace, matrix_is_varied ? function : nullptr, inverse, x);
  } else {
    solvers.formulas.assign(site, x, workspace.solution);
  }
  return outcome;
}

Outcome solve_root(Solvers& solvers, const Site& site, const Workspace& workspace,
                   const std::function<void()>& function, const View& x, const std::function<void()>& solver,
                   const IterativeOptions& options) {
  Session& session = solvers.session;
  session.observers().tell(&Observer::on_decision, "calls " + site.name);
  std::vector<Change> changes;
  if (solver && session.tracks()) changes = run_secluded(session, solver);
  if (solver && !session.tracks()) solver();
  const Function residual(solvers, site, workspace, function);
  // The function will fill its scratch fields again, with their derivatives.
  const std::vector<SharedField> scratch =
      session.tracks() ? residual.routine()->scratch() : std::vector<SharedField>();
  for (const Change& change : changes) {
    if (std::ranges::count(scratch, change.field) == 0) publish(session, site, change);
  }
  start_from(solvers, site, workspace, x);

  Function::Run run(residual, *workspace.solution, options);
  const SharedField root = run.krylov.vector_of(*workspace.solution);
  const SharedField value = run.krylov.zeros();
  run.evaluate(root, value);
  Outcome outcome{.residual = run.krylov.norm(value)};
  const double excess = outcome.residual - options.tolerance;
  outcome.converged =
      excess <= 0 || (std::isfinite(excess) && excess <= run.krylov.rounding(run.evaluate, root, value));
  if (!outcome.converged) {
    report_failure(session, site,
                   fmt::format("the solver did not converge, but left a residual of {:.3g} where tol is {:.3g}",
                               outcome.residual, options.tolerance),
                   "let it iterate further, or raise tol");
  }
  if (!session.tracks()) return outcome;
  if (residual.routine()->is_varied(session.cuts()) || !scratch.empty()) {
    deliver(solvers, site, workspace, function, {residual, site, options, /*is_linear=*/false}, x);
  } else {
    solvers.formulas.assign(site, x, workspace.solution);
  }
  return outcome;
}

}  // namespace pullback::runtime
