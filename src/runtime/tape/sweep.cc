#include "runtime/tape/sweep.h"

#include <numeric>
#include <utility>

namespace pullback::runtime {
namespace {

using compiler::kReadMark;
using compiler::StoreRule;

// Of one component, in one cell or in all.
double sum_of_gradients(const HostStep& write) {
  const Field& gradient = write.field->gradient();
  const compiler::Layout& layout = gradient.layout();
  if (write.box.cells() == 1)
    return gradient.read(write.box.span_in(layout).first, write.component).as_double(gradient.type());
  const std::vector<double> all = gradient.numbers();
  const auto first = all.begin() + write.component * layout.plane();
  return std::accumulate(first, first + layout.cells(), 0.0);
}

}  // namespace

Sweep::Sweep(Device& device, Launcher& launcher, Outer* outer, const Histories& histories, bool retain_grad,
             NumberAdjoints& numbers, StackAccount& stacks)
    : space_(*device.space()),
      launcher_(launcher),
      outer_(outer),
      histories_(histories),
      retain_grad_(retain_grad),
      numbers_(numbers),
      stacks_(stacks) {
  for (const auto& [field, history] : histories_) {
    if (!field->has_gradient()) continue;
    Field::GradientState& state = field->gradient_state;
    for (const Box& box : std::exchange(state.seeds, {})) state.computed.add(box);
    state.read = state.mixed = {};
    for (const Box& box : history.touched.boxes()) state.computed.add(box);
    if (field->is_external()) state.computed.add(Box::whole(field->layout()));
  }
  try {
    for (const auto& [field, history] : histories_) {
      if (rule_for(*field) == StoreRule::Shadow) make_shadow(*field);
    }
  } catch (...) {
    drop_shadows();
    throw;
  }
}

void Sweep::make_shadow(Field& field) const {
  if (outer_ == nullptr) return void(field.require(Plane::Shadow));
  const Box whole = Box::whole(field.layout());
  field.exchange(Plane::Shadow, outer_->borrow(field, whole));
  apply(outer_, BulkOp::Fill, *field.find(Plane::Shadow), whole, nullptr);
}

void Sweep::apply_with_shadow(BulkOp op, Field& field, const Box& box, int component) const {
  apply(outer_, op, field.gradient(), box, field.find(Plane::Shadow), component, kReadMark);
}

void Sweep::drop_shadows() const {
  for (const auto& [field, history] : histories_) field->drop_shadow();
}

// A partner leaves no marks in a shadow, and of external memory the tape knows too little.
StoreRule Sweep::rule_for(Field& field) const {
  if (!field.has_gradient()) return StoreRule::Leave;
  if (!retain_grad_ || field.is_external() || field.is_internal()) return StoreRule::Zero;
  const History& history = histories_.at(&field);
  if (!history.overwritten) return StoreRule::Leave;
  return history.seen_by_partners.empty() ? StoreRule::Shadow : StoreRule::Zero;
}

void Sweep::reverse(const Step& step) {
  if (const auto* task = std::get_if<TaskStep>(&step.action)) {
    if (task->shield == Shield::None) reverse(*task, step.launch);
  } else if (const auto* host = std::get_if<HostStep>(&step.action)) {
    if (host->number) numbers_[host->number.get()] += sum_of_gradients(*host);
    // What cleared a pool stands for the cells that have been added to it since, too.
    const bool is_all = host->field->is_resizable() && host->box.cells() > 1;
    if (!host->passes_gradient)
      reverse_store(*host->field, is_all ? Box::whole(host->field->layout()) : host->box, host->component);
  } else if (const auto* operation = std::get_if<std::shared_ptr<const Operation>>(&step.action)) {
    reverse(**operation);
  }
}

std::vector<StoreRule> Sweep::rules_for(const Program& program) const {
  std::vector<StoreRule> rules;
  for (Field* field : program.fields()) rules.push_back(field != nullptr ? rule_for(*field) : StoreRule::Zero);
  return rules;
}

Runnable& Sweep::reverse_of(const TaskStep& step) {
  std::vector<Runnable*>& reverses = reverses_[step.program];
  reverses.resize(step.program->code().task_count());
  Runnable*& saving = reverses[step.task];
  if (saving == nullptr) saving = &step.program->code().reverse(step.task, rules_for(*step.program));
  if (!stacks_.calls_for_recomputing(*saving, step.parameters, step.range, outer_ != nullptr)) return *saving;
  return step.program->code().reverse(step.task, rules_for(*step.program), compiler::LongLoops::Recomputed);
}

// They start as zeros.
Locals Sweep::gradients_of_locals(const Program& program, int64_t launch) {
  const size_t bytes = program.code().local_bytes();
  if (std::exchange(launch_, launch) != launch || local_gradients_.size < bytes) {
    if (local_gradients_.size < bytes) local_gradients_ = space_.allocate(bytes, MemorySpace::Contents::Unset);
    space_.clear(local_gradients_.data(), bytes);
  }
  return {space_, program.signature(), local_gradients_.data()};
}

void Sweep::reverse(const NumberStep& step) {
  using Kind = NumberStep::Kind;
  const Number& number = *step.number;
  if (step.kind == Kind::Argument) {
    numbers_[&number] += gradients_of_locals(*step.program, step.launch).get(step.part);
    return;
  }
  const auto entry = numbers_.extract(&number);
  const double adjoint = entry ? entry.mapped() : 0;
  if (step.kind == Kind::Result) return gradients_of_locals(*step.program, step.launch).set(step.part, adjoint);
  for (const Number::Operand& operand : number.operands) {
    if (operand.number) numbers_[operand.number.get()] += chain(adjoint, operand.partial);
  }
  if (step.kind != Kind::Read) return;
  Field& gradient = step.field->gradient();
  const Type type = gradient.type();
  gradient.write(step.cell, step.part,
                 Scalar::of_float(type, gradient.read(step.cell, step.part).as_double(type) + adjoint));
  if (rule_for(*step.field) == StoreRule::Shadow)
    step.field->find(Plane::Shadow)->write(step.cell, step.part, Scalar::of_float(type, kReadMark));
}

void Sweep::reverse(const TaskStep& step, int64_t launch) {
  gradients_of_locals(*step.program, launch);
  Runnable& runnable = reverse_of(step);
  if (runnable.analysed().task.body.instructions.empty()) return;
  KeptValues kept = step.kept;
  launcher_.run(runnable, {.fields = step.program->fields(),
                           .parameters = step.parameters,
                           .locals = step.locals,
                           .local_derivatives = local_gradients_.data(),
                           .range = step.range,
                           .strays = step.strayed,
                           .kept = &kept,
                           .stacks = &stacks_});
}

void Sweep::reverse(const Operation& operation) {
  if (operation.backward) operation.backward();
  if (operation.linear) {
    const Operation product = operation.product(operation.outputs.front()->gradient(),
                                                operation.inputs.front()->gradient(), /*transposed=*/true);
    outer_ != nullptr ? outer_->operate(product) : product.forward();
  }
  for (const std::shared_ptr<Field>& output : operation.outputs)
    reverse_store(*output, Box::whole(output->layout()), -1);
  for (const std::shared_ptr<Field>& input : operation.inputs) {
    if (rule_for(*input) != StoreRule::Shadow) continue;
    apply(outer_, BulkOp::Fill, *input->find(Plane::Shadow), Box::whole(input->layout()), nullptr, -1, kReadMark);
  }
}

// What the reverse of a kernel's store does.
void Sweep::reverse_store(Field& field, const Box& box, int component) const {
  const StoreRule rule = rule_for(field);
  if (rule == StoreRule::Zero) apply(outer_, BulkOp::Fill, field.gradient(), box, nullptr, component);
  if (rule == StoreRule::Shadow) apply_with_shadow(BulkOp::Retire, field, box, component);
}

void Sweep::finish() {
  for (const auto& [field, history] : histories_) {
    if (rule_for(*field) != StoreRule::Shadow) continue;
    // Marked once it is shown, since boxes may overlap.
    for (const Box& box : history.touched.boxes()) apply_with_shadow(BulkOp::Reveal, *field, box, -1);
  }
}

}  // namespace pullback::runtime
