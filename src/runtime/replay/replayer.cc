#include "runtime/replay/replayer.h"

#include <algorithm>

#include "core/fail.h"
#include "core/scope_exit.h"
#include "runtime/session/aside.h"

namespace pullback::runtime {
namespace {

using Contents = MemorySpace::Contents;
using Pointer = std::shared_ptr<Field>;

constexpr size_t kInnerTapesPerLimit = 4;

// For an `F16` field, whose contents are passed as `F32` so that their derivatives are.
void convert_across(MemorySpace& from, const Region& source, MemorySpace& to, const Region& target) {
  std::vector<std::byte> given(source.bytes());
  std::vector<std::byte> converted(target.bytes());
  from.download(source, given.data());
  for (int64_t i = 0; i < source.run; ++i) {
    const double value = Scalar::read(source.type, &given[i * size_of(source.type)]).as_double(source.type);
    Scalar::of_float(target.type, value).write(target.type, &converted[i * size_of(target.type)]);
  }
  to.upload(target, converted.data());
}

void copy_across(MemorySpace& from, const Region& source, MemorySpace& to, const Region& target) {
  if (source.type != target.type) return convert_across(from, source, to, target);
  if (from.is_host == to.is_host) return from.apply(BulkOp::Save, source, Counterpart::alike(target));
  from.is_host ? to.upload(target, source.start) : from.download(source, target.start);
}

void copy_between(const Field& source, Field& target) {
  const int64_t count = source.layout().cells();
  copy_across(source.space(), source.run_at(0, count), target.space(), target.run_at(0, count));
}

// Gives a script's fields room to run in, and puts everything back at its end.
class Scratch {
 public:
  Scratch() = default;
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() {
    for (Original& original : originals_) {
      Field& field = *original.field;
      field.prepare_to_change();
      field.memory() = std::move(original.memory);
      field.exchange(Plane::Gradient, std::move(original.gradient));
      field.exchange(Plane::Dual, std::move(original.dual));
      field.gradient_state = std::move(original.state);
    }
  }

  // Only the cells of its port are ever touched, and pages that are not cost nothing.
  void lend(Field& field, bool has_derivatives) {
    field.prepare_to_change();
    Block memory = field.allocate_alike(Contents::Sparse);
    Pointer gradient = has_derivatives && field.has_gradient() ? field.make_alike(field.name() + ".grad") : nullptr;
    Original& original = originals_.emplace_back(&field);
    original.memory = std::exchange(field.memory(), std::move(memory));
    original.gradient = field.exchange(Plane::Gradient, gradient);
    if (!gradient) field.exchange(Plane::Gradient, original.gradient);
    original.dual = field.exchange(Plane::Dual, nullptr);
    original.state = std::exchange(field.gradient_state, {});
  }

 private:
  struct Original {
    Field* field;
    Block memory;
    Pointer gradient;
    Pointer dual;
    Field::GradientState state;
  };

  std::vector<Original> originals_;
};

void refuse_if(bool applies, const std::string& reason, std::string_view purpose) {
  if (applies && !reason.empty()) fail<Unsupported>("this function cannot be run again {}: {}", purpose, reason);
}

}  // namespace

void copy_to_array(const CellCopy& copy, const Field& field, Field& array) {
  const Region target = array.run_at(0, array.layout().cells());
  copy_across(field.space(), {copy.contents.data(), field.type(), target.elements()}, array.space(), target);
}

void copy_from_array(const Field& array, const Field& field, const Block& memory, const Box& box) {
  const Region source = array.run_at(0, array.layout().cells());
  Counterpart packed{source.start, /*is_packed=*/true, source.is_borrowed};
  Block moved;
  if (array.space().is_host != field.space().is_host || array.type() != field.type()) {
    moved = field.space().allocate(source.elements() * size_of(field.type()), Contents::Unset);
    copy_across(array.space(), source, field.space(), {moved.data(), field.type(), source.elements()});
    packed = Counterpart::packed(moved.data());
  }
  field.space().apply(BulkOp::Restore, field.region_in(memory, box), packed);
}

class Replayer::Run {
 public:
  Run(Replayer& replayer, const Script& script, const Request& request)
      : session_(replayer.session_),
        kernels_(replayer.kernels_),
        script_(script),
        request_(request),
        limit_(request.memory_limit) {}

  bool has(Derivative derivative) const { return std::ranges::count(request_.derivatives, derivative) != 0; }
  bool is_copied_by_kernel(const Port& port) const { return port.carries && !request_.derivatives.empty(); }

