#include "runtime/session/lifter.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "compiler/ir/parameters.h"
#include "core/scope_exit.h"
#include "runtime/launch/stacks.h"
#include "runtime/storage/snapshot.h"

namespace pullback::runtime {
namespace {

using KeptFields = std::map<Type, std::shared_ptr<Field>>;

class KeptInFields final : public KeptStore {
 public:
  size_t bytes() const override { return held; }
  void clear() override {
    runs.clear();
    held = 0;
  }

  std::deque<KeptFields> runs;
  size_t held = 0;
};

// The slots are rounded up, so that the pool can serve the next launch too.
compiler::Layout layout_of_spill(int slots, const Range& range) {
  std::vector<int64_t> shape = {std::bit_ceil(static_cast<uint32_t>(std::max(slots, 1)))};
  for (const auto [begin, end] : std::span(range.axes).first(range.rank)) shape.push_back(int64_t{end} - begin);
  std::vector<int> nesting(shape.size());
  std::iota(nesting.begin(), nesting.end(), 0);
  return {shape, std::vector<int64_t>(shape.size()), nesting, 1};
}

// What really ran was made from `runnable`, with other accesses for the same lines.
std::vector<Stray> translate(std::span<const DirectMode::Strayed> heard, Runnable& runnable, const Launch& launch) {
  std::vector<Stray> strays;
  for (const DirectMode::Strayed& stray : heard) {
    const std::vector<compiler::Access>& accesses = runnable.analysed().accesses.all();
    const auto own = std::ranges::find_if(accesses, [&](const compiler::Access& access) {
      const compiler::Place place = access.place();
      return launch.fields[place.buffer] == stray.field && place.component == stray.access->place().component &&
             access.writes() == stray.access->writes() &&
             access.instruction->position == stray.access->instruction->position;
    });
    if (own == accesses.end()) continue;
    runnable.used_strays.insert(stray.runnable->used_strays.begin(), stray.runnable->used_strays.end());
    strays.push_back({&*own, stray.cell});
  }
  return strays;
}

}  // namespace

std::shared_ptr<Program> Nesting::bind(const FlatCode& flat, std::span<Field* const> fields, int duals) {
  std::vector<Field*> all(fields.begin(), fields.end());
  for (const auto [buffer, plane] : flat.planes) all.push_back(&derivatives.state(*fields[buffer], plane, duals));
  return workshop.bind(flat.code, all);
}

void Nesting::cut(const std::shared_ptr<Field>& field, const Box& box, int component, const Cut& cause) {
  for (Cuts* each : cuts) each->set(field, Plane::Primal, box, component, cause);
}

Cut Nesting::find_cut(const Field& field, const Box& box, int component) {
  Cut found;
  for (Cuts* each : cuts) found = found ? found : each->find(field, Plane::Primal, box, component);
  return found;
}

void Lifter::check() {
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

void Lifter::hand_over(const KernelCall& call) {
  for (const int buffer : call.program->code().written_buffers()) call.program->fields()[buffer]->prepare_to_change();
  target_.launch(call);
}

// A copy has a derivative even if it is made for a call that has none.
void Lifter::launch(const std::shared_ptr<KernelCode>& code, std::span<Field* const> fields,
                    std::span<const Scalar> parameters) {
  const std::shared_ptr<Program> program = nesting_.workshop.bind(code, fields);
  hand_over({.program = program, .parameters = parameters, .cuts = in_call_ || cuts_});
}

std::shared_ptr<Field> Lifter::borrow(const Field& like, const Box& box) {
  std::vector<int64_t> shape;
  for (const auto [begin, end] : std::span(box.sides).first(box.rank)) shape.push_back(end - begin);
  const compiler::Layout& whole = like.layout();
  // It may be for the field's derivatives too.
  return nesting_.workshop.borrow(depth_, working_type(like.type()),
                                  box == Box::whole(whole) ? whole
                                                           : compiler::Layout(shape, std::vector<int64_t>(shape.size()),
                                                                              whole.nesting(), whole.components()),
                                  like.has_gradient());
}

void Lifter::apply(BulkOp op, Field& field, const Box& box, Field* other, int component, double value) noexcept {
  if (box.empty()) return;
  try {
    compiler::BulkKernel kernel{op, part_of(field, component), other != nullptr && other->has_gradient()};
    for (int axis = 0; other != nullptr && axis < box.rank; ++axis) {
      if (other->layout().axes()[axis].extent != field.layout().axes()[axis].extent) kernel.packed_axes.push_back(axis);
    }
    const std::shared_ptr<KernelCode>& code = nesting_.workshop.compile(kernel);
    std::vector<Scalar> parameters = parameters_for(value, box);
    parameters.resize(code->signature().parameters.size());
    if (other != nullptr) set_lengths(code->signature().buffers[1], other->layout(), parameters);
    const std::array fields{&field, other};
    launch(code, std::span(fields).first(other != nullptr ? 2 : 1), parameters);
  } catch (...) {
    if (!failure_) failure_ = std::current_exception();
  }
}

std::unique_ptr<KeptStore> Lifter::make_kept_store() { return std::make_unique<KeptInFields>(); }

// No mode sees this, and it leaves the fields as they were.
int Lifter::count_slots(const FlatCode& flat, const Launch& launch, std::vector<Field*> fields,
                        std::span<const Scalar> parameters) {
  const std::shared_ptr<Field> count = nesting_.workshop.borrow(depth_, Type::I32, {}, /*has_gradient=*/false);
  count->write(0, 0, {});
  fields.push_back(count.get());
  Runnable& runnable = flat.count->plain(0);
  Snapshot before;
  for (const int buffer : flat.count->written_buffers()) {
    if (flat.count_writes) before.save(*fields[buffer], Box::whole(fields[buffer]->layout()));
  }
  const ScopeExit put_back([&] { before.restore(); });
  nesting_.workshop.device().run(
      runnable,
      {.fields = fields, .parameters = parameters, .range = launch.range, .strays = launch.strays, .muted = true});
  return static_cast<int32_t>(count->read(0, 0).bits);
}

void Lifter::add_spills(const compiler::AnalysedTask& task, const FlatCode& flat, const Launch& launch,
                        std::vector<Field*>& fields, std::vector<Scalar>& parameters,
                        std::vector<std::shared_ptr<Field>>& stack) {
  const std::vector<compiler::Buffer>& buffers = flat.code->signature().buffers;
  fields.resize(buffers.size());
  const auto bind = [&](int buffer, Field& field) {
    fields[buffer] = &field;
    set_lengths(buffers[buffer], field.layout(), parameters);
  };
  const std::vector<int>& written = flat.code->written_buffers();
  std::vector<compiler::Spill> own;
  for (const compiler::Spill& spill : flat.spills) {
    if (std::ranges::count(written, spill.buffer) != 0) {
      own.push_back(spill);
    } else {
      bind(spill.buffer, *static_cast<KeptFields*>(launch.kept->handle)->at(buffers[spill.buffer].type));
    }
  }
  if (own.empty()) return;

  const compiler::Layout layout =
      layout_of_spill(flat.count ? count_slots(flat, launch, fields, parameters) : flat.slots, launch.range);
  size_t bytes = 0;
  for (const compiler::Spill& spill : own) bytes += layout.elements() * size_of(buffers[spill.buffer].type);
  if (launch.stacks != nullptr) launch.stacks->charge(bytes, task);
  require_kept_fit(bytes, launch.keep_limit, task);
  auto* store = static_cast<KeptInFields*>(launch.keep_in);
  if (!own.front().is_stack) launch.kept->handle = &store->runs.emplace_back();
  for (const auto [buffer, is_stack] : own) {
    const Type type = buffers[buffer].type;
    std::shared_ptr<Field>& field = is_stack ? stack.emplace_back() : store->runs.back()[type];
    field = nesting_.workshop.borrow(depth_, type, layout, is_float(type));
    // The task cannot be seen to overwrite all that it held.
    nesting_.cut(field->shared_from_this(), Box::whole(layout), -1, nullptr);
    bind(buffer, *field);
    if (!is_stack) store->held += field->bytes();
  }
}

void Lifter::run(Runnable& runnable, const Launch& launch) {
  check();
  if (launch.range.iterations() == 0) return;
  const FlatCode& flat = KernelCode::flat_form_of(runnable);
  std::vector<Field*> fields(launch.fields.begin(), launch.fields.end());
  for (const auto [buffer, plane] : flat.planes)
    fields.push_back(&nesting_.derivatives.state(*fields[buffer], plane, nesting_.derivatives.shown_duals()));
  std::vector<Scalar> parameters(flat.code->signature().parameters.size());
  std::ranges::copy(launch.parameters, parameters.begin());
  for (int axis = 0; axis < launch.range.rank; ++axis) {
    parameters[flat.first_bound + 2 * axis] = Scalar::of_int(Type::I32, launch.range.axes[axis].begin);
    parameters[flat.first_bound + 2 * axis + 1] = Scalar::of_int(Type::I32, launch.range.axes[axis].end);
  }
  std::vector<std::shared_ptr<Field>> stack;
  if (!flat.spills.empty()) add_spills(runnable.analysed(), flat, launch, fields, parameters, stack);

  const std::shared_ptr<Program> program = nesting_.workshop.bind(flat.code, fields);
  const KernelCall call{
      .program = program,
      .parameters = parameters,
      .manner = {.muted = launch.muted, .deterministic = launch.deterministic, .strays = launch.strays},
      .shield = shield_,
      .scrutiny = Scrutiny::Data,
      .cuts = cuts_};
  if (launch.started != nullptr) *launch.started = true;
  if (launch.listener == nullptr) return hand_over(call);
  const std::vector<Stray> strays = translate(nesting_.bottom.listen([&] { hand_over(call); }), runnable, launch);
  if (!strays.empty()) (**launch.listener)(launch.ticket, strays);
}

void Lifter::operate(Operation operation) {
  check();
  for (const std::shared_ptr<Field>& output : operation.outputs) output->prepare_to_change();
  target_.operate(std::move(operation));
}

void Lifter::pass_on(const KernelCall& call, const std::function<void()>& record) {
  const ScopeExit finish(
      [&, shield = std::exchange(shield_, opened(call.shield)), cuts = std::exchange(cuts_, call.cuts)] {
        shield_ = shield;
        cuts_ = cuts;
      });
  record();
}

void Lifter::begin_call(const CustomCall& call) {
  if (call.partner) return;
  target_.begin_call(call);
  in_call_ = true;
}

void Lifter::end_call(const CustomCall& call, bool succeeded) {
  if (call.partner) return;
  in_call_ = false;
  target_.end_call(call, succeeded);
}

void Lifter::without_gradient(const std::function<void()>& replay) {
  const CustomCall call;
  begin_call(call);
  std::exception_ptr error;
  shield_ = Shield::NoGradient;
  try {
    replay();
  } catch (...) {
    error = std::current_exception();
  }
  shield_ = Shield::None;
  end_call(call, !error);
  if (error) std::rethrow_exception(error);
}

}  // namespace pullback::runtime
