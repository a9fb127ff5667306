// How a tape records tracked numbers. Most are only printed or drawn, so it hears of one when the host hands it back,
// and then enters the reads that it came from at their own places among the steps.
#include <algorithm>
#include <ranges>

#include "runtime/tape/tape.h"

namespace pullback::runtime {

void Tape::note_source(const std::shared_ptr<Field>& field, int64_t cell, int component, Number& number) {
  number.source = {weak_from_this(), steps_.size(), field, cell, component};
  history_of(field).is_read_by_host = true;
}

void Tape::note_result(const Program& program, int buffer, Number& number) {
  gave_results_ = gave_results_ || number.carries;
  number.source = {.tape = weak_from_this(),
                   .position = steps_.size(),
                   .part = buffer,
                   .program = &program,
                   .launch = launches_ - 1};
}

void Tape::note_argument(const std::shared_ptr<Program>& program, int buffer, const NumberPointer& number) {
  enrol(program);
  record_number(number);
  number_steps_.push_back({.kind = NumberStep::Kind::Argument,
                           .position = steps_.size(),
                           .serial = Number::next_serial(),
                           .number = number,
                           .part = buffer,
                           .program = program.get(),
                           .launch = launches_});
}

void Tape::record_number(const NumberPointer& root) {
  for (std::vector<NumberPointer> pending = {root}; !pending.empty();) {
    const NumberPointer number = std::move(pending.back());
    pending.pop_back();
    if (!number || !number->carries || std::exchange(number->is_recorded, true)) continue;
    if (number->op == compiler::Op::Undef) {
      // With deferred tapes, it may come from an earlier one.
      if (const std::shared_ptr<Tape> tape = number->source.tape.lock()) tape->record_source(number);
      continue;
    }
    number_steps_.push_back({NumberStep::Kind::Arithmetic, steps_.size(), number->serial, number});
    for (const Number::Operand& operand : number->operands) pending.push_back(operand.number);
  }
}

void Tape::record_source(const NumberPointer& number) {
  const Number::Source& source = number->source;
  const std::shared_ptr<Field> field = source.field.lock();
  number_steps_.push_back({field ? NumberStep::Kind::Read : NumberStep::Kind::Result, source.position, number->serial,
                           number, field.get(), source.cell, source.part, source.program, source.launch});
  if (!field) return;
  History& history = history_of(field);
  const Box cell = Box::of_cell(field->layout(), source.cell);
  history.touched.add(cell);
  history.overwritten = history.overwritten || history.written_until > source.position;
  // What the host has written there since is no input after all.
  for (const int64_t wanted : {source.cell, kAllCells}) {
    for (auto write = history.input_writes.lower_bound({wanted, source.position});
         write != history.input_writes.end() && write->first == wanted; ++write) {
      auto& step = std::get<HostStep>(steps_[write->second].action);
      if (step.component < 0 || step.component == source.part) step.passes_gradient = false;
    }
  }
}

std::span<const NumberStep> Tape::number_steps() const {
  std::ranges::sort(number_steps_, {}, [](const NumberStep& step) { return std::pair(step.position, step.serial); });
  return number_steps_;
}

}  // namespace pullback::runtime
