// Before the body of a parallel loop is drawn, each field is given a role, which limits what the iterations may do with
// it and at which indices. Every role but `Free` rules out a race.
#include <algorithm>
#include <optional>

#include "nodes.h"

namespace pullback::random_programs {
namespace {

enum class Shape : uint8_t { Single, Few, Row, Grid, History, Wide };

enum class Role : uint8_t {
  Read,
  Free,     // In serial code, and in loops that may race.
  Owned,    // Anything, at indices that are the iteration's own.
  Stepped,  // Owned at time t; read anywhere at t - 1.
  Added,
  Lowered,  // Atomic minimum.
  Raised,   // Atomic maximum.
  Stamped,  // All store one constant.
};

// So much wider than its loops that the tape saves it cell by cell.
constexpr int kWideFactor = 64;
constexpr int kTimes = 4;

class Generator {
 public:
  explicit Generator(uint64_t seed) : dice_(seed), rows_(dice_.between(1, 19)), columns_(dice_.between(1, 11)) {
    program_.may_race = seed % 4 == 3;
  }

  Program generate() {
    program_.single_precision = dice_.chance(20);
    program_.leaves_range = dice_.chance(15);
    add_field(Shape::Single, Sort::Real, 1, true);
    for (int count = dice_.between(2, 4); count > 0; --count)
      add_field(any_shape(), Sort::Real, dice_.pick({1, 1, 2}), true);
    if (dice_.chance(60))
      add_field(dice_.pick({Shape::Row, Shape::Row, Shape::Single, Shape::Grid}), Sort::Whole, 1, false);
    if (dice_.chance(15)) add_field(any_shape(), Sort::Real, 1, false);
    for (int count = dice_.pick({1, 1, 2}); count > 0; --count) program_.kernels.push_back(kernel());

    const bool in_order = dice_.chance(50);
    for (int step = 0, count = dice_.pick({1, 2, 3, 3, 5, 12, 30, 60}); step < count; ++step) {
      const int time = in_order ? 1 + step % (kTimes - 1) : dice_.between(1, kTimes - 1);
      program_.actions.push_back({Action::Kind::Launch, dice_.below(std::ssize(program_.kernels)), time, dice_.real()});
      if (dice_.chance(15)) program_.actions.push_back(host_write());
    }
    program_.kernels.push_back(measure());
    program_.actions.push_back({.id = static_cast<int>(program_.kernels.size()) - 1});
    return std::move(program_);
  }

 private:
  struct Use {
    Role role = Role::Free;
    int pattern = 0;  // Which of the ways to own an element.
    double stamp = 0;
  };

  Shape any_shape() {
    return dice_.pick({Shape::Single, Shape::Few, Shape::Row, Shape::Row, Shape::Grid, Shape::Grid, Shape::History,
                       Shape::History, Shape::Wide});
  }

  void add_field(Shape shape, Sort sort, int components, bool has_gradient) {
    const std::vector<int64_t> shapes[] = {
        {}, {3}, {rows_}, {rows_, columns_}, {kTimes, rows_}, {int64_t{kWideFactor} * rows_}};
    FieldSpec field{shapes[static_cast<int>(shape)], components, sort, has_gradient, dice_.chance(20)};
    int64_t count = components;
    for (const int64_t extent : field.shape) count *= extent;
    // Few distinct values give ties.
    const bool coarse = dice_.chance(10);
    for (int64_t i = 0; i < count; ++i) {
      field.initial.push_back(sort == Sort::Whole ? dice_.between(-2, 9)
                              : coarse            ? dice_.between(-2, 2) * 0.75
                                                  : dice_.real());
    }
    if (program_.fields.empty()) field.initial = {0};
    program_.fields.push_back(std::move(field));
    shapes_.push_back(shape);
  }

  Action host_write() {
    const int id = dice_.between(1, static_cast<int>(program_.fields.size()) - 1);
    const FieldSpec& field = program_.fields[id];
    return {dice_.chance(30) ? Action::Kind::Fill : Action::Kind::Write, id, 0,
            field.sort == Sort::Whole ? dice_.below(5) : dice_.real(), dice_.below(std::ssize(field.initial))};
  }

