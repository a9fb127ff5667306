#include "runtime/diagnostics/journal.h"

#include <algorithm>

#include "compiler/ir/evaluate.h"
#include "core/fail.h"
#include "core/scope_exit.h"

namespace pullback::runtime {

Journal::Journal(Session& session, GradcheckOptions options)
    : Observer(session.observers()),
      session_(session),
      options_(std::move(options)),
      draws_(session.repetition().draws),
      fields_(session.live_fields()) {
  for (const std::shared_ptr<Field>& field : fields_) initial_.save(*field, Box::whole(field->layout()));
}

void Journal::add(std::function<void()> entry) {
  if (!loss_) entries_.push_back(std::move(entry));
}

void Journal::on_launch(const std::shared_ptr<Program>& program, std::span<const Scalar> arguments, bool /*is_step*/) {
  if (loss_) return;
  Snapshot borrowed;
  for (int buffer = 0; buffer < std::ssize(program->fields()); ++buffer) {
    const std::shared_ptr<Field>& field = program->field(buffer);
    if (!field) continue;
    if (std::ranges::count(fields_, field) == 0) {
      fields_.push_back(field);
      initial_.save(*field, Box::whole(field->layout()));
    }
    // Memory with a gradient carries what earlier launches worked out.
    if (field->is_external() && !field->has_gradient()) borrowed.save(*field, Box::whole(field->layout()));
  }
  latest_numbers_ = std::make_shared<CallNumbers>();
  add([this, program, noted = latest_numbers_, borrowed = std::move(borrowed),
       values = std::vector(arguments.begin(), arguments.end())]() mutable {
    const compiler::Signature& signature = program->signature();
    CallNumbers numbers;
    for (const NumberArgument& argument : noted->arguments) {
      if (!argument.number->carries) continue;
      const auto& [value, number] = repeat(argument.number);
      values[argument.parameter] = Scalar::of_float(signature.parameters[argument.parameter], value);
      if (number) numbers.arguments.push_back({argument.parameter, number});
    }
    borrowed.restore();
    const std::vector<Scalar> results = session_.launch(program, values, &numbers);
    numbers.results.resize(results.size());
    for (size_t i = 0; i < noted->results.size(); ++i) {
      repeated_[noted->results[i].get()] = {results[i].as_double(signature.buffers[signature.results[i]].type),
                                            numbers.results[i]};
    }
  });
}

void Journal::on_operation(const Operation& operation) {
  add([this, operation] { session_.run(operation); });
}

void Journal::on_numbers(const CallNumbers& numbers) {
  if (!loss_) *latest_numbers_ = numbers;
}

void Journal::on_track(const HostRead& read, const NumberPointer& number) {
  add([this, number, field = read.field, plane = read.plane, cell = read.cell, component = read.component] {
    Repeated& again = repeated_[number.get()];
    again.value = session_.read(field, plane, cell, component, &again.number).as_double(field->type_on(plane));
  });
}

// Works the host's arithmetic out again, from the reads and results of this repetition.
const Journal::Repeated& Journal::repeat(const NumberPointer& number) {
  for (std::vector<const Number*> pending = {number.get()}; !pending.empty();) {
    const Number* next = pending.back();
    std::array<Number::Operand, 2> operands = next->operands;
    for (Number::Operand& operand : operands) {
      if (!operand.number || repeated_.contains(next)) continue;
      const auto known = repeated_.find(operand.number.get());
      if (known == repeated_.end()) pending.push_back(operand.number.get());
      if (known != repeated_.end()) operand = {known->second.number, known->second.value};
    }
    if (pending.back() != next) continue;
    pending.pop_back();
    if (repeated_.contains(next)) continue;
    const auto scalar = [&](size_t i) { return Scalar::of_float(Type::F64, operands.at(i).value); };
    const double value = evaluate(next->op, Type::F64, scalar(0), scalar(1)).as_double(Type::F64);
    repeated_[next] = {value, derive(next->op, value, operands)};
  }
  return repeated_.at(number.get());
}

void Journal::on_write(const HostWrite& write) {
  if (loss_) return;
  const std::shared_ptr<Field> field = write.field;
  const Type type = field->type_on(write.plane);
  const int64_t cell = write.cell;
  const int component = write.component;
  if (write.number && write.number->carries) {
    return add([=, this, plane = write.plane, noted = write.number] {
      const auto& [value, number] = repeat(noted);
      const Scalar stored = Scalar::of_float(type, value);
      session_.write({.field = field,
                      .plane = plane,
                      .cell = cell,
                      .component = component,
                      .values = {&stored, 1},
                      .number = number});
    });
  }
  const int64_t count = field->layout().cells() * (component < 0 ? field->layout().components() : 1);
  std::vector<std::byte> image(write.values.empty() ? count * size_of(type) : 0);
  if (write.array != nullptr) std::copy_n(write.array, image.size(), image.data());
  if (write.dense != nullptr) {
    Region source(write.dense->data(), type, count);
    source.is_borrowed = write.dense->is_borrowed;
    field->space().download(source, image.data());
  }
  add([=, this, plane = write.plane, values = std::vector(write.values.begin(), write.values.end()),
       array = std::move(image)] {
    session_.write({field, plane, cell, component, values, array.empty() ? nullptr : array.data()});
  });
}

void Journal::on_call(const CustomCall& call) {
  add([this, call] { session_.begin_custom_call(call); });
}

void Journal::on_nest() {
  if (loss_) return;
  fail<Unsupported>("grad_check cannot repeat a derivative that is taken inside its tape; use ti.ad.gradcheck");
}

void Journal::on_return() {
  add([this] { session_.end_custom_call(); });
}

void Journal::check() {
  Snapshot present;
  present.save_cells_of(initial_);
  Session::Repetition repetition = session_.repetition();
  const ScopeExit put_back([&, last = repetition] {
    present.restore();
    session_.set_repetition(last);
  });
  initial_.restore();
  repetition.draws = draws_;
  session_.set_repetition(repetition);
  const auto compute = [&] {
    repeated_.clear();
    for (const std::function<void()>& entry : entries_) entry();
  };
  gradcheck(session_, compute, loss_, options_);
}

}  // namespace pullback::runtime
