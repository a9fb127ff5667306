#include "runtime/replay/recorder.h"

#include <algorithm>

#include "core/fail.h"
#include "runtime/storage/host_space.h"

namespace pullback::runtime {
namespace {

using Contents = MemorySpace::Contents;

Box hull_of(const BoxSet& set) {
  Box hull = set.boxes().front();
  for (const Box& box : set.boxes()) hull = hull.hull(box);
  return hull;
}

bool has_bounds_from_data(const compiler::Kernel& kernel) {
  const auto is_from_data = [](const compiler::Task::Axis& axis) {
    return axis.begin.kind == compiler::Bound::Kind::Local || axis.end.kind == compiler::Bound::Kind::Local;
  };
  return std::ranges::any_of(kernel.tasks,
                             [&](const compiler::Task& task) { return std::ranges::any_of(task.axes, is_from_data); });
}

Block copy_array(const HostWrite& write) {
  const Field& field = *write.field;
  const int64_t count = field.layout().cells() * (write.component < 0 ? field.layout().components() : 1);
  const size_t bytes = count * size_of(field.type());
  Block copy = (write.dense != nullptr ? field.space() : *host_space()).allocate(bytes, Contents::Unset);
  if (write.dense == nullptr) {
    std::copy_n(write.array, bytes, copy.data());
  } else {
    Region source(write.dense->data(), field.type(), count);
    source.is_borrowed = write.dense->is_borrowed;
    field.space().apply(BulkOp::Save, source, Counterpart::packed(copy.data()));
  }
  return copy;
}

}  // namespace

// Below the tape, each task passes by itself, just before it runs.
class Recorder::Watch final : public Mode {
 public:
  explicit Watch(Recorder& recorder) : recorder_(recorder) {}

  void run(Runnable& runnable, const Launch& launch) override {
    if (recorder_.launch_ != nullptr && !recorder_.session_.observers().are_muted)
      recorder_.note_task(runnable, launch);
    below().run(runnable, launch);
  }