  // One serial task, which keeps the cost of compiling on the kernels under test.
  Node measure() {
    Node body;
    for (int id = 1; id < std::ssize(program_.fields); ++id) {
      const FieldSpec& field = program_.fields[id];
      if (!field.has_gradient || dice_.chance(20)) continue;
      Node element{.kind = Kind::Element, .sort = Sort::Real, .id = id, .component = dice_.below(field.components)};
      for (int axis = 0; axis < std::ssize(field.shape); ++axis) element.children.push_back(fixed(index(axis)));
      Node term = apply(Op::Mul, {real(dice_.real()), element});
      if (dice_.chance(50)) term = apply(Op::Mul, {term, apply(Op::Add, {element, real(1)})});
      Node nest = statement(Kind::Update, {leaf(Kind::Element, Sort::Real), std::move(term)});
      for (size_t axis = field.shape.size(); axis-- > 0;) {
        nest = statement(Kind::For,
                         {fixed(whole(0)), fixed(whole(field.shape[axis])), statement(Kind::Block, {std::move(nest)})});
      }
      body.children.push_back(std::move(nest));
    }
    return body;
  }

  Node kernel() {
    Node body;
    for (int count = dice_.pick({1, 1, 1, 2, 2, 3}); count > 0; --count) {
      budget_ = dice_.between(2, 9);
      if (dice_.chance(70)) {
        body.children.push_back(parallel_loop());
        continue;
      }
      axes_ = 0;
      uses_.assign(program_.fields.size(), {});
      for (size_t id = 0; id < uses_.size(); ++id) {
        if (is_constant_field(id)) uses_[id].role = Role::Read;
      }
      std::ranges::fill(shared_roles_, Role::Free);
      budget_ /= 2;
      body.children.push_back(block());
    }
    return body;
  }

  bool is_constant_field(size_t id) const {
    return program_.fields[id].sort == Sort::Real && !program_.fields[id].has_gradient;
  }

  Role role_for(size_t id) {
    if (is_constant_field(id)) return Role::Read;
    if (id == 0) return Role::Added;
    if (program_.may_race && dice_.chance(40)) return Role::Free;
    const Shape shape = shapes_[id];
    const bool ownable = axes_ == 2 ? shape == Shape::Grid : shape != Shape::Single && shape != Shape::Few;
    if (ownable && dice_.chance(55)) return shape == Shape::History && dice_.chance(70) ? Role::Stepped : Role::Owned;
    if (dice_.chance(55)) return Role::Read;
    return dice_.pick(
        {Role::Added, Role::Added, Role::Added, Role::Added, Role::Added, Role::Lowered, Role::Raised, Role::Stamped});
  }

  Node parallel_loop() {
    axes_ = dice_.pick({1, 1, 2});
    uses_.clear();
    for (size_t id = 0; id < program_.fields.size(); ++id)
      uses_.push_back({role_for(id), dice_.below(4), dice_.real()});
    for (Role& role : shared_roles_) role = dice_.chance(25) ? Role::Added : Role::Read;
    if (program_.may_race && dice_.chance(20)) shared_roles_[0] = Role::Free;
    Node loop = statement(Kind::Parallel);
    for (int axis = 0; axis < axes_; ++axis) {
      const int extent = axis == 0 ? rows_ : columns_;
      const Node shortened =
          apply(Op::Sub, {whole(extent), wrap(leaf(dice_.pick({Kind::Parameter, Kind::Variable}), Sort::Whole), 3)});
      loop.children.push_back(fixed(dice_.chance(85) ? whole(extent) : shortened));
    }
    levels_ = axes_;
    can_continue_ = true;
    loop.children.push_back(block());
    can_continue_ = false;
    levels_ = 0;
    return loop;
  }

  Node any_index(const FieldSpec& field, int axis, int depth) {
    const int64_t extent = field.shape[axis];
    if (dice_.chance(15)) return fixed(whole(dice_.below(extent)));
    if (axes_ > 0 && dice_.chance(45)) {
      const int level = dice_.below(axes_);
      const int64_t length = level == 0 ? rows_ : columns_;
      const Node shifted = apply(Op::Add, {index(level), whole(dice_.between(-2, 2))});
      if (program_.leaves_range && field.shape.size() == 1) return fixed(shifted);
      if (length <= extent && dice_.chance(60)) return fixed(index(level));
      return fixed(apply(Op::Min, {apply(Op::Max, {shifted, whole(0)}), whole(extent - 1)}));
    }
    if (program_.leaves_range && field.shape.size() == 1 && dice_.chance(40)) return expression(Sort::Whole, depth);
    return wrap(expression(Sort::Whole, depth), extent);
  }

