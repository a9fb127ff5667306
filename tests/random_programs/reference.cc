#include "reference.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <utility>

namespace pullback::random_programs {
namespace {

// One operation of the run: a value, and its derivatives by up to two earlier ones.
struct Record {
  double value = 0;
  int from[2] = {-1, -1};
  double slope[2] = {0, 0};
  bool exact = true;  // Whether every implementation gets the same bits.
  bool used = false;  // Whether it certainly reaches memory.
};

struct Cell {
  int entry;
  int now;
  int version;                             // What the last store left, or `entry`.
  std::vector<std::pair<int, int>> reads;  // The version, and the record of the load.
};

enum class Flow : uint8_t { Next, Break, Continue, Return };

uint32_t scramble(uint32_t x) {
  x = (x ^ x >> 16) * 0x85EBCA6B;
  x = (x ^ x >> 13) * 0xC2B2AE35;
  return x ^ x >> 16;
}

bool draws_random(const Node& node) {
  return node.kind == Kind::Random || std::ranges::any_of(node.children, draws_random);
}

class Reference {
 public:
  Reference(const Program& program, uint32_t noise)
      : program_(program), margin_(program.single_precision ? 2e-4 : 1e-9), noise_(noise) {
    for (const FieldSpec& field : program.fields) {
      std::vector<Cell>& cells = cells_.emplace_back();
      for (const double value : field.initial) {
        const int entry = constant(value);
        cells.push_back({entry, entry, entry});
      }
    }
  }

  std::optional<Expectation> run() {
    for (const Action& action : program_.actions) act(action);
    Cell& loss = cells_[0][0];
    const int result = read(loss);
    records_[result].used = true;
    std::vector<double> adjoints(records_.size());
    adjoints[result] = 1;
    for (size_t i = records_.size(); i-- > 0;) {
      const Record& record = records_[i];
      expectation_.value_scale = std::max(expectation_.value_scale, std::abs(record.value));
      expectation_.gradient_scale = std::max(expectation_.gradient_scale, std::abs(adjoints[i]));
      fragile_ = fragile_ || !std::isfinite(record.value) || !std::isfinite(adjoints[i]);
      for (int k = 0; k < 2 && record.from[k] >= 0; ++k) {
        adjoints[record.from[k]] += adjoints[i] * record.slope[k];
        records_[record.from[k]].used |= record.used;
      }
    }
    if (fragile_ ||
        std::max(expectation_.value_scale, expectation_.gradient_scale) > (program_.single_precision ? 300 : 1e5)) {
      return std::nullopt;
    }
    for (const std::vector<Cell>& field : cells_) collect(field, adjoints);
    return std::move(expectation_);
  }

 private:
  // Each variable is the number of a record.
  struct Locals {
    std::array<int, kReals> reals;
    std::array<int, kWholes> wholes;
  };

  void collect(const std::vector<Cell>& field, const std::vector<double>& adjoints) {
    std::vector<double>& values = expectation_.values.emplace_back();
    std::vector<double>& on_entry = expectation_.entry_gradients.emplace_back();
    auto& retained = expectation_.retained_gradients.emplace_back();
    for (const Cell& cell : field) {
      values.push_back(value(cell.now));
      on_entry.push_back(adjoints[cell.entry]);
      std::vector<double>& answers = retained.emplace_back();
      bool certain = false;
      for (const auto& [version, load] : cell.reads) {
        if (!certain) answers.push_back(adjoints[version]);
        certain = certain || records_[load].used;
      }
      if (!certain) answers.push_back(0);
    }
  }

  double value(int record) const { return records_[record].value; }
  int64_t whole(int record) const { return static_cast<int64_t>(value(record)); }

