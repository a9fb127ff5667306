// The derivatives of the factors divide by the gaps between values. At a tie they do not exist, and near one rounding
// ruins the cancellation by which `U f(S) V'` has derivatives all the same. But if an outlet is smooth in the matrix,
// so are its derivatives. We take them at a few matrices whose values are spread apart, and extrapolate. That is a
// weighted sum of ordinary code, so it serves every mode and order.
//
// How far to spread depends on the function: `log` needs steps that are small beside the values, and `exp` steps that
// are not small beside 1. So a *search* tries shorter and shorter steps, in *rounds*. Each decomposes matrices on a
// line through the tie, and an outlet takes the first step at which a polynomial through them gives its value to
// rounding.
//
// An outlet that takes none is not smooth across the tie: a factor that is stored, say. It is differentiated
// *directly*, as all are where no values are close, and refuses the orders for which the gap is too narrow.
//
// An outlet may be smooth only while its other inputs stay as they are, like the norm of `F v` for an eigenvector `v`
// of `F'F`. Spreading moves the matrix without them, which is right to first order alone. So it refuses the rest.
#include "compiler/autodiff/ties.h"

#include <algorithm>
#include <limits>

#include "compiler/autodiff/perturbation.h"

namespace pullback::compiler {
namespace {

using namespace library;
using Kind = Decomposition::Kind;

// Distances are in steps.
struct Precision {
  double first_step;         // As a part of the largest value, or of 1 if that is more.
  double near;               // A gap below this needs a step.
  std::vector<double> line;  // Where the search samples. Not symmetric, or any odd function would pass.
  double tolerance;          // Of the search, in units of noise.
  int samples;               // Of the derivatives.
  double spacing;            // Between those.
};

Precision precision_for(std::span<const Found> found) {
  if (std::ranges::all_of(found, [](const Found& each) { return each.type == Type::F32; }))
    return {4e-4, 0.25, {-1.9, -0.8, 1.1, 2.3}, 1e-11, 4, 1};
  return {3e-3, 0.5, {-2.9, -1.9, -0.8, 1.1, 2.3, 3.2}, 3e-14, 8, 1.5};
}

constexpr int kMostRounds = 24;
constexpr int kHalvingsPerRound = 3;
// After so many rounds, the steps for a tiny matrix drop to its own size.
constexpr int kRoundsAboveSize = 5;
// As a part of the values that it would set apart.
constexpr double kShortestStep = 1e-9;
// Values this many steps from a moving one move too, so that none overtakes another.
constexpr double kReach = 32;
// A kink also passes once it has faded into the noise. Evidence against that must exceed the tolerance by this factor.
constexpr double kClearly = 1e4;
// How much faster than the step an outlet's noise may grow, as that of a tiny matrix's square does.
constexpr double kMostNoiseGrowth = 1e6;
// Enough to show a tie's split, and too little to change how long a step may be.
constexpr double kNudge = 1e-2;
// The line's direction. It splits every tie, and turns the bases by angles that are nothing special.
constexpr double kDirection[3][3] = {{0.9, 0.43, 0.17}, {0.21, 0.25, 0.47}, {0.37, -0.13, -0.55}};

// By which values at `points` give the polynomial through them at zero.
std::vector<double> weights_at_zero(std::span<const double> points) {
  std::vector<double> weights(points.size(), 1);
  for (size_t i = 0; i < points.size(); ++i) {
    for (size_t j = 0; j < points.size(); ++j) weights[i] *= i == j ? 1 : points[j] / (points[j] - points[i]);
  }
  return weights;
}

// Zero if `index` is outside.
Number look_up(std::span<const double> table, Number index) {
  Number entry = index.with(index.emitter->number(Type::F64, 0));
  for (size_t i = 0; i < table.size(); ++i) entry = select(equal(index, static_cast<double>(i)), table[i], entry);
  return entry;
}

Number any_of(const Numbers& conditions) {
  Number any = conditions.front();
  for (const Number condition : conditions) any = any | condition;
  return any;
}

Number magnitude(const Found& found, int i, int j) {
  return largest_magnitude({found.factors.values[i], found.factors.values[j]});
}

Number gap(const Found& found, int i, int j) { return gap_between(found.kind, found.factors.values, i, j); }

// The values that a diagonal matrix decomposes into.
Numbers sorted_values(Kind kind, Numbers values) {
  const auto n = static_cast<int>(values.size());
  Number is_inverted = values.front() < 0;
  for (int k = 1; k < n; ++k) is_inverted = apply(Op::Xor, is_inverted, values[k] < 0);
  if (kind != Kind::Eigen) std::ranges::transform(values, values.begin(), [](Number value) { return abs(value); });
  for (const auto& [i, j] : pairs(n)) values[j] = min(std::exchange(values[i], max(values[i], values[j])), values[j]);
  if (kind != Kind::Eigen && n == 3) values[2] = select(is_inverted, -values[2], values[2]);
  return values;
}

// One decomposition in one round, which counts from 1. In round 0 nothing moves.
class Round {
 public:
  Round(const Found& found, const Precision& precision, Number number)
      : found_(found), size_(largest_magnitude(found.factors.values)) {
    const Number exponent = 1023 - kHalvingsPerRound * (number.as(Type::I64) - 1);
    const Number bits = apply(Op::Shl, exponent, exponent.like(std::numeric_limits<double>::digits - 1));
    const Number part =
        bits.with(bits.emitter->emit(Type::F64, {.op = Op::Bitcast, .operands = {bits.value}})) * precision.first_step;
    const Number scale = max(size_, 1);
    const Number own_scale = min(scale, size_ * (1 << (kHalvingsPerRound * kRoundsAboveSize)));
    step_ = part * select((kRoundsAboveSize < number) & (0 < size_), own_scale, scale);
    Numbers near;
    for (const auto& [i, j] : pairs(n()))
      near.push_back((gap(found, i, j) < step_ * precision.near) & (magnitude(found, i, j) * kShortestStep < step_));
    is_near_ = (0 < number) & any_of(near);
  }

