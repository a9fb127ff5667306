#include "runtime/diagnostics/journal.h"

#include <algorithm>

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

void Journal::on_launch(const std::shared_ptr<Program>& program, std::span<const Scalar> arguments, bool is_step) {
  if (loss_) return;
  if (is_step) updates_.note_launch();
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
  add([this, program, borrowed = std::move(borrowed), values = std::vector(arguments.begin(), arguments.end())] {
    borrowed.restore();
    session_.launch(program, values);
  });
}

void Journal::on_read(const HostRead& read) {
  if (!in_call_) updates_.note_read(read);
}

void Journal::on_write(const HostWrite& write) {
  if (loss_) return;
  const std::shared_ptr<Field> field = write.field;
  const Type type = field->type();
  const int64_t cell = write.cell;
  const int component = write.component;
  if (updates_.take(write)) {
    // What the host adds to an element is a constant, but the element is not.
    const double added = write.values[0].as_double(type) - field->read(cell, component).as_double(type);
    return add([=, this] {
      const double sum = session_.read(field, Plane::Primal, cell, component).as_double(type) + added;
      session_.write(field, Plane::Primal, cell, component, Scalar::of_float(type, sum));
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
  in_call_ = true;
  updates_.note_launch();
  add([this, call] { session_.begin_custom_call(call); });
}

void Journal::on_return() {
  in_call_ = false;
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
  const auto repeat = [&] {
    for (const std::function<void()>& entry : entries_) entry();
  };
  gradcheck(session_, repeat, loss_, options_);
}

}  // namespace pullback::runtime
