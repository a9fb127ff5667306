#include "runtime/session/cuts.h"

#include <fmt/format.h>

#include <algorithm>

#include "compiler/autodiff/activity.h"

namespace pullback::runtime {
namespace {

using compiler::Access;

bool loses_gradient(const Field& field) { return !field.has_gradient() && !field.stops_gradient; }

Cut describe_missing_gradient(const Field& field, const std::string& writer, const compiler::SourcePosition& position) {
  const std::string cure =
      field.is_external()
          ? "is an array with no room for a gradient. Pass a ti.ndarray with needs_grad=True or a tensor that requires "
            "one, or annotate the argument with ti.types.ndarray(needs_grad=False) if the gradient should stop there"
          : "was created without needs_grad. Give it needs_grad=True to let the gradient through, or needs_grad=False "
            "to stop it there; ti.init(infer_grad=...) answers for all such fields";
  return std::make_shared<const std::string>(
      fmt::format("the loss depends on {0}, which {1} computes from values with a gradient, but {0} {2}.\n{3}",
                  field.name(), writer, cure, position.to_string()));
}

Cut describe_bit_cast(const compiler::Signature& signature, int32_t position) {
  return std::make_shared<const std::string>(fmt::format(
      "the loss depends on a float that is made of the bits of another, which kernel {} takes with bit_cast, and bits "
      "have no derivative. Use arithmetic instead, give the kernel a custom gradient, or stop the gradient with "
      "ti.stop_grad.\n{}",
      signature.name, signature.positions[position].to_string()));
}

// A partner has no way to give a number its gradient.
Cut cut_of(const Number& number, Shield shield, const std::string& receiver) {
  if (number.cut || shield != Shield::Replaced) return number.cut;
  return describe_hidden_number(receiver);
}

}  // namespace

Cut describe_hidden_number(const std::string& receiver) {
  return std::make_shared<const std::string>(fmt::format(
      "the loss depends on a number with a derivative that {} was given inside a grad_replaced call, whose custom "
      "gradient cannot reach it. Store the number in a field before the call, or pass ti.ad.constant(number).",
      receiver));
}

void Cuts::Part::add(const Box& box, const Cut& cause, bool privately) {
  if (cells.empty() || (is_private && !privately)) {
    cut = cause;
    is_private = privately;
  }
  cells.add(box);
}

// The passage of cuts through one launch.
class Cuts::Launch {
 public:
  Launch(Cuts& cuts, const KernelCall& call, Shield shield)
      : cuts_(cuts), call_(call), program_(*call.program), shield_(shield), locals_(program_.fields().size()) {}

  void follow(MemorySpace& space) {
    KernelCode& code = program_.code();
    for (size_t task = 0; task < code.task_count(); ++task) {
      const Range range = code.range_of(task, call_.parameters, space, call_.locals);
      if (range.iterations() == 0) continue;
      code.flows(task).find_boxes(call_.parameters, range);
      follow(code.flows(task), code.kernel().tasks[task].ordered);
    }
    for (size_t i = 0; call_.numbers != nullptr && i < call_.numbers->results.size(); ++i)
      call_.numbers->results[i]->cut = locals_[code.signature().results[i]];
  }

 private:
  void follow(Flows& flows, bool is_ordered) {
    carried_.assign(flows.accesses().size(), nullptr);
    for (const NumberArgument& argument : call_.arguments()) {
      const Cut cut = cut_of(*argument.number, shield_, "kernel " + program_.signature().name);
      if (cut && shield_ != Shield::NoGradient) carry(flows.derivatives_of_parameter(argument.parameter), cut);
    }
    for (const auto& [write, position] : flows.bit_flows()) {
      if (shield_ == Shield::None) carry({write}, describe_bit_cast(program_.signature(), position));
    }
    // In a serial loop, a write can reach an earlier load on the next trip.
    for (bool is_first = true, changed = true; std::exchange(changed, false); is_first = false) {
      for (const Access& access : flows.accesses()) {
        const bool repeats = is_ordered || !access.loops.empty();
        if (access.instruction->immediate == compiler::kPassesGradient) continue;
        if (!access.instruction->results.empty() && (is_first || repeats)) {
          if (const Cut* cut = find(flows, access))
            changed = (carry(flows.derivatives_of(access), *cut) && repeats) || changed;
        }
        if (access.writes()) changed = (write(flows, access, is_first) && is_first && repeats) || changed;
      }
    }
  }