  int note(double result, int a = -1, double by_a = 0, int b = -1, double by_b = 0) {
    const bool exact = (a < 0 || records_[a].exact) && (b < 0 || records_[b].exact);
    records_.push_back({result, {a, b}, {by_a, by_b}, exact});
    return static_cast<int>(records_.size()) - 1;
  }
  int constant(double number) { return note(number); }
  int copy(int record) { return note(value(record), record, 1); }
  int inexact(int record) {
    records_[record].exact = false;
    return record;
  }
  // Integers and truths are exact, and nothing is certain of what they came from.
  int discrete(int64_t result) {
    expectation_.path = (expectation_.path + static_cast<uint64_t>(result) + 1) * 0x9E3779B97F4A7C15;
    return constant(static_cast<int32_t>(result));
  }

  bool less(int a, int b) {
    const bool close = std::abs(value(a) - value(b)) < margin_ * std::max(1.0, std::abs(value(a)));
    fragile_ = fragile_ || (close && !(records_[a].exact && records_[b].exact));
    return value(discrete(value(a) < value(b) ? 1 : 0)) != 0;
  }

  // Off by up to a few units in the last place, but alike for equal numbers, so that ties stay ties.
  double misround(double number) const {
    if (noise_ == 0) return number;
    const auto bits = std::bit_cast<uint64_t>(number);
    const double unit = static_cast<int32_t>(scramble(static_cast<uint32_t>(bits ^ bits >> 32) + noise_)) * 0x1p-31;
    return number + number * unit * (program_.single_precision ? 0x1p-21 : 0x1p-50);
  }

  int apply_real(Op op, int a, int b) {
    const double x = value(a);
    const double y = value(b);
    int result = -1;
    switch (op) {
      case Op::Neg: return note(-x, a, -1);
      case Op::Abs: return note(std::abs(x), a, less(a, constant(0)) ? -1 : less(constant(0), a) ? 1 : 0);
      case Op::Min: return copy(less(a, b) ? a : b);
      case Op::Max: return copy(less(b, a) ? a : b);
      case Op::Lt: return constant(less(a, b) ? 1 : 0);
      case Op::Add: result = note(x + y, a, 1, b, 1); break;
      case Op::Sub: result = note(x - y, a, 1, b, -1); break;
      case Op::Mul: result = note(x * y, a, y, b, x); break;
      case Op::Div: result = note(x / y, a, 1 / y, b, -x / (y * y)); break;
      case Op::Exp: result = note(std::exp(x), a, std::exp(x)); break;
      case Op::Log: result = note(std::log(x), a, 1 / x); break;
      case Op::Sin: result = note(std::sin(x), a, std::cos(x)); break;
      case Op::Cos: result = note(std::cos(x), a, -std::sin(x)); break;
      case Op::Tanh: result = note(std::tanh(x), a, 1 / (std::cosh(x) * std::cosh(x))); break;
      default: result = note(std::sqrt(x), a, 0.5 / std::sqrt(x));
    }
    records_[result].value = misround(value(result));
    return program_.single_precision ? inexact(result) : result;
  }

  static int64_t apply_whole(Op op, int64_t a, int64_t b) {
    const auto quotient =
        b == 0 ? 0 : static_cast<int64_t>(std::floor(static_cast<double>(a) / static_cast<double>(b)));
    switch (op) {
      case Op::Add: return a + b;
      case Op::Sub: return a - b;
      case Op::Mul: return a * b;
      case Op::FloorDiv: return quotient;
      case Op::Mod: return a - b * quotient;
      case Op::Min: return std::min(a, b);
      case Op::Max: return std::max(a, b);
      case Op::And: return a & b;
      case Op::Or: return a | b;
      case Op::Eq: return a == b ? 1 : 0;
      case Op::Ne: return a != b ? 1 : 0;
      case Op::Lt: return a < b ? 1 : 0;
      default: return a <= b ? 1 : 0;
    }
  }

  int apply(Op op, Sort sort, int a, int b) {
    return sort == Sort::Real ? apply_real(op, a, b) : discrete(apply_whole(op, whole(a), whole(b)));
  }

