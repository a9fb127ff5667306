// The small kernels that solvers are made of. They go through the compiler like any other, so they run on any device
// and have derivatives of any order.
#pragma once

#include <array>
#include <functional>
#include <string>
#include <unordered_map>
#include <vector>

#include "compiler/ir/builder.h"
#include "runtime/session/session.h"
#include "runtime/solvers/backstage.h"

namespace pullback::runtime {

/// A field, or one of its planes or components.
struct View {
  View(SharedField whole, Plane which = Plane::Primal, int only = -1)
      : field(std::move(whole)), plane(which), component(only) {}

  SharedField field;
  Plane plane;
  int component;  ///< Negative for all.
};

/// A kernel that is being written.
class Formula {
 public:
  /// A value. A plain number beside it takes its type.
  struct Term {
    compiler::Builder* builder;
    compiler::Value value;

    Term like(double number) const;
    Term as(Type type) const { return {builder, builder->cast(value, type)}; }
    Term apply(compiler::Op op) const { return {builder, builder->unary(op, value)}; }
    Term apply(compiler::Op op, Term other) const { return {builder, builder->binary(op, value, other.value)}; }
    /// Of a condition.
    Term select(Term a, Term b) const { return {builder, builder->select(value, a.value, b.value)}; }

    friend Term operator+(Term a, Term b) { return a.apply(compiler::Op::Add, b); }
    friend Term operator-(Term a, Term b) { return a.apply(compiler::Op::Sub, b); }
    friend Term operator*(Term a, Term b) { return a.apply(compiler::Op::Mul, b); }
    friend Term operator/(Term a, Term b) { return a.apply(compiler::Op::Div, b); }
    friend Term operator<(Term a, Term b) { return a.apply(compiler::Op::Lt, b); }
    friend Term operator<=(Term a, Term b) { return a.apply(compiler::Op::Le, b); }
    friend Term operator==(Term a, Term b) { return a.apply(compiler::Op::Eq, b); }
    friend Term operator+(Term a, double b) { return a + a.like(b); }
    friend Term operator*(Term a, double b) { return a * a.like(b); }
  };

  /// One number of an array: indices that count from zero, and a component.
  struct Index {
    Index(Term only) : axes{only} {}
    Index(std::vector<Term> all, int part) : axes(std::move(all)), component(part) {}

    std::vector<Term> axes;
    int component = 0;
  };

  class Array {
   public:
    Term operator[](const Index& index) const;
    void store(const Index& index, Term term) const;
    void add(const Index& index, Term term) const;
    Type type() const { return view_->field->type(); }

   private:
    friend class Formula;

    compiler::Place place(const Index& index) const;
    std::vector<compiler::Value> address(const Index& index) const;

    compiler::Builder* builder_ = nullptr;
    const View* view_ = nullptr;
    int buffer_ = 0;
  };

  Formula(compiler::Builder& builder, std::span<const View> views, size_t numbers);

  template <size_t kCount>
  std::array<Array, kCount> arrays() const {
    std::array<Array, kCount> all;
    std::copy_n(arrays_.begin(), kCount, all.begin());
    return all;
  }
  /// One of the launch's numbers, in that type.
  Term number(size_t which, Type type) const { return Term{&builder_, numbers_.at(which)}.as(type); }
  Term integer(int64_t value) const;
  compiler::Builder& builder() const { return builder_; }

  /// In parallel over all the numbers of the first array.
  void for_each(const std::function<void(const Index&)>& body);
  /// In parallel up to the launch's count.
  void for_count(const std::function<void(Term)>& body) { loop(integer(0), {&builder_, count_}, body); }
  void loop(Term begin, Term end, const std::function<void(Term)>& body);
  void when(Term condition, const std::function<void()>& body);

 private:
  compiler::Builder& builder_;
  compiler::Value count_;
  std::vector<compiler::Value> numbers_;
  std::vector<Array> arrays_;
};

/// Where the user has called for something, for messages.
struct Site {
  std::string name;
  compiler::SourcePosition position;
};

/// Compiles each formula once for each kind of field, and for all lengths of those with one axis.
class Formulas {
 public:
  using Body = void (*)(Formula&);
  struct Call {
    std::vector<View> views;
    std::vector<double> numbers;
    int64_t count = -1;     ///< By default the cells of the first view.
    NumberPointer tracked;  ///< If the first number is.
  };

  explicit Formulas(Session& session) : session_(session) {}

  /// As a launch of the user's program.
  void launch(const Site& site, const Call& call, Body body);
  void run(Backstage& backstage, const Call& call, Body body);
  /// `target = source`, for views of one shape.
  void assign(const Site& site, const View& target, const View& source);

 private:
  const std::shared_ptr<KernelCode>& compile(const Site& site, const Call& call, Body body);

  Session& session_;
  std::unordered_map<std::string, std::shared_ptr<KernelCode>> codes_;
  std::string key_;
};

}  // namespace pullback::runtime