  std::vector<Node> own_indices(int id, int depth) {
    const int pattern = uses_[id].pattern;
    const Node mine = pattern == 0 ? apply(Op::Sub, {whole(rows_ - 1), index(0)}) : index(0);
    const FieldSpec& field = program_.fields[id];
    switch (shapes_[id]) {
      case Shape::Row: return {fixed(program_.leaves_range && pattern == 1 ? apply(Op::Add, {mine, whole(1)}) : mine)};
      case Shape::Grid: return {fixed(mine), axes_ == 2 ? fixed(index(1)) : inner_index(field, 1, depth)};
      case Shape::History:
        return {
            uses_[id].role == Role::Stepped ? fixed(leaf(Kind::Parameter, Sort::Whole)) : inner_index(field, 0, depth),
            fixed(mine)};
      default: {
        const int stride = pattern == 1 ? 3 : kWideFactor;
        const Node offset = dice_.chance(60) ? whole(dice_.below(3)) : wrap(expression(Sort::Whole, depth), stride);
        return {fixed(apply(Op::Add, {apply(Op::Mul, {mine, whole(stride)}), offset}))};
      }
    }
  }

  // Often the innermost loop's own index, which the compiler reasons about.
  Node inner_index(const FieldSpec& field, int axis, int depth) {
    if (short_loop_ && short_loop_->second < field.shape[axis] && dice_.chance(70)) {
      return fixed(apply(Op::Add, {index(short_loop_->first), whole(dice_.below(2))}));
    }
    return any_index(field, axis, depth);
  }

  Node element(int id, bool own, int depth) {
    const FieldSpec& field = program_.fields[id];
    Node node{.kind = Kind::Element, .sort = field.sort, .id = id, .component = dice_.below(field.components)};
    if (own) {
      node.children = own_indices(id, depth);
      return node;
    }
    for (int axis = 0; axis < std::ssize(field.shape); ++axis) node.children.push_back(inner_index(field, axis, depth));
    if (uses_[id].role == Role::Stepped)
      node.children[0] = fixed(apply(Op::Sub, {leaf(Kind::Parameter, Sort::Whole), whole(1)}));
    return node;
  }

  static bool owns(Role role) { return role == Role::Owned || role == Role::Stepped; }

  template <class Allowed>
  std::optional<int> pick_field(const Allowed& allowed) {
    std::vector<int> ids;
    for (int id = 0; id < std::ssize(uses_); ++id) {
      if (allowed(program_.fields[id].sort, uses_[id].role)) ids.push_back(id);
    }
    return ids.empty() ? std::nullopt : std::optional(ids[dice_.below(std::ssize(ids))]);
  }

  Node variable(Sort sort, bool to_assign) {
    if (sort == Sort::Whole)
      return leaf(Kind::Variable, sort, dice_.between(to_assign && axes_ > 0 ? kSharedWholes : 0, kWholes - 1));
    if (dice_.chance(12)) return {Kind::Entry, sort, {wrap(expression(Sort::Whole, 1), kReals - kSharedReals)}};
    const int id = dice_.below(kReals);
    const bool allowed =
        id >= kSharedReals || shared_roles_[id] == Role::Free || (!to_assign && shared_roles_[id] == Role::Read);
    return leaf(Kind::Variable, sort, allowed ? id : kSharedReals);
  }

  Node atom(Sort sort, int depth) {
    const auto readable = [&](Sort of, Role role) { return of == sort && role <= Role::Stepped; };
    if (const std::optional<int> id = pick_field(readable);
        id && depth >= 0 && dice_.chance(sort == Sort::Real ? 55 : 25)) {
      const Role role = uses_[*id].role;
      return element(*id, role == Role::Owned || (role == Role::Stepped && dice_.chance(40)), depth - 1);
    }
    if (sort == Sort::Whole && levels_ > 0 && dice_.chance(50)) return index(dice_.below(levels_));
    if (dice_.chance(65)) return variable(sort, false);
    if (dice_.chance(25)) return leaf(Kind::Parameter, sort);
    if (sort == Sort::Real && dice_.chance(20)) return leaf(Kind::Random, sort);
    return sort == Sort::Real ? real(dice_.real()) : whole(dice_.between(1, 5));
  }