  int random() {
    uint32_t low = random_launches_;
    uint32_t high = 0;
    std::vector<int64_t> words = {0x9E3779B9, 0x7F4A7C15, parallel_axes_ == 0 ? 0 : parallel_loops_};
    words.insert(words.end(), indices_.begin(), indices_.begin() + parallel_axes_);
    words.push_back(draws_++);
    for (const int64_t word : words) {
      low = scramble(low ^ static_cast<uint32_t>(word));
      high = std::exchange(low, scramble(high + low));
    }
    if (program_.single_precision) return constant(std::ldexp(low >> 8, -24));
    return constant(std::ldexp(static_cast<double>((uint64_t{low} << 32 | high) >> 11), -53));
  }

  int read(Cell& cell) {
    const int load = copy(cell.now);
    cell.reads.emplace_back(cell.version, load);
    return load;
  }

  // Null outside the field.
  Cell* locate(const Node& element) {
    const FieldSpec& field = program_.fields[element.id];
    int64_t cell = 0;
    for (size_t axis = 0; axis < field.shape.size(); ++axis)
      cell = cell * field.shape[axis] + whole(evaluate(element.children[axis]));
    const int64_t number = cell * field.components + element.component;
    return cell >= 0 && number < std::ssize(field.initial) ? &cells_[element.id][number] : nullptr;
  }

  int& variable(const Node& node) {
    if (node.kind == Kind::Entry) return locals_.reals[kSharedReals + whole(evaluate(node.children[0]))];
    return node.sort == Sort::Real ? locals_.reals[node.id] : locals_.wholes[node.id];
  }

  void store(Cell& cell, int record) {
    cell.version = cell.now = copy(record);
    records_[cell.now].used = true;
  }

  // Gives the old value.
  int update(const Node& node) {
    const Node& target = node.children[0];
    const int operand = evaluate(node.children[1]);
    if (target.kind != Kind::Element) {
      int& local = variable(target);
      const int sum = apply(Op::Add, target.sort, local, operand);
      return std::exchange(local, target.sort == Sort::Real && target.kind == Kind::Variable && target.id < kSharedReals
                                      ? inexact(sum)
                                      : sum);
    }
    Cell* cell = locate(target);
    if (cell == nullptr) return constant(0);
    const int old = node.kind == Kind::Exchange || node.op != Op::Add ? read(*cell) : -1;
    if (node.op == Op::Add) {
      cell->now = apply(Op::Add, target.sort, cell->now, operand);
      if (target.sort == Sort::Real) inexact(cell->now);
      records_[operand].used = true;
    } else if (node.op == Op::Min ? less(operand, old) : less(old, operand)) {
      store(*cell, operand);
    }
    return old;
  }

  int evaluate(const Node& node) {
    switch (node.kind) {
      case Kind::Number: return constant(program_.single_precision ? static_cast<float>(node.number) : node.number);
      case Kind::Parameter: return constant(node.sort == Sort::Real ? action_.value : action_.time);
      case Kind::Index: return constant(static_cast<double>(indices_[node.id]));
      case Kind::Variable:
      case Kind::Entry: return variable(node);
      case Kind::Random: return random();
      case Kind::Exchange: return update(node);
      case Kind::Call: return execute(node.children[0]) == Flow::Return ? returned_ : evaluate(node.children[1]);
      case Kind::Element: {
        Cell* cell = locate(node);
        return cell != nullptr ? read(*cell) : constant(0);
      }
      default: break;
    }
    std::vector<int> operands;
    operands.reserve(node.children.size());
    for (const Node& child : node.children) operands.push_back(evaluate(child));
    switch (node.kind) {
      case Kind::Apply: return apply(node.op, node.children[0].sort, operands.front(), operands.back());
      case Kind::Select: return operands[value(operands[0]) != 0 ? 1 : 2];
      case Kind::Wrap: return apply(Op::Mod, Sort::Whole, operands[0], constant(node.id));
      case Kind::Convert:
        if (node.sort == Sort::Real) return constant(value(operands[0]));
        if (std::abs(value(operands[0])) > 0.5) less(operands[0], constant(std::round(value(operands[0]))));
        fragile_ = fragile_ || !(std::abs(value(operands[0])) < 1e6);
        return discrete(fragile_ ? 0 : whole(operands[0]));
      default: return operands[0];
    }
  }