  Number step() const { return step_; }
  Number is_near() const { return is_near_; }
  // How many times larger than the matrix the step is.
  Number overshoot() const { return select(is_near_ & (0 < size_), step_ / size_, 0); }

  // So many steps along the line.
  StandIn on_line(Number steps, bool needs_vectors) const {
    const auto& [u, values, v] = found_.factors;
    const Number distance = select(is_near_, steps * step_, 0);
    const Matrix moved = Matrix::of(n(), [&](int i, int j) {
      if (i != j && !needs_vectors) return distance.like(0);
      const double direction = found_.kind == Kind::Eigen && j < i ? kDirection[j][i] : kDirection[i][j];
      const Number shift = select(i == j ? moves(i) : are_joined(i, j), distance * direction, 0);
      return i == j ? found_.factors.values[i] + shift : shift;
    });
    Factors factors{u, {}, v};
    if (needs_vectors) {
      const Factors local = found_.kind == Kind::Eigen ? eigen_factors(moved) : singular_factors(moved);
      factors = {multiply(u, local.u), local.values, multiply(v, local.v)};
    } else {
      for (int k = 0; k < n(); ++k) factors.values.push_back(moved(k, k));
      factors.values = sorted_values(found_.kind, factors.values);
    }
    std::vector<Sample> results;
    for (const Number result : results_of(found_.kind, factors)) results.push_back({result, result.like(1)});
    const int first = n() * n();
    for (int k = 0; k < (found_.kind == Kind::Polar ? first : n()); ++k)
      results[first + k].noise = (found_.kind == Kind::Polar ? size_ : abs(values[k])) + abs(distance);
    return {shift_to(moved), results};
  }

  // With derivatives, after the values that are close have been spread by so many steps.
  StandIn when_spread(Number steps) const {
    Factors factors = found_.factors;
    const Number distance = steps * step_;
    const Number middle = n() == 3 ? select(are_joined(1, 2), distance, 0) : distance.like(0);
    factors.values[1] = factors.values[1] + middle;
    factors.values[0] = factors.values[0] + select(moves(0), middle + distance, 0);
    std::vector<Sample> results;
    for (const Number result : perturbed_results(found_.kind, factors, found_.change)) results.push_back({result});
    return {shift_to(Matrix::diagonal(factors.values)), results};
  }

 private:
  int n() const { return found_.change.n; }
  // Where the matrix moves, it also loses the rounding by which its factors miss it.
  Matrix shift_to(const Matrix& in_bases) const {
    const Matrix moved = multiply(multiply(found_.factors.u, in_bases, Op::Scale), found_.factors.v.transposed());
    return Matrix::of(n(), [&](int i, int j) { return select(is_near_, moved(i, j) - found_.matrix(i, j), 0); });
  }
  Number are_joined(int i, int j) const { return is_near_ & (gap(found_, i, j) < step_ * kReach); }
  Number moves(int k) const { return are_joined(k, (k + 1) % n()) | are_joined(k, (k + n() - 1) % n()); }

