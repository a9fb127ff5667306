#include "runtime/solvers/routine.h"

#include <algorithm>

#include "compiler/autodiff/activity.h"
#include "core/fail.h"

namespace pullback::runtime {

class Routine::Listener final : public Interceptor {
 public:
  Listener(Routine& routine, Session& session, const Site& site) : routine_(routine), session_(session), site_(site) {
    session.set_interceptor(this);
  }
  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;
  ~Listener() { session_.set_interceptor(nullptr); }

  bool launch(const std::shared_ptr<Program>& program, std::span<const Scalar> parameters,
              bool takes_numbers) override {
    KernelCode& code = program->code();
    if (!code.signature().results.empty()) {
      if (!code.written_buffers().empty() ||
          std::ranges::any_of(program->fields(), [&](Field* f) { return is_own(f); }))
        refuse(fmt::format("gets a result from kernel {}", code.signature().name));
      return false;
    }
    const Call call{program, {parameters.begin(), parameters.end()}};
    routine_.steps_.emplace_back(call);
    routine_.takes_numbers_ = routine_.takes_numbers_ || takes_numbers;
    for (int buffer = 0; buffer < std::ssize(program->fields()); ++buffer) {
      if (program->field(buffer)) use_of(program->field(buffer));
    }
    for (size_t task = 0; task < code.task_count(); ++task) note_task(call, task);
    return true;
  }

  void write(const HostWrite& write) override {
    if (write.plane != Plane::Primal || write.values.empty())
      refuse(fmt::format("copies an array or writes a derivative to {} in Python", write.field->name()));
    routine_.steps_.emplace_back(
        Write{write.field.get(), write.cell, write.component, {write.values.begin(), write.values.end()}});
    routine_.takes_numbers_ = routine_.takes_numbers_ || write.number;
    use_of(write.field).is_written = true;
  }

  void note_read(const Field& field) override {
    if (is_own(&field)) refuse(fmt::format("reads {} in Python", field.name()));
  }

  [[noreturn]] void refuse(const std::string& deed) const override {
    fail<Unsupported>(
        "the function that {} was given {}. Inside a tape or forward mode it must only launch kernels, so that they "
        "can be repeated; keep what it computes in fields, and take derivatives with ti.ad.grad in a kernel.\n{}",
        site_.name, deed, site_.position.to_string());
  }

 private:
  // Whether its values depend on steps that have not been carried out.
  bool is_own(const Field* field) const {
    const auto use = routine_.uses_.find(field);
    return field == routine_.operand_.get() || (use != routine_.uses_.end() && use->second.is_written);
  }

  Use& use_of(const SharedField& field) {
    Use& use = routine_.uses_[field.get()];
    if (!std::exchange(use.field, field) && field->buffer().is_borrowed) {
      use.copy = std::make_shared<Field>(field->name(), field->type(), field->layout(), session_.device().space());
      copy_memory(*use.copy, *field);
    }
    return use;
  }

  void note_task(const Call& call, size_t task) {
    KernelCode& code = call.program->code();
    const auto is_local = [](const compiler::Task::Axis& axis) {
      return axis.begin.kind == compiler::Bound::Kind::Local || axis.end.kind == compiler::Bound::Kind::Local;
    };
    const bool has_boxes = std::ranges::none_of(code.kernel().tasks[task].axes, is_local);
    Flows& flows = code.flows(task);
    if (has_boxes) {
      const Range range = code.range_of(task, call.parameters, *session_.device().space(), nullptr);
      if (range.iterations() == 0) return;
      flows.find_boxes(call.parameters, range);
    }
    for (const compiler::Access& access : flows.accesses()) {
      const SharedField& field = call.program->field(access.place().buffer);
      if (!field) continue;
      if (access.place().plane != Plane::Primal)
        refuse(fmt::format("uses the derivatives of {} in kernel {}", field->name(), code.signature().name));
      Use& use = use_of(field);
      use.is_written = use.is_written || access.writes();
      if (access.instruction->op != compiler::Op::Store)
        use.read.add(has_boxes ? flows.box_of(access) : Box::whole(field->layout()));
    }
  }

