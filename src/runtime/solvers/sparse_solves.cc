#include "runtime/solvers/sparse_solves.h"

#include "core/fail.h"
#include "runtime/solvers/iterative.h"

namespace pullback::runtime {
namespace {

using Verdict = Factorization::Verdict;

void require_square(const Site& site, const Sparsity& sparsity) {
  if (sparsity.height != sparsity.width)
    fail("{}: the matrix is {} x {} but must be square", site.name, sparsity.height, sparsity.width);
}

void report(Session& session, const Site& site, Verdict verdict, Factoring kind, Type type) {
  switch (verdict) {
    case Verdict::Regular: return;
    case Verdict::NotFinite:
      return report_failure(session, site, "the matrix holds a NaN or an infinity", "find where it was made");
    case Verdict::NotPositive:
      return report_failure(session, site, "the matrix is not positive definite", "use LDLT or LU in place of LLT");
    case Verdict::NeedsPivots:
      return report_failure(session, site, "the factorization is unstable", "use LU, or scale the equations alike");
    case Verdict::Singular:
      return report_failure(
          session, site, fmt::format("the matrix is singular to the precision of {}", name_of(type)),
          fmt::format("give every unknown an equation and fix whatever is free to drift{}{}",
                      type == Type::F32 ? ", or use ti.f64" : "", kind == Factoring::Lu ? "" : "; LU can also pivot"));
  }
}

// Solves with the values that a field holds at the time. A tape keeps those but no factors, which may be many times as
// large: a backward pass works them out again, unless the solver still has them.
struct Inverse {
  std::weak_ptr<Factorization> known;
  Factoring kind;
  std::shared_ptr<Pattern> pattern;
  SharedField values;

  void operator()(Field& source, Field& target, bool transposed) const {
    if (!source.space().differs(source.whole(), {})) return target.space().fill(target.whole());
    std::shared_ptr<Factorization> factors = known.lock();
    if (!factors) factors = std::make_shared<Factorization>(kind);
    factors->factorize(pattern, values->numbers(), values->type());
    std::vector<double> vector = source.numbers();
    factors->solve(vector, transposed);
    const Type type = target.type();
    std::vector<std::byte> image(target.bytes());
    for (size_t i = 0; i < vector.size(); ++i) Scalar::of_float(type, vector[i]).write(type, &image[i * size_of(type)]);
    target.space().upload(target.whole(), image.data());
  }
};

}  // namespace

void DirectSolver::analyse(const Site& site, const SparseMatrix& matrix) {
  require_square(site, matrix.sparsity());
  matrix_.reset();
  verdict_ = Verdict::Regular;
  factors_->analyse(matrix.pattern());
}

void DirectSolver::factorize(const Site& site, const SparseMatrix& matrix) {
  analyse(site, matrix);
  solvers_.session.observers().tell(&Observer::on_decision, "factorizes a sparse matrix");
  verdict_ = factors_->factorize(matrix.pattern(), matrix.values()->numbers(), matrix.type());
  matrix_ = matrix;
}

void DirectSolver::solve(const Site& site, const View& b, const View& x) {
  if (!matrix_) fail("{}: there are no factors yet; call compute(), or factorize(), first", site.name);
  const SparseMatrix& matrix = *matrix_;
  const Factoring kind = factors_->kind();
  report(solvers_.session, site, verdict_, kind, matrix.type());

  const Workspace workspace(solvers_, matrix.type(), matrix.sparsity().height);
  const Inverse inverse{factors_, kind, matrix.pattern(), matrix.values()};
  const Operation::Cells values{matrix.values(), Box::whole(matrix.values()->layout())};
  solvers_.formulas.assign(site, workspace.load, b);
  solvers_.session.run(
      {.name = site.name,
       .outputs = {workspace.solution},
       .forward = [inverse, load = workspace.load, solution = workspace.solution] { inverse(*load, *solution, false); },
       .position = site.position,
       .constants = {values, {workspace.load, Box::whole(workspace.load->layout())}}});

  Equation equation{.inverse = inverse, .constants = {values}};
  if (matrix.is_varied()) {
    equation.evaluate = [&] {
      kind == Factoring::Lu ? matrix.multiply(site, workspace.operand, workspace.result)
                            : matrix.add_mirrored_product(site, workspace.operand, workspace.result);
    };
  }
  if (equation.evaluate || solvers_.is_varied(b)) return deliver_solution(solvers_, site, workspace, equation, x);
  solvers_.formulas.assign(site, x, workspace.solution);
}

Outcome solve_by_conjugate_gradients(Solvers& solvers, const Site& site, const SparseMatrix& matrix, const View& b,
                                     const View& guess, const View& x, double tolerance, int64_t max_iterations) {
  require_square(site, matrix.sparsity());
  const Workspace workspace(solvers, matrix.type(), matrix.sparsity().height);
  return solve_linear(solvers, site, workspace, [&] { matrix.multiply(site, workspace.operand, workspace.result); }, b,
                      guess, x,
                      {.tolerance = tolerance,
                       .is_relative = true,
                       .max_iterations = max_iterations,
                       .precondition = matrix.inverse_diagonal()});
}

}  // namespace pullback::runtime