  const Found& found_;
  Number size_;
  Number step_;
  Number is_near_;
};

// How well the samples of one round fit an outlet. The first is at the matrix itself.
class Fit {
 public:
  explicit Fit(Number zero) : centre_(zero), centre_noise_(zero), misfit_(zero), swing_(zero), noise_(zero) {}

  void add(Sample sample, Number is_first, Number weight) const {
    centre_.set(select(is_first, sample.value, centre_.get()));
    centre_noise_.set(select(is_first, sample.noise, centre_noise_.get()));
    const Number deviation = sample.value - centre_.get();
    misfit_.set(misfit_.get() + weight * deviation);
    swing_.set(max(swing_.get(), abs(deviation)));
    noise_.set(select(is_first, 0, max(noise_.get(), sample.noise)));
  }

  Number is_within(double tolerance) const {
    const Number bound = noise_.get() * tolerance;
    return (abs(misfit_.get()) <= bound) & (bound < std::numeric_limits<double>::infinity());
  }
  Number swings_beyond(double tolerance) const { return noise_.get() * tolerance < swing_.get(); }
  Number is_drowned(Number overshoot) const {
    return (1 < overshoot) & (centre_noise_.get() * overshoot * kMostNoiseGrowth < noise_.get());
  }

 private:
  Local centre_;
  Local centre_noise_;
  Local misfit_;
  Local swing_;
  Local noise_;
};

class Differentiator {
 public:
  Differentiator(Emitter& emitter, const Slice& slice, std::span<const Found> found)
      : emitter_(emitter),
        slice_(slice),
        found_(found),
        precision_(precision_for(found)),
        count_(slice.outlets().size()) {}

  Numbers run() const {
    const Numbers taken = search();
    Numbers sums = extrapolate(taken);
    for (size_t mark = 0; mark < found_.size(); ++mark) add_refusals(mark, taken, sums);
    if (slice_.has_other_inputs()) refuse_second_order(find_fragile(taken), sums);
    return sums;
  }

 private:
  Number constant(Type type, double value) const { return {&emitter_, emitter_.number(type, value)}; }

  std::vector<Round> rounds(Number number) const {
    std::vector<Round> each;
    each.reserve(found_.size());
    for (const Found& found : found_) each.emplace_back(found, precision_, number);
    return each;
  }

  template <class Test>
  bool has_outlet(size_t mark, const Test& test) const {
    for (size_t outlet = 0; outlet < count_; ++outlet) {
      if (test(slice_.roles(mark, outlet))) return true;
    }
    return false;
  }

  bool has_vectors(size_t outlet) const {
    for (size_t mark = 0; mark < found_.size(); ++mark) {
      if (slice_.roles(mark, outlet).has_vectors()) return true;
    }
    return false;
  }

  // A part of one factor that tells two tied values apart is not worth a search. If it has only values, it gets the
  // first round, which is cheap for those: they may cancel, as in a value over itself, clamped.
  Number is_hopeless(size_t outlet) const {
    Number hopeless = constant(Type::Bool, 0);
    for (size_t mark = 0; mark < found_.size(); ++mark) {
      const Found& found = found_[mark];
      const Roles roles = slice_.roles(mark, outlet);
      for (const auto& [i, j] : pairs(found.change.n)) {
        if (roles.has(i) == roles.has(j) || (roles.left && roles.right)) continue;
        hopeless = hopeless | (gap(found, i, j) <= magnitude(found, i, j) * (precision_.first_step * precision_.near));
      }
    }
    return hopeless;
  }

  std::vector<Fit> fit_on_line(const std::vector<Round>& round, double nudge = 0) const {
    std::vector<Fit> fits;
    while (fits.size() < count_) fits.emplace_back(constant(Type::F64, 0));
    repeat(constant(Type::I32, static_cast<double>(precision_.line.size() + 1)), [&](Number index) {
      std::vector<StandIn> stand_ins;
      for (size_t mark = 0; mark < found_.size(); ++mark) {
        const bool needs_vectors = has_outlet(mark, [](Roles roles) { return roles.has_vectors(); });
        stand_ins.push_back(round[mark].on_line(look_up(precision_.line, index - 1), needs_vectors));
      }
      const std::vector<Sample> samples = slice_.evaluate(emitter_, stand_ins, nudge);
      const Number weight = look_up(weights_at_zero(precision_.line), index - 1);
      for (size_t outlet = 0; outlet < count_; ++outlet) fits[outlet].add(samples[outlet], equal(index, 0), weight);
    });
    return fits;
  }

