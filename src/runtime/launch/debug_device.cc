// A reverse task runs with a cheap test. If that fails, it runs again from the same gradients, and is traced.
#include "runtime/launch/debug_device.h"

#include <algorithm>

#include "compiler/autodiff/non_finite.h"
#include "core/fail.h"
#include "runtime/launch/faults.h"
#include "runtime/launch/wrapped_device.h"
#include "runtime/storage/snapshot.h"

namespace pullback::runtime {
namespace {

// A task with checks added, and with the messages that they need.
struct Twin {
  Twin(compiler::Backend& backend, const Runnable& original, void (*add_checks)(compiler::Signature&, compiler::Task&))
      : signature(original.analysed().signature), runnable(backend, signature, checked(original, add_checks)) {}

  compiler::Task checked(const Runnable& original, void (*add_checks)(compiler::Signature&, compiler::Task&)) {
    compiler::Task task = original.analysed().task;
    add_checks(signature, task);
    return task;
  }

  compiler::Signature signature;
  Runnable runnable;
};

// What a run reads and may also write. Where gradients are indexed by time, that is nothing.
Snapshot save_inputs(Runnable& runnable, const Launch& launch) {
  const std::vector<Footprint>& footprints = runnable.footprints();
  const std::span<const Box> boxes = runnable.find_boxes(launch.parameters, launch.range);
  std::map<int, BoxSet> written;
  for (size_t i = 0; i < boxes.size(); ++i) {
    if (footprints[i].writes && footprints[i].plane == Plane::Gradient) written[footprints[i].buffer].add(boxes[i]);
  }
  Snapshot inputs;
  for (size_t i = 0; i < boxes.size(); ++i) {
    const Footprint& read = footprints[i];
    Field* field = launch.fields[read.buffer];
    if (field != nullptr && !read.writes && read.plane == Plane::Gradient && written[read.buffer].meets(boxes[i]))
      inputs.save(*field->find(Plane::Gradient), boxes[i]);
  }
  return inputs;
}

class DebugDevice final : public WrappedDevice {
 public:
  using WrappedDevice::WrappedDevice;

  void run(Runnable& runnable, const Launch& launch) override {
    if (!runnable.analysed().task.is_reverse || launch.range.iterations() == 0) return wrapped().run(runnable, launch);
    if (!runnable.notes) runnable.notes = std::make_shared<Twin>(*backend(), runnable, compiler::detect_non_finite);
    const Snapshot inputs = save_inputs(runnable, launch);
    const size_t local_bytes = launch.local_derivatives != nullptr ? launch.fields.size() * sizeof(Scalar) : 0;
    if (locals_.size < local_bytes) locals_ = space()->allocate(local_bytes, MemorySpace::Contents::Unset);
    if (local_bytes != 0) space()->copy(locals_.data(), launch.local_derivatives, local_bytes);
    if (!run_twin(*static_cast<Twin*>(runnable.notes.get()), launch)) return;

    inputs.restore();
    if (local_bytes != 0) space()->copy(launch.local_derivatives, locals_.data(), local_bytes);
    Twin traced(*backend(), runnable, compiler::trace_non_finite);
    if (const std::optional<FailedAssertion> found = run_twin(traced, launch))
      throw GradientError(describe_non_finite(traced.signature, found->message, found->values));
    fail<GradientError>("in the backward pass of kernel {}, a sum for a gradient overflows", traced.signature.name);
  }

 private:
  // A reverse task has no assertions of its own.
  std::optional<FailedAssertion> run_twin(Twin& twin, const Launch& launch) {
    try {
      wrapped().run(twin.runnable, launch);
      wrapped().wait();
    } catch (const FailedAssertion& failure) {
      return failure;
    }
    return std::nullopt;
  }

  Block locals_;  // Their derivatives before the run.
};

}  // namespace

std::unique_ptr<Device> make_debug_device(std::unique_ptr<Device> device) {
  return std::make_unique<DebugDevice>(std::move(device));
}

}  // namespace pullback::runtime
