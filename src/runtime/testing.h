// What the runtime's tests share: a session on each device, and a short way to write kernels.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <functional>
#include <numeric>

#include "compiler/ir/builder.h"
#include "pullback/error.h"
#include "runtime/session/session.h"

namespace pullback::runtime {

using compiler::Op;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using Numbers = std::vector<double>;
using SharedField = std::shared_ptr<Field>;
using SharedProgram = std::shared_ptr<Program>;

inline void PrintTo(DeviceKind device, std::ostream* out) { *out << (device == DeviceKind::Cuda ? "Gpu" : "Cpu"); }

inline Scalar real(double number) { return Scalar::of_float(Type::F64, number); }
inline Numbers values(const SharedField& field) { return field->numbers(); }
inline Numbers gradient(const SharedField& field) { return field->gradient().numbers(); }
inline Numbers dual(const SharedField& field) { return field->find(Plane::Dual)->numbers(); }
inline auto is_near(const Numbers& expected) { return testing::Pointwise(testing::DoubleNear(1e-9), expected); }

template <class Exception>
auto throws(const std::string& part) {
  return testing::ThrowsMessage<Exception>(HasSubstr(part));
}

/// A kernel that is being written. It has one integer argument.
class Sketch {
 public:
  /// A value in it.
  class Term {
   public:
    Term(compiler::Value given) : value(given) {}
    Term(int number) : value(builder().constant(Type::I32, Scalar::of_int(Type::I32, number))) {}
    Term(double number) : value(builder().constant(Type::F64, real(number))) {}

    friend Term operator+(Term a, Term b) { return builder().binary(Op::Add, a.value, b.value); }
    friend Term operator*(Term a, Term b) { return builder().binary(Op::Mul, a.value, b.value); }
    friend Term operator%(Term a, Term b) { return builder().binary(Op::Mod, a.value, b.value); }
    friend Term operator<(Term a, Term b) { return builder().binary(Op::Lt, a.value, b.value); }
    friend Term sin(Term a) { return builder().unary(Op::Sin, a.value); }

    compiler::Value value;

   private:
    static compiler::Builder& builder() { return active_->builder_; }
  };
  using Indices = std::initializer_list<Term>;

  Sketch() { active_ = this; }
  Sketch(const Sketch&) = delete;
  Sketch& operator=(const Sketch&) = delete;

  Term argument() const { return argument_; }
  Term load(const SharedField& field, Indices indices = {}) { return builder_.load(place(field), unwrap(indices)); }
  void store(const SharedField& field, Indices indices, Term term, Plane plane = Plane::Primal) {
    builder_.store(place(field).on(plane), unwrap(indices), term.value);
  }
  void add(const SharedField& field, Indices indices, Term term) {
    builder_.atomic(Op::Add, place(field), unwrap(indices), term.value);
  }
  /// Parallel at the top level.
  void loop(Term count, const std::function<void(Term)>& body) {
    body(builder_.begin_for(std::array{compiler::Builder::Range(Term(0).value, count.value)}).front());
    builder_.end_loop();
  }
  void when(Term condition, const std::function<void()>& body) {
    builder_.begin_if(condition.value);
    body();
    builder_.end_if();
  }
  void fail_with(const std::string& message) { builder_.fail_with(message, {}); }

  SharedProgram finish(Session& session) { return session.make_program(builder_.finish(), fields_); }

 private:
  static std::vector<compiler::Value> unwrap(Indices indices) {
    std::vector<compiler::Value> unwrapped;
    for (const Term index : indices) unwrapped.push_back(index.value);
    return unwrapped;
  }
  compiler::Place place(const SharedField& field) {
    const auto [entry, is_new] = buffers_.try_emplace(field.get());
    if (is_new) entry->second = builder_.add_buffer(fields_.emplace_back(field)->buffer());
    return {entry->second};
  }

  static inline Sketch* active_ = nullptr;
  compiler::Builder builder_{"sketch", Type::F64};
  compiler::Value argument_ = builder_.add_parameter(Type::I32);
  std::vector<SharedField> fields_;
  std::map<const Field*, int> buffers_;
};
using Term = Sketch::Term;

/// A test must take the warnings that it expects.
class SessionTest : public testing::TestWithParam<DeviceKind> {
 protected:
  void TearDown() override {
    session.device().wait();
    EXPECT_THAT(session.warnings().take(), IsEmpty());
  }

  /// In row-major order, and with a gradient if it is of floats. `numbers` may leave out zeros at the end.
  SharedField field(const std::string& name, const std::vector<int64_t>& shape, const Numbers& numbers = {},
                    Type type = Type::F64) {
    std::vector<int> nesting(shape.size());
    std::iota(nesting.begin(), nesting.end(), 0);
    SharedField made = session.make_field(name, type, {shape, std::vector<int64_t>(shape.size()), nesting, 1});
    if (is_float(type)) made->add_gradient();
    assign(made, numbers);
    return made;
  }
  void assign(const SharedField& target, const Numbers& numbers, Plane plane = Plane::Primal) {
    const Type type = target->type();
    std::vector<std::byte> image(target->bytes());
    for (size_t i = 0; i < numbers.size(); ++i)
      Scalar::of_float(type, numbers[i]).write(type, &image[i * size_of(type)]);
    session.copy_in(target, plane, image.data());
  }
  void set(const SharedField& target, int64_t cell, double number, Plane plane = Plane::Primal) {
    session.write(target, plane, cell, 0, real(number));
  }
  double get(const SharedField& source, int64_t cell = 0) {
    return session.read(source, Plane::Primal, cell, 0).as_double(source->type());
  }

  SharedProgram kernel(const std::function<void(Sketch&)>& body) {
    Sketch sketch;
    body(sketch);
    return sketch.finish(session);
  }
  /// Adds the squares of a field of one axis to the loss.
  SharedProgram sum_of_squares(const SharedField& source) {
    return kernel([&](Sketch& k) {
      k.loop(static_cast<int>(source->layout().cells()),
             [&](Term i) { k.add(loss, {}, k.load(source, {i}) * k.load(source, {i})); });
    });
  }
  void launch(const SharedProgram& program, int argument = 0) {
    session.launch(program, std::array{Scalar::of_int(Type::I32, argument)});
  }
  std::shared_ptr<const Tape> differentiate(const std::function<void()>& compute, const TapeOptions& options = {}) {
    std::shared_ptr<const Tape> tape = session.begin_tape(loss, options);
    try {
      compute();
    } catch (...) {
      session.end_tape(/*differentiate=*/false);
      throw;
    }
    session.end_tape();
    return tape;
  }

  Session session{{.device = GetParam()}};
  SharedField loss = field("loss", {});
};

#define PULLBACK_ON_BOTH_DEVICES(suite)                                                   \
  INSTANTIATE_TEST_SUITE_P(On, suite, testing::Values(DeviceKind::Cpu, DeviceKind::Cuda), \
                           testing::PrintToStringParamName())

}  // namespace pullback::runtime