  // The round whose step each outlet takes, or 0.
  Numbers search() const {
    struct Quest {
      Local taken;
      Local is_open;
      Local was_far_off;
    };
    std::vector<Quest> quests;
    while (quests.size() < count_)
      quests.push_back({Local(constant(Type::I32, 0)),
                        Local(has_vectors(quests.size()) ? !is_hopeless(quests.size()) : constant(Type::Bool, 1)),
                        Local(constant(Type::Bool, 1))});
    const auto is_needed = [&](Number number) {
      Numbers near;
      Numbers open;
      for (const Round& round : rounds(number)) near.push_back(round.is_near());
      for (const Quest& quest : quests) open.push_back(quest.is_open.get());
      return any_of(near) & any_of(open);
    };
    repeat_while(select(is_needed(constant(Type::I32, 1)), constant(Type::I32, kMostRounds), 0), [&](Number index) {
      const Number number = index + 1;
      const std::vector<Round> round = rounds(number);
      Numbers overshoots;
      for (const Round& each : round) overshoots.push_back(each.overshoot());
      const Number overshoot = largest_magnitude(overshoots);
      const std::vector<Fit> fits = fit_on_line(round);
      const double clear = precision_.tolerance * kClearly;
      for (size_t outlet = 0; outlet < count_; ++outlet) {
        const auto& [taken, is_open, was_far_off] = quests[outlet];
        const Fit& fit = fits[outlet];
        const Number passes = is_open.get() & fit.is_within(precision_.tolerance) &
                              (was_far_off.get() | fit.swings_beyond(clear)) & !fit.is_drowned(overshoot);
        taken.set(select(passes, number, taken.get()));
        is_open.set(is_open.get() & !passes & !is_hopeless(outlet));
        was_far_off.set(!fit.is_within(clear));
      }
      return is_needed(number + 1);
    });
    Numbers taken;
    for (const Quest& quest : quests) taken.push_back(quest.taken.get());
    return taken;
  }

  // Whether each outlet stops being smooth over its step when the other inputs change.
  Numbers find_fragile(const Numbers& taken) const {
    std::vector<Local> fragile;
    while (fragile.size() < count_) fragile.emplace_back(constant(Type::Bool, 0));
    repeat(largest_magnitude(taken), [&](Number index) {
      const std::vector<Fit> fits = fit_on_line(rounds(index + 1), kNudge);
      for (size_t outlet = 0; outlet < count_; ++outlet) {
        const Number is_rough = !fits[outlet].is_within(precision_.tolerance * kClearly);
        fragile[outlet].set(select(equal(taken[outlet], index + 1), is_rough, fragile[outlet].get()));
      }
    });
    Numbers each;
    for (const Local& local : fragile) each.push_back(local.get());
    return each;
  }

  void refuse_second_order(const Numbers& fragile, Numbers& sums) const {
    Numbers changes;
    for (const Found& found : found_) std::ranges::copy(found.change.entries, std::back_inserter(changes));
    const Number refusal = rough(select(any_of(fragile), mixture(changes), 0), constant(Type::F64, 1));
    for (size_t k = 0; k < count_; ++k) sums[k] = sums[k] + select(fragile[k], refusal, 0) * unlikely_weight(k);
  }

  Numbers extrapolate(const Numbers& taken) const {
    std::vector<double> distances;
    while (std::ssize(distances) < precision_.samples)
      distances.push_back(precision_.spacing * static_cast<double>(distances.size() + 1));
    std::vector<Local> sums;
    while (sums.size() < count_) sums.emplace_back(constant(Type::F64, 0));
    repeat(largest_magnitude(taken) + 1, [&](Number number) {
      Numbers takes;
      for (const Number each : taken) takes.push_back(equal(each, number));
      const std::vector<Round> round = rounds(number);
      const Number is_direct = equal(number, 0);
      repeat(select(any_of(takes), select(is_direct, 1, number.like(precision_.samples)), 0), [&](Number index) {
        std::vector<StandIn> stand_ins;
        stand_ins.reserve(round.size());
        for (const Round& each : round) stand_ins.push_back(each.when_spread(look_up(distances, index)));
        const std::vector<Sample> samples = slice_.evaluate(emitter_, stand_ins);
        const Number weight = select(is_direct, 1, look_up(weights_at_zero(distances), index));
        for (size_t outlet = 0; outlet < count_; ++outlet)
          sums[outlet].set(sums[outlet].get() + select(takes[outlet], samples[outlet].value * weight, 0));
      });
    });
    Numbers totals;
    for (const Local& sum : sums) totals.push_back(sum.get());
    return totals;
  }

