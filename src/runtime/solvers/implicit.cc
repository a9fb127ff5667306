#include "runtime/solvers/implicit.h"

#include "core/fail.h"

namespace pullback::runtime {
namespace {

void subtract(Solvers& solvers, const Site& site, const SharedField& target, const SharedField& a,
              const SharedField& b) {
  solvers.formulas.launch(site, {{target, a, b}}, [](Formula& f) {
    const auto [difference, first, second] = f.arrays<3>();
    f.for_each([&](const Formula::Index& i) { difference.store(i, first[i] - second[i]); });
  });
}

// Leaves the sum in both.
void accumulate(Solvers& solvers, const Site& site, const SharedField& total, const SharedField& term) {
  solvers.formulas.launch(site, {{total, term}}, [](Formula& f) {
    const auto [first, second] = f.arrays<2>();
    f.for_each([&](const Formula::Index& i) {
      const Formula::Term sum = first[i] + second[i];
      first.store(i, sum);
      second.store(i, sum);
    });
  });
}

}  // namespace

template <class Make>
void Workspace::make_fields(const Make& make) {
  solution = make("the solution of a solve", false);
  solution->stops_gradient = true;
  load = make("the right-hand side of a solve", true);
  operand = make("the operand of a solve", true);
  result = make("the residual of a solve", true);
  total = make("the residuals of a solve", true);
  step = make("the step of a solve", true);
}

Workspace::Workspace(Solvers& solvers, Type type, const compiler::Layout& layout) {
  make_fields([&](const char* name, bool has_gradient) {
    SharedField field = solvers.session.make_field(name, type, layout);
    if (has_gradient) field->add_gradient();
    return field;
  });
}

Workspace::Workspace(Solvers& solvers, Type type, int64_t length) {
  make_fields([&](const char* name, bool has_gradient) {
    return leases_.emplace_back(solvers.lease(name, type, length, has_gradient))->field;
  });
}

void deliver_solution(Solvers& solvers, const Site& site, const Workspace& workspace, const Equation& equation,
                      const View& x) {
  Session& session = solvers.session;
  const std::vector<Scalar> zero(workspace.result->layout().components());
  solvers.formulas.assign(site, workspace.operand, workspace.solution);
  const Observers& observers = session.observers();
  if (equation.evaluate) session.fill(workspace.total, Plane::Primal, zero);
  for (int order = equation.evaluate ? session.depth() : 1; order > 0; --order) {
    if (equation.evaluate) observers.tell(&Observer::on_correction);
    session.fill(workspace.result, Plane::Primal, zero);
    if (equation.evaluate) equation.evaluate();
    if (equation.has_load) subtract(solvers, site, workspace.result, workspace.result, workspace.load);
    if (equation.evaluate) accumulate(solvers, site, workspace.total, workspace.result);
    session.run({.name = site.name,
                 .inputs = {workspace.result},
                 .outputs = {workspace.step},
                 .forward = [step = workspace.step] { step->space().fill(step->whole()); },
                 .position = site.position,
                 .linear = equation.inverse,
                 .constants = equation.constants});
    subtract(solvers, site, workspace.operand, workspace.solution, workspace.step);
    if (equation.evaluate) observers.tell(&Observer::on_corrected);
  }
  solvers.formulas.assign(site, x, workspace.operand);
}

void report_failure(Session& session, const Site& site, const std::string& what, const std::string& cure) {
  const std::string where = site.position.to_string();
  if (session.tracks())
    fail<GradientError>("{}: {}, so there is no solution to differentiate; {}.\n{}", site.name, what, cure, where);
  // A muted run repeats another, or is a trial on made-up values.
  if (session.repetition().muted) return;
  session.warnings().add(site.name + where, fmt::format("{}: {}; {}", site.name, what, cure));
}

}  // namespace pullback::runtime