  Node condition(int depth) {
    if (depth > 0 && dice_.chance(15))
      return apply(dice_.pick({Op::And, Op::Or}), {condition(depth - 1), condition(depth - 1)});
    if (dice_.chance(55))
      return apply(Op::Lt, {expression(Sort::Real, depth),
                            dice_.chance(70) ? real(dice_.real() / 2) : expression(Sort::Real, 0)});
    return apply(dice_.pick({Op::Eq, Op::Ne, Op::Lt, Op::Le}),
                 {wrap(expression(Sort::Whole, depth), dice_.between(2, 4)), whole(dice_.below(2))});
  }

  Node real_formula(int depth) {
    const auto operand = [&] { return expression(Sort::Real, depth - 1); };
    const auto positive = [&] { return fixed(apply(Op::Add, {apply(Op::Abs, {operand()}), real(0.5)})); };
    switch (dice_.below(16)) {
      case 0: return apply(Op::Div, {operand(), positive()});
      case 1: return apply(dice_.pick({Op::Sqrt, Op::Log, Op::NormRoot}), {positive()});
      case 2:
      case 3: return apply(dice_.pick({Op::Sin, Op::Cos, Op::Tanh, Op::Neg}), {operand()});
      case 4: return apply(dice_.pick({Op::Min, Op::Max}), {operand(), operand()});
      case 5: return {Kind::Select, Sort::Real, {condition(depth - 1), operand(), operand()}};
      case 6:
        return dice_.chance(50) ? apply(Op::Exp, {fixed(apply(Op::Sin, {operand()}))})
                                : Node{Kind::Convert, Sort::Real, {wrap(expression(Sort::Whole, 0), 3)}};
      default: return apply(dice_.pick({Op::Add, Op::Sub, Op::Mul, Op::Mul}), {operand(), operand()});
    }
  }

  Node expression(Sort sort, int depth) {
    if (depth <= 0 || dice_.chance(25)) return atom(sort, depth);
    // Atomics alone are no race, so the old values of a shared element may come in any order.
    const auto exchangeable = [&](Sort of, Role role) {
      return of == sort && (owns(role) || (role == Role::Free && axes_ == 0));
    };
    if (const std::optional<int> id = pick_field(exchangeable); id && dice_.chance(4)) {
      return {Kind::Exchange,
              sort,
              {element(*id, owns(uses_[*id].role), 0), expression(sort, depth - 1)},
              dice_.pick({Op::Add, Op::Add, Op::Min, Op::Max})};
    }
    if (sort == Sort::Real) return budget_ > 0 && dice_.chance(5) ? call() : real_formula(depth);
    if (dice_.chance(20))
      return {Kind::Convert, sort, {apply(Op::Mul, {expression(Sort::Real, depth - 1), real(3.3)})}};
    if (dice_.chance(25)) return apply(Op::Mul, {expression(sort, depth - 1), fixed(whole(dice_.pick({-1, 2, 3})))});
    return apply(dice_.pick({Op::Add, Op::Add, Op::Sub, Op::FloorDiv, Op::Mod, Op::Min, Op::Max}),
                 {expression(sort, depth - 1), expression(sort, depth - 1)});
  }

  Node call() {
    const bool could_break = std::exchange(can_break_, false);
    const bool could_continue = std::exchange(can_continue_, false);
    const bool was_in_call = std::exchange(in_call_, true);
    Node node{Kind::Call, Sort::Real, {block(), expression(Sort::Real, 1)}};
    can_break_ = could_break;
    can_continue_ = could_continue;
    in_call_ = was_in_call;
    return node;
  }

  // Bounded, so that long programs stay well conditioned.
  Node stored_value(Sort sort) {
    if (sort == Sort::Whole) return wrap(expression(sort, 2), 11);
    Node value = expression(sort, 2);
    return dice_.chance(35) ? apply(dice_.pick({Op::Sin, Op::Tanh}), {std::move(value)}) : value;
  }