  // Whether the derivatives of this `order` cannot be trusted, for an outlet that took the `step`, or none.
  static Number is_lost(const Found& found, Roles roles, int order, Number step, Number is_direct) {
    Number lost = is_direct.like(0);
    for (const auto& [i, j] : pairs(found.change.n)) {
      // First derivatives divide by a gap only in the two vectors that it lies between.
      const int divisions = roles.has_vectors() && (roles.has(i) || roles.has(j)) ? order : order - 1;
      if (divisions == 0) continue;
      const Number narrowest = magnitude(found, i, j) * narrowest_gap(divisions, Type::F64, found.type);
      // What tells the two apart may be put together again later, and then cancels in the outlet's own type.
      Number if_direct = narrowest;
      const double own = narrowest_gap(divisions, found.type, found.type);
      if (roles.has(i) != roles.has(j)) {
        if_direct = own * (found.values_leave && roles.has_vectors() ? largest_magnitude(found.factors.values)
                                                                     : magnitude(found, i, j));
      } else if (roles.has(i) && !roles.has_vectors() && divisions == 1) {
        if_direct = own * magnitude(found, i, j);
      }
      lost = lost | (gap(found, i, j) <= select(is_direct, if_direct, narrowest - step));
    }
    return lost;
  }

  // The directions in which a tie splits.
  static Number splitting(const Found& found) {
    const Number widest =
        largest_magnitude(found.factors.values) * narrowest_gap(kHighestOrder, found.type, found.type);
    Numbers entries;
    for (const auto& [i, j] : pairs(found.change.n)) {
      for (const Number entry : {found.change(i, j), found.change(j, i)})
        entries.push_back(select(gap(found, i, j) <= widest, entry, 0));
    }
    return mixture(entries);
  }

  void add_refusals(size_t mark, const Numbers& taken, Numbers& sums) const {
    const Found& found = found_[mark];
    emitter_.set_position(found.position);
    std::vector<size_t> outlets;
    for (size_t outlet = 0; outlet < count_; ++outlet) {
      if (slice_.roles(mark, outlet).indices != 0) outlets.push_back(outlet);
    }
    if (outlets.empty()) return;
    Numbers steps;
    for (const size_t outlet : outlets) steps.push_back(Round(found, precision_, taken[outlet]).step());
    const Number split = splitting(found);
    Numbers refusals(outlets.size(), rough(mixture(found.change.entries), constant(Type::F64, kHighestOrder)));
    for (int order = kHighestOrder; order > 0; --order) {
      Numbers lost;
      for (size_t k = 0; k < outlets.size(); ++k) {
        const Roles roles = slice_.roles(mark, outlets[k]);
        lost.push_back(is_lost(found, roles, order, steps[k], equal(taken[outlets[k]], 0)));
      }
      const Number refusal = rough(select(any_of(lost), split, 0), constant(Type::F64, order - 1));
      for (size_t k = 0; k < outlets.size(); ++k) refusals[k] = select(lost[k], refusal, refusals[k]);
      if (order > 1 || !found.values_leave) continue;
      // The adjoint of `U` in `U log(S) U'` is zero at rest, and yet its ratio to the gap is not.
      const Number always = constant(Type::F64, -std::numeric_limits<double>::infinity());
      refusals.front() = refusals.front() + rough(split, select(any_of(lost), always, kHighestOrder));
    }
    for (size_t k = 0; k < outlets.size(); ++k) sums[outlets[k]] = sums[outlets[k]] + refusals[k] * unlikely_weight(k);
  }

  Emitter& emitter_;
  const Slice& slice_;
  std::span<const Found> found_;
  Precision precision_;
  size_t count_;
};

}  // namespace

Numbers differentiate_across_ties(Emitter& emitter, const Slice& slice, std::span<const Found> found) {
  emitter.set_position(found.front().position);
  return Differentiator(emitter, slice, found).run();
}

}  // namespace pullback::compiler
