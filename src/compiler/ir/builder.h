#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "compiler/ir/flow_builder.h"
#include "compiler/ir/subroutine.h"

namespace pullback::compiler {

/// The one way in for front ends. It owns the language's rules on types, loops and shared locals, and throws
/// `InvalidArgument` for a user's mistake, to which the front end adds the source position.
class Builder {
 public:
  using Scope = FlowBuilder::Scope;
  using Range = std::pair<Value, Value>;

  struct ParallelLoop {
    std::vector<Value> bounds;  ///< Begin and end for each axis.
    std::vector<Value> indices;
    int block_size;
    int64_t shared_bytes = 0;
  };
  static constexpr int kDefaultBlockSize = 128;

  /// Integers become `default_float` where a float is needed.
  explicit Builder(std::string name, Type default_float = Type::F32);
  Builder(const Builder&) = delete;
  Builder& operator=(const Builder&) = delete;

  const Signature& signature() const { return signature_; }

  /// For the library, which knows the types of what it emits.
  Emitter& emitter() { return flow_.emitter(); }
  Type default_float() const { return default_float_; }

  /// Tags what is built from now on.
  void set_position(const SourcePosition& position);

  /// An argument of each launch. These come before everything else.
  Value add_parameter(Type type);
  /// A value that is given when the code is bound to fields, such as one that follows from their shapes. Gives its
  /// number, for `setting`, which any block may call.
  int add_setting(Type type);
  Value setting(int number) { return parameter(signature_.settings.at(number)); }
  int add_buffer(Buffer buffer);
  /// As `compiler::open_axes`.
  void open_axes(int buffer, std::span<const int> axes, std::span<const int> nesting);
  /// Makes `values` what the kernel returns.
  void set_results(std::span<const Value> values);

  Value constant(Type type, Scalar value);
  Value cast(Value value, Type type) { return emitter().cast(value, type); }
  /// The same bits as another type of the same size.
  Value bit_cast(Value value, Type type);
  /// The same value, without a derivative.
  Value detach(Value value);
  Value unary(Op op, Value a);
  /// `Div` always gives a float. `FloorDiv` and `Mod` accept floats, and `Pow` integers.
  /// The root of `extra` plus the squares of `values`.
  Value norm(std::span<const Value> values, Value extra);
  Value binary(Op op, Value a, Value b);
  /// As `binary`, but an integer `Add`, `Sub`, `Mul` or `Shl` that wraps draws a warning where its value is used.
  Value checked_binary(Op op, Value a, Value b);
  /// Whether `Pow` takes a shortcut for this constant exponent, which may round differently from the general way.
  static bool has_shortcut(double exponent);
  Value select(Value condition, Value a, Value b);
  /// Whether an integer is not zero. A float is refused.
  Value truth(Value value);
  /// Uniform in [0, 1), or over all the values of an integer type.
  Value random(Type type);

  /// Indices are as users write them. Values are converted to the element's type.
  Value load(Place place, std::span<const Value> indices);
  void store(Place place, std::span<const Value> indices, Value value);
  /// `combine` is `Add`, `Sub`, `Mul`, `Min`, `Max`, `And`, `Or` or `Xor`. Gives the old value.
  Value atomic(Op combine, Place place, std::span<const Value> indices, Value value);

  /// The position of entry `index` of `length`, which lie `stride` apart from `start`, for a vector or matrix that
  /// `shape` describes. It is negative if `start` is, or if the index is outside, which is a fault if it is used.
  Value entry_position(Value start, Value index, int length, int stride, std::string shape);
  /// Counts as a use of such a position, as a write to the entry must.
  void use_position(Value position);

  /// `format` is in the syntax of {fmt}, with a field for each value. A loop prints in the order of its iterations.
  void print(std::string format, std::span<const Value> values) { report(std::move(format), values, false); }
  /// Fails the launch with that message. The iteration carries on to its end.
  void fail_with(std::string format, std::span<const Value> values) { report(std::move(format), values, true); }

