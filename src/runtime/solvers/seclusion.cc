#include "runtime/solvers/seclusion.h"

#include <fmt/format.h>

#include <map>

#include "core/scope_exit.h"
#include "runtime/session/direct_mode.h"

namespace pullback::runtime {
namespace {

// Does all that it is asked on the device, after saving what that changes.
class SecludedMode final : public Mode {
 public:
  explicit SecludedMode(Device& device) : direct_(device) {}

  void launch(const KernelCall& call) override {
    for (size_t task = 0; task < call.program->code().task_count(); ++task)
      save_written(call.program->code().plain(task), call.program->fields());
    direct_.launch(call);
  }
  void run(Runnable& runnable, const Launch& launch) override {
    save_written(runnable, launch.fields);
    direct_.run(runnable, launch);
  }
  void operate(Operation operation) override {
    for (const SharedField& output : operation.outputs) save(*output, Plane::Primal);
    operation.forward();
  }
  void write(const HostWrite& write) override {
    save(*write.field, write.plane);
    write.perform();
  }
  Scalar read(const HostRead& read) override { return direct_.read(read); }
  void track(const HostRead& /*read*/, Number& /*number*/) override {}
  void note_gradient(Field& /*field*/, const Box& /*box*/, GradientOrigin /*origin*/) override {}
  void begin_call(const CustomCall& /*call*/) override {}
  void end_call(const CustomCall& /*call*/, bool /*succeeded*/) override {}
  bool takes_steps() const override { return false; }
  bool tracks(Shield /*shield*/) const override { return false; }
  int depth(Shield /*shield*/) const override { return 0; }
  Recording recording() const override { return Recording::None; }

  struct Saved {
    std::weak_ptr<Field> field;  // A solver may make and drop many.
    Plane plane;
    Block before;
  };
  std::map<std::pair<const Field*, Plane>, Saved> saved;

 private:
  void save_written(const Runnable& runnable, std::span<Field* const> fields) {
    for (const Footprint& footprint : runnable.footprints()) {
      if (footprint.writes && fields[footprint.buffer] != nullptr) save(*fields[footprint.buffer], footprint.plane);
    }
  }

  void save(Field& field, Plane plane) {
    const auto known = saved.find({&field, plane});
    if (field.buffer().is_borrowed || (known != saved.end() && !known->second.field.expired())) return;
    std::erase_if(saved, [](const auto& entry) { return entry.second.field.expired(); });
    const Field& array = field.require(plane);
    Block before = array.allocate_alike(MemorySpace::Contents::Unset);
    array.space().apply(BulkOp::Save, array.whole(), Counterpart::packed(before.data()));
    saved[{&field, plane}] = {field.weak_from_this(), plane, std::move(before)};
  }

  DirectMode direct_;
};

void undo(const SecludedMode::Saved& saved) {
  const SharedField field = saved.field.lock();
  Field* array = field ? field->find(saved.plane) : nullptr;
  if (array == nullptr) return;
  array->prepare_to_change();
  Block before = saved.before;
  array->fit(before);
  array->space().apply(BulkOp::Restore, array->whole(), Counterpart::packed(before.data()));
}

}  // namespace

std::vector<Change> run_secluded(Session& session, const std::function<void()>& work) {
  auto& mode = session.push_mode<SecludedMode>(session.device());
  const ScopeExit finish([&] {
    for (const auto& [key, saved] : mode.saved) undo(saved);
    session.remove_mode(mode);
  });
  work();
  std::vector<Change> changes;
  for (const auto& [key, saved] : mode.saved) {
    const SharedField field = saved.field.lock();
    if (!field || saved.plane != Plane::Primal) continue;
    changes.push_back({field, std::vector<std::byte>(field->bytes())});
    field->copy_out(changes.back().contents.data());
  }
  return changes;
}

void publish(Session& session, const Site& site, const Change& change) {
  const SharedField& field = change.field;
  session.copy_in(field, Plane::Primal, change.contents.data());
  if (!is_float(field->type())) return;
  const Cut cut = std::make_shared<const std::string>(
      fmt::format("the loss depends on what the solver of {0} left in {1}, but only its solution has a derivative. "
                  "Compute {1} before or after the call.\n{2}",
                  site.name, field->name(), site.position.to_string()));
  session.cut(field, cut);
}

}  // namespace pullback::runtime