  bool carry(const std::vector<int>& writes, const Cut& cut) {
    bool is_news = false;
    for (const int write : writes) {
      if (carried_[write]) continue;
      carried_[write] = cut;
      is_news = true;
    }
    return is_news;
  }

  Part* part_of(const Access& access) {
    const compiler::Place place = access.place();
    if (place.array() != last_array_) last_marks_ = cuts_.look_up(*program_.fields()[place.buffer], place.plane);
    last_array_ = place.array();
    return last_marks_ != nullptr ? &last_marks_->parts[place.component] : nullptr;
  }

  const Cut* find(const Flows& flows, const Access& load) {
    const int buffer = load.place().buffer;
    if (program_.fields()[buffer] == nullptr) return locals_[buffer] ? &locals_[buffer] : nullptr;
    const Part* part = part_of(load);
    if (part == nullptr || (part->is_private && shield_ == Shield::Replaced)) return nullptr;
    return part->cells.meets(flows.box_of(load)) ? &part->cut : nullptr;
  }

  // Gives whether it spreads a cut.
  bool write(Flows& flows, const Access& access, bool may_clear) {
    const auto [buffer, component, plane] = access.place();
    const std::shared_ptr<Field>& field = program_.field(buffer);
    const Cut& carried = carried_[access.number];
    if (!field) return carried && (locals_[buffer] = carried);
    if (plane == Plane::Primal && field->stops_gradient) return false;
    const auto is_lost_here = [&] {
      return plane == Plane::Primal && loses_gradient(*field) && flows.is_varied(access);
    };
    if (!carried && !is_lost_here()) {
      Part* part = may_clear && access.instruction->op == compiler::Op::Store ? part_of(access) : nullptr;
      if (part != nullptr && flows.fills_box(access)) part->cells.remove_within(flows.box_of(access));
      return false;
    }
    last_array_ = -1;
    Part& part = cuts_.marks_of(field, plane).parts[component];
    const bool privately = !carried && shield_ == Shield::Replaced;
    Cut cut = carried;
    if (!cut && (part.cells.empty() || part.is_private != privately)) {
      const compiler::Signature& signature = program_.signature();
      cut = describe_missing_gradient(*field, "kernel " + signature.name,
                                      signature.positions[access.instruction->position]);
    }
    part.add(flows.box_of(access), cut, privately);
    return true;
  }