  Variable declare(Value initial) { return emitter().declare(initial); }
  Value get(Variable variable) { return emitter().get(variable); }
  void set(Variable variable, Value value);
  Value atomic(Op combine, Variable variable, Value value);

  void begin_if(Value condition) { flow_.begin_if(truth(condition)); }
  void begin_else() { flow_.begin_else(); }
  std::vector<Value> end_if(std::span<const Value> from_then = {}, std::span<const Value> from_else = {}) {
    return flow_.end_if(from_then, from_else);
  }

  /// As `I32`. One that does not fit is a fault.
  Value loop_bound(Value bound);
  /// A loop over the product of `ranges`, last index fastest. It is parallel at the top level unless `serial`.
  /// Each `block_size` iterations of a parallel loop are then a block, which only matters to ir/blocks.h.
  std::vector<Value> begin_for(std::span<const Range> ranges, bool serial = false, int block_size = kDefaultBlockSize);
  /// The one that is open, or null.
  ParallelLoop* parallel_loop() { return parallel_loop_ ? &*parallel_loop_ : nullptr; }
  bool in_subroutine() const { return !subroutines_.empty(); }
  /// A loop that runs until `break_loop`.
  void begin_while();
  void break_loop();
  void continue_loop();
  void end_loop();

  /// A stretch of code that `leave` can end early: the body of a function.
  Scope begin_scope() { return flow_.begin_scope(); }
  Variable declare_before(Scope scope, Type type) { return flow_.declare_before(scope, type); }
  void leave(Scope scope) { flow_.leave(scope); }
  void end_scope() { flow_.end_scope(); }

  /// Code that is cut out at its end, to be transformed and pasted back. It gets `inputs` under new names, which this
  /// gives, so that they differ from each other and from whatever else it uses. Its loops are serial.
  std::vector<Value> begin_subroutine(std::span<const Value> inputs);
  Subroutine end_subroutine(std::span<const Value> results);
  std::vector<Value> paste(Subroutine subroutine) { return std::move(subroutine).paste(emitter()); }

  /// The kernel as one serial task that still holds variables and parallel loops. `lower` takes it from there.
  Kernel finish();

 private:
  struct OpenLoop {
    Scope whole;
    Scope body;
    size_t depth;
    bool parallel;
  };
  struct OpenSubroutine {
    int32_t first_id;
    std::vector<Value> inputs;
  };
  /// Where random numbers come from: a key for the iteration, and a count of its draws.
  struct RandomStream {
    std::vector<Value> key;
    Variable draws;
  };

  Value parameter(int number);
  Value as_number(Value value);
  Value as_float(Value value);
  Value as_index(Value value);
  Value doubt(Value value, Value subject, FaultSite site);
  Value power(Value base, Value exponent);
  Value constant_power(Value base, int64_t exponent);
  Value integer_power(Value base, Value exponent);
  void report(std::string format, std::span<const Value> values, bool fatal);
  const Buffer& buffer_of(Place place) const;
  std::vector<Value> address(Place place, std::span<const Value> indices);
  std::pair<Op, Value> atomic_operand(Op combine, Type type, Value value);
  std::optional<Place> shared_place(Variable variable);
  void move_shared_to_memory(Block& block) const;
  const OpenLoop& innermost_loop() const;
  void begin_random_stream(std::vector<Value> indices);

  Type default_float_;
  Signature signature_;
  Task task_;
  FlowBuilder flow_{task_};
  std::map<std::pair<std::string, int>, int32_t> positions_;
  ValueMap<std::optional<Scalar>> constants_;
  std::vector<OpenLoop> loops_;
  std::optional<ParallelLoop> parallel_loop_;
  std::vector<OpenSubroutine> subroutines_;
  int32_t first_private_id_ = 0;  ///< In a parallel loop, variables below this are shared by its iterations.
  ValueMap<std::optional<Place>> shared_;
  std::vector<RandomStream> random_streams_;
  int streams_begun_ = 0;
};

}  // namespace pullback::compiler
