#include "runtime/solvers/sparse_matrix.h"

#include <limits>

#include "core/fail.h"

namespace pullback::runtime {
namespace {

using Array = Formula::Array;
using Term = Formula::Term;

Term row_of(const Array& pattern, Term entry) { return pattern[{{entry}, Pattern::kRows}]; }
Term column_of(const Array& pattern, Term entry) { return pattern[{{entry}, Pattern::kColumns}]; }
Term start_of(const Array& pattern, Term row) { return pattern[{{row}, Pattern::kStarts}]; }

void for_row(Formula& f, const Array& pattern, Term row, const std::function<void(Term)>& body) {
  f.loop(start_of(pattern, row), start_of(pattern, row + 1), body);
}

// The number of an entry that the pattern has, by bisection.
Term find_entry(Formula& f, const Array& pattern, Term row, Term column) {
  compiler::Builder& builder = f.builder();
  const compiler::Variable first = builder.declare(start_of(pattern, row).value);
  const compiler::Variable end = builder.declare(start_of(pattern, row + 1).value);
  builder.begin_while();
  const Term low{&builder, builder.get(first)};
  const Term high{&builder, builder.get(end)};
  f.when(high <= low + 1, [&] { builder.break_loop(); });
  const Term middle = low + (high - low).apply(compiler::Op::Shr, f.integer(1));
  const Term is_before = column < column_of(pattern, middle);
  builder.set(first, is_before.select(low, middle).value);
  builder.set(end, is_before.select(middle, high).value);
  builder.end_loop();
  return {&builder, builder.get(first)};
}

int32_t checked_length(const char* what, int64_t length) {
  if (length < 1 || length >= std::numeric_limits<int32_t>::max())
    fail("a sparse matrix cannot have {} {}; it must have from 1 to 2^31 - 2", length, what);
  return static_cast<int32_t>(length);
}

Sparsity sparsity_of(int64_t height, int64_t width, std::span<const int32_t> rows, std::span<const int32_t> columns) {
  return Sparsity::of_entries(checked_length("rows", height), checked_length("columns", width), rows, columns);
}

std::vector<int32_t> download(const Field& indices, int component, int64_t count) {
  std::vector<int32_t> numbers(count);
  if (count != 0) {
    indices.space().download(indices.run_at(component * indices.layout().plane(), count),
                             reinterpret_cast<std::byte*>(numbers.data()));
  }
  return numbers;
}

}  // namespace

SparseMatrix::SparseMatrix(Solvers& solvers, Type type, Sparsity sparsity, bool is_varied)
    : solvers_(&solvers),
      pattern_(solvers.intern(std::move(sparsity))),
      values_(solvers.lease("a sparse matrix", type, pattern_->sparsity.entries(), is_varied)) {
  const Scalar zero;
  solvers.session.fill(
      {.field = values(), .cell = kAllCells, .component = -1, .values = {&zero, 1}, .is_literal = true});
}

SparseMatrix::SparseMatrix(Solvers& solvers, Type type, int64_t height, int64_t width)
    : SparseMatrix(solvers, type, sparsity_of(height, width, {}, {}), /*is_varied=*/false) {}

SparseMatrix::SparseMatrix(Solvers& solvers, const Site& site, int64_t height, int64_t width,
                           const SharedField& indices, const SharedField& values, int64_t count)
    : SparseMatrix(solvers, values->type(),
                   sparsity_of(height, width, download(*indices, 0, count), download(*indices, 1, count)),
                   solvers.is_varied(values)) {
  solvers.session.observers().tell(&Observer::on_decision, "builds a sparse matrix");
  add_entries(site, {indices, Plane::Primal, 0}, {indices, Plane::Primal, 1}, values, count, 1);
}

void SparseMatrix::require_alike(const Site& site, const SparseMatrix& other, bool fits) const {
  if (!fits) {
    fail("{}: sparse matrices of {} x {} and {} x {} do not fit", site.name, sparsity().height, sparsity().width,
         other.sparsity().height, other.sparsity().width);
  }
  if (type() != other.type())
    fail("{}: the sparse matrices hold {} and {} but must agree", site.name, name_of(type()), name_of(other.type()));
}

void SparseMatrix::add_entries(const Site& site, const View& rows, const View& columns, const View& amounts,
                               int64_t count, double factor) const {
  solvers_->formulas.launch(site, {{values(), {pattern_}, rows, columns, amounts}, {factor}, count}, [](Formula& f) {
    const auto [sum, pattern, row, column, amount] = f.arrays<5>();
    f.for_count(
        [&](Term k) { sum.add(find_entry(f, pattern, row[k], column[k]), f.number(0, sum.type()) * amount[k]); });
  });
}

void SparseMatrix::add_matrix(const Site& site, const SparseMatrix& other, double factor) const {
  const int64_t count = other.sparsity().entries();
  if (other.pattern_ != pattern_) {
    return add_entries(site, other.indices(Pattern::kRows), other.indices(Pattern::kColumns), other.values(), count,
                       factor);
  }
  solvers_->formulas.launch(site, {{values(), other.values()}, {factor}, count}, [](Formula& f) {
    const auto [sum, amount] = f.arrays<2>();
    f.for_count([&](Term k) { sum.add(k, f.number(0, sum.type()) * amount[k]); });
  });
}

SparseMatrix SparseMatrix::plus(const Site& site, const SparseMatrix& other, double sign) const {
  require_alike(site, other,
                sparsity().height == other.sparsity().height && sparsity().width == other.sparsity().width);
  SparseMatrix sum(*solvers_, type(), sparsity().united_with(other.sparsity()), is_varied() || other.is_varied());
  sum.add_matrix(site, *this, 1);
  sum.add_matrix(site, other, sign);
  return sum;
}

SparseMatrix SparseMatrix::scaled(const Site& site, double factor, const NumberPointer& tracked) const {
  SparseMatrix product(*solvers_, type(), sparsity(), is_varied() || (tracked && solvers_->session.tracks()));
  solvers_->formulas.launch(site, {{product.values(), values()}, {factor}, sparsity().entries(), tracked},
                            [](Formula& f) {
                              const auto [to, from] = f.arrays<2>();
                              f.for_count([&](Term k) { to.store(k, f.number(0, to.type()) * from[k]); });
                            });
  return product;
}

SparseMatrix SparseMatrix::transposed(const Site& site) const {
  SparseMatrix flipped(*solvers_, type(), sparsity().transposed(), is_varied());
  flipped.add_entries(site, indices(Pattern::kColumns), indices(Pattern::kRows), values(), sparsity().entries(), 1);
  return flipped;
}

SparseMatrix SparseMatrix::times_entries(const Site& site, const SparseMatrix& other) const {
  require_alike(site, other,
                sparsity().height == other.sparsity().height && sparsity().width == other.sparsity().width);
  SparseMatrix product(*solvers_, type(), sparsity().shared_with(other.sparsity()), is_varied() || other.is_varied());
  const Formulas::Call call{
      {product.values(), {product.pattern_}, values(), {pattern_}, other.values(), {other.pattern_}},
      {},
      product.sparsity().entries()};
  solvers_->formulas.launch(site, call, [](Formula& f) {
    const auto [c, in_c, a, in_a, b, in_b] = f.arrays<6>();
    f.for_count([&](Term k) {
      const Term row = row_of(in_c, k);
      const Term column = column_of(in_c, k);
      const Term left = a[find_entry(f, in_a, row, column)];
      c.store(k, left * b[find_entry(f, in_b, row, column)]);
    });
  });
  return product;
}

SparseMatrix SparseMatrix::times(const Site& site, const SparseMatrix& other) const {
  require_alike(site, other, sparsity().width == other.sparsity().height);
  SparseMatrix product(*solvers_, type(), sparsity().times(other.sparsity()), is_varied() || other.is_varied());
  const Formulas::Call call{
      {product.values(), {product.pattern_}, values(), {pattern_}, other.values(), {other.pattern_}},
      {},
      sparsity().entries()};
  solvers_->formulas.launch(site, call, [](Formula& f) {
    const auto [c, in_c, a, in_a, b, in_b] = f.arrays<6>();
    f.for_count([&](Term k) {
      const Term row = row_of(in_a, k);
      const Term left = a[k];
      for_row(f, in_b, column_of(in_a, k),
              [&](Term j) { c.add(find_entry(f, in_c, row, column_of(in_b, j)), left * b[j]); });
    });
  });
  return product;
}

void SparseMatrix::set(const Site& site, int64_t row, int64_t column, double value, NumberPointer tracked) {
  Session& session = solvers_->session;
  const bool is_new = !sparsity().find(row, column);
  const bool varies = is_varied() || (tracked && session.tracks());
  // A constant that is written to a matrix from before a tape would count as its value on entry.
  if (is_new || varies || values_.use_count() > 1) {
    const std::array<int32_t, 2> place = {static_cast<int32_t>(row), static_cast<int32_t>(column)};
    const Sparsity entry =
        Sparsity::of_entries(sparsity().height, sparsity().width, std::span(place).first(1), std::span(place).last(1));
    SparseMatrix copy(*solvers_, type(), is_new ? sparsity().united_with(entry) : sparsity(), varies);
    copy.add_matrix(site, *this, 1);
    *this = std::move(copy);
  }
  const Scalar stored = Scalar::of_float(type(), value);
  session.write({.field = values(),
                 .cell = sparsity().find(row, column).value_or(0),
                 .values = {&stored, 1},
                 .number = std::move(tracked),
                 .position = &site.position});
}

void SparseMatrix::multiply(const Site& site, const View& x, const View& y) const {
  solvers_->formulas.launch(site, {{y, values(), {pattern_}, x}}, [](Formula& f) {
    const auto [out, a, pattern, in] = f.arrays<4>();
    f.for_count([&](Term row) {
      compiler::Builder& builder = f.builder();
      const compiler::Variable sum = builder.declare(f.integer(0).as(a.type()).value);
      for_row(f, pattern, row, [&](Term k) {
        builder.set(sum, (Term{&builder, builder.get(sum)} + a[k] * in[column_of(pattern, k)].as(a.type())).value);
      });
      out.store(row, {&builder, builder.get(sum)});
    });
  });
}

void SparseMatrix::add_mirrored_product(const Site& site, const View& x, const View& y) const {
  solvers_->formulas.launch(site, {{y, values(), {pattern_}, x}, {}, sparsity().entries()}, [](Formula& f) {
    const auto [out, a, pattern, in] = f.arrays<4>();
    f.for_count([&](Term k) {
      const Term row = row_of(pattern, k);
      const Term column = column_of(pattern, k);
      f.when(column <= row, [&] { out.add(row, a[k] * in[column]); });
      f.when(column < row, [&] { out.add(column, a[k] * in[row]); });
    });
  });
}

std::function<void(Backstage&, const SharedField&)> SparseMatrix::inverse_diagonal() const {
  return [solvers = solvers_, entries = values(), places = pattern_](Backstage& backstage, const SharedField& weights) {
    solvers->formulas.run(backstage, {{weights, entries, {places}}}, [](Formula& f) {
      const auto [out, a, pattern] = f.arrays<3>();
      f.for_count([&](Term row) {
        out.store(row, f.integer(1));
        for_row(f, pattern, row, [&](Term k) {
          f.when(column_of(pattern, k) == row, [&] {
            const Term entry = a[k];
            out.store(row, (entry == entry.like(0)).select(entry.like(1), entry.like(1) / entry));
          });
        });
      });
    });
  };
}

}  // namespace pullback::runtime