  Cuts& cuts_;
  const KernelCall& call_;
  const Program& program_;
  Shield shield_;
  std::vector<Cut> locals_;   // By buffer.
  std::vector<Cut> carried_;  // By write of the present task.
  int last_array_ = -1;
  Marks* last_marks_ = nullptr;
};

Cuts::Marks* Cuts::look_up(const Field& field, Plane plane) {
  const auto found = marks_.find({&field, plane});
  return found == marks_.end() || found->second.owner.expired() ? nullptr : &found->second;
}

Cuts::Marks& Cuts::marks_of(const std::shared_ptr<Field>& field, Plane plane) {
  if (Marks* known = look_up(*field, plane)) return *known;
  if (marks_.size() >= next_sweep_) {
    std::erase_if(marks_, [](const auto& entry) { return entry.second.owner.expired(); });
    next_sweep_ = 2 * marks_.size();
  }
  return marks_[{field.get(), plane}] = {field, std::vector<Part>(field->layout().components())};
}

void Cuts::follow(const KernelCall& call, Shield shield, MemorySpace& space) {
  const std::span<Field* const> fields = call.program->fields();
  const auto is_marked = [&](const Field* field) {
    return field != nullptr &&
           (look_up(*field, Plane::Primal) != nullptr || look_up(*field, Plane::Gradient) != nullptr);
  };
  const auto brings_cut = [&](const NumberArgument& each) { return each.number->cut || shield == Shield::Replaced; };
  const auto makes_cut = [&](int buffer) { return loses_gradient(*fields[buffer]); };
  if (call.program->code().writes_float_bits() ||
      std::ranges::any_of(call.program->code().varied_buffers(), makes_cut) ||
      std::ranges::any_of(call.arguments(), brings_cut) || (!empty() && std::ranges::any_of(fields, is_marked))) {
    Launch(*this, call, shield).follow(space);
  }
}

void Cuts::follow(const Operation& operation) {
  Cut cut;
  for (const std::shared_ptr<Field>& input : operation.inputs) {
    if (!cut) cut = find(*input, Plane::Primal, Box::whole(input->layout()));
  }
  const bool is_varied = std::ranges::any_of(operation.inputs, &Field::has_gradient);
  for (const std::shared_ptr<Field>& output : operation.outputs) {
    const bool is_first = !cut && is_varied && is_float(output->type()) && loses_gradient(*output);
    set(output, Plane::Primal, Box::whole(output->layout()), -1,
        is_first ? describe_missing_gradient(*output, operation.name, operation.position) : cut);
  }
}

void Cuts::set(const std::shared_ptr<Field>& field, Plane plane, const Box& box, int component, const Cut& cut) {
  Marks* marks = cut && !field->stops_gradient ? &marks_of(field, plane) : look_up(*field, plane);
  for (int each = 0; marks != nullptr && each < std::ssize(marks->parts); ++each) {
    if (component >= 0 && each != component) continue;
    cut ? marks->parts[each].add(box, cut, /*privately=*/false) : marks->parts[each].cells.remove_within(box);
  }
}

Cut Cuts::find(const Field& field, Plane plane, const Box& box, int component) {
  const Marks* marks = look_up(field, plane);
  for (int each = 0; marks != nullptr && each < std::ssize(marks->parts); ++each) {
    if ((component < 0 || each == component) && marks->parts[each].cells.meets(box)) return marks->parts[each].cut;
  }
  return nullptr;
}

// To forward mode, a call with a partner is like any other.
void CutMode::launch(const KernelCall& call) {
  below().launch(call);
  if (call.shield == Shield::NoGradient && !call.cuts) return;
  const Shield shield = below().tracks(call.shield) ? Shield::None : call.shield;
  cuts_.follow(call, shield, space_);
  if (shield != Shield::Replaced || !cut_of_call_) return;
  for (const int buffer : call.program->code().written_buffers()) {
    const std::shared_ptr<Field>& field = call.program->field(buffer);
    if (is_float(field->type())) cuts_.set(field, Plane::Primal, Box::whole(field->layout()), -1, cut_of_call_);
  }
}

void CutMode::begin_call(const CustomCall& call) {
  cut_of_call_ = call.cut;
  below().begin_call(call);
}

void CutMode::operate(Operation operation) {
  cuts_.follow(operation);
  below().operate(std::move(operation));
}

void CutMode::track(const HostRead& read, Number& number) {
  below().track(read, number);
  if (!cuts_.empty() && below().tracks(read.shield))
    number.cut = cuts_.find(*read.field, read.plane, read.box(), read.component);
}

void CutMode::write(const HostWrite& write) {
  below().write(write);
  if (write.is_update) return;
  Cut cut = write.shield == Shield::Replaced && !below().tracks(write.shield) ? cut_of_call_ : nullptr;
  if (write.number && write.shield != Shield::NoGradient && is_float(write.field->type())) {
    cut = cut_of(*write.number, below().tracks(write.shield) ? Shield::None : write.shield, write.field->name());
    if (!cut && write.plane == Plane::Primal && loses_gradient(*write.field))
      cut = describe_missing_gradient(*write.field, "the host",
                                      write.position ? *write.position : compiler::SourcePosition{});
  }
  if (cut || !cuts_.empty()) cuts_.set(write.field, write.plane, write.box(), write.component, cut);
}

}  // namespace pullback::runtime
