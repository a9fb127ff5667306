// What a program asks for passes down a stack of modes. Each may act on it, change it, or turn it into other requests
// for the modes below. The one at the bottom carries out whatever reaches it.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>

#include "runtime/programs/operation.h"
#include "runtime/programs/program.h"
#include "runtime/tape/steps.h"

namespace pullback::runtime {

struct NumberArgument {
  int parameter;
  NumberPointer number;
  int buffer = -1;  ///< The local that stands for its derivative, if it `carries` one.
};

/// The tracked numbers that a launch takes, and one for each of its results.
struct CallNumbers {
  std::vector<NumberArgument> arguments;
  std::vector<NumberPointer> results;
};

struct KernelCall {
  const std::shared_ptr<Program>& program;
  std::span<const Scalar> parameters;
  /// As in `Launch`, and zeros at first.
  std::byte* locals = nullptr;
  std::byte* local_derivatives = nullptr;
  Manner manner;
  CallNumbers* numbers = nullptr;
  Shield shield = Shield::None;  ///< The strongest of the custom calls that it has passed.
  Scrutiny scrutiny = Scrutiny::Text;
  /// It has a derivative although the call around it has none: it is from `keep_only_cuts`, or an inner tape's copy.
  bool cuts = false;

  std::span<const NumberArgument> arguments() const {
    return numbers != nullptr ? std::span(numbers->arguments) : std::span<NumberArgument>();
  }
  KernelCall of(const std::shared_ptr<Program>& other) const {
    return {other, parameters, locals, local_derivatives, manner, numbers, shield, scrutiny, cuts};
  }
};

inline Box box_of(const Field& field, int64_t cell) {
  return cell == kAllCells ? Box::whole(field.layout()) : Box::of_cell(field.layout(), cell);
}

/// The host reads one number. To `Mode::track` it may also be all the cells of a field.
struct HostRead {
  const std::shared_ptr<Field>& field;
  Plane plane;
  int64_t cell;
  int component;  ///< Negative for all.
  Shield shield = Shield::None;

  Box box() const { return box_of(*field, cell); }
};

/// The host writes one number, or all the cells of a field.
struct HostWrite {
  const std::shared_ptr<Field>& field;
  Plane plane;
  int64_t cell;
  int component;                     ///< Negative for all.
  std::span<const Scalar> values;    ///< One for each of those components, unless there is an array.
  const std::byte* array = nullptr;  ///< As for `Field::copy_in`.
  Shield shield = Shield::None;
  const Block* dense = nullptr;  ///< Like `array`, but in the field's own space.
  /// If the one value is tracked. For more values it can only be a cut.
  NumberPointer number;
  const compiler::SourcePosition* position = nullptr;  ///< For messages.
  bool is_literal = false;                             ///< The values cannot come from anything that the host has read.
  bool is_update = false;                              ///< As `CustomCallMode` has it.

  Box box() const { return box_of(*field, cell); }
  void perform() const;
};

/// A call whose launches are not differentiated. A backward pass calls `partner` in their place, if there is one.
struct CustomCall {
  std::string name;
  compiler::SourcePosition position;
  std::function<void()> partner;
  Cut cut;  ///< If it was given a derivative that its partner cannot reach.

  Shield shield() const { return partner ? Shield::Replaced : Shield::NoGradient; }
};

/// Only the innermost tape lets a partner stand for a call. The modes around it differentiate what the call launches,
/// since a partner may use values from it whose own derivatives it does not carry back.
inline Shield opened(Shield shield) { return shield == Shield::Replaced ? Shield::None : shield; }
template <class Request>
Request opened(Request request) {
  request.shield = opened(request.shield);
  return request;
}

/// What a write to a gradient amounts to.
enum class GradientOrigin : uint8_t {
  Seed,      ///< A backward pass will carry it back.
  Computed,  ///< It is the result of one.
};

/// Whether a tape hears of what is asked, and may run it again.
enum class Recording : uint8_t { None, Once, Replayed };

/// By default everything goes on to the mode below.
class Mode : public Launcher {
 public:
  Mode() = default;
  Mode(const Mode&) = delete;
  Mode& operator=(const Mode&) = delete;
  virtual ~Mode() = default;

  virtual void launch(const KernelCall& call) { below().launch(call); }
  /// A single task from a mode above: one that a tape records, replays or reverses.
  void run(Runnable& runnable, const Launch& launch) override { below().run(runnable, launch); }
  virtual void operate(Operation operation) { below().operate(std::move(operation)); }
  virtual Scalar read(const HostRead& read) { return below().read(read); }
  /// Says in `number` what derivative the value of a read has.
  virtual void track(const HostRead& read, Number& number) { below().track(read, number); }
  virtual void write(const HostWrite& write) { below().write(write); }
  virtual void note_gradient(Field& field, const Box& box, GradientOrigin origin) {
    below().note_gradient(field, box, origin);
  }
  virtual void begin_call(const CustomCall& call) { below().begin_call(call); }
  virtual void end_call(const CustomCall& call, bool succeeded) { below().end_call(call, succeeded); }

  /// Whether what is asked here is a step of the program itself, rather than a part of one that is under way.
  virtual bool takes_steps() const { return below().takes_steps(); }
  /// Whether what is asked here under `shield` is differentiated.
  virtual bool tracks(Shield shield) const { return below().tracks(shield); }
  /// By how many modes, which is the highest order of derivative that can be asked for.
  virtual int depth(Shield shield) const { return below().depth(shield); }
  virtual Recording recording() const { return below().recording(); }

  Mode& below() const { return *below_; }

 private:
  friend class ModeStack;

  Mode* below_ = nullptr;
};

class ModeStack {
 public:
  explicit ModeStack(std::unique_ptr<Mode> bottom) { modes_.push_back(std::move(bottom)); }

  Mode& top() const { return *modes_.back(); }
  Mode& bottom() const { return *modes_.front(); }
  bool is_bare() const { return modes_.size() == 1; }
  /// The highest of its kind, or null.
  template <class Kind>
  Kind* find() const {
    for (size_t i = modes_.size(); i-- > 1;) {
      if (auto* found = dynamic_cast<Kind*>(modes_[i].get())) return found;
    }
    return nullptr;
  }

  template <class Kind, class... Arguments>
  Kind& push(Arguments&&... arguments) {
    auto mode = std::make_unique<Kind>(std::forward<Arguments>(arguments)...);
    Kind& pushed = *mode;
    pushed.below_ = &top();
    modes_.push_back(std::move(mode));
    return pushed;
  }
  /// It need not be on top, since threads share the stack.
  std::unique_ptr<Mode> remove(const Mode& mode);

 private:
  friend class Aside;

  std::vector<std::unique_ptr<Mode>> modes_;
};

}  // namespace pullback::runtime