  void compute(Arrays inputs, Arrays outputs) {
    const size_t order = request_.derivatives.size();
    if (order == 0) return play(inputs, outputs);
    // Modes that nest keep no derivatives of other libraries' arrays.
    const std::vector<Pointer> own_inputs = make_alike(inputs);
    const std::vector<Pointer> own_outputs = make_alike(outputs);
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (inputs[i]) copy_between(*inputs[i], *own_inputs[i]);
    }
    compute(order, own_inputs, own_outputs);
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (outputs[i]) copy_between(*own_outputs[i], *outputs[i]);
    }
  }

 private:
  // The derivative of that order.
  void compute(size_t order, Arrays inputs, Arrays outputs) {
    if (order == 0) return play(inputs, outputs);
    if (request_.derivatives[order - 1] == Derivative::Reverse) {
      reverse(order - 1, inputs.first(outputs.size()), inputs.subspan(outputs.size()), outputs);
    } else {
      forward(order - 1, inputs.first(inputs.size() / 2), inputs.last(inputs.size() / 2), outputs);
    }
  }

  Pointer make_field(Type type, compiler::Layout layout) {
    Pointer field = session_.make_field("a result of a replay", type, std::move(layout));
    if (is_float(type)) field->add_gradient();
    return field;
  }

  std::vector<Pointer> make_alike(Arrays models) {
    std::vector<Pointer> fields;
    for (const Pointer& model : models) fields.push_back(model ? make_field(model->type(), model->layout()) : nullptr);
    return fields;
  }

  void reverse(size_t order, Arrays inputs, Arrays seeds, Arrays gradients) {
    const std::vector<Pointer> outputs = make_alike(seeds);
    const Pointer loss = make_field(Type::F64, {});
    // A tape's checkpoints hold copies of all that the tapes inside it save.
    const std::optional<size_t> limit = limit_;
    if (limit) limit_ = *limit / kInnerTapesPerLimit;
    session_.begin_tape(
        loss, {.clear_gradients = false, .retain_grad = false, .memory_limit = limit, .host_writes_inputs = false});
    try {
      compute(order, inputs, outputs);
      for (size_t i = 0; i < seeds.size(); ++i) {
        if (seeds[i]) kernels_.add_dot(outputs[i], seeds[i], loss);
      }
    } catch (...) {
      session_.end_tape(false);
      throw;
    }
    session_.end_tape();
    for (size_t i = 0; i < gradients.size(); ++i) {
      if (gradients[i]) kernels_.copy(inputs[i], Plane::Gradient, gradients[i], Plane::Primal);
    }
  }

  void forward(size_t order, Arrays inputs, Arrays seeds, Arrays tangents) {
    const std::vector<Pointer> outputs = make_alike(tangents);
    session_.begin_forward_mode(nullptr, /*clear_duals=*/false);
    try {
      for (size_t i = 0; i < seeds.size(); ++i) {
        if (seeds[i]) kernels_.copy(seeds[i], Plane::Primal, inputs[i], Plane::Dual);
      }
      compute(order, inputs, outputs);
    } catch (...) {
      session_.end_forward_mode();
      throw;
    }
    session_.end_forward_mode();
    for (size_t i = 0; i < tangents.size(); ++i) {
      if (tangents[i]) kernels_.copy(outputs[i], Plane::Dual, tangents[i], Plane::Primal);
    }
  }

  void play(Arrays inputs, Arrays outputs) {
    auto input = inputs.begin();
    for (const Port& port : script_.ports) {
      if (is_copied_by_kernel(port)) kernels_.unpack(*input, port.field, port.touched);
      ++input;
    }
    Script::Values values;
    for (int64_t i = 0; i < std::ssize(script_.imported); ++i) {
      auto& [value, number] = values[script_.imported[i]];
      value = session_.read(*input, Plane::Primal, i, 0, &number).as_double(Type::F64);
    }

    script_.play(session_, {request_.draw_offset, request_.may_differ, has(Derivative::Reverse)}, values);

    auto output = outputs.begin();
    for (const Port& port : script_.ports) {
      const Pointer& array = port.written ? *output++ : nullptr;
      if (!array) continue;
      if (is_copied_by_kernel(port)) {
        kernels_.pack(port.field, *port.written, array);
      } else {
        copy_to_array(CellCopy::of(*port.field, *port.written), *port.field, *array);
      }
    }
    for (Script::Slot slot = script_.first_slot; *output && slot < script_.end_slot; ++slot) {
      const auto& [value, number] = values.at(slot);
      const Scalar stored = Scalar::of_float(Type::F64, value);
      session_.write({.field = *output,
                      .plane = Plane::Primal,
                      .cell = slot - script_.first_slot,
                      .component = 0,
                      .values = {&stored, 1},
                      .number = number});
    }
  }

  Session& session_;
  PortKernels& kernels_;
  const Script& script_;
  const Request& request_;
  std::optional<size_t> limit_;  // For the next tape.
};

void Replayer::run(const Script& script, const Request& request, Arrays inputs, Arrays outputs) {
  Run run(*this, script, request);
  const size_t order = request.derivatives.size();
  refuse_if(true, script.no_replay, "for a transform or a second derivative");
  refuse_if(request.may_differ, script.no_variation, "under vmap or in a traced graph");
  refuse_if(run.has(Derivative::Forward), script.no_tangents, "in forward mode");
  refuse_if(order > 1, script.no_nesting, "for a second derivative");

  Scratch scratch;
  std::set<Pointer> others = script.fields;
  for (size_t i = 0; i < script.ports.size(); ++i) {
    const Port& port = script.ports[i];
    others.erase(port.field);
    scratch.lend(*port.field, order != 0);
    if (!run.is_copied_by_kernel(port)) copy_from_array(*inputs[i], *port.field, port.field->memory(), port.touched);
  }
  for (const Pointer& field : others) {
    if (field->is_external()) scratch.lend(*field, order != 0);
  }

  const Aside aside(session_, script.fields);
  Session::Repetition repetition = session_.repetition();
  const ScopeExit put_back([&, earlier = repetition] { session_.set_repetition(earlier); });
  repetition.muted = true;
  session_.set_repetition(repetition);
  run.compute(inputs, outputs);
  session_.device().catch_up();
}

}  // namespace pullback::runtime
