#include "compiler/backends/llvm/math_real.h"

#include <llvm/IR/Module.h>

#include <array>
#include <vector>

namespace pullback::compiler::llvm_backend::math {
namespace {

// The slowest of our series gains two bits a term.
constexpr int kSeriesLength = 32;
using Coefficients = std::array<double, kSeriesLength>;

// Of each degree, the polynomial with leading coefficient 1 that stays closest to zero between `low` and `high`.
std::vector<Coefficients> chebyshev_polynomials(double low, double high) {
  const double middle = (low + high) / 2;
  const double radius = (high - low) / 2;
  std::vector<Coefficients> all = {{1}, {-middle, 1}};
  all.resize(kSeriesLength);
  for (int degree = 2; degree < kSeriesLength; ++degree) {
    const double weight = radius * radius / (degree == 2 ? 2 : 4);
    for (int power = 0; power <= degree; ++power) {
      all[degree][power] = (power == 0 ? 0 : all[degree - 1][power - 1]) - middle * all[degree - 1][power] -
                           weight * all[degree - 2][power];
    }
  }
  return all;
}

// Estrin's scheme, whose chains of dependent operations are short.
Real evaluate_in_pairs(Real x, std::vector<Real> terms) {
  while (terms.size() > 1) {
    std::vector<Real> pairs;
    for (size_t i = 0; i < terms.size(); i += 2) {
      pairs.push_back(i + 1 < terms.size() ? terms[i] + x * terms[i + 1] : terms[i]);
    }
    terms = std::move(pairs);
    if (terms.size() > 1) x = x * x;
  }
  return terms[0];
}

}  // namespace

Real polynomial(Real x, int terms, Term term) {
  Real sum = x.like(term(terms - 1));
  for (int power = terms - 2; power >= 0; --power) sum = sum * x + term(power);
  return sum;
}

// Chebyshev economization: each power too many is cancelled by a multiple of the Chebyshev polynomial of its degree.
Real economized(Real x, double low, double high, int terms, Term term) {
  const std::vector<Coefficients> chebyshev = chebyshev_polynomials(low, high);
  // Summed apart from the terms, which are then rounded only once.
  Coefficients changes{};
  for (int degree = kSeriesLength - 1; degree >= terms; --degree) {
    const double multiple = term(degree) + changes[degree];
    for (int power = 0; power < degree; ++power) changes[power] -= multiple * chebyshev[degree][power];
  }
  std::vector<Real> rest;
  for (int power = 1; power < terms; ++power) rest.push_back(x.like(term(power) + changes[power]));
  // The largest term comes last, to keep the rounding error small.
  return x * evaluate_in_pairs(x, std::move(rest)) + (term(0) + changes[0]);
}

Real amended_if(llvm::Value* unusual, Real usual, llvm::function_ref<Real()> amended) {
  LaneBuilder& builder = *usual.builder;
  llvm::AllocaInst* result = builder.slot_holding(usual.value);
  builder.branch(
      unusual->getType()->isVectorTy() ? builder.any(builder.from_flags(unusual)) : unusual,
      [&] { builder.CreateStore(amended().value, result); }, {}, Odds::Rare);
  return usual.with(builder.read(result));
}

llvm::Value* constant_table(LaneBuilder& builder, llvm::StringRef name,
                            llvm::function_ref<llvm::Constant*()> contents) {
  llvm::Module& module = *builder.function()->getParent();
  if (llvm::GlobalVariable* table = module.getNamedGlobal(name)) return table;
  llvm::Constant* entries = contents();
  return new llvm::GlobalVariable(module, entries->getType(), /*isConstant=*/true, llvm::GlobalValue::InternalLinkage,
                                  entries, name);
}

}  // namespace pullback::compiler::llvm_backend::math