  Node write() {
    for (int id = 0; id < kSharedReals; ++id) {
      if (shared_roles_[id] == Role::Added && dice_.chance(25)) {
        return statement(Kind::Update, {leaf(Kind::Variable, Sort::Real, id), stored_value(Sort::Real)});
      }
    }
    const std::optional<int> id = pick_field([](Sort, Role role) { return role != Role::Read; });
    const Use use = uses_[*id];
    const Sort sort = program_.fields[*id].sort;
    Node target = element(*id, owns(use.role), 1);
    if (use.role == Role::Stamped)
      return statement(Kind::Assign, {std::move(target), fixed(sort == Sort::Real ? real(use.stamp) : whole(1))});
    Op op = use.role == Role::Lowered ? Op::Min : use.role == Role::Raised ? Op::Max : Op::Add;
    const bool any = use.role <= Role::Stepped;
    if (any && dice_.chance(10)) op = dice_.pick({Op::Min, Op::Max});
    Node first = statement(any && dice_.chance(60) ? Kind::Assign : Kind::Update, {target, stored_value(sort)}, op);
    if (!dice_.chance(25)) return first;
    // The same indices again, as for a vector or a running sum.
    target.component = dice_.below(program_.fields[*id].components);
    return statement(Kind::Block, {first, statement(first.kind, {std::move(target), stored_value(sort)}, op)});
  }

  Node loop() {
    const bool could_break = std::exchange(can_break_, false);
    const bool could_continue = std::exchange(can_continue_, false);
    const auto outer_short_loop = short_loop_;
    Node node = statement(dice_.chance(70) ? Kind::For : Kind::While);
    if (node.kind == Kind::While) {
      node.id = dice_.between(1, 5);
      node.children = {condition(1)};
    } else if (dice_.chance(50)) {
      short_loop_ = {levels_, dice_.between(1, 3)};
      node.children = {fixed(whole(0)), fixed(whole(short_loop_->second))};
    } else {
      node.children = {dice_.chance(60) ? whole(0) : wrap(expression(Sort::Whole, 1), 3),
                       wrap(expression(Sort::Whole, 1), 5)};
    }
    can_break_ = can_continue_ = true;
    levels_ += node.kind == Kind::For ? 1 : 0;
    node.children.push_back(block());
    levels_ -= node.kind == Kind::For ? 1 : 0;
    can_break_ = could_break;
    can_continue_ = could_continue;
    short_loop_ = outer_short_loop;
    return node;
  }

  Node branch() {
    Node node =
        statement(Kind::If, {condition(1), dice_.chance(75) ? block() : Node{}, dice_.chance(35) ? block() : Node{}});
    std::vector<Node>& arm = node.children[dice_.between(1, 2)].children;
    if (in_call_ && dice_.chance(60)) {
      arm.push_back(statement(Kind::Return, {expression(Sort::Real, 1)}));
    } else if (can_break_ && dice_.chance(35)) {
      arm.push_back(statement(Kind::Break));
    } else if (can_continue_ && dice_.chance(25)) {
      arm.push_back(statement(Kind::Continue));
    }
    return node;
  }

  Node block() {
    Node node;
    ++nesting_;
    for (int count = dice_.between(1, nesting_ == 1 ? 5 : 3); count > 0 && (budget_ > 0 || node.children.empty());
         --count) {
      const int roll = dice_.below(--budget_ > 0 && nesting_ < 5 ? 100 : 60);
      const Sort sort = dice_.chance(80) ? Sort::Real : Sort::Whole;
      node.children.push_back(
          roll < 32   ? write()
          : roll < 60 ? statement(dice_.pick({Kind::Assign, Kind::Update}), {variable(sort, true), stored_value(sort)})
          : roll < 80 ? branch()
                      : loop());
    }
    if (--nesting_ == 0 && dice_.chance(80)) node.children.push_back(write());
    return node;
  }

  Dice dice_;
  int rows_;
  int columns_;
  Program program_;
  std::vector<Shape> shapes_;
  std::vector<Use> uses_;
  Role shared_roles_[kSharedReals] = {};
  int axes_ = 0;                                   // Of the parallel loop; none in serial code.
  int levels_ = 0;                                 // Loop indices in sight.
  std::optional<std::pair<int, int>> short_loop_;  // The level and end of the innermost loop with constant bounds.
  int nesting_ = 0;
  int budget_ = 0;
  bool can_break_ = false;
  bool can_continue_ = false;
  bool in_call_ = false;
};

}  // namespace

Program generate(uint64_t seed) { return Generator(seed).generate(); }

}  // namespace pullback::random_programs