 private:
  Recorder& recorder_;
};

Recorder::Recorder(Session& session, Uses& uses)
    : Observer(session.observers()), session_(session), uses_(uses), watch_(&session.push_mode<Watch>(*this)) {}

void Recorder::finish() {
  if (watch_ != nullptr) session_.remove_mode(*std::exchange(watch_, nullptr));
  for (const auto& [field, values] : std::exchange(first_values_, {})) values->await_changes();
}

void Recorder::expect_variation() {
  varies_ = true;
  // What the earlier scripts did not need of the fields, the later ones may.
  for (const auto& [field, values] : first_values_) values->save_live_cells();
  first_values_.clear();
}

Recorder::Record& Recorder::record_of(Field& field) {
  const auto [entry, is_new] = records_.try_emplace(&field);
  Record& record = entry->second;
  if (!is_new) return record;
  const std::shared_ptr<Field> owned = field.shared_from_this();
  const auto known = first_values_.find(&field);
  record.first_values = known != first_values_.end() ? known->second : std::make_shared<FirstValues>(owned);
  record.whole = Box::whole(field.layout());
  script_->fields.insert(owned);
  order_.push_back(&field);
  return record;
}

void Recorder::note_access(Record& record, const Box& box, bool reads, bool writes, bool fills) const {
  if (box.empty()) return;
  FirstValues& values = *record.first_values;
  // With other values, a store that was made may not be.
  if (reads || (varies_ && !fills)) values.note_read(box);
  if (writes) values.note_write(box, fills);
  record.touched.add(box);
  if (writes) record.written.add(box);
  if (box != record.whole) return;
  record.knows_reads = record.knows_reads || reads || values.is_complete();
  record.knows_writes = record.knows_writes || (writes && values.is_complete());
}

void Recorder::note_task(Runnable& runnable, const Launch& launch) {
  if (!runnable.has_strayed) never_strayed_.insert(&runnable);
  const compiler::Kernel& kernel = launch_->program->code().kernel();
  std::span<const Box> boxes;
  for (const Use& use : uses_.of(runnable)) {
    Field& field = *launch.fields[use.buffer];
    Record* record = field.buffer().is_borrowed ? nullptr : &record_of(field);
    if (record != nullptr ? (use.writes ? record->knows_writes : record->knows_reads) : !use.reads) continue;
    if (boxes.empty()) boxes = runnable.find_boxes(launch.parameters, launch.range);
    const bool is_vague = runnable.has_strayed || (record == nullptr && varies_ && has_bounds_from_data(kernel));
    const Box box = is_vague ? Box::whole(field.layout()) : boxes[use.footprint];
    if (record == nullptr) {
      note_borrowed(field, box);
    } else {
      note_access(*record, box, use.reads, use.writes, !is_vague && use.fills(box));
    }
  }
}

// Launches that find the same share one copy. On a device, to compare would be to wait.
void Recorder::note_borrowed(Field& field, const Box& box) {
  if (box.empty()) return;
  CellCopy& last = last_borrowed_[{field.data(), box}];
  const Region cells = field.region(box);
  if (last.contents.size != cells.bytes() || !field.space().is_host ||
      field.space().differs(cells, Counterpart::packed(last.contents.data()))) {
    last = CellCopy::of(field, box);
  }
  extras().borrowed.emplace_back(&field, last);
}

Script::Extras& Recorder::extras() {
  if (!launch_->extras) launch_->extras = std::make_unique<Script::Extras>();
  return *launch_->extras;
}

// Gives whether its launches matter to a replay.
bool Recorder::meet(const Program& program) {
  const compiler::Signature& signature = program.signature();
  const std::vector<int>& written = program.code().written_buffers();
  bool matters = !signature.results.empty();
  for (const int buffer : written) {
    const Field& field = *program.field(buffer);
    matters = matters || !field.buffer().is_borrowed;
    if (field.buffer().is_borrowed)
      script_->no_variation = fmt::format("kernel {} writes {}, which is no tensor", signature.name, field.name());
  }
  const bool may_touch_any = varies_ && has_bounds_from_data(program.code().kernel());
  for (int buffer = 0; matters && buffer < std::ssize(program.fields()); ++buffer) {
    const std::shared_ptr<Field>& field = program.field(buffer);
    if (field) script_->fields.insert(field);
    if (!field || !may_touch_any || field->buffer().is_borrowed) continue;
    Record& record = record_of(*field);
    note_access(record, record.whole, /*reads=*/true, std::ranges::count(written, buffer) != 0, /*fills=*/false);
  }
  return matters;
}

void Recorder::on_launch(const std::shared_ptr<Program>& program, std::span<const Scalar> arguments, bool /*is_step*/) {
  const compiler::Signature& signature = program->signature();
  launch_ = nullptr;
  if (!program->code().used_planes().empty()) give_up(fmt::format("kernel {} uses a .grad or a .dual", signature.name));
  if (program->has_resizable_fields()) give_up(fmt::format("kernel {} uses a sparse field", signature.name));
  if (!listens()) return;
  const auto [known, is_new] = matters_.try_emplace(program.get());
  if (is_new) known->second = meet(*program);
  // One that only draws into an array, say, is not kept, and so its address may be used again.
  if (!known->second) return void(matters_.erase(known));
  script_->draws = script_->draws || signature.seed_parameter >= 0;
  const uint64_t draws = session_.repetition().draws - (signature.seed_parameter >= 0 ? 1 : 0);
  launch_ = &std::get<Script::Launch>(script_->actions.emplace_back(
      Script::Launch{program, {script_->scalars.copy(arguments), arguments.size()}, draws}));
}

// A solver may work behind the tape's back, and then tell it the result.
bool Recorder::listens() const { return failure_.empty() && session_.recording() != Recording::None; }

void Recorder::give_up(std::string reason) {
  if (listens()) failure_ = std::move(reason);
  launch_ = nullptr;
}

void Recorder::on_hand_reverse(const Program& program) {
  give_up(fmt::format("it calls {}.grad(); use ti.ad.grad in a kernel instead", program.signature().name));
}

void Recorder::on_nest() { give_up("it opens a tape or forward mode; use ti.ad.grad in a kernel instead"); }

void Recorder::on_operation(const Operation& operation) {
  if (!listens()) return;
  for (const std::shared_ptr<Field>& input : operation.inputs) {
    Record& record = record_of(*input);
    note_access(record, record.whole, /*reads=*/true, /*writes=*/false, /*fills=*/false);
  }
  for (const auto& [field, box] : operation.constants)
    note_access(record_of(*field), box, /*reads=*/true, /*writes=*/false, /*fills=*/false);
  for (const std::shared_ptr<Field>& output : operation.outputs) {
    Record& record = record_of(*output);
    note_access(record, record.whole, /*reads=*/false, /*writes=*/true, /*fills=*/true);
  }
  // There, a solve has taken no correction.
  if (call_ != nullptr && call_has_tangents_) {
    script_->no_tangents = fmt::format("it calls {} inside {}", operation.name, call_->name);
    if (call_->partner) script_->no_nesting = script_->no_tangents;
  }
  script_->actions.emplace_back(std::make_unique<Operation>(operation));
}

void Recorder::on_correction() {
  if (listens()) correction_ = script_->actions.size();
}

void Recorder::on_corrected() {
  if (correction_) script_->actions.emplace_back(Script::Corrected{*correction_});
  correction_.reset();
}

void Recorder::on_decision(const std::string& deed) {
  if (listens()) script_->no_variation = "it " + deed;
}

// A partner answers for what Python does in its call, but forward mode has no partners.
void Recorder::note_hidden_value(const std::string& what) {
  if (call_ != nullptr && call_->partner)
    script_->no_tangents = fmt::format("Python reads {} inside {}, which has a custom gradient", what, call_->name);
}

void Recorder::on_results(std::span<const Scalar> results) {
  if (!listens()) return;
  const compiler::Signature& signature = launch_->program->signature();
  extras().seen.assign(results.begin(), results.end());
  if (std::ranges::any_of(signature.results, [&](int buffer) { return signature.buffers[buffer].has_gradient; }))
    note_hidden_value("the result of kernel " + signature.name);
}

void Recorder::on_numbers(const CallNumbers& numbers) {
  if (launch_ == nullptr) return;
  // The arithmetic that it takes must come before it.
  Script::Launch launch = std::move(*launch_);
  script_->actions.pop_back();
  launch_ = &launch;
  for (const NumberArgument& argument : numbers.arguments) {
    if (const Script::Slot slot = slot_of(argument.number); slot != Script::kNoSlot)
      extras().arguments.emplace_back(argument.parameter, slot);
  }
  for (const NumberPointer& result : numbers.results)
    extras().results.push_back(result && result->carries ? add_slot(*result) : Script::kNoSlot);
  launch_ = &std::get<Script::Launch>(script_->actions.emplace_back(std::move(launch)));
}

void Recorder::add_read(const HostRead& read, Script::Slot slot) {
  Record& record = record_of(*read.field);
  note_access(record, read.box(), /*reads=*/true, /*writes=*/false, /*fills=*/false);
  Script::Read action{read.field, read.cell, read.component, slot};
  if (varies_ && read.cell == kAllCells) action.all_seen = CellCopy::of(*read.field, record.whole).contents;
  if (varies_ && read.cell != kAllCells) action.seen = read.field->read(read.cell, read.component);
  script_->actions.emplace_back(std::move(action));
}

// Inside a custom call, a read decides whether a later write is an update.
void Recorder::on_read(const HostRead& read) {
  if (read.field->pages) give_up("it reads a sparse field");
  if (!listens() || read.plane != Plane::Primal || (!varies_ && call_ == nullptr)) return;
  if (read.field->has_gradient()) note_hidden_value(read.field->name());
  add_read(read, Script::kNoSlot);
}

void Recorder::on_track(const HostRead& read, const NumberPointer& number) {
  if (!listens() || read.plane != Plane::Primal || !number->carries) return;
  if (varies_ || call_ != nullptr) script_->actions.pop_back();
  add_read(read, add_slot(*number));
}

Script::Slot Recorder::add_slot(const Number& number) { return slots_[number.serial] = script_->end_slot++; }

// Adds the arithmetic that leads to it from numbers that have slots.
Script::Slot Recorder::slot_of(const NumberPointer& number) {
  const auto is_derived = [](const Number* each) {
    return each != nullptr && each->carries && each->op != compiler::Op::Undef;
  };
  const auto known_slot = [&](const Number* each) {
    const auto found = each != nullptr ? slots_.find(each->serial) : slots_.end();
    if (found == slots_.end()) return Script::kNoSlot;
    if (found->second < script_->first_slot) imported_.insert(found->second);
    return found->second;
  };
  const auto is_pending = [&](const Number* each) { return is_derived(each) && !slots_.contains(each->serial); };
  for (std::vector<const Number*> pending = {number.get()}; !pending.empty();) {
    const Number* next = pending.back();
    if (!is_pending(next)) {
      pending.pop_back();
      continue;
    }
    const auto& [a, b] = next->operands;
    if (is_pending(a.number.get())) pending.push_back(a.number.get());
    if (is_pending(b.number.get())) pending.push_back(b.number.get());
    if (pending.back() != next) continue;
    script_->actions.emplace_back(Script::Arithmetic{
        next->op, {{{known_slot(a.number.get()), a.value}, {known_slot(b.number.get()), b.value}}}, add_slot(*next)});
  }
  return known_slot(number.get());
}

void Recorder::note_look(const NumberPointer& number, double value) {
  if (!listens()) return;
  if (const Script::Slot slot = slot_of(number); slot != Script::kNoSlot)
    script_->actions.emplace_back(Script::Look{slot, value});
}

void Recorder::on_write(const HostWrite& write) {
  if (write.field->pages) give_up("it writes a sparse field");
  if (write.plane != Plane::Primal && write.number) give_up("it stores a tracked number in a .grad or a .dual");
  if (!listens() || write.plane != Plane::Primal) return;
  const bool is_array = write.values.empty();
  // In a field that has not been met yet, it may as well have been there from the start.
  const bool is_met = records_.contains(write.field.get()) || first_values_.contains(write.field.get());
  if (is_array && !is_met && !varies_ && call_ == nullptr) return;
  const bool fills = write.component < 0 || write.field->layout().components() == 1;
  note_access(record_of(*write.field), write.box(), /*reads=*/false, /*writes=*/true, fills);
  const Script::Slot slot = slot_of(write.number);
  script_->actions.emplace_back(Script::Write{.field = write.field,
                                              .cell = write.cell,
                                              .component = write.component,
                                              .values = {script_->scalars.copy(write.values), write.values.size()},
                                              .array = is_array ? copy_array(write) : Block{},
                                              .is_on_host = write.dense == nullptr,
                                              .is_literal = write.is_literal,
                                              .slot = slot});
}

void Recorder::on_call(const CustomCall& call) {
  if (!listens()) return;
  auto action = std::make_unique<Script::Call>(call, !passes_tangents);
  call_ = &action->call;
  call_has_tangents_ = call.partner || passes_tangents;
  has_partners_ = has_partners_ || call.partner;
  script_->actions.emplace_back(std::move(action));
}

void Recorder::on_return() {
  call_ = nullptr;
  script_->actions.emplace_back(Script::Return{});
}

void Recorder::add_port(Field& field, const Record& record, ArrayCopies& copies) {
  if (record.whole.empty() || (record.touched.empty() && !has_partners_)) return;
  // A partner may use any cell of the fields that it finds.
  const auto extent = [&](const BoxSet& cells) { return has_partners_ ? record.whole : hull_of(cells); };
  FirstValues& values = *record.first_values;
  Port port{field.shared_from_this(), extent(record.touched), std::nullopt, field.has_gradient(), record.first_values};
  if (!record.written.empty()) port.written = extent(record.written);
  // Cells between the written ones pass through.
  if (varies_ && port.written) values.note_read(*port.written);
  port.reads_first_values = values.may_be_live(port.touched);
  if (field.is_external()) {
    if (port.written) port.cut = session_.cuts().find(field, Plane::Primal, *port.written);
    if (!varies_ && values.needs_present_values()) values.keep(take_copy(copies, field, port.touched));
  } else if (varies_ || port.carries) {
    first_values_[&field] = record.first_values;
  } else {
    values.await_changes();
  }
  script_->ports.push_back(std::move(port));
}

std::shared_ptr<Script> Recorder::cut(ArrayCopies& copies) {
  for (const Runnable* runnable : std::exchange(never_strayed_, {})) {
    if (runnable->has_strayed)
      refuse_replay(fmt::format("an index left its axis in kernel {}", runnable->analysed().signature.name));
  }
  for (Field* field : std::exchange(order_, {})) add_port(*field, records_.at(field), copies);
  if (!failure_.empty()) refuse_replay(failure_);
  if (std::exchange(correction_, std::nullopt)) script_->no_nesting = "a solve's operator writes or computes a tensor";
  script_->imported.assign(imported_.begin(), imported_.end());
  auto next = std::make_shared<Script>();
  next->first_slot = next->end_slot = script_->end_slot;
  records_.clear();
  matters_.clear();
  imported_.clear();
  has_partners_ = false;
  launch_ = nullptr;
  return std::exchange(script_, std::move(next));
}

}  // namespace pullback::runtime