  Routine& routine_;
  Session& session_;
  const Site& site_;
};

Routine::Routine(Session& session, const Site& site, SharedField operand, SharedField result,
                 const std::function<void()>& function)
    : operand_(std::move(operand)), result_(std::move(result)) {
  if (Interceptor* const outer = session.interceptor()) outer->refuse("calls " + site.name);
  uses_[operand_.get()] = {.field = operand_};
  uses_[result_.get()] = {.field = result_, .is_written = true};
  Listener listener(*this, session, site);  // NOLINT(misc-const-correctness): the session calls it.
  function();
}

bool Routine::is_varied(Cuts& cuts) const {
  return takes_numbers_ || std::ranges::any_of(uses_, [&](const auto& entry) {
           const SharedField& field = entry.second.field;
           return field != operand_ && field != result_ && !entry.second.read.empty() &&
                  (field->has_gradient() || cuts.find(*field, Plane::Primal, Box::whole(field->layout())));
         });
}

bool Routine::holds_values() const {
  return takes_numbers_ || std::ranges::any_of(uses_, [](const auto& entry) { return entry.second.copy != nullptr; });
}

std::vector<Operation::Cells> Routine::reads() const {
  std::vector<Operation::Cells> cells;
  for (const auto& [key, use] : uses_) {
    if (use.field == operand_ || use.field == result_ || use.copy) continue;
    for (const Box& box : use.read.boxes()) cells.push_back({use.field, box});
  }
  return cells;
}

std::vector<SharedField> Routine::scratch() const {
  std::vector<SharedField> fields;
  for (const auto& [key, use] : uses_) {
    if (use.is_written && is_float(key->type()) && use.field != operand_ && use.field != result_)
      fields.push_back(use.field);
  }
  return fields;
}

const std::shared_ptr<KernelCode>& Specialisations::of(KernelCode& code, const std::vector<bool>& has_gradient) {
  if (!forms_.contains(code.weak_from_this()))
    std::erase_if(forms_, [](const auto& entry) { return entry.first.expired(); });
  std::shared_ptr<KernelCode>& form = forms_[code.weak_from_this()][has_gradient];
  if (!form) {
    compiler::Kernel kernel = code.kernel();
    for (size_t i = 0; i < has_gradient.size(); ++i) {
      kernel.signature.buffers[i].has_gradient = has_gradient[i];
      kernel.signature.buffers[i].is_borrowed = false;
    }
    find_local_gradients(kernel);
    form = std::make_shared<KernelCode>(code, std::move(kernel));
  }
  return form;
}

Rehearsal::Rehearsal(const Routine& routine, Backstage& backstage, Specialisations& specialisations)
    : routine_(routine), backstage_(backstage), specialisations_(specialisations) {}

void Rehearsal::make_twins(Cast& cast, bool has_derivatives) {
  for (const auto& [key, use] : routine_.uses_) {
    Field& source = use.copy ? *use.copy : *use.field;
    SharedField& twin = cast.twins[key];
    if (!use.is_written && use.field != routine_.operand_) {
      twin = alias_of(source, source.layout());
      continue;
    }
    twin = std::make_shared<Field>(source.name(), source.type(), source.layout(), backstage_.device().space());
    if (has_derivatives && is_float(twin->type())) twin->add_gradient();
    if (use.field == routine_.operand_) {
      copy_memory(*twin, point_ ? *point_ : source);
    } else if (use.field != routine_.result_) {
      for (const Box& box : use.read.boxes()) copy_cells(*twin, source, box);
    }
  }
  for (const auto& step : routine_.steps_) {
    std::shared_ptr<Program>& program = cast.programs.emplace_back();
    const auto* call = std::get_if<Routine::Call>(&step);
    if (call == nullptr) continue;
    std::vector<SharedField> fields;
    std::vector<bool> has_gradient;
    for (const Field* field : call->program->fields()) {
      has_gradient.push_back(field != nullptr && fields.emplace_back(cast.twins.at(field))->has_gradient());
    }
    std::vector<Scalar> settings;
    for (const int parameter : call->program->signature().settings) settings.push_back(call->parameters[parameter]);
    program = std::make_shared<Program>(specialisations_.of(call->program->code(), has_gradient), fields, settings);
  }
}

// A probe for races costs several launches, so what it finds the first time holds for the rest of the solve.
void Rehearsal::play(Cast& cast, bool has_tangents) {
  size_t next = 0;
  for (size_t step = 0; step < routine_.steps_.size(); ++step) {
    if (const auto* write = std::get_if<Routine::Write>(&routine_.steps_[step])) {
      const SharedField& twin = cast.twins.at(write->field);
      const HostWrite again{twin, Plane::Primal, write->cell, write->component, write->values};
      again.perform();
      if (const Field* dual = twin->find(Plane::Dual)) dual->space().fill(dual->region(again.box(), write->component));
      continue;
    }
    const Program& program = has_tangents ? *cast.programs[step]->tangent() : *cast.programs[step];
    KernelCode& code = program.code();
    Launch launch = backstage_.begin(code, program.fields(), std::get<Routine::Call>(routine_.steps_[step]).parameters);
    for (size_t task = 0; task < code.task_count(); ++task, ++next) {
      launch.range = code.range_of(task, launch.parameters, backstage_.space(), launch.locals);
      if (next == cast.tasks.size()) {
        const bool races = code.needs_order(task, backstage_.device(), launch, Scrutiny::Rewound);
        cast.tasks.push_back(&(races ? *code.in_order(task) : code).plain(task));
      }
      backstage_.run(*cast.tasks[next], launch);
    }
  }
}

void Rehearsal::evaluate(const SharedField& operand, const SharedField& result) {
  if (plain_.twins.empty()) make_twins(plain_, /*has_derivatives=*/false);
  backstage_.space().fill(result->whole());
  const Loan in(*plain_.twins.at(routine_.operand_.get()), *operand);
  const Loan out(*plain_.twins.at(routine_.result_.get()), *result);
  play(plain_, /*has_tangents=*/false);
}

void Rehearsal::multiply(const SharedField& operand, const SharedField& result) {
  if (forward_.twins.empty()) {
    make_twins(forward_, /*has_derivatives=*/true);
    for (const auto& [key, twin] : forward_.twins) {
      if (twin->has_gradient()) twin->require(Plane::Dual);
    }
  }
  Field& image = *forward_.twins.at(routine_.result_.get());
  backstage_.space().fill(image.whole());
  backstage_.space().fill(result->whole());
  const Loan in(forward_.twins.at(routine_.operand_.get())->require(Plane::Dual), *operand);
  const Loan out(image.require(Plane::Dual), *result);
  play(forward_, /*has_tangents=*/true);
}

void Rehearsal::record() {
  make_twins(reverse_, /*has_derivatives=*/true);
  tape_ = std::make_shared<Tape>(backstage_.device(), nullptr,
                                 TapeOptions{.retain_grad = false, .host_writes_inputs = false});
  for (size_t step = 0; step < routine_.steps_.size(); ++step) {
    if (const auto* write = std::get_if<Routine::Write>(&routine_.steps_[step])) {
      const SharedField& twin = reverse_.twins.at(write->field);
      const HostWrite again{twin, Plane::Primal, write->cell, write->component, write->values};
      tape_->write_from_host(twin, {twin.get(), again.box(), write->component}, [&] { again.perform(); });
      continue;
    }
    const std::shared_ptr<Program>& program = reverse_.programs[step];
    const std::span<const Scalar> parameters = std::get<Routine::Call>(routine_.steps_[step]).parameters;
    tape_->launch(backstage_, program, parameters,
                  backstage_.begin(program->code(), program->fields(), parameters).locals, {});
  }
  tape_->finish_recording();
}

void Rehearsal::multiply_transposed(const SharedField& operand, const SharedField& result) {
  if (!tape_) record();
  for (const auto& [key, twin] : reverse_.twins) twin->clear_gradient();
  copy_memory(reverse_.twins.at(routine_.result_.get())->gradient(), *operand);
  backstage_.space().fill(result->whole());
  const Loan out(reverse_.twins.at(routine_.operand_.get())->gradient(), *result);
  tape_->backward(backstage_);
}

}  // namespace pullback::runtime