  void reset_locals(int first_real, int first_whole) {
    for (int id = first_real; id < kReals; ++id) locals_.reals[id] = constant(initial_real(id));
    for (int id = first_whole; id < kWholes; ++id) locals_.wholes[id] = constant(id);
  }

  void run_parallel(const Node& node) {
    const int64_t rows = whole(evaluate(node.children[0]));
    const int64_t columns = node.children.size() == 3 ? whole(evaluate(node.children[1])) : 1;
    const Locals outer = locals_;
    const int64_t outer_draws = draws_;
    ++parallel_loops_;
    parallel_axes_ = static_cast<int>(node.children.size()) - 1;
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t j = 0; j < columns; ++j) {
        indices_ = {i, j};
        indices_.resize(parallel_axes_);
        draws_ = 0;
        reset_locals(kSharedReals, kSharedWholes);
        execute(node.children.back());
      }
    }
    std::copy(outer.reals.begin() + kSharedReals, outer.reals.end(), locals_.reals.begin() + kSharedReals);
    locals_.wholes = outer.wholes;
    draws_ = outer_draws;
    parallel_axes_ = 0;
    indices_.clear();
  }

  Flow run_loop(const Node& node) {
    const bool counted = node.kind == Kind::For;
    const int64_t begin = counted ? whole(evaluate(node.children[0])) : 0;
    const int64_t end = counted ? whole(evaluate(node.children[1])) : node.id;
    Flow flow = Flow::Next;
    for (int64_t i = begin; i < end && flow != Flow::Break && flow != Flow::Return; ++i) {
      if (!counted && value(evaluate(node.children[0])) == 0) break;
      if (counted) indices_.push_back(i);
      flow = execute(node.children.back());
      if (counted) indices_.pop_back();
    }
    return flow == Flow::Return ? flow : Flow::Next;
  }

  void assign(const Node& target, int record) {
    if (target.kind != Kind::Element) {
      variable(target) = record;
    } else if (Cell* cell = locate(target)) {
      store(*cell, record);
    }
  }

  Flow execute(const Node& node) {
    switch (node.kind) {
      case Kind::Assign: assign(node.children[0], evaluate(node.children[1])); break;
      case Kind::Update: update(node); break;
      case Kind::If: return execute(node.children[value(evaluate(node.children[0])) != 0 ? 1 : 2]);
      case Kind::For:
      case Kind::While: return run_loop(node);
      case Kind::Parallel: run_parallel(node); break;
      case Kind::Break: return Flow::Break;
      case Kind::Continue: return Flow::Continue;
      case Kind::Return: returned_ = evaluate(node.children[0]); return Flow::Return;
      default:
        for (const Node& child : node.children) {
          if (const Flow flow = execute(child); flow != Flow::Next) return flow;
        }
    }
    return Flow::Next;
  }

  void act(const Action& action) {
    action_ = action;
    if (action.kind == Action::Kind::Launch) {
      reset_locals(0, 0);
      draws_ = parallel_loops_ = 0;
      execute(program_.kernels[action.id]);
      random_launches_ += draws_random(program_.kernels[action.id]) ? 1 : 0;
      return;
    }
    std::vector<Cell>& field = cells_[action.id];
    for (int i = 0; i < std::ssize(field); ++i) {
      if (action.kind == Action::Kind::Fill || i == action.element) store(field[i], constant(action.value));
    }
  }

  const Program& program_;
  double margin_;
  uint32_t noise_;
  std::vector<Record> records_;
  std::vector<std::vector<Cell>> cells_;
  Expectation expectation_;
  bool fragile_ = false;

  Action action_;
  Locals locals_{};
  std::vector<int64_t> indices_;
  int returned_ = -1;
  int parallel_axes_ = 0;
  int64_t parallel_loops_ = 0;
  int64_t draws_ = 0;
  uint32_t random_launches_ = 0;
};

}  // namespace

std::optional<Expectation> expect(const Program& program, uint32_t noise) { return Reference(program, noise).run(); }

}  // namespace pullback::random_programs
